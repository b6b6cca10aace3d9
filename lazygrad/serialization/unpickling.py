"""An unpickler for strangers' data, whose work stays in proportion to the pickle's length.

A pickle can refer to one object many times, so a few bytes describe a tuple with 2⁶⁰ items, or one so deep that
hashing it overflows the C stack. Whatever is about to be hashed or handed to a function is measured first.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

MAX_DEPTH = 100
_UNUSED = "BYTEARRAY8", "EXT1", "EXT2", "EXT4", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "PERSID", "DICT"


def _measuring(opcode: bytes, count: int | None, step: int = 1, owner: Any = None) -> dict[int, Callable[..., None]]:
    """The opcode takes `count` items from the stack, or all since the mark. Every `step`-th is measured."""
    load: Any = pickle._Unpickler.dispatch[opcode[0]]

    def measure_and_load(self: BoundedUnpickler) -> None:
        if owner and not isinstance(self.stack[-count - 1] if count else self.metastack[-1][-1], owner):
            raise ValueError(f"its pickle adds items to something that is no {owner.__name__}")
        if opcode == pickle.REDUCE and type(self.stack[-1]) is not tuple:
            raise ValueError("its pickle calls a function with no tuple of arguments")
        self.measure(self.stack[-count if count else 0 :: step])
        load(self)

    return {opcode[0]: measure_and_load}


class BoundedUnpickler(pickle._Unpickler):
    """It builds on the unpickler written in Python, because only there can single opcodes be replaced."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.allowance = 100_000 + 4 * len(data)

    def measure(self, items: Iterable[Any], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise RecursionError
        for x in items:
            self.allowance -= 1 + (len(x) >> 4 if isinstance(x, str | bytes) else 0)
            if self.allowance < 0:
                raise ValueError("its pickle describes far more than it holds")
            if isinstance(x, tuple | list | set | frozenset | dict):
                self.measure([*x, *x.values()] if isinstance(x, dict) else x, depth + 1)

    def _refuse(self) -> None:
        raise ValueError("its pickle has an opcode that checkpoints do not use")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys((getattr(pickle, name)[0] for name in _UNUSED), _refuse),
        **_measuring(pickle.REDUCE, 1),
        **_measuring(pickle.BINPERSID, 1),
        **_measuring(pickle.SETITEM, 2, step=2, owner=dict),
        **_measuring(pickle.SETITEMS, None, step=2, owner=dict),
        **_measuring(pickle.ADDITEMS, None, owner=set),
        **_measuring(pickle.FROZENSET, None),
    }
