"""Calling libc directly, without Python's checks and retries."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, Protocol

# The global scope, not libc.so.6 by name: a preloaded library must be found first.
libc = ctypes.CDLL(None, use_errno=True)
buffer = ctypes.create_string_buffer


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Descriptor = int | HasFileno


def c_argument(value: Any) -> Any:
    if hasattr(value, "fileno"):
        return value.fileno()
    return ctypes.c_long(value) if isinstance(value, int) else value


class Checked:
    """c.recv(sock, ...) calls the C function once, with no retry; -1 becomes OSError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(libc, name)

        def call(*args: Any) -> Any:
            result = function(*map(c_argument, args))
            if result == -1:
                raise OSError(ctypes.get_errno(), name)
            return result

        return call


c = Checked()


def c_recv(s: Descriptor, size: int = 100, flags: int = 0) -> bytes:
    space = buffer(size)
    count = c.recv(s, space, size, flags)
    return space.raw[:count]


def build_handlers(directory: str, name: str = "handlers") -> ctypes.CDLL:
    """Compiles and loads NAME.c. Python's own handlers run only after a call has returned."""
    source, library = (
        os.path.join(os.path.dirname(__file__), f"{name}.c"),
        f"{directory}/{name}.so",
    )
    command = ["cc", "-shared", "-fPIC", "-o", library, source]
    compiler = os.posix_spawnp("cc", command, {"PATH": os.environ["PATH"]})
    assert os.waitpid(compiler, 0)[1] == 0, f"cc could not build {name}.c"
    return ctypes.CDLL(library)
