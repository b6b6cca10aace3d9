"""lazygrad's own files: safetensors, with the format's version and the nesting in the metadata."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import safetensors

from lazygrad.engine import recorder
from lazygrad.serialization import tree
from lazygrad.serialization.placement import Placement
from lazygrad.tensors.device import device_name
from lazygrad.tensors.faults import read
from lazygrad.tensors.tensor import Tensor

FORMAT = 1
_VERSION, _TREE, _HOME = "lazygrad.format", "lazygrad.tree", "lazygrad.default_device"
_TENSOR_TYPES = ("BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64")


def flatten(state: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a file."""
    encoder = tree.Encoder()
    try:
        nesting = json.dumps(encoder.encode(state), separators=(",", ":"))
    except RecursionError:
        raise ValueError("save: the state contains itself, or is nested too deeply") from None
    recorder.flush(x._value() for x in encoder.arrays.values() if isinstance(x, Tensor))
    arrays = {name: read(x) if isinstance(x, Tensor) else x for name, x in encoder.arrays.items()}
    return arrays, {"format": "pt", _VERSION: str(FORMAT), _TREE: nesting, _HOME: device_name()}


def load(path: str, placement: Placement) -> Any:
    """A file with no version is plain safetensors, and gives a dict of its tensors."""
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        if _VERSION not in metadata:
            return {name: placement.place(_plain(file, name), placement.home) for name in file.keys()}  # noqa: SIM118
        if int(metadata[_VERSION]) > FORMAT:
            raise ValueError(f"it has format {metadata[_VERSION]}, and this lazygrad reads up to {FORMAT}. Upgrade it")
        placement.home = metadata[_HOME]
        return tree.decode(json.loads(metadata[_TREE]), file.get_tensor, placement)


def _plain(file: Any, name: str) -> np.ndarray:
    kind = file.get_slice(name).get_dtype()
    if kind not in _TENSOR_TYPES:
        raise ValueError(f"the tensor {name!r} has the dtype {kind}, which lazygrad does not have")
    return file.get_tensor(name)
