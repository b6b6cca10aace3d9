"""Elementwise operations, and Python's arithmetic, comparison and bitwise operators."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.pointwise.arithmetic import *
from lazygrad.ops.pointwise.complex_parts import *
from lazygrad.ops.pointwise.elementary import *
from lazygrad.ops.pointwise.gamma import *
from lazygrad.ops.pointwise.integers import *
from lazygrad.ops.pointwise.logic import *
from lazygrad.ops.pointwise.powers import *
from lazygrad.ops.pointwise.rounding import *
from lazygrad.ops.pointwise.selection import *
from lazygrad.ops.pointwise.special import *

_export_all(globals())


class _Methods(
    _ArithmeticMethods, _ElementaryMethods, _LogicMethods, _PowersMethods, _RoundingMethods, _SelectionMethods,
    _SpecialMethods, _ComplexMethods, _GammaMethods, _IntegerMethods,
): ...  # fmt: skip
