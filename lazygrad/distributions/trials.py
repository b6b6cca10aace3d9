"""Distributions of the outcomes of repeated trials."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.autograd import no_grad
from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.one_hot import _OfChoice
from lazygrad.distributions.parameters import broadcast_all, open_uniform, probs_or_logits
from lazygrad.nn.functional import logsigmoid
from lazygrad.ops.creation import arange
from lazygrad.ops.random.rejection import standard_gamma
from lazygrad.tensors.tensor import Tensor

_DIRECT_TRIALS = 16


class Geometric(_OfChoice):
    """The failures before the first success."""

    support, arg_constraints = constraints.nonnegative_integer, Bernoulli.arg_constraints

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(Bernoulli(probs, logits, validate_args), validate_args)
        if probs is not None:
            self._require(self.probs > 0, "`probs` must be positive")

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return (open_uniform(self._extended_shape(sample_shape), self.probs).log() / (-self.probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return value * (-self.probs.where(value != 0, 0)).log1p() + self.probs.log()

    def entropy(self) -> Tensor:
        return self._categorical.entropy() / self.probs


class Binomial(Distribution):
    has_enumerate_support = True
    arg_constraints = {"total_count": constraints.nonnegative_integer, **Bernoulli.arg_constraints}
    probs, logits = Bernoulli.probs, Bernoulli.logits

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        beside = [total_count] if isinstance(total_count, Tensor) and total_count.is_floating_point() else []
        count, given = broadcast_all(total_count, probs_or_logits(probs, logits, *beside))
        setattr(self, "logits" if probs is None else "probs", given)
        self.total_count = count.type_as(given)
        super().__init__(given.shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Halves the trials by drawing their median, until few are left. It reads the greatest count."""
        shape = self._extended_shape(sample_shape)
        left, p = self.total_count.detach().expand(shape), self.probs.detach().expand(shape)
        won = left.new_zeros(shape)
        for _ in range((int(self.total_count.max()) // _DIRECT_TRIALS).bit_length() if shape.numel() else 0):
            rank = (left / 2).floor() + 1
            below, above = standard_gamma(rank), standard_gamma((left + 1 - rank).clamp_min(1))
            median = below / (below + above)
            wins = (median < p) & (left > 0)
            won, left = won + rank * wins, (left - rank).where(wins, rank - 1)
            p = ((p - median) / (1 - median)).where(wins, p / median)
        is_made = arange(_DIRECT_TRIALS, device=p.device) < left[..., None]
        return won + (is_made & (open_uniform((*shape, _DIRECT_TRIALS), p) < p[..., None])).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        won, count = self._validate_sample(value), self.total_count
        ways = (count + 1).lgamma() - (won + 1).lgamma() - (count - won + 1).lgamma()
        return ways + won * logsigmoid(self.logits) + (count - won) * logsigmoid(-self.logits)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        least, most = map(int, self.total_count.aminmax())
        if least != most:
            raise NotImplementedError("enumerate_support needs one total_count for the whole batch")
        return self._for_batch(arange(most + 1, device=self.probs.device).type_as(self.probs), expand)

    def entropy(self) -> Tensor:
        logs = self.log_prob(self.enumerate_support(False))
        return -(logs * logs.exp()).sum(0)


class Multinomial(_OfChoice):
    arg_constraints = Categorical.arg_constraints

    def __init__(
        self, total_count: int = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        if not isinstance(total_count, int):
            raise NotImplementedError("Multinomial needs one integer as its total_count")
        self.total_count, self.support = total_count, constraints.multinomial(total_count)
        super().__init__(Categorical(probs, logits, validate_args), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self._categorical.sample((self.total_count, *sample_shape)).movedim(0, -1)
        counts = draws.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, draws, draws.new_ones(draws.shape)).type_as(self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        logits = self.logits.where((value != 0) | self.logits.isfinite(), 0)
        return (value.sum(-1) + 1).lgamma() + (value * logits - (value + 1).lgamma()).sum(-1)

    def entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = each.enumerate_support(False)
        spread = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return spread + self.total_count * self._categorical.entropy() - (counts[-1] + 1).lgamma().sum()
