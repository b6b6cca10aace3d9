"""Writes the pickle of a checkpoint with PyTorch's names, and collects the storages that it refers to."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from lazygrad.compiling import OptimizedModule, compile
from lazygrad.core.aliasing.views import alias, flat_storage
from lazygrad.core.base import Storage
from lazygrad.core.device import device
from lazygrad.core.layout import layouts
from lazygrad.core.layout.strides import root_storage
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Size
from lazygrad.graph import dtypes
from lazygrad.nn.parameter import Parameter, is_lazy
from lazygrad.ops.random.generator import Generator
from lazygrad.serialization import names, objects, rebuilding
from lazygrad.serialization.modules import Tables
from lazygrad.serialization.storages import STORAGE_TYPES, SavedStorage
from lazygrad.serialization.windows import Window
from lazygrad.tensors.attributes import OWN_STATE
from lazygrad.tensors.tensor import Tensor
from lazygrad.tensors.untyped_storage import UntypedStorage

Reduction = tuple[Any, ...]  # what `__reduce__` gives

_REDUCERS: dict[type, Callable[[Any], Reduction]] = {
    # Its own `__reduce__` goes through a bare `except`, which would swallow a Ctrl-C.
    OrderedDict: lambda x: (OrderedDict, (), vars(x) or None, None, iter(x.items())),
    Size: lambda x: (Size, (tuple(x),)),
    device: lambda x: (device, (x.type,) if x.index is None else (x.type, x.index)),
    layouts.layout: lambda x: (rebuilding._get_layout, (f"torch.{x.name}",)),
    OptimizedModule: lambda x: (compile, (x._orig_mod,)),
    **dict.fromkeys(
        rebuilding.RESULT_NAMES, lambda x: (rebuilding.NAMED_RESULTS[rebuilding.RESULT_NAMES[type(x)]], (tuple(x), {}))
    ),
}


class Pickled(NamedTuple):
    data: bytes
    storages: list[SavedStorage]


def location_tag(x: Tensor) -> str:
    """The device that a file names. PyTorch could restore nothing to OpenCL."""
    return str(x.device) if x.device.type == "cuda" else "cpu"


class _Pickler(pickle._Pickler):
    """Writes PyTorch's names. It builds on the pickler in Python: the one in C imports each module that it names."""

    write: Callable[[bytes], Any]
    proto: int

    def __init__(self, file: io.BytesIO, protocol: int, id_suffix: tuple[Any, ...]) -> None:
        super().__init__(file, protocol)
        self.storages: dict[Storage, SavedStorage] = {}
        self._tables: Tables = {}
        self._id_suffix = id_suffix

    def persistent_id(self, x: Any) -> Any:
        if isinstance(x, UntypedStorage):
            x = self._storage(flat_storage(x._whole(), getattr(x, "dtype", dtypes.uint8)))
        if type(x) is not SavedStorage:
            return None
        return "storage", STORAGE_TYPES[x.dtype], x.key, location_tag(x.tensor), x.length, *self._id_suffix

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            is_usual = type(x).__reduce_ex__ in (Tensor.__reduce_ex__, Parameter.__reduce_ex__)
            return self._tensor(x) if is_usual else NotImplemented
        if name := names.name_of(x):
            return name[1]
        if type(x) in _REDUCERS:
            return _REDUCERS[type(x)](x)
        if isinstance(x, Generator):
            return Generator, (x.device,), (x.initial_seed(), None, x.get_state())
        if isinstance(x, objects.EXPORTED) and len(reduction := x.__reduce_ex__(self.proto)) > 2:
            return *reduction[:2], objects.exported(x, reduction[2], self._tables), *reduction[3:]
        return NotImplemented

    def save_global(self, x: Any, name: str | None = None) -> None:
        if (known := names.name_of(x)) is None:
            return super().save_global(x, name)  # type: ignore[misc]
        self.write(pickle.GLOBAL + "\n".join([*known, ""]).encode())
        return self.memoize(x)  # type: ignore[attr-defined]

    def _tensor(self, x: Tensor) -> Reduction:
        """How to rebuild a tensor. As in PyTorch, a subclass of `Parameter` becomes a plain one, which loads safely."""
        if is_lazy(x):
            return type(x), (x._wants_gradient,)
        plain, state, requires_grad = alias(x).resolve_neg(), _state_of(x), x._edge() is not None
        if issubclass(type(x), Parameter):
            if not state:
                return rebuilding._rebuild_parameter, (plain, requires_grad, OrderedDict())
            return rebuilding._rebuild_parameter_with_state, (plain, requires_grad, OrderedDict(), state)
        plain, flags = (plain.conj(), [{"conj": True}]) if plain.is_conj() else (plain, [])
        window = Window.of(plain)
        reduction: Reduction
        if plain.is_meta:
            reduction = rebuilding._rebuild_meta_tensor_no_storage, (plain.dtype, *window[1:], requires_grad)
        else:
            arguments = self._storage(plain), *window, requires_grad, OrderedDict(), *flags
            reduction = rebuilding._rebuild_tensor_v2, arguments
        if type(x) is Tensor and not state:
            return reduction
        return rebuilding._rebuild_from_type_v2, (reduction[0], type(x), reduction[1], state)

    def _storage(self, x: Tensor) -> SavedStorage:
        if (storage := root_storage(x)) not in self.storages:
            self.storages[storage] = SavedStorage(x, str(len(self.storages)))
        if (saved := self.storages[storage]).dtype is not x.dtype:
            raise RuntimeError(f"save: cannot save one storage as both {saved.dtype} and {x.dtype}. Clone one view")
        return saved


def _state_of(x: Tensor) -> Any:
    """A tensor's attributes, with those in slots, or what its class gives in their place."""
    return _without_own_state(x.__getstate__())


def _without_own_state(state: Any) -> Any:
    if type(state) is tuple and len(state) == 2:
        return _without_own_state(state[0]), state[1]
    return {name: x for name, x in state.copy().items() if name not in OWN_STATE} if type(state) is dict else state


def pickled(obj: Any, pickle_module: Any, protocol: int, id_suffix: tuple[Any, ...] = ()) -> Pickled:
    """The pickle, and its storages with their values computed. The suffix ends each storage's persistent id."""
    kind: Any = _Pickler
    if pickle_module not in (None, pickle):
        if not issubclass(pickle_module.Pickler, pickle._Pickler):
            raise NotImplementedError(f"save: {pickle_module.__name__} is not supported as pickle_module, but dill is")
        kind = type("Pickler", (_Pickler, pickle_module.Pickler), {})
    pickler = kind(stream := io.BytesIO(), protocol, id_suffix)
    pickler.dump(obj)
    recorder.flush([storage.value for storage in pickler.storages if storage.shared is None])
    return Pickled(stream.getvalue(), list(pickler.storages.values()))
