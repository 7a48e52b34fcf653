"""Finding the scenarios in a file."""

from typing import Any


def load(path: str) -> dict[str, type]:
    """The file's classes that have both halves."""
    scope: dict[str, Any] = {"__name__": "scenario"}
    with open(path) as source:
        exec(compile(source.read(), path, "exec"), scope)
    return {
        name: value
        for name, value in scope.items()
        if isinstance(value, type) and hasattr(value, "subject") and hasattr(value, "peer")
    }
