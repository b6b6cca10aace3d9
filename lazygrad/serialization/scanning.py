"""Finds the end of a pickle, the names that it uses and its persistent ids, without making any of its objects."""

from __future__ import annotations

import io
import pickletools
from typing import IO, Any, NamedTuple

_CONSTANTS = (pickletools.pyint, pickletools.pyunicode, pickletools.pybytes_or_str, pickletools.pyinteger_or_bool)


class Slice(io.RawIOBase):
    """A part of a file. No read asks the file for more than the part has, whatever length a pickle claims."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self.file, self.position, self.end = file, start, end

    def _advance(self, read: Any, size: int | None) -> bytes:
        left = max(self.end - self.position, 0)
        self.file.seek(self.position)
        data = read(left if size is None or size < 0 else min(size, left))
        self.position += len(data)
        return data

    def read(self, size: int | None = -1) -> bytes:
        return self._advance(self.file.read, size)

    def readline(self, size: int | None = -1) -> bytes:
        return self._advance(self.file.readline, size)

    def tell(self) -> int:
        return self.position


class Global(NamedTuple):
    module: str
    name: str


class Scan(NamedTuple):
    globals: set[Global]
    persistent_ids: list[Any]  # made of numbers, strings, tuples and `Global`s, with None for any other object


def scan(file: Any) -> Scan:
    """Read one pickle, and leave the file at its end."""
    found = Scan(set(), [])
    memo: dict[Any, Any] = {}
    stacks: list[list[Any]] = [[]]  # each mark begins one
    for opcode, argument, _ in pickletools.genops(file):
        name, taken, takes = opcode.name, [], opcode.stack_before
        if name == "MARK":
            stacks.append([])
            continue
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stacks[-1][-1]
            continue
        if pickletools.markobject in takes or (name == "POP" and not stacks[-1]):
            taken, takes = stacks.pop(), takes[: takes.index(pickletools.markobject)] if name != "POP" else []
        taken = [stacks[-1].pop() for _ in takes][::-1] + taken
        made: Any = argument if opcode.stack_after and opcode.stack_after[0] in _CONSTANTS else None
        if name.endswith("GET"):
            made = memo[argument]
        elif name.startswith("TUPLE"):
            made = tuple(taken)
        elif name in ("GLOBAL", "INST", "STACK_GLOBAL"):
            module, member = taken if argument is None else str(argument).split(" ", 1)
            if type(module) is not str or type(member) is not str:
                raise ValueError("its pickle computes the name of a global")
            found.globals.add(made := Global(module, member))
        elif name == "BINPERSID":
            found.persistent_ids.append(taken[0])
        stacks[-1] += taken * 2 if name == "DUP" else [made] * len(opcode.stack_after)
    return found
