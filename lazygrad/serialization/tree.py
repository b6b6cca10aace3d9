"""Nested state as JSON beside a flat table of arrays.

None, numbers and strings stand for themselves. Anything else is a list: the name of its kind, then its parts.
Tensors and ordered dicts are numbered as they are met, and a table gives the attributes for each number.
An array is named after its path, so a saved `state_dict` is an ordinary safetensors file to other tools.
"""

from __future__ import annotations

import base64
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lazygrad.core.device import device
from lazygrad.engine.record.spec import Size
from lazygrad.graph import dtypes
from lazygrad.nn.parameter import Parameter
from lazygrad.serialization.rebuilding import with_attributes
from lazygrad.tensors.attributes import attributes_of
from lazygrad.tensors.storage import make_subclass
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.version import TorchVersion

DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_COLLECTIONS: dict[str, Any] = {"Size": Size, "list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter, "dict": dict}


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Tensor | np.ndarray] = {}
        self.attributes: dict[int, Any] = {}
        self._names: dict[Hashable, str] = {}
        self._numbers = itertools.count()

    def encode(self, x: Any, path: str = "") -> Any:
        if type(x) in (Tensor, Parameter):
            name = self._names.get((x._storage, x._chain)) or self._add(x, path)
            self._names[x._storage, x._chain] = name
            self._note(attributes_of(x), path)
            return ["parameter" if type(x) is Parameter else "tensor", name, str(x.device), x.requires_grad]
        if (type(x) is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biuf" and x.dtype.itemsize <= 8:
            return ["array" if isinstance(x, np.ndarray) else "scalar", self._add(np.asarray(x, order="C"), path)]
        if x is None or type(x) in (bool, int, float, str, TorchVersion):
            return x
        if type(x) in _COLLECTIONS.values():
            return [type(x).__name__, *(self.encode(item, _inside(path, i)) for i, item in enumerate(x))]
        if type(x) not in _MAPPINGS.values():
            return _encode_name(x, path)
        node = [type(x).__name__, *([self.encode(k, path), self.encode(v, _inside(path, k))] for k, v in x.items())]
        if type(x) is OrderedDict:
            self._note(vars(x), path)
        return node

    def _note(self, attributes: dict[str, Any], path: str) -> None:
        number = next(self._numbers)
        if attributes:
            self.attributes[number] = self.encode(attributes, path)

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
    raise TypeError(
        f"save: a safetensors file cannot hold the {type(x).__name__}{path and f' at {path!r}'}. "
        "Save tensors and plain data, such as a state_dict(), or choose a name that does not end in .safetensors."
    )


def decode(
    tree: Any, attributes: dict[str, Any], read: Callable[[str], np.ndarray], get: Callable[[str, str], Tensor]
) -> Any:
    """Rebuild the state. `read` gives the array of a name, and `get` the tensor of a name and a device."""

    def noted() -> dict[str, Any]:
        return visit(attributes.get(str(next(numbers)), ["dict"]))

    def tensor(name: str, location: str, requires_grad: bool, kind: Any = Tensor) -> Tensor:
        return with_attributes(make_subclass(kind, get(name, location), requires_grad), noted())

    def array(name: str) -> np.ndarray:
        if name in seen:  # only tensors are shared, and a copy for each mention could fill any memory
            raise ValueError(f"it names the array {name!r} twice")
        seen.add(name)
        return read(name)

    seen: set[str] = set()
    numbers = itertools.count()
    leaves: dict[str, Callable[..., Any]] = {
        "tensor": tensor,
        "parameter": lambda name, location, requires_grad: tensor(name, location, requires_grad, Parameter),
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
            mapping = _MAPPINGS[kind]({visit(key): visit(value) for key, value in parts})
            if kind == "OrderedDict":
                vars(mapping).update(noted())
            return mapping
        if kind not in leaves:
            raise ValueError(f"it holds an item of the unknown kind {kind!r}")
        return leaves[kind](*parts)

    return visit(tree)
