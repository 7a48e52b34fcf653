"""The arguments of recvmsg, sendmmsg and recvmmsg."""

import ctypes
import struct

from support.clib import Descriptor, buffer, c


class Batch:
    """An array of struct mmsghdr, one buffer each."""

    def __init__(self, contents: list[bytes]) -> None:
        self.spaces = [buffer(x, len(x)) for x in contents]
        self.vectors = [(ctypes.c_long * 2)(ctypes.addressof(x), len(x)) for x in self.spaces]
        self.headers = buffer(
            b"".join(
                struct.pack("PIPNPNi4xI4x", 0, 0, ctypes.addressof(v), 1, 0, 0, -1, 0)
                for v in self.vectors
            )
        )

    def results(self, count: int) -> list[tuple[bytes, int, int]]:
        """The data, length and flags of the first `count` messages."""
        fields = [struct.unpack_from("48xi4xI", self.headers, 64 * i) for i in range(count)]
        pairs = zip(self.spaces, fields, strict=False)
        return [(space.raw[:size], size, flags) for space, (flags, size) in pairs]


def receive_message(s: Descriptor, size: int, flags: int) -> tuple[bytes, int, int, int]:
    """The data from recvmsg, and what it left in msg_namelen, msg_controllen and msg_flags."""
    layout, space, name, control = "PIPNPNi4x", buffer(size), buffer(32), buffer(64)
    vector = (ctypes.c_long * 2)(ctypes.addressof(space), size)
    at = ctypes.addressof
    header = buffer(struct.pack(layout, at(name), 32, at(vector), 1, at(control), 64, -1))
    count = c.recvmsg(s, header, flags)
    _, name_len, _, _, _, control_len, out_flags = struct.unpack_from(layout, header)
    return space.raw[:count], name_len, control_len, out_flags
