"""The unpickler for strangers' files. It runs no code from them, and works in proportion to the pickle's length.

A pickle can refer to one object many times, so a few bytes describe a tuple with 2⁶⁰ items, or one so deep that
hashing it overflows the C stack. Whatever is about to be hashed or handed to a function is measured first.
"""

from __future__ import annotations

import _compat_pickle
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from lazygrad.serialization import names, plain_data
from lazygrad.serialization.allowlist import Allowlist
from lazygrad.serialization.unpickling import _DTYPE_OR_LAYOUT, Unpickler, refuse_missing
from lazygrad.tensors.tensor import Tensor

MAX_DEPTH = 100
_UNUSED = "BYTEARRAY8", "EXT1", "EXT2", "EXT4", "INST", "OBJ", "NEWOBJ_EX", "PERSID", "DICT", "READONLY_BUFFER"


def modern_name(module: str, name: str) -> tuple[str, str]:
    """A global's name in Python 3. Protocol 2 writes the names that Python 2 had."""
    return _compat_pickle.NAME_MAPPING.get((module, name), (_compat_pickle.IMPORT_MAPPING.get(module, module), name))


def find_safe(module: str, name: str, allowlist: Allowlist) -> Any:
    """The object of a name, if it is plain data or the program has allowed it. Otherwise None."""
    found = allowlist.find(module, name)
    return plain_data.find(module, name) if found is None else found


def _guarded(opcode: bytes, count: int | None, step: int = 1, owner: Any = None) -> dict[int, Callable[..., None]]:
    """A dispatch entry that checks an opcode's operands: `count` items of the stack, or all since the mark.

    Every `step`-th is measured, or none if that is 0. The object that they are added to must be an `owner`.
    """
    load: Any = Unpickler.dispatch[opcode[0]]

    def measure_and_load(self: RestrictedUnpickler) -> None:
        if owner and not isinstance(self.stack[-count - 1] if count else self.metastack[-1][-1], owner):
            raise ValueError(f"its pickle adds items to something that is no {owner.__name__}")
        if step:
            self.measure(self.stack[-count if count else 0 :: step])
        load(self)

    return {opcode[0]: measure_and_load}


class RestrictedUnpickler(Unpickler):
    def __init__(self, data: bytes, persistent_load: Callable[[Any], Any], **options: Any) -> None:
        super().__init__(data, persistent_load, None, **options)
        self.allowance = 100_000 + 4 * len(data)
        self.allowlist = Allowlist()

    def measure(self, items: Iterable[Any], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise RecursionError
        for x in items:
            size = len(x) if isinstance(x, str | bytes) else x.bit_length() >> 3 if type(x) is int else 0
            self.allowance -= 1 + ((x.nbytes if type(x) is np.ndarray else size) >> 4)
            if self.allowance < 0:
                raise ValueError("its pickle describes far more than it holds")
            if isinstance(x, tuple | list | set | frozenset | dict):
                self.measure([*x, *dict.values(x)] if isinstance(x, dict) else x, depth + 1)

    def find_class(self, module: str, name: str) -> Any:
        module, name = modern_name(module, name)
        if (found := find_safe(module, name, self.allowlist)) is not None:
            return found
        if re.fullmatch(_DTYPE_OR_LAYOUT, full := f"{module}.{name}"):
            refuse_missing(full)
        raise ValueError(
            f"it needs {full}, and by default no code is run from a file. If you trust the file, allow that name with "
            "serialization.safe_globals, or pass weights_only=False"
        )

    def _checked(self, function: Any, arguments: Any) -> Callable[..., Any] | None:
        """The checking constructor for a call, or None for a call that the program has allowed."""
        if type(arguments) is not tuple:
            raise ValueError("its pickle calls a function with no tuple of arguments")
        self.measure(arguments)
        if function in self.allowlist:
            return None
        if (make := plain_data.constructor(function)) is None:
            name = names.name_of(function)
            raise ValueError(f"its pickle calls {'.'.join(name) if name else f'a {type(function).__name__}'}")
        return make

    def call(self, function: Any, arguments: Any) -> Any:
        return super().call(self._checked(function, arguments) or function, arguments)

    def create(self, kind: Any, arguments: Any) -> Any:
        make = self._checked(kind, arguments)
        return super().create(kind, arguments) if make is None else make(*arguments)

    def set_state(self, owner: Any, state: Any) -> None:
        if type(owner) in self.allowlist:
            return super().set_state(owner, state)
        self.measure([state])
        if isinstance(owner, np.dtype | np.ndarray):
            return plain_data.set_numpy_state(owner, state)
        if type(owner) is OrderedDict and type(state) is dict:
            return vars(owner).update(state)
        if isinstance(owner, Tensor) and type(state) is tuple and len(state) > 2:
            return super().set_state(owner, state)
        raise ValueError(f"it sets attributes on a {type(owner).__name__}, which is not among the safe globals")

    def _refuse(self) -> None:
        raise ValueError(
            "its pickle has an opcode that plain data does not need. If you trust it, pass weights_only=False"
        )

    dispatch: ClassVar[dict[int, Any]] = {
        **Unpickler.dispatch,
        **dict.fromkeys((getattr(pickle, name)[0] for name in _UNUSED), _refuse),
        **_guarded(pickle.BINPERSID, 1),
        **_guarded(pickle.APPEND, 1, step=0, owner=list),
        **_guarded(pickle.APPENDS, None, step=0, owner=list),
        **_guarded(pickle.SETITEM, 2, step=2, owner=dict),
        **_guarded(pickle.SETITEMS, None, step=2, owner=dict),
        **_guarded(pickle.ADDITEMS, None, owner=set),
        **_guarded(pickle.FROZENSET, None),
    }
