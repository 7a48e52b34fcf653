"""Calls that block in another thread."""

import contextlib
import ctypes
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from support.clib import c
from support.constants import PATIENCE
from support.processes import stat_fields
from support.results import outcome, until

PTHREAD_CANCELED = -1


def parked(thread_id: int, native_id: int) -> None:
    """Returns once a thread about to block is asleep in its call, or has spun in it for a while."""

    def asleep() -> bool:
        before = time.clock_gettime(clock)
        time.sleep(0.01)
        sleeping = stat_fields(f"self/task/{native_id}")[0] == "S"
        return sleeping and time.clock_gettime(clock) == before

    # An error means that the call has returned already; its result will say so.
    with contextlib.suppress(OSError):
        clock = time.pthread_getcpuclockid(thread_id)
        until(asleep, 0.3)


class Blocked(threading.Thread):
    """A call left blocking in another thread."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        super().__init__(daemon=True)
        self.call = (function, *args)
        self.value: Any = "still blocked"
        self.start()
        self.settle()

    def settle(self) -> None:
        """Returns once the call has gone as far as it can."""
        assert self.ident and self.native_id
        parked(self.ident, self.native_id)

    def run(self) -> None:
        self.value = outcome(*self.call)

    def result(self, limit: float = PATIENCE) -> Any:
        self.join(limit)
        return self.value


def cancelled(function: Callable[..., Any], *args: Any) -> str:
    """Blocks a bare pthread in the call and cancels it; says how the thread ended."""
    native_ids: list[int] = []
    thread, result = ctypes.c_ulong(), ctypes.c_long()

    def body(_: object) -> None:
        native_ids.append(threading.get_native_id())
        outcome(function, *args)

    start = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(body)
    c.pthread_create(ctypes.byref(thread), None, start, None)
    until(lambda: native_ids)
    parked(thread.value, native_ids[0])
    c.pthread_cancel(thread)
    deadline = struct.pack("ll", int(time.time() + PATIENCE), 0)
    if c.pthread_timedjoin_np(thread, ctypes.byref(result), deadline):
        return "still blocked"
    return "cancelled" if result.value == PTHREAD_CANCELED else "returned"
