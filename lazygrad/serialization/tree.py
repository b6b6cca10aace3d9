"""Nested state as JSON beside a flat table of arrays.

None, numbers and strings stand for themselves. Anything else is a list: the name of its kind, then its parts.
An array is named after its path, so a saved `state_dict` is an ordinary safetensors file to other tools.
"""

from __future__ import annotations

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lazygrad.engine.signature import Size
from lazygrad.graph import dtypes
from lazygrad.nn.parameter import Parameter
from lazygrad.serialization.placement import Placement
from lazygrad.tensors.device import device
from lazygrad.tensors.tensor import Tensor

DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
# A subclass stands before its base, and one that is not listed is saved as its base.
_COLLECTIONS: dict[str, Any] = {"Size": Size, "list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter, "dict": dict}


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Tensor | np.ndarray] = {}
        self._names: dict[Hashable, str] = {}

    def encode(self, x: Any, path: str = "") -> Any:
        if isinstance(x, Tensor):
            name = self._names.get((x._cell, x._chain)) or self._add(x, path)
            self._names[x._cell, x._chain] = name
            return ["parameter" if isinstance(x, Parameter) else "tensor", name, str(x.device), x.requires_grad]
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" and x.dtype.itemsize <= 8:
            return ["array" if isinstance(x, np.ndarray) else "scalar", self._add(np.asarray(x, order="C"), path)]
        if x is None or isinstance(x, int | float | str):
            return x
        for kind, container in _COLLECTIONS.items():
            if isinstance(x, container):
                return [kind, *(self.encode(item, _inside(path, i)) for i, item in enumerate(x))]
        for kind, container in _MAPPINGS.items():
            if isinstance(x, container):
                return [kind, *([self.encode(k, path), self.encode(v, _inside(path, k))] for k, v in x.items())]
        return _encode_name(x, path)

    def _add(self, array: Tensor | np.ndarray, path: str) -> str:
        name = path.encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += f"#{len(self.arrays)}"
        self.arrays[name] = array
        return name


def _inside(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _encode_name(x: Any, path: str) -> list[str]:
    if isinstance(x, dtypes.DType):
        return ["dtype", x.name]
    if isinstance(x, device):
        return ["device", str(x)]
    if isinstance(x, bytes):
        return ["bytes", base64.b64encode(x).decode()]
    advice = "Save its state_dict() instead." if hasattr(x, "state_dict") else "Files hold data, and never code."
    raise TypeError(f"save: cannot store a {type(x).__name__}{path and f' at {path!r}'}. {advice}")


def decode(tree: Any, read: Callable[[str], np.ndarray], placement: Placement) -> Any:
    def tensor(name: str, location: str, requires_grad: bool) -> Tensor:
        return placement.shared(name, lambda: read(name), location).requires_grad_(requires_grad)

    def array(name: str) -> np.ndarray:
        if name in seen:  # only tensors are shared, and a copy for each mention could fill any memory
            raise ValueError(f"it names the array {name!r} twice")
        seen.add(name)
        return read(name)

    seen: set[str] = set()
    leaves: dict[str, Callable[..., Any]] = {
        "tensor": tensor,
        "parameter": lambda name, location, requires_grad: Parameter(tensor(name, location, False), requires_grad),
        "array": array,
        "scalar": lambda name: array(name)[()],
        "dtype": DTYPES.__getitem__,
        "device": device,
        "bytes": base64.b64decode,
    }

    def visit(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(visit, parts))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({visit(key): visit(value) for key, value in parts})
        if kind not in leaves:
            raise ValueError(f"it holds an item of the unknown kind {kind!r}")
        return leaves[kind](*parts)

    return visit(tree)
