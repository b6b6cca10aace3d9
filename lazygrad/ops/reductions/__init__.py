"""Reductions, scans and sorting."""

from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.base import TensorBase
from lazygrad.ops.reductions import derived, exponential, extrema, norms, scans, sorting, statistics, sums, variance
from lazygrad.ops.reductions.derived import corrcoef, cov, cumulative_trapezoid, trapezoid
from lazygrad.ops.reductions.exponential import log_softmax, logsumexp, softmax
from lazygrad.ops.reductions.extrema import amax, amin, aminmax, argmax, argmin, max, min
from lazygrad.ops.reductions.norms import dist, norm, renorm
from lazygrad.ops.reductions.scans import cummax, cummin, cumprod, cumsum, diff, logcumsumexp
from lazygrad.ops.reductions.sorting import (
    argsort,
    bincount,
    bucketize,
    kthvalue,
    median,
    msort,
    searchsorted,
    sort,
    topk,
)
from lazygrad.ops.reductions.statistics import histc, mode, quantile
from lazygrad.ops.reductions.sums import (
    all,
    allclose,
    any,
    count_nonzero,
    equal,
    mean,
    nanmean,
    nansum,
    prod,
    sum,
    trace,
)
from lazygrad.ops.reductions.variance import std, std_mean, var, var_mean

trapz = trapezoid

__all__ = [
    "all", "allclose", "amax", "amin", "aminmax", "any", "argmax", "argmin", "argsort", "bincount", "bucketize",
    "corrcoef", "count_nonzero", "cov", "cummax", "cummin", "cumprod", "cumsum", "cumulative_trapezoid", "diff", "dist",
    "equal", "histc", "kthvalue", "log_softmax", "logcumsumexp", "logsumexp", "max", "mean", "median", "min", "mode",
    "msort", "nanmean", "nansum", "norm", "prod", "quantile", "renorm", "searchsorted", "softmax", "sort", "std",
    "std_mean", "sum", "topk", "trace", "trapezoid", "trapz", "var", "var_mean",
]  # fmt: skip


class ReductionsMethods(TensorBase):
    log_softmax = exponential.log_softmax
    logsumexp = exponential.logsumexp
    softmax = exponential.softmax
    amax = extrema.amax
    amin = extrema.amin
    aminmax = extrema.aminmax
    argmax = extrema.argmax
    argmin = extrema.argmin
    max = extrema.max
    min = extrema.min
    dist = norms.dist
    norm = norms.norm
    cummax = scans.cummax
    cummin = scans.cummin
    cumprod = scans.cumprod
    cumprod_ = inplace(scans.cumprod)
    cumsum = scans.cumsum
    cumsum_ = inplace(scans.cumsum)
    diff = scans.diff
    argsort = sorting.argsort
    bincount = sorting.bincount
    kthvalue = sorting.kthvalue
    median = sorting.median
    sort = sorting.sort
    topk = sorting.topk
    histc = statistics.histc
    mode = statistics.mode
    quantile = statistics.quantile
    all = sums.all
    allclose = sums.allclose
    any = sums.any
    count_nonzero = sums.count_nonzero
    equal = sums.equal
    mean = sums.mean
    nanmean = sums.nanmean
    nansum = sums.nansum
    prod = sums.prod
    sum = sums.sum
    trace = sums.trace
    std = variance.std
    var = variance.var
    logcumsumexp = scans.logcumsumexp
    corrcoef = derived.corrcoef
    cov = derived.cov
    msort = sorting.msort
    renorm = norms.renorm
    sum_to_size = derived.sum_to_size
    renorm_ = inplace(norms.renorm)
