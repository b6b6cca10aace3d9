"""What a file may make without the program's consent, and a constructor for each that checks its arguments."""

from __future__ import annotations

import _codecs
import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from lazygrad.core.device import device
from lazygrad.engine.record.spec import Size
from lazygrad.graph.dtypes import DType
from lazygrad.nn.parameter import Parameter
from lazygrad.ops.creation.legacy import TensorType
from lazygrad.serialization import names, rebuilding
from lazygrad.serialization.storages import StorageType
from lazygrad.serialization.unpickling import any_device
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.version import TorchVersion

_NEW_ARRAY, _NEW_SCALAR = np.empty(0).__reduce__()[0], np.float32().__reduce__()[0]


def _taking(kind: Callable[..., Any], *accepted: type, item: Any = object) -> Callable[..., Any]:
    """A constructor that checks its arguments' types. `bytearray(10**12)` would make what the file does not hold."""

    def make(*arguments: Any) -> Any:
        for x in arguments:
            items = x if isinstance(x, tuple | list) else ()
            if type(x) not in accepted or not all(isinstance(part, item) for part in items):
                raise ValueError(f"it makes a {kind.__name__} of a {type(x).__name__}")
        return kind(*arguments)

    return make


def _encode(text: Any, encoding: Any) -> bytes:
    """Rebuild bytes, which protocol 2 writes as Latin-1 text."""
    if type(text) is not str or encoding not in ("latin1", "latin-1"):
        raise ValueError("it encodes something other than the text of bytes")
    return text.encode("latin-1")


def _bytearray(data: Any = b"", encoding: Any = None) -> bytearray:
    return _taking(bytearray, bytes)(data if encoding is None else _encode(data, encoding))


def _numpy_type(code: Any, *flags: Any) -> np.dtype[Any]:
    if type(code) is not str or not re.fullmatch("[biuf][1248]", code):
        raise ValueError(
            f"it holds NumPy data of the type {code!r}, which is not a plain number. "
            "If you trust the file, pass weights_only=False"
        )
    return np.dtype(code, False, True)


def _numpy_data(dtype: Any, shape: Any, data: Any) -> bytes:
    data = data.encode("latin-1") if type(data) is str else data
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf" and type(data) is bytes
    if not (is_plain and type(shape) is tuple and len(shape) <= 64 and all(type(n) is int for n in shape)):
        raise ValueError("it holds NumPy data that are not plain numbers")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("a NumPy array does not have the bytes that its shape needs")
    return data


def set_numpy_state(owner: Any, state: Any) -> None:
    """Fill in a dtype or an array. NumPy's `__setstate__` checks nothing, so it gets only checked values."""
    if isinstance(owner, np.dtype):
        _numpy_type(owner.str[1:])
        if type(state) is not tuple or state[1] not in ("<", ">", "|"):
            raise ValueError("a NumPy type has no byte order")
        order = state[1] if owner.itemsize > 1 else "|"
        owner.__setstate__((3, order, None, None, None, -1, -1, 0))  # type: ignore[attr-defined]
    else:
        _, shape, dtype, is_fortran, data = _taking(tuple, tuple)(state)
        if owner.size:
            raise ValueError("it fills a NumPy array twice")
        owner.__setstate__((1, shape, dtype, is_fortran is True, _numpy_data(dtype, shape, data)))


_SEQUENCES = (tuple, list, Size)
_CONSTRUCTORS: dict[Any, Callable[..., Any]] = {
    OrderedDict: _taking(OrderedDict, *_SEQUENCES, dict, item=tuple | list),
    Counter: _taking(Counter, *_SEQUENCES, dict),
    set: _taking(set, *_SEQUENCES),
    frozenset: _taking(frozenset, *_SEQUENCES),
    bytes: _taking(bytes),
    bytearray: _bytearray,
    complex: _taking(complex, float, int),
    _codecs.encode: _encode,
    Size: _taking(Size, *_SEQUENCES, item=int),
    device: _taking(any_device, str, int),
    TorchVersion: _taking(TorchVersion, str),
    Tensor: _taking(Tensor),
    Parameter: _taking(Parameter, Tensor, bool),
    np.dtype: _numpy_type,
    _NEW_ARRAY: lambda *arguments: np.empty(0, np.int8),
    _NEW_SCALAR: lambda dtype, data: np.frombuffer(_numpy_data(dtype, (), data), dtype)[0],
    **{function: function for function in rebuilding.FUNCTIONS.values()},
}
_BY_ID = {id(x): make for x, make in _CONSTRUCTORS.items()}

_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    **{f"builtins.{kind.__name__}": kind for kind in (set, frozenset, bytes, bytearray, complex)},
    "_codecs.encode": _codecs.encode,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    **{f"numpy.{core}.multiarray._reconstruct": _NEW_ARRAY for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _NEW_SCALAR for core in ("core", "_core")},
}


def find(module: str, name: str) -> Any:
    """The object of that name, or None if a file may not use it unasked."""
    found = names.find(module, name)
    if id(found) in _BY_ID or isinstance(found, DType | StorageType | TensorType):
        return found
    return _GLOBALS.get(f"{module}.{name}")


def constructor(x: Any) -> Callable[..., Any] | None:
    """What to call in place of `x`, or None if a file may not call it unasked."""
    return _taking(x) if isinstance(x, TensorType) else _BY_ID.get(id(x))
