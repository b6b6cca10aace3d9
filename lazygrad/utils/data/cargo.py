"""Gives a worker its objects with their tensors on the CPU, since it cannot use the parent's GPU."""

from __future__ import annotations

import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from lazygrad.core.aliasing.views import alias, share
from lazygrad.engine.recorder import META
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import reachable
from lazygrad.utils.data.dataset import Dataset

_OWN_HOLDERS = ("lazygrad.nn.", "lazygrad.distributions.", "lazygrad.utils.data.")


def samples_in(dataset: Any) -> Iterator[Tensor]:
    """The tensors among a dataset's attributes, and in the containers and datasets there."""

    def parts(x: Any) -> Iterable[Any]:
        if type(x) in (dict, list, tuple):
            return x.values() if type(x) is dict else x
        return getattr(x, "__dict__", {}).values() if x is dataset or isinstance(x, Dataset) else ()

    return _tensors(dataset, parts)


def reachable_from(root: Any) -> Iterator[Tensor]:
    """The tensors that an object's code may use: through attributes, items, closures and the globals that it names."""
    return _tensors(root, _referents)


def _tensors(root: Any, parts: Callable[[Any], Iterable[Any]]) -> Iterator[Tensor]:
    """Objects that the collector does not track, such as strings and arrays, hold no tensor and are skipped."""
    found = reachable(root, lambda x: () if issubclass(type(x), Tensor) else filter(gc.is_tracked, parts(x)))
    yield from (x for x in found if issubclass(type(x), Tensor))


def _referents(x: Any) -> Iterable[Any]:
    kind = type(x)
    if kind is FunctionType:
        named = [] if _is_library(x) else [x.__globals__.get(name) for name in _names(x.__code__)]
        return x.__closure__, x.__defaults__, x.__kwdefaults__, *named
    if issubclass(kind, type):
        return () if _is_library(x) else (*vars(x).values(), *x.__bases__)
    module = str(kind.__module__)
    is_internal = module.startswith("lazygrad.") and not module.startswith(_OWN_HOLDERS)
    return () if is_internal or issubclass(kind, ModuleType) else gc.get_referents(x)


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if type(x) is CodeType for name in _names(x))]


def _is_library(x: Any) -> bool:
    package = str(x.__module__).partition(".")[0]
    return package in ("lazygrad", "numpy") or package in sys.stdlib_module_names


class _Copied(NamedTuple):
    tensor: Tensor
    on_gpu: Tensor  # keeps the value alive, because a forked worker must not free it
    on_cpu: Tensor


class Cargo:
    """Objects, and a copy on the CPU of each of the given tensors that is on a GPU."""

    def __init__(self, objects: Any, tensors: Iterable[Tensor] = ()) -> None:
        self._objects = objects
        on_gpu = (x for x in tensors if x._spec.device not in ("cpu", META))
        self._copies = {id(x): _Copied(x, value := alias(x), value.cpu().realize()) for x in on_gpu}

    def unload(self) -> Any:
        """The objects, for use in a worker. A forked worker has the parent's tensors, and points them at the copies."""
        for copied in self._copies.values():
            share(copied.tensor, copied.on_cpu)
            copied.tensor._result_of = None
        return self._objects

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the objects for a spawned worker, with each copy in place of its tensor."""
        pickler = _Replacing(file := io.BytesIO())
        pickler.copies = {identity: copied.on_cpu for identity, copied in self._copies.items()}
        pickler.dump(self._objects)
        return _unpickled, (file.getvalue(),)


class _Replacing(ForkingPickler):
    copies: dict[int, Tensor]

    def reducer_override(self, x: Any) -> Any:
        return (_same, (self.copies[id(x)],)) if id(x) in self.copies else NotImplemented


def _same(x: Tensor) -> Tensor:
    return x


def _unpickled(pickled: bytes) -> Cargo:
    return Cargo(pickle.loads(pickled))
