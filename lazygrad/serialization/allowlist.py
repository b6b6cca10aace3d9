"""The classes and functions that a program lets `load` take from a file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lazygrad.serialization import names

_NEVER = ("os", "posix", "nt", "sys")
_entries: dict[Any, None] = {}  # an ordered set


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` use these classes and functions. A pair `(object, "module.name")` gives the name that files use."""
    entries = list(safe_globals)
    for entry in entries:
        _named(entry)
    _entries.update(dict.fromkeys(entries))


def get_safe_globals() -> list[Any]:
    """What the program has added."""
    return list(_entries)


def clear_safe_globals() -> None:
    """Remove all that the program has added."""
    _entries.clear()


class safe_globals:
    """A context manager that adds to the safe globals for the length of its block."""

    def __init__(self, safe_globals: Iterable[Any]) -> None:
        self.safe_globals = list(safe_globals)

    def __enter__(self) -> None:
        self._added = [entry for entry in self.safe_globals if entry not in _entries]
        add_safe_globals(self._added)

    def __exit__(self, *exception: object) -> None:
        for entry in self._added:
            _entries.pop(entry, None)


def _named(entry: Any) -> tuple[str, Any]:
    if not isinstance(entry, tuple):
        if not hasattr(entry, "__qualname__"):
            raise TypeError(f"a safe global must be a class or a function, not a {type(entry).__name__}")
        return f"{entry.__module__}.{entry.__qualname__}", entry
    if len(entry) != 2:
        raise ValueError(f'a safe global with a name is a pair (object, "module.name"), but got {len(entry)} items')
    if not isinstance(entry[1], str):
        raise TypeError(f"the name of a safe global must be a string, not {type(entry[1]).__name__}")
    return entry[1], entry[0]


class Allowlist:
    """The safe globals at the start of one `load`."""

    def __init__(self) -> None:
        self._by_name = dict(map(_named, list(_entries)))
        self._ids = set(map(id, self._by_name.values()))

    def __contains__(self, x: Any) -> bool:
        return id(x) in self._ids

    def find(self, module: str, name: str) -> Any:
        """The allowed object that a file means by the name, or None."""
        if module in _NEVER:
            return None
        found = self._by_name.get(f"{module}.{name}", names.find(module, name))
        return found if found in self else None
