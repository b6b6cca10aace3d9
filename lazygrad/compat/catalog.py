"""The modules and names that PyTorch has, from `catalog.json`, which `tests/compat/make_catalog.py` writes.

All modules are listed. Names are listed for the public modules, and the others are taken to have any name.
"""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """What a name is. An "imported" one has its home at `name` in `module`, or is that module if `name` is empty."""

    kind: str  # "classes", "errors", "flags", "others" or "imported"
    module: str
    name: str


@functools.cache
def _catalog() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("catalog.json").read_text())


@functools.cache
def entries(module: str) -> dict[str, Entry]:
    """The listed names of a module. "*" is among them if the list is not complete."""
    found = {}
    for key, words in _catalog()["names"].get(module, {"others": "*"}).items():
        for word in words.split():
            name, renamed, original = word.partition("=")
            if key.startswith("from "):
                found[name] = Entry("imported", key.removeprefix("from "), original if renamed else name)
            else:
                found[name] = Entry(key, module, name)
    return found


@functools.cache
def has_module(name: str) -> bool:
    package, _, child = name.rpartition(".")
    return child in _catalog()["packages"].get(package, "").split()


@functools.cache
def find(module: str, name: str) -> Entry | None:
    """What PyTorch has under this name, if anything."""
    listed = entries(module)
    if name in listed:
        return listed[name]
    if has_module(f"{module}.{name}"):
        return Entry("imported", f"{module}.{name}", "")
    if "*" not in listed:
        return None
    is_error = re.search("(Error|Exception|Warning)$", name)
    return Entry("errors" if is_error else "classes" if re.match("_*[A-Z]", name) else "others", module, name)


@functools.cache
def _importers() -> dict[tuple[str, str], list[Entry]]:
    found: dict[tuple[str, str], list[Entry]] = {}
    for module in _catalog()["names"]:
        for name, entry in entries(module).items():
            if entry.kind == "imported":
                found.setdefault((entry.module, entry.name), []).append(Entry("imported", module, name))
    return found


def places(entry: Entry) -> list[Entry]:
    """Everywhere that PyTorch has the same object, starting at its home."""
    return [entry, *_importers().get((entry.module, entry.name), ())]


def subclasses(module: str, name: str) -> list[Entry]:
    homes = _catalog()["subclasses"].get(f"{module}:{name}", "").split()
    return [Entry("classes", *home.split(":")) for home in homes]


def tensor_members() -> list[str]:
    return _catalog()["Tensor"].split()
