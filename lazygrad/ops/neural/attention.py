"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from lazygrad.core import autocast
from lazygrad.core.base import Storage, Tensor, TensorBase
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, constant, where
from lazygrad.ops.neural.common import check_same_dtype, floating
from lazygrad.ops.neural.dropouts import check_probability, dropped
from lazygrad.ops.random.defaults import next_key


def _for_each_query_head(x: Value, q: Value) -> Value:
    """Repeat each head of the keys or values for its group of query heads."""
    if min(x.ndim, q.ndim) < 3 or x.shape[-3] == 0 or q.shape[-3] % x.shape[-3]:
        raise RuntimeError(f"the heads of shape {x.shape} do not divide those of the query, of shape {q.shape}")
    axis, heads = x.ndim - 3, x.shape[-3]
    repeated = build.unsqueeze(x, axis + 1).broadcast_to(build.replaced(x.shape, axis, heads, q.shape[-3] // heads))
    return build.reshape(repeated, build.replaced(x.shape, axis, q.shape[-3]))


def _aligned(q: Value, k: Value, v: Value, grouped: bool) -> list[Value]:
    """The operands, with the same batch axes."""
    check_same_dtype(query=q, key=k, value=v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise RuntimeError(f"a query of shape {q.shape}, a key of {k.shape} and a value of {v.shape} do not fit")
    if grouped:
        k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    if 0 in (q.shape[-2], *v.shape):  # PyTorch then gives zeros in the query's batch
        k, v = (build.reduce(x.wide(), Op.ADD, range(x.ndim - 2)).to(x.dtype) if x.ndim > 2 else x for x in (k, v))
    batch = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return [x.broadcast_to(batch + x.shape[-2:]) for x in (q, k, v)]


def _masked(logits: Value, mask: Value, dtype: dtypes.DType) -> Value:
    if mask.dtype is dtypes.bool:
        return where(mask.broadcast_to(logits.shape), logits, -math.inf)
    if mask.dtype not in (dtypes.float32, dtype):
        raise RuntimeError(f"attn_mask must be bool, float32 or the query's {dtype.name}, not {mask.dtype.name}")
    return logits + mask.to(logits.dtype).broadcast_to(logits.shape)


@allowing_writes
@composite
def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    scale: Value | None,
    key: Value | None,
    p: Value | None,
    *,
    causal: bool,
    grouped: bool,
) -> tuple[Value, ...]:
    q, k, v = _aligned(q, k, v, grouped)
    logits = heavy.scores(q, k) * constant(max(q.shape[-1], 1) ** -0.5 if scale is None else scale, floating(q).dtype)
    shape, last = logits.shape, logits.ndim - 1
    if mask is not None:
        logits = _masked(logits, mask, q.dtype)
    if causal:
        logits = where(build.positions(shape, last - 1) < build.positions(shape, last), -math.inf, logits)
    factor = None if key is None or p is None else dropped(build.full(shape, 1, logits.dtype), shape, key, p)
    return heavy.attention(logits, v, factor, zero_if_blind=True)


def _check_types(query: object, key: object, value: object, mask: object, is_causal: object, scale: object) -> None:
    for name, x in (("query", query), ("key", key), ("value", value), ("attn_mask", query if mask is None else mask)):
        if not isinstance(x, TensorBase):
            raise TypeError(f"attention: {name} must be a tensor, not {type(x).__name__}")
    if not isinstance(is_causal, bool):
        raise TypeError(f"attention: is_causal must be a bool, not {type(is_causal).__name__}")
    if isinstance(scale, TensorBase) and scale.ndim:
        raise TypeError(f"attention: scale must be a number, not a tensor of shape {tuple(scale.shape)}")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _check_types(query, key, value, attn_mask, is_causal, scale)
    check_probability(dropout_p, RuntimeError)
    draw: tuple[Any, Any] = None, None
    if dropout_p:
        draw = next_key(None, query._spec.device, dropout_p == 1 or 0 in query.shape or 0 in key.shape), dropout_p
    operands = autocast.narrowed(query, key, value, attn_mask)
    output = _attention(*operands, scale, *draw, causal=is_causal, grouped=enable_gqa)[0]
    # The gradient saves the output. With a storage of its own, the program may still write to it.
    saved, output._storage = output._storage, Storage(output._storage.value)
    output._storage.strides = saved.strides
    return output
