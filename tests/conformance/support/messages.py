"""The arguments of sendmmsg and recvmmsg."""

import ctypes
import struct

from support.clib import buffer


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
