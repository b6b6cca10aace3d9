"""PyTorch's fast path for Transformer inference, as far as it changes results.

It is taken in evaluation mode when no gradient is wanted. Padded positions then come out as zeros, any nonzero entry
of a mask forbids attention, a query with no key gives NaN, and only the weights of a layer's parts are used.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lazygrad import backends
from lazygrad.core import autocast
from lazygrad.core.base import mode
from lazygrad.graph import dtypes
from lazygrad.ops.creation import arange
from lazygrad.overrides import has_torch_function
from lazygrad.tensors.tensor import Tensor


def suits(attention: Any) -> bool:
    """Whether an attention layer has the settings that the fast path needs."""
    is_joined = getattr(attention, "_qkv_same_embed_dim", False) and attention.in_proj_bias is not None
    return is_joined and attention.batch_first and not attention.num_heads % 2


def is_open(x: Tensor, weights: Iterable[Tensor | None]) -> bool:
    """Whether the fast path applies to this input and these weights, in the current grad and autocast modes."""
    if (
        x.ndim != 3
        or not backends.mha.get_fastpath_enabled()
        or (not x.is_cpu and autocast.state.dtypes.keys() - {"cpu"})
    ):
        return False
    tensors = [x, *(w for w in weights if w is not None)]
    return not (mode.grad and any(w.requires_grad for w in tensors)) and not has_torch_function(tensors)


def as_bool(mask: Any) -> Any:
    return mask.to(dtypes.bool) if mask is not None and mask.dtype.is_floating_point else mask


def dropped_places(padding: Tensor, is_checked: bool) -> tuple[Tensor, Tensor]:
    """The padding that attention sees, and the places that an encoder leaves out.

    With the check, none is left out unless all padding comes last. Without it, all padding is taken to come last.
    """
    padding = as_bool(padding)
    last = arange(padding.shape[-1], device=padding.device) >= (~padding).sum(-1, keepdim=True)
    return (padding, padding & (padding == last).all()) if is_checked else (last, last)
