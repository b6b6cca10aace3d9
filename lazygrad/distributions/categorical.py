"""A choice among classes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check_range, depend, within
from lazygrad.core.overriding import redirection
from lazygrad.core.typeinfo import finfo
from lazygrad.distributions import constraints
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import lazy_property, logits_to_probs, probs_or_logits, probs_to_logits
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.ops.creation import arange
from lazygrad.ops.random.defaults import next_key
from lazygrad.ops.random.discrete import fastest
from lazygrad.ops.reductions.exponential import softmax_formula
from lazygrad.ops.shapes import broadcast_tensors
from lazygrad.tensors.tensor import Tensor


# Reinforcement learning makes a distribution for each action, so these three keep the usual path to a few calls.
@composite
def _has_finite_peak(logits: Value) -> Value:
    return abs(build.reduce(logits, Op.MAX, [logits.ndim - 1])) < math.inf


@composite
def _draw(key: Value, logits: Value, *flags: Value | None) -> Value:
    """The flags are operands only to pass their checks on."""
    return fastest(key, softmax_formula(logits, dim=-1), keepdim=False)


@composite
def _log_prob(logits: Value, value: Value) -> Value:
    index = build.unsqueeze(value, value.ndim)
    return build.reshape(build.gather(logits, build.along(index, value.ndim)), value.shape)


class Categorical(Distribution):
    has_enumerate_support = True
    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _checked: int | None = None  # the serial of the logits that the constructor has checked
    _drawn_from: Tensor | None = None  # the logits at the first draw, which is when PyTorch fixes `probs`

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = probs_or_logits(probs, logits)
        if not given.ndim:
            raise ValueError("Categorical: `probs` or `logits` must have at least one dimension")
        super().__init__(given.shape[:-1], validate_args=validate_args)
        self._num_events = given.shape[-1]
        if probs is None:
            self.logits = given.log_softmax(-1)
            if self._validate_args and self._num_events:
                is_plain = not redirection.is_active()
                is_valid = _has_finite_peak(given) if is_plain else ~self.logits.isnan()
                self._require(is_valid, "a logit is NaN or +inf, or a whole row is -inf")
                self._checked = self.logits._value().serial if is_plain else None
        else:
            self.probs = given / given.sum(-1, keepdim=True)
            self._require(self.probs >= 0, "a probability is negative or NaN, or a whole row is zero")

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits if self._drawn_from is None else self._drawn_from)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if not sample_shape and not mode.levels and self._has_valid_logits() and "probs" not in vars(self):
            logits = self.logits
            self._drawn_from = wrap(logits._value(), logits._edge())  # type: ignore[arg-type]
            key = next_key(None, logits._spec.device, 0 in logits.shape)
            return within(_draw(key, logits, *self._argument_checks), 0, self._num_events)
        draws = self.probs.reshape(-1, self._num_events).multinomial(math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def _has_valid_logits(self) -> bool:
        if self._checked is None or not self._validate_args or redirection.is_active():
            return False
        return type(self).probs is Categorical.probs and self._checked == self.logits._value().serial

    def _validate_sample(self, value: Tensor) -> Tensor:
        """Check the support. Integers need only a check of their range, which the host can often decide."""
        if not self._validate_args or value.is_floating_point():
            return super()._validate_sample(value)
        message = f"{type(self).__name__}: a value is outside the support"
        return depend(value, check_range(value, 0, self._num_events, message, ValueError))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        if self._has_valid_logits() and value.dtype is dtypes.int64 and value.shape == self.logits.shape[:-1]:
            return _log_prob(self.logits, value)
        index, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_batch(arange(self._num_events, device=self.logits.device), expand)

    def entropy(self) -> Tensor:
        return -(self.logits.clamp(min=finfo(self.logits.dtype).min) * self.probs).sum(-1)
