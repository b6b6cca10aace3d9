"""`biject_to` and `transform_to`, which map unconstrained numbers onto the set of a constraint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.distributions import constraints
from lazygrad.distributions.transforms import (
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    SigmoidTransform,
    SoftmaxTransform,
    StackTransform,
    StickBreakingTransform,
    Transform,
    identity_transform,
)


class ConstraintRegistry:
    """Gives, for a constraint, a transform from unconstrained numbers onto its set."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Any = None) -> Any:
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        self._registry[constraint if isinstance(constraint, type) else type(constraint)] = factory
        return factory

    def __call__(self, constraint: constraints.Constraint) -> Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"there is no transform onto {type(constraint).__name__}")
        return self._registry[type(constraint)](constraint)


def _registry(special: dict[Any, type[Transform]]) -> ConstraintRegistry:
    onto, c = ConstraintRegistry(), constraints
    for kind in (c.greater_than, c.greater_than_eq):
        onto.register(kind, lambda x: ComposeTransform([ExpTransform(), AffineTransform(x.lower_bound, 1)]))
    for between in (c.interval, c.half_open_interval):
        onto.register(
            between,
            lambda x: ComposeTransform(
                [SigmoidTransform(), AffineTransform(x.lower_bound, x.upper_bound - x.lower_bound)]
            ),
        )
    onto.register(c.real, lambda _: identity_transform)
    onto.register(c.less_than, lambda x: ComposeTransform([ExpTransform(), AffineTransform(x.upper_bound, -1)]))
    onto.register(c.independent, lambda x: IndependentTransform(onto(x.base_constraint), x.reinterpreted_batch_ndims))
    onto.register(c.cat, lambda x: CatTransform([*map(onto, x.cseq)], x.dim, x.lengths))
    onto.register(c.stack, lambda x: StackTransform([*map(onto, x.cseq)], x.dim))
    for constraint, transform in (special | {c.corr_cholesky: CorrCholeskyTransform}).items():
        onto.register(constraint, lambda _, transform=transform: transform())
    return onto


biject_to = _registry({constraints.simplex: StickBreakingTransform})
transform_to = _registry(
    {
        constraints.simplex: SoftmaxTransform,
        constraints.lower_cholesky: LowerCholeskyTransform,
        constraints.positive_definite: PositiveDefiniteTransform,
    }
)
