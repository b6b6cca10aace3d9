"""Numbers that note what is done with them, so that one run of a formula describes its runs for other sizes.

A `Symbol` has a value, and code takes the same path with it as with that value. Its arithmetic is noted as steps, and
each comparison as a *guard*:

    n = arithmetic.symbol(0)      # 12
    if n > 1: rows = 4 * n        # a guard that `n > 1` is true, and a step for `rows`

For any other number that passes the guards, the code would take the same path, and the steps give its results. That
holds because a symbol is no subclass of `int`: Python cannot get at its value without calling one of the methods here.
The one exception is `type(n)`, so formulas must test a size's type with `isinstance`.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np


class NotGeneral(BaseException):
    """A symbol was used in a way that no guard can describe. It is no `Exception`, so that no formula catches it."""


class _Step(NamedTuple):
    """`values[place] = function(values[left], values[right])`"""

    place: int
    function: Callable[[Any, Any], Any]
    left: int
    right: int


class Arithmetic:
    """What has been computed from some integers. `values` has those, and then each literal and each step's result."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.values: list[Any] = [*inputs]
        self.steps: list[_Step] = []
        self.guards: set[int] = set()  # the places of the values that must come out the same
        self._places: dict[Any, int] = {}  # so that nothing is noted twice

    def symbol(self, place: int) -> Any:
        return Symbol(self, place)

    def place_of(self, x: Any) -> int:
        """Where a symbol or a literal is among the values."""
        if type(x) is Symbol:
            if x.arithmetic is not self:
                raise NotGeneral
            return x.place
        key = (type(x), repr(x) if isinstance(x, float) else x)  # which tells the zeros apart
        if key not in self._places:
            self._places[key] = self._add(x)
        return self._places[key]

    def step(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> int:
        """The place of `function(a, b)`."""
        key = _, left, right = function, self.place_of(a), self.place_of(b)
        if key not in self._places:
            place = self._add(function(self.values[left], self.values[right]))
            self.steps.append(_Step(place, function, left, right))
            self._places[key] = place
        return self._places[key]

    def guard(self, place: int) -> Any:
        """The value at a place, which is required from now on."""
        self.guards.add(place)
        return self.values[place]

    def _add(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1


class Replay:
    """The steps and guards that an `Arithmetic` has so far, to be run on other inputs."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._values, self._steps = arithmetic.values.copy(), list(map(tuple, arithmetic.steps))
        self._guarded = operator.itemgetter(slice(0), *arithmetic.guards)
        self._expected = self._guarded(self._values)

    def values_for(self, inputs: list[int]) -> list[Any] | None:
        """The value at each place, or None if a guard fails."""
        values = self._values.copy()
        values[: len(inputs)] = inputs
        step: Any
        try:
            for step in self._steps:
                place, function, left, right = step
                values[place] = function(values[left], values[right])
        except (ArithmeticError, TypeError, ValueError):  # an earlier guard has failed, or the formula would raise too
            return None
        return values if self._guarded(values) == self._expected else None


def _is_number(x: Any) -> bool:
    """Whether an operand is a symbol or a plain number. Others, such as a graph's nodes, bring their own operators."""
    if type(x) in (Symbol, int, float, bool):
        return True
    if isinstance(x, numbers.Number | np.generic | np.ndarray):
        raise NotGeneral
    return False


def _binary(function: Callable[[Any, Any], Any], neutral: int | None = None, reflected: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        if type(other) is int and other == neutral and isinstance(self, int):
            return self
        operands = (other, self) if reflected else (self, other)
        return Symbol(self.arithmetic, self.arithmetic.step(function, *operands))

    return method


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        return self.arithmetic.guard(self.arithmetic.step(function, self, other))

    return method


def _unary(function: Callable[[Any], Any]) -> Any:
    return lambda self: self.passed_to(function)


def _pinning(function: Callable[[Any], Any]) -> Any:
    """A method that must give Python a plain number. It guards the symbol's whole value."""
    return lambda self: function(self.arithmetic.guard(self.place))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotGeneral


class Symbol:
    """An int or a float that follows from the inputs of an `Arithmetic`."""

    __slots__ = ("arithmetic", "place")

    def __init__(self, arithmetic: Arithmetic, place: int) -> None:
        self.arithmetic, self.place = arithmetic, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The type of its value, for `isinstance`."""
        return type(self.arithmetic.values[self.place])

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.__class__, name):
            raise AttributeError(name)
        return getattr(self.arithmetic.guard(self.place), name)

    def passed_to(self, function: Callable[[Any], Any]) -> Any:
        """The result of a pure function, whose type does not depend on the value that it is given."""
        return Symbol(self.arithmetic, self.arithmetic.step(operator.call, function, self))

    def __bool__(self) -> bool:
        return self != 0

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) not in (int, float) or self < 0:  # or the result's type would depend on values
            raise NotGeneral
        return Symbol(self.arithmetic, self.arithmetic.step(operator.pow, self, exponent))

    __add__, __radd__ = _binary(operator.add, 0), _binary(operator.add, 0, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul, 1), _binary(operator.mul, 1, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub, 0), _binary(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, 1), _binary(operator.floordiv, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __neg__, __abs__ = _unary(operator.neg), _unary(abs)
    __floor__, __ceil__ = _unary(math.floor), _unary(math.ceil)
    __index__, __int__, __float__ = _pinning(operator.index), _pinning(int), _pinning(float)
    # A symbol must not get into a cache, a name or an array, where it would outlive its arithmetic.
    __hash__ = __repr__ = __str__ = __format__ = __array__ = _refuse
    __array_ufunc__ = None
