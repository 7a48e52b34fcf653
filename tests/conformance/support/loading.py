"""Finding the scenarios in a file."""

from importlib.machinery import SourceFileLoader
from typing import Any


def load(path: str) -> dict[str, type]:
    """The file's classes that have both halves."""
    scope: dict[str, Any] = {"__name__": "scenario"}
    code = SourceFileLoader("scenario", path).get_code("scenario")
    assert code
    exec(code, scope)
    return {
        name: value
        for name, value in scope.items()
        if isinstance(value, type) and hasattr(value, "subject") and hasattr(value, "peer")
    }


def stated_ends(scenario: type) -> tuple[str, ...]:
    """Its `ends`: how each socket that the subject warms up must end. Empty if it has none."""
    ends: str | tuple[str, ...] = getattr(scenario, "ends", ())
    return (ends,) if isinstance(ends, str) else ends
