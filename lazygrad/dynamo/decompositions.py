"""The ATen operations that PyTorch is asked to rewrite as simpler ones, since they have no lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from lazygrad.dynamo.lowerings import lowering_of

aten = torch.ops.aten

# Beside those of PyTorch's core set. Once a normalization is in pieces, the backward pass can recompute the cheap ones.
_MORE = """
    _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training batch_norm_backward native_batch_norm
    native_batch_norm_backward native_group_norm native_layer_norm elu
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions([getattr(aten, name) for name in _MORE.split()])}
    return {op: rule for op, rule in table.items() if lowering_of(op) is None}
