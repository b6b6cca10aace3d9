"""Embeddings that are summed, averaged or compared in groups."""

from __future__ import annotations

from lazygrad.core import deferred_checks
from lazygrad.core.base import Tensor
from lazygrad.ops.creation import arange
from lazygrad.ops.neural.dense import embedding
from lazygrad.ops.neural.padding import pad
from lazygrad.ops.reductions import searchsorted

__all__ = ["embedding_bag"]


def _bags(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag of each index, and the number of bags. An index that is in none has that number."""
    places = arange(input.numel(), device=input.device)
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), len(input)
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        raise ValueError(f"embedding_bag: the input must be 2D, or 1D with 1D offsets, but is {tuple(input.shape)}")
    message = "embedding_bag: offsets must rise from 0 to at most the input's length"
    start = deferred_checks.check_range(offsets[:1], 0, 1, message, RuntimeError)
    order = deferred_checks.check(offsets.diff(append=offsets.new_full([1], len(input))) >= 0, message)
    offsets = deferred_checks.depend(offsets, start, order)
    return searchsorted(offsets, places, right=True) - 1, len(offsets) - include_last_offset


def _by_bag(rows: Tensor, index: Tensor, count: int, how: str, empty: int = 0) -> Tensor:
    """Reduce the rows of each bag to one. An extra last row collects those that are in no bag."""
    return rows.new_full((count + 1, rows.shape[1]), empty).scatter_reduce(0, index, rows, how, include_self=False)


def _first_maxima(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """Each bag's maxima. The first of tied elements gets the whole gradient, which a scatter would share out."""
    values, none = rows.detach(), len(rows)
    wins = (values == _by_bag(values, index, count, "amax").gather(0, index)) | values.isnan()
    places = arange(none, device=rows.device).unsqueeze(1).where(wins, none)
    return pad(rows, (0, 0, 0, 1)).gather(0, _by_bag(places, index, count, "amin", none))


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if scale_grad_by_freq:
        raise NotImplementedError("embedding_bag: scale_grad_by_freq=True is not supported")
    if sparse and mode == "max":
        raise ValueError("embedding_bag: mode='max' does not take sparse=True")
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag: mode must be 'sum', 'mean' or 'max', not {mode!r}")
    bag, count = _bags(input, offsets, include_last_offset)
    rows = embedding(input.flatten(), weight, padding_idx, max_norm, norm_type, sparse=sparse)
    if per_sample_weights is not None:
        if per_sample_weights.shape != input.shape:
            raise ValueError(f"embedding_bag: per_sample_weights must have the input's shape {tuple(input.shape)}")
        if mode != "sum":
            raise NotImplementedError(f"embedding_bag: per_sample_weights is not supported with mode={mode!r}")
        rows = rows * per_sample_weights.reshape(-1, 1)
    if padding_idx is not None:
        bag = bag.masked_fill(input.flatten() == padding_idx % len(weight), count)
    index = bag.unsqueeze(1).expand_as(rows)
    bags = _first_maxima(rows, index, count) if mode == "max" else _by_bag(rows, index, count, mode)
    return bags[:count].clone()
