"""Reductions, scans and sorting."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.reductions.derived import *
from lazygrad.ops.reductions.empirical import *
from lazygrad.ops.reductions.exponential import *
from lazygrad.ops.reductions.extrema import *
from lazygrad.ops.reductions.norms import *
from lazygrad.ops.reductions.scans import *
from lazygrad.ops.reductions.sorting import *
from lazygrad.ops.reductions.statistics import *
from lazygrad.ops.reductions.sums import *
from lazygrad.ops.reductions.variance import *

_export_all(globals())


class _Methods(
    _DerivedMethods, _ExponentialMethods, _ExtremaMethods, _NormsMethods, _ScansMethods, _SortingMethods,
    _StatisticsMethods, _SumsMethods, _VarianceMethods, _EmpiricalMethods,
): ...  # fmt: skip
