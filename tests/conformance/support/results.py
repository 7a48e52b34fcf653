"""Turning calls and their results into values that two runs can compare."""

import errno
import hashlib
import time
from collections.abc import Callable
from typing import Any

from support.constants import PATIENCE

TICK = 0.011  # the kernel may round a timeout down by this much


def outcome(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or the name of its errno."""
    try:
        return function(*args)
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, repr(error))


def show(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        if len(value) > 48:
            return f"<{len(value)} bytes {hashlib.sha256(value).hexdigest()[:12]}>"
        return repr(bytes(value))
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(show, value)) + "]"
    return str(value)


def until(condition: Callable[[], object], limit: float = PATIENCE) -> bool:
    """Whether the condition came true within `limit` seconds."""
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def timed(least: float, function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
    """The call's outcome, and whether it took from `least` seconds to a second more."""
    start = time.monotonic()
    result = outcome(function, *args)
    took = time.monotonic() - start
    return result, "early" if took < least - TICK else "late" if took > least + 1 else "on time"
