"""Helpers for the tensors that describe a distribution. Under `lazygrad run` they are `torch.distributions.utils`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lazygrad.autograd import enable_grad
from lazygrad.core.typeinfo import finfo
from lazygrad.graph.dtypes import Defaults
from lazygrad.ops.creation import as_tensor
from lazygrad.ops.random import rand
from lazygrad.ops.shapes import broadcast_tensors
from lazygrad.tensors.tensor import Tensor

T = TypeVar("T")


class lazy_property(functools.cached_property[T]):
    """A cached property that always records gradients, since only its first use may be under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], T]) -> None:
        super().__init__(enable_grad()(wrapped))


def broadcast_all(*values: Tensor | float) -> Sequence[Tensor]:
    """Numbers take the dtype and the device of the first tensor."""
    like = next(((x.dtype, x.device) for x in values if isinstance(x, Tensor)), (Defaults.floating, None))
    return broadcast_tensors(*(x if isinstance(x, Tensor) else as_tensor(x, *like) for x in values))


def probs_or_logits(probs: Tensor | float | None, logits: Tensor | float | None, *beside: Tensor) -> Tensor:
    """Whichever of the two is given, as a tensor. A number takes the dtype and the device of a tensor in `beside`."""
    given = [x for x in (probs, logits) if x is not None]
    if len(given) != 1:
        raise ValueError("Either `probs` or `logits` must be specified, but not both.")
    return given[0] if isinstance(given[0], Tensor) and not beside else broadcast_all(*given, *beside)[0]


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities clamped away from 0 and 1, so that their logits are finite."""
    eps = finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    return clamp_probs(probs).logit() if is_binary else clamp_probs(probs).log()


def open_uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Uniform numbers in the open interval from 0 to 1."""
    return rand(shape, dtype=like.dtype, device=like.device).clamp_min(finfo(like.dtype).eps / 4)


def sum_rightmost(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x
