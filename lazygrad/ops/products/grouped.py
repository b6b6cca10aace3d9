"""Matrix products over groups of rows, of columns or of terms, whose sizes stay on the device."""

from __future__ import annotations

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check, depend
from lazygrad.core.layout.strides import strides
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.dtypes import DType
from lazygrad.graph.routines.grouped import grouped_rows, grouped_sums
from lazygrad.graph.value import Value
from lazygrad.ops.products.contraction import check_dtypes


def _turned(x: Value) -> Value:
    return build.move_axis(x, x.ndim - 1, x.ndim - 2)


def _check(a: Value, b: Value, ends: Value | None) -> None:
    check_dtypes(a, b)
    if not a.dtype.is_floating_point:
        raise RuntimeError(f"expected floats, but got {a.dtype.name}")
    if a.ndim not in (2, 3) or b.ndim not in (2, 3):
        raise RuntimeError(f"expected 2 or 3 dimensions, but got shapes {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {a.shape[-1]} != {b.shape[-2]}")
    if (ends is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("offs must be given if an operand has 2 dimensions, and only then")
    if ends is not None and (ends.ndim != 1 or ends.dtype is not dtypes.int32):
        raise RuntimeError(f"offs must be a vector of int32, but is {ends.dtype.name} of shape {ends.shape}")
    counts = [x.shape[0] for x in (a, b, ends) if x is not None and x.ndim != 2]
    if len(set(counts)) > 1:
        raise RuntimeError(f"the numbers of groups differ: {counts[0]} and {counts[1]}")


@composite
def _grouped_mm(a: Value, b: Value, ends: Value | None, *, turned: bool) -> Value:
    """If `turned`, then `b` is given as its transpose."""
    matrices = _turned(b) if turned else b
    _check(a, matrices, ends)
    if ends is None:
        result = heavy.matmul(a, matrices)
    elif b.ndim == 3:
        result = grouped_rows(a, b, ends, turned)
    elif a.ndim == 3:
        result = _turned(grouped_rows(_turned(matrices), a, ends, True))
    else:
        result = grouped_sums(_turned(a), matrices, ends)
    return result.to(a.dtype)


@composite
def _ascends(ends: Value) -> Value:
    return build.narrow(build.pad(ends, [(1, 0)]), 0, 0, ends.shape[0]) <= ends


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A product for each group, where `offs` has the end of each along the axis that is cut.

    That is the rows of a 2-D `mat_a`, the columns of a 2-D `mat_b`, or the summed axis if both are 2-D. A 3-D operand
    has a matrix for each group. Rows or columns of the result after the last group are zero.
    """
    if bias is not None:
        raise RuntimeError("grouped_mm: as in PyTorch, bias is not supported. Add it to the result.")
    if out_dtype not in (None, mat_a.dtype):
        raise RuntimeError(f"grouped_mm: out_dtype must be that of mat_a, {mat_a.dtype}, but is {out_dtype}")
    turned = mat_b.ndim == 3 and strides(mat_b)[1] == 1  # so that its gradient is computed in its own layout
    result = _grouped_mm(mat_a, mat_b.mT if turned else mat_b, offs, turned=turned)
    if offs is None:
        return result
    return depend(result, check(_ascends(offs), "grouped_mm: offs must not be negative or decrease"))
