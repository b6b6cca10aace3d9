"""`torch.save` and `torch.load` for programs that store whole models, or other objects that only a pickle can hold.

The file is an ordinary one of lazygrad's, with the pickle beside the tensors. `lazygrad.load` never unpickles it.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

from lazygrad import serialization
from lazygrad.serialization.files import File, UnreadableFileError
from lazygrad.serialization.tree import Encoder
from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.storage import _attributes, make_subclass
from lazygrad.tensors.tensor import Tensor

_KEY = "lazygrad.pickle"


class _Pickler(pickle.Pickler):
    """It leaves the values out, so that `map_location` applies to them and tied weights stay tied."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def reducer_override(self, x: Any) -> Any:
        if not isinstance(x, TensorBase):
            return NotImplemented
        self.tensors.append(x.detach())  # type: ignore[attr-defined]
        return make_subclass, (type(x), _Place(len(self.tensors) - 1), x._requires_grad), _attributes(x) or None

    def persistent_id(self, x: Any) -> int | None:
        return int(x) if isinstance(x, _Place) else None


class _Place(int):
    """In the list of tensors."""


def save(obj: Any, f: File, *args: Any, **kwargs: Any) -> None:
    try:
        Encoder().encode(obj)
    except (TypeError, RecursionError):
        pickler = _Pickler(stream := io.BytesIO())
        pickler.dump(obj)
        obj = {_KEY: np.frombuffer(stream.getvalue(), np.uint8), "tensors": pickler.tensors}
    serialization.save(obj, f, *args, **kwargs)


def load(f: File, *args: Any, weights_only: bool | None = None, **kwargs: Any) -> Any:
    """As in PyTorch, only `weights_only=False` lets a file run code."""
    loaded = serialization.load(f, *args, **kwargs)
    if not (isinstance(loaded, dict) and _KEY in loaded):
        return loaded
    if weights_only is not False:
        raise UnreadableFileError(
            f"Cannot load {getattr(f, 'name', f)}: it holds pickled objects, which can run code. "
            "If you trust the file, pass weights_only=False."
        )

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(loaded["tensors"].__getitem__)

    return Unpickler(io.BytesIO(loaded[_KEY].tobytes())).load()
