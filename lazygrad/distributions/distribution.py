"""What all distributions share: their shapes, sampling, and the checks of their arguments."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Self

from lazygrad.autograd import no_grad
from lazygrad.core.deferred_checks import check, depend
from lazygrad.distributions import constraints
from lazygrad.distributions.parameters import sum_rightmost
from lazygrad.engine.record.spec import Size
from lazygrad.tensors.tensor import Tensor

_RESULTS = {"sample", "rsample", "log_prob", "cdf", "icdf", "entropy", "mean", "mode", "variance", "stddev"}


def _depending_on_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method's result depend on the deferred checks of the distribution's arguments.

    The arguments cannot carry those checks themselves, since they share storage with the program's tensors.
    """

    @functools.wraps(method)
    def checked(self: Distribution, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return depend(result, *self._argument_checks) if isinstance(result, Tensor) else result

    return checked


def _returning_value(method: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a subclass's `_validate_sample`, which in PyTorch returns nothing."""

    @functools.wraps(method)
    def validate(self: Distribution, value: Tensor) -> Tensor:
        return result if isinstance(result := method(self, value), Tensor) else value

    return validate


class Distribution:
    """The base class. An invalid argument raises `ValueError`: at once if the host knows it, or else at a read."""

    batch_shape: Size
    event_shape: Size
    has_rsample = has_enumerate_support = False
    arg_constraints: Any = {}  # a constraint for each attribute that the constructor checks
    support: Any = None
    _validate_args = True
    _shared = ("temperature", "_factor", "_whitening")  # tensors that may lack the batch's dimensions
    _argument_checks: tuple[Any, ...] = ()  # those that only the device can decide

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_validate_sample" in vars(cls):
            cls._validate_sample = _returning_value(cls._validate_sample)  # type: ignore[method-assign]
        for name in _RESULTS.intersection(vars(cls)):
            member = vars(cls)[name]
            if type(member) is property and member.fget is not None:
                setattr(cls, name, member.getter(_depending_on_arguments(member.fget)))
            elif isinstance(member, FunctionType):
                setattr(cls, name, _depending_on_arguments(member))

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self._set_shapes(batch_shape=batch_shape, event_shape=event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        for name, constraint in self.arg_constraints.items() if self._validate_args else ():
            if isinstance(given := vars(self).get(name), Tensor):  # skips lazy ones, which are derived
                self._require(constraint.check(given), f"`{name}` is outside its range")

    def _set_shapes(self, **shapes: Sequence[int]) -> None:
        """Set the shapes, also under names with an underscore. Users' subclasses may make the others properties."""
        own = vars(self)
        for name, shape in shapes.items():
            own[name] = own["_" + name] = Size(shape)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validate_args = value

    def _require(self, condition: Tensor, demand: str) -> None:
        if self._validate_args:
            self._argument_checks = (
                *self._argument_checks,
                check(condition, f"{type(self).__name__}: {demand}", ValueError),
            )

    def _validate_sample(self, value: Tensor) -> Tensor:
        if not self._validate_args or self.support is None:
            return value
        message = f"{type(self).__name__}: a value is outside the support"
        return depend(value, check(self.support.check(value), message, ValueError))

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """The same distribution for a larger batch."""
        result, kept = copy.copy(self), len(self.batch_shape)
        result._set_shapes(batch_shape=batch_shape)
        for name, x in vars(self).items():
            if isinstance(x, Distribution) and x.batch_shape[:kept] == self.batch_shape:
                vars(result)[name] = x.expand((*batch_shape, *x.batch_shape[kept:]))
            elif isinstance(x, Tensor) and x.shape[:kept] == self.batch_shape and name not in self._shared:
                vars(result)[name] = x.expand((*batch_shape, *x.shape[kept:]))
        return result

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients reach the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no cdf")

    def icdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """All values, along a new first axis."""
        raise NotImplementedError(f"{type(self).__name__} has no enumerate_support")

    def _for_batch(self, values: Tensor, expand: bool) -> Tensor:
        """A list of events, with the batch's dimensions after its first: expanded, or else of size 1."""
        values = values.view(-1, *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(-1, *self._extended_shape()) if expand else values

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    def entropy(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no entropy")

    @property
    def mean(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no mean")

    @property
    def variance(self) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()


class Independent(Distribution):
    """Takes the last dimensions of another distribution's batch as one event."""

    def __init__(
        self, base_distribution: Any, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch = base_distribution.batch_shape
        kept = len(batch) - reinterpreted_batch_ndims
        if kept < 0:
            raise ValueError(
                f"Independent: a batch of shape {tuple(batch)} has no {reinterpreted_batch_ndims} dimensions"
            )
        super().__init__(batch[:kept], batch[kept:] + base_distribution.event_shape, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample

    @property
    def support(self) -> constraints.Constraint | None:
        each = self.base_dist.support
        return None if each is None else constraints.independent(each, self.reinterpreted_batch_ndims)

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise NotImplementedError("Independent cannot list the combinations of its base's values")
        return self.base_dist.enumerate_support(expand)

    def _summed(self, x: Tensor) -> Tensor:
        return sum_rightmost(x, self.reinterpreted_batch_ndims)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._summed(self.base_dist.entropy())

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode
