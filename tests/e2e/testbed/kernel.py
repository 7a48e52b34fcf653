"""What the tests ask of the kernel: the BPF programs and maps that it holds."""

import ctypes
import os
import platform
import re
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from testbed.netns import Interface, check, libc

SYS_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
BPF_MAP_UPDATE_ELEM, BPF_MAP_DELETE_ELEM, BPF_MAP_GET_NEXT_KEY = 2, 3, 4
BPF_MAP_GET_FD_BY_ID = 14
BPF_PROG_QUERY = 16
BPF_TCX_INGRESS = 46


def ingress_programs(interface: Interface) -> int:
    """How many BPF programs are attached to an interface's tcx ingress hook."""
    with interface.namespace.entered():
        head = struct.pack("II", socket.if_nametoindex(interface.name), BPF_TCX_INGRESS)
        query = ctypes.create_string_buffer(head, 64)
        check(libc.syscall(SYS_BPF, BPF_PROG_QUERY, query, len(query)), "BPF_PROG_QUERY")
    return int(struct.unpack_from("I", query, offset=24)[0])


class FlowRules:
    """The BPF map in which a process's one `packet` device keeps its flow rules."""

    def __init__(self, pid: int) -> None:
        found = []
        for path in Path(f"/proc/{pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):
                found.append(dict(re.findall(r"(\w+):\s+(\w+)", path.read_text())))
        (self._facts,) = (facts for facts in found if facts.get("map_type") == "1")
        self._key = ctypes.create_string_buffer(int(self._facts["key_size"]))
        self._dummies = 0

    def count(self) -> int:
        key, count = ctypes.addressof(self._key), 0
        with self._opened() as call:
            while call(BPF_MAP_GET_NEXT_KEY, key if count else 0, key):
                count += 1
        return count

    def fill(self) -> None:
        """Takes every free place, with rules that match nothing."""
        key = ctypes.addressof(self._key)
        with self._opened() as call:
            while self._name_dummy(self._dummies) and call(BPF_MAP_UPDATE_ELEM, key, key):
                self._dummies += 1

    def make_room(self, places: int) -> None:
        with self._opened() as call:
            for _ in range(places):
                self._dummies -= 1
                self._name_dummy(self._dummies)
                assert call(BPF_MAP_DELETE_ELEM, ctypes.addressof(self._key), 0)

    def _name_dummy(self, number: int) -> bool:
        self._key.raw = number.to_bytes(len(self._key), "little")
        return number <= int(self._facts["max_entries"])

    @contextmanager
    def _opened(self) -> Iterator[Callable[[int, int, int], bool]]:
        def bpf(command: int, attributes: bytes) -> int:
            return int(libc.syscall(SYS_BPF, command, attributes, len(attributes)))

        fd = bpf(BPF_MAP_GET_FD_BY_ID, struct.pack("III", int(self._facts["map_id"]), 0, 0))
        check(fd, "BPF_MAP_GET_FD_BY_ID")
        try:
            yield lambda command, key, value: not bpf(command, struct.pack("IQQ", fd, key, value))
        finally:
            os.close(fd)
