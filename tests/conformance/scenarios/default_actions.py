"""The handlers and stacks with which Shunt delays a fatal signal cannot be seen."""

import os
import signal
import struct
import subprocess
import threading
from ctypes import addressof, c_void_p

from support.clib import buffer, c, libc
from support.half import Half
from support.processes import reap

SYS_RT_SIGACTION = {"x86_64": 13, "aarch64": 134}[os.uname().machine]
SA_RESETHAND = 0x80000000
SS_DISABLE = 2
# libc's `struct sigaction`: the handler, the first word of the mask, the flags and the restorer.
ACTION = struct.Struct("QQ120xI4xQ")
STACK = struct.Struct("QI4xQ")
SIGNALS = sorted(signal.valid_signals())
STATUS = ["grep", "^Sig[BI]", "/proc/self/status"]


def action(number: int) -> tuple[int, int, int, bool]:
    """Any handler that is a function counts as 2."""
    c.sigaction(number, None, found := buffer(ACTION.size))
    handler, mask, flags, restorer = ACTION.unpack(found.raw)
    return min(handler, 2), mask, flags, restorer != 0


def raw_action(number: int) -> tuple[int, int]:
    c.syscall(SYS_RT_SIGACTION, number, None, found := buffer(32), 8)
    handler, flags = struct.unpack_from("QQ", found.raw)
    return handler, flags


def alternate_stack() -> tuple[bool, int, int]:
    c.sigaltstack(None, found := buffer(STACK.size))
    start, flags, size = STACK.unpack(found.raw)
    return start != 0, flags, size


class hidden:
    """Each way to ask for an action shows the default one, here and in every kind of child."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        c.sigaction(signal.SIGUSR1, ACTION.pack(0, 0b101, SA_RESETHAND, 0), None)
        with t.accept():
            t.note("actions", [action(number) for number in SIGNALS])
            t.note("by system call", [raw_action(signal.SIGTERM), raw_action(signal.SIGSEGV)])
            libc.signal.restype = c_void_p
            t.note("signal", [libc.signal(signal.SIGHUP, c_void_p(it)) for it in (1, 0, 0)])
            t.note("after signal", action(signal.SIGHUP))
            before = [action(number) for number in SIGNALS]
            if (child := os.fork()) == 0:
                os._exit([action(number) for number in SIGNALS] != before)
            t.note("a forked child sees the same", reap(child))
            if (child := os.fork()) == 0:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            t.note("and dies", reap(child))
            t.note("after vfork and exec", subprocess.check_output(STATUS))
            t.note("system", os.system("kill -USR2 $$"))
            t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        with t.connect():
            t.meet()


class alternate_stacks:
    """A thread has no alternate stack but the one that the program gives it."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        def look() -> None:
            memory = buffer(1 << 16)
            seen.append(alternate_stack())
            for flags in (0, SS_DISABLE):
                c.sigaltstack(STACK.pack(addressof(memory), flags, len(memory)), None)
                seen.append(alternate_stack())

        seen: list[object] = []
        with t.accept():
            look()
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            t.note("stacks", seen)
            t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        with t.connect():
            t.meet()
