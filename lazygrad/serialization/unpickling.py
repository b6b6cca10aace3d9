"""Reads the pickle of a checkpoint that the program trusts, with lazygrad's objects for PyTorch's names."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from lazygrad.core.device import TYPES, device
from lazygrad.core.gradients.hooks import RemovableHandle
from lazygrad.ops.creation.legacy import TensorType
from lazygrad.ops.random.generator import Generator
from lazygrad.serialization import migration, names, objects, rebuilding
from lazygrad.settings import settings
from lazygrad.tensors.tensor import Tensor

_LOAD: Any = pickle._Unpickler.dispatch
_DTYPE_OR_LAYOUT = r"torch\.(\w+Storage|_utils\._rebuild_\w+|(complex|float|q?u?int|bits)\d\w*|per_\w+|sparse\.\w+)"


def refuse_missing(name: str) -> NoReturn:
    if re.fullmatch(_DTYPE_OR_LAYOUT, name):
        raise ValueError(f"it has a tensor of a dtype or a layout that lazygrad does not have, which needs {name}")
    raise ValueError(f"it needs {name}, which lazygrad lacks")


def any_device(kind: Any, index: Any = None) -> device:
    """A device that a file names. One that lazygrad lacks, such as "npu", raises only when it is used."""
    if not isinstance(kind, str) or kind.partition(":")[0] in TYPES:
        return device(kind, index)
    if not re.fullmatch("[a-z]+", kind) or not (index is None or type(index) is int):
        raise ValueError("it names an impossible device")
    foreign = object.__new__(device)
    foreign.type, foreign.index = kind, index
    return foreign


class Unpickler(pickle._Unpickler):
    """Reads PyTorch's names. It builds on the unpickler in Python, where single opcodes can be replaced."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, data: bytes, persistent_load: Callable[[Any], Any], pickle_module: Any, **options: Any) -> None:
        options = {"encoding": "utf-8", **options}
        super().__init__(io.BytesIO(data), **options)
        self.persistent_load = persistent_load  # type: ignore[method-assign, assignment]
        self._finder = None if pickle_module is None else pickle_module.Unpickler(io.BytesIO(), **options)

    def find_class(self, module: str, name: str) -> Any:
        if (found := migration.moved(module, name)) is not None:
            return found
        if module.partition(".")[0] != "torch":
            return super().find_class(module, name) if self._finder is None else self._finder.find_class(module, name)
        if (found := names.find(module, name)) is not None:
            return found
        if settings.as_torch and not re.fullmatch(_DTYPE_OR_LAYOUT, f"{module}.{name}"):
            return super().find_class(module, name)  # `torch` is lazygrad's here
        return refuse_missing(f"{module}.{name}")

    def call(self, function: Any, arguments: Any) -> Any:
        return (any_device if function is device else function)(*arguments)

    def create(self, kind: Any, arguments: Any) -> Any:
        return kind(*arguments) if isinstance(kind, TensorType) else kind.__new__(kind, *arguments)

    def set_state(self, owner: Any, state: Any) -> None:
        if isinstance(owner, Tensor) and not hasattr(owner, "__setstate__"):
            return rebuilding.set_tensor_state(owner, state)
        if isinstance(owner, Generator):
            return objects.restore_generator(owner, state)
        self.stack.append(objects.handle_state(state) if isinstance(owner, RemovableHandle) else state)
        _LOAD[pickle.BUILD[0]](self)
        return objects.adopt(owner)

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def _newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.create(self.stack[-1], arguments)

    def _build(self) -> None:
        state = self.stack.pop()
        self.set_state(self.stack[-1], state)

    dispatch: ClassVar[dict[int, Any]] = {
        **_LOAD,
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _newobj,
        pickle.BUILD[0]: _build,
    }
