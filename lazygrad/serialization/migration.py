"""Finds the objects that release 0.1.0 pickled under the names of its private modules."""

from __future__ import annotations

import pickle
from typing import Any

import lazygrad
from lazygrad.core.gradients.hooks import RemovableHandle
from lazygrad.core.sharing.dlpack import to_dlpack
from lazygrad.ops.creation.legacy import TensorType
from lazygrad.ops.neural.dropouts import dropout_with_train
from lazygrad.ops.shapes.broadcasting import expand
from lazygrad.serialization.modules import HookOfFormat1, without_module

_MOVED = ("lazygrad.tensors.", "lazygrad.engine.signature", "lazygrad.execution", "lazygrad.nn.heads")
_STILL_THERE = ("lazygrad.tensors.storage", "lazygrad.tensors.tensor")
_WITHOUT_PUBLIC_NAME = {x.__name__: x for x in (RemovableHandle, TensorType, dropout_with_train, expand, to_dlpack)}
_REPLACED = {
    ("lazygrad.nn.modules.hooks", "_Hook"): HookOfFormat1,
    ("lazygrad.nn.modules.state_dict", "_without_module"): without_module,
}


def moved(module: str, name: str) -> Any:
    """The object, or None if its name still holds. It is looked up by its public name, which no release moves."""
    if (module, name) in _REPLACED:
        return _REPLACED[module, name]
    if not module.startswith(_MOVED) or module in _STILL_THERE:
        return None
    if name in _WITHOUT_PUBLIC_NAME:
        return _WITHOUT_PUBLIC_NAME[name]
    namespaces = [lazygrad, lazygrad.nn.functional, lazygrad.linalg, lazygrad.special, lazygrad.autograd]
    if ".neural." in module:
        namespaces.insert(0, lazygrad.nn.functional)
    elif ".ops.matrices." in module and not module.endswith(".older"):
        namespaces.insert(0, lazygrad.linalg)
    return next((getattr(x, name) for x in namespaces if hasattr(x, name)), None)


class Unpickler(pickle.Unpickler):
    """Opens what `pickle.dump` wrote under release 0.1.0."""

    def find_class(self, module: str, name: str) -> Any:
        return moved(module, name) or super().find_class(module, name)
