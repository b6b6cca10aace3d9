"""What a scan can accumulate. Each is written once, for the values of a graph and for the registers of a kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.ops import Op

State = Sequence[Any]  # a value or a register for each component
Apply = Callable[..., Any]  # takes an elementwise primitive and its operands


@dataclass(frozen=True)
class Monoid(ABC):
    """An associative way to combine two states."""

    multiplies: ClassVar[bool] = False  # a part of a row can overflow where no prefix does, so a CPU uses float64
    drifts: ClassVar[bool] = False  # its error grows with each step, so a long row is always scanned in pieces

    @abstractmethod
    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        """The state before the first element."""

    @abstractmethod
    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        """The state of two neighbouring stretches of a row together."""


@dataclass(frozen=True)
class Sum(Monoid):
    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        return (0,)

    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)


@dataclass(frozen=True)
class Product(Monoid):
    """The product of each component."""

    multiplies = True

    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        return (1,) * len(dtypes)

    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        return [x * y for x, y in zip(earlier, later, strict=True)]


@dataclass(frozen=True)
class Record(Monoid):
    """The greatest or least element, and its position. A NaN wins, and of equal elements the latest does."""

    is_greatest: bool

    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        return dtypes[0].lowest if self.is_greatest else dtypes[0].highest, 0

    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        old, new = earlier[0], later[0]
        wins = apply(Op.LE, old, new) if self.is_greatest else apply(Op.LE, new, old)
        wins = wins | apply(Op.NE, new, new) if new.dtype.is_floating_point else wins
        return [apply(Op.WHERE, wins, y, x) for x, y in zip(earlier, later, strict=True)]


@dataclass(frozen=True)
class ExponentialSum(Monoid):
    """A sum of exponentials as `(top, rest)`, which stands for `exp(top) * (1 + rest)` and cannot overflow."""

    drifts = True

    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        return -math.inf, 0

    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        rises = (earlier[0] < later[0]) | apply(Op.NE, later[0], later[0])
        top, rest = (apply(Op.WHERE, rises, y, x) for x, y in zip(earlier, later, strict=True))
        low, low_rest = (apply(Op.WHERE, rises, x, y) for x, y in zip(earlier, later, strict=True))
        gap = apply(Op.WHERE, apply(Op.EQ, low, top), 0, low - top)  # both may be infinite
        return top, rest + (low_rest + 1) * apply(Op.EXP, gap)


@dataclass(frozen=True)
class Affine(Monoid):
    """The map from `h` to `factor * h + term`, as `(factor, term)`. Zero times infinity is zero here."""

    multiplies = True

    def identity(self, dtypes: Sequence[DType]) -> Sequence[Number]:
        return 1, 0

    def combine(self, apply: Apply, earlier: State, later: State) -> State:
        def scaled(x: Any) -> Any:
            product = x * later[0]
            from_numbers = apply(Op.EQ, x, x) & apply(Op.EQ, later[0], later[0])
            return apply(Op.WHERE, from_numbers & apply(Op.NE, product, product), 0, product)

        return scaled(earlier[0]), scaled(earlier[1]) + later[1]
