"""The loss of connectionist temporal classification, by its forward recursion."""

from __future__ import annotations

import math
from typing import Any

from lazygrad.core.autocast import widened
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check_range, depend
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import int64
from lazygrad.graph.value import Value, where
from lazygrad.nn.derived import reduced
from lazygrad.ops.creation import arange, as_tensor
from lazygrad.ops.neural.common import on_axis
from lazygrad.ops.neural.padding import pad
from lazygrad.ops.neural.reduction import chosen
from lazygrad.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor

_NEVER = -1e30  # stands for log(0), and is finite so that gradients are
_IMPOSSIBLE = -_NEVER / 2  # a greater loss means that every path has probability zero


def _labels(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The extended labels: a row for each sequence, with a blank before each label and at the end.

    Concatenated (1-D) targets cost a read of the longest length.
    """
    if targets.ndim == 1:
        places = (lengths.cumsum(0) - lengths)[:, None] + arange(int(lengths.max()), device=lengths.device)
        total, message = len(targets), "ctc_loss: target_lengths must add up"
        check = check_range(lengths.sum(), total, total + 1, message, RuntimeError)
        targets = depend(targets[places.clamp_max(total - 1)], check)
    check = check_range(lengths, 0, targets.shape[1] + 1, "ctc_loss: a target length is out of range", RuntimeError)
    lengths = depend(lengths, check)
    targets = targets.masked_fill(arange(targets.shape[1], device=lengths.device) >= lengths[:, None], blank)
    return pad(pad(targets[..., None], (1, 0), value=blank).flatten(1), (0, 1), value=blank)


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return pad(x, (by, 0), value=fill)[:, :-by]


@composite
def _finished(losses: Value, scores: Value, *, zero_infinity: bool) -> Value:
    """The losses, with infinity, or zero under `zero_infinity`, for a target that no path spells."""

    def gradient(g: Value, _: Value, losses: Value, scores: Value) -> list[Value]:
        # PyTorch's gradient assumes that the scores came from log_softmax, and so includes exp(scores).
        possible = on_axis(g, 1, 3) * m.exp(scores)
        by_score = where(on_axis(losses, 1, 3) > _IMPOSSIBLE, 0 if zero_infinity else math.nan, possible)
        return [where(losses > _IMPOSSIBLE, 0, g), by_score]

    shown = where(losses > _IMPOSSIBLE, 0 if zero_infinity else math.inf, losses)
    return build.with_gradient(shown, gradient, losses, scores)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    (scores,) = widened(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    frames, lengths = (as_tensor(x, int64, scores.device).reshape(-1) for x in (input_lengths, target_lengths))
    if not (len(frames) == len(lengths) == scores.shape[1] and 0 <= blank < scores.shape[2]):
        raise RuntimeError(f"ctc_loss: the lengths or blank={blank} do not fit shape {tuple(log_probs.shape)}")
    check = check_range(frames, 0, len(scores) + 1, "ctc_loss: an input length is out of range", RuntimeError)
    frames = depend(frames, check)
    labels = _labels(targets.to(scores.device, int64), lengths, blank)
    running = arange(len(scores), device=scores.device)[:, None, None] < frames[:, None]
    scores = scores.where(running, 0)
    emitted = scores.gather(2, labels.expand(len(scores), -1, -1)).clamp_min(_NEVER)
    places, may_skip = arange(labels.shape[1], device=scores.device), labels != _shifted(labels, 2, blank)
    paths = emitted.new_zeros(labels.shape).where(places == 0, _NEVER)
    for now, is_running in zip(emitted, running, strict=True):
        ways = [paths, _shifted(paths, 1, _NEVER), _shifted(paths, 2, _NEVER).where(may_skip, _NEVER)]
        paths = (stack(ways).logsumexp(0) + now).where(is_running, paths)
    ends = (places <= 2 * lengths[:, None]) & (places >= 2 * lengths[:, None] - 1)
    losses = _finished(-paths.where(ends, _NEVER).logsumexp(1), scores, zero_infinity=bool(zero_infinity))
    losses = losses / lengths.clamp_min(1) if reduction == "mean" else losses
    return reduced(losses if log_probs.ndim == 3 else losses[0], chosen(None, None, reduction))
