"""The operations that take complex numbers. Every other one refuses them.

A formula that was written for real numbers often runs on complex ones and gives a wrong result: it squares where it
should conjugate, or takes what is not floating-point for an integer. So an operation is listed here only once its
formula and its gradient have been compared with PyTorch's on complex samples.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lazygrad.graph.dtypes import DType

_MOVING = """
    also_zero_tangents also_zeros
    accumulate beside blank block_diag carry cast cat cat_slices clone constant contiguous copy depend detach
    diag diag_embed eye fill_masked flip full gather identity index index_add index_copy index_fill index_put
    index_select join marks masked_fill masked_scatter masked_select overwrite pad pixel_shuffle pixel_unshuffle fold
    unfold repeat repeat_interleave repeat_runs reshape resize roll rot90 scatter sharing_gradient spread stack
    stack_slices summed_to take take_along_dim to tril triu unless_failed values_to_put where write zero_if_failed zeros
"""
_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul angle asin asinh atan atanh complex conj_physical cos cosh div eq exp exp2 expm1
    isclose isfinite isinf isnan lerp log log10 log1p log2 logical_and logical_not logical_or logical_xor mul nan_to_num
    ne neg polar pow reciprocal rsqrt sgn sigmoid sin sinh sqrt sub tan tanh
"""
_REDUCING = """
    all any any_nan count count_nonzero cumprod cumsum diff mean nanmean nansum prod std std_mean sum trace var var_mean
    normalize vector_norm
"""
_PRODUCTS = """
    addmm addmv baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cross dot einsum fft
    istft inner kron linear matmul mm mv outer tensordot
"""
_FACTORING = "eliminate_column reflect_column swapped"
_RANDOM = "normal rand randn uniform"
_TRAINING = "adadelta adagrad adam adamax asgd clip_norm l1_loss nadam radam rmsprop rprop sgd shrink total_norm"

TAKING_COMPLEX = frozenset(
    " ".join([_MOVING, _ELEMENTWISE, _REDUCING, _PRODUCTS, _FACTORING, _RANDOM, _TRAINING]).split()
)


def has_complex(arguments: Iterable[Any]) -> bool:
    """Whether one is a complex dtype, or a graph value that has one."""
    found = (getattr(x, "dtype", x) for x in arguments)
    return any(isinstance(dtype, DType) and dtype.is_complex for dtype in found)
