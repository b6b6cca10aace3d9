"""Least squares: by QR if the rank is full or the driver is "gels", and otherwise by the pseudoinverse."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.core.typeinfo import finfo
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph import dtypes
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import rules
from lazygrad.ops.matrices.householder import qr
from lazygrad.ops.matrices.spectra import matrix_rank, pinv, svdvals
from lazygrad.ops.matrices.triangular import substitute

_DEFICIENT = "linalg.lstsq: the matrix does not have full rank, which driver='gels' needs. Use driver='gelsd'"


class Fit(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@common_keywords
@rules.full_precision
@unknown_gradient_strides
@unknown_batch_strides
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Fit:
    """The least-squares solution of least norm. Every driver but "gels" zeroes singular values below `rcond`."""
    chosen = ("gelsy" if input.is_cpu else "gels") if driver is None else driver.lower()
    if chosen not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"linalg.lstsq: driver must be gels, gelsy, gelsd or gelss, not {driver!r}")
    rules.check_matrix("linalg.lstsq", input, square=False)
    height, width = input.shape[-2:]
    is_vector = b.ndim == 1 or b.shape == input.shape[:-1]
    columns = b[..., None] if is_vector else b
    if columns.ndim < 2 or columns.shape[-2] != height:
        raise RuntimeError(f"linalg.lstsq: shapes {tuple(input.shape)} and {tuple(b.shape)} must have the same rows")
    rcond = finfo(input.dtype).eps / 2 if rcond is not None and rcond < 0 else rcond
    rank, sizes = (input.new_empty(0, dtype=dtype) for dtype in (dtypes.int64, input.dtype.to_real()))
    rcond = finfo(input.dtype).eps * max(height, width) if rcond is None else rcond
    q, r = qr(input.mH if height < width else input)
    solution = q @ substitute(r.mH, columns, False) if height < width else substitute(r, q.mH @ columns, True)
    if chosen == "gels":
        magnitudes = r.detach().abs()
        is_independent = magnitudes.diagonal(0, -2, -1) > finfo(r.dtype).eps * magnitudes.sum(-2)
        if driver is not None:
            is_zero = (input == 0).all((-2, -1), keepdim=True)  # which LAPACK lets through
            doubt = check_now(is_independent | is_zero[..., 0], _DEFICIENT, rules.LinAlgError)
            solution = depend(solution.masked_fill(is_zero, 0), doubt)
        elif not rules.holds_everywhere(is_independent):  # on a GPU, PyTorch leaves this case undefined
            solution = pinv(input, rcond) @ columns
    else:
        rank = matrix_rank(r, rtol=rcond)
        if not rules.holds_everywhere(rank == min(height, width)):
            solution = pinv(input, rcond) @ columns
        sizes = sizes if chosen == "gelsy" else svdvals(r.detach())
    has_residuals = chosen != "gelsy" and height > width and rules.holds_everywhere(rank == width)
    errors = input @ solution - columns if has_residuals else solution.flatten()[:0]
    residuals = (errors * errors.conj()).real.sum(-2) if has_residuals else errors.real.clone()
    return Fit(solution[..., 0] if is_vector else in_columns(solution), residuals, rank, sizes)
