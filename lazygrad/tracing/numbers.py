"""Number arguments that have been seen to change, and what Python does with them while it is traced."""

from __future__ import annotations

import gc
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazygrad.core.base import TensorBase
from lazygrad.core.composite import ChangingFloat, ChangingInt, StandIn


class Comparison(NamedTuple):
    """A test of a traced number against a constant. A replay's number must give the same answer."""

    compare: Callable[[Any, Any], Any]
    other: Any
    answer: bool


def _computing(function: Any) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if others and isinstance(others[0], TensorBase):
            return NotImplemented  # the tensor takes it as an operand
        return function(self.use(), *others)

    return method


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _computing(function), _computing(lambda x, other: function(other, x))


def _comparing(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        if self.is_used or type(other) not in (int, float, bool, str):
            return _computing(function)(self, other)
        answer = function(self.value, other)
        self.comparisons.append(Comparison(function, other, answer))
        return answer

    return method


class TracedNumber(StandIn):
    """Acts as its number, and notes whether Python did more than compare it or hand it to an operation.

    It is no subclass of `float` or `int`, because `math.sin` or `range` would then read it unnoticed.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self.operand = ChangingInt(value) if isinstance(value, int | np.integer) else ChangingFloat(value)
        self.is_used = False
        self.comparisons: list[Comparison] = []

    def use(self) -> Any:
        self.is_used = True
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self.use()
        return attribute

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.use(), dtype)

    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.ne)
    __lt__, __le__ = _comparing(operator.lt), _comparing(operator.le)
    __gt__, __ge__ = _comparing(operator.gt), _comparing(operator.ge)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(pow)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)

    __neg__, __pos__, __invert__, __abs__ = map(_computing, (operator.neg, operator.pos, operator.invert, abs))
    __int__, __float__, __index__, __hash__ = map(_computing, (int, float, operator.index, hash))
    __round__, __floor__, __ceil__, __trunc__ = map(_computing, (round, math.floor, math.ceil, math.trunc))
    __str__, __repr__, __format__ = map(_computing, (str, repr, format))
    __reduce_ex__ = _computing(lambda x, protocol: (type(x), (x,)))


def plain(x: Any) -> Any:
    """The number that `x` stands for. This does not count as a use of it."""
    return x.value if type(x) is TracedNumber else x


def put_numbers_back(numbers: Sequence[Any]) -> None:
    """Where the function has stored a `TracedNumber` in a variable, a dict or a list, put its number."""
    traced = [x for x in numbers if type(x) is TracedNumber]
    for holder in gc.get_referrers(*traced) if traced else ():
        if type(holder) is types.CellType:
            holder.cell_contents = holder.cell_contents.value
        elif isinstance(holder, dict | list) and holder is not numbers and holder is not traced:
            for key, x in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if any(x is number for number in traced):
                    holder[key] = x.value


def same_number(a: Any, b: Any) -> bool:
    """Equality that tells 0.0 from -0.0, and finds NaN equal to itself."""
    return (a == b and a != 0) or repr(a) == repr(b)
