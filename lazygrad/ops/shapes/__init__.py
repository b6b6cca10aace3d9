"""Operations that view, join or rearrange elements, and do no arithmetic on them."""

from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.base import TensorBase
from lazygrad.ops.shapes import broadcasting, matrices, permuting, rearranging, replacing, reshaping, slicing, strided
from lazygrad.ops.shapes.broadcasting import broadcast_shapes, broadcast_tensors, meshgrid
from lazygrad.ops.shapes.in_place import inplace_view
from lazygrad.ops.shapes.joining import (
    cartesian_prod,
    cat,
    column_stack,
    combinations,
    dstack,
    hstack,
    stack,
    unravel_index,
    vstack,
)
from lazygrad.ops.shapes.matrices import (
    block_diag,
    diag,
    diag_embed,
    diagflat,
    diagonal,
    tril,
    tril_indices,
    triu,
    triu_indices,
)
from lazygrad.ops.shapes.permuting import adjoint, movedim, permute, real, swapaxes, t, transpose
from lazygrad.ops.shapes.rearranging import flip, fliplr, flipud, repeat_interleave, roll, rot90, tile
from lazygrad.ops.shapes.replacing import diagonal_scatter, fill, select_scatter, slice_scatter
from lazygrad.ops.shapes.reshaping import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    flatten,
    ravel,
    reshape,
    squeeze,
    unflatten,
    unsqueeze,
)
from lazygrad.ops.shapes.slicing import (
    chunk,
    dsplit,
    hsplit,
    narrow,
    select,
    split,
    split_with_sizes,
    tensor_split,
    unbind,
    vsplit,
)
from lazygrad.ops.shapes.strided import as_strided

broadcast_to = broadcasting.expand
concat = cat
conj = real
concatenate = cat
moveaxis = movedim
row_stack = vstack
swapdims = transpose

__all__ = [
    "adjoint",
    "as_strided",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block_diag",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "cartesian_prod",
    "cat",
    "chunk",
    "column_stack",
    "combinations",
    "concat",
    "concatenate",
    "conj",
    "diag",
    "diag_embed",
    "diagflat",
    "diagonal",
    "diagonal_scatter",
    "dsplit",
    "dstack",
    "fill",
    "flatten",
    "flip",
    "fliplr",
    "flipud",
    "hsplit",
    "hstack",
    "meshgrid",
    "moveaxis",
    "movedim",
    "narrow",
    "permute",
    "ravel",
    "real",
    "repeat_interleave",
    "reshape",
    "roll",
    "rot90",
    "row_stack",
    "select",
    "select_scatter",
    "slice_scatter",
    "split",
    "split_with_sizes",
    "squeeze",
    "stack",
    "swapaxes",
    "swapdims",
    "t",
    "tensor_split",
    "tile",
    "transpose",
    "tril",
    "tril_indices",
    "triu",
    "triu_indices",
    "unbind",
    "unflatten",
    "unravel_index",
    "unsqueeze",
    "vsplit",
    "vstack",
]


class ShapesMethods(TensorBase):
    reshape = reshaping.reshape
    reshape_as = reshaping.reshape_as
    view = reshaping.view
    view_as = reshaping.view_as
    flatten = reshaping.flatten
    ravel = reshaping.ravel
    unflatten = reshaping.unflatten
    squeeze = reshaping.squeeze
    squeeze_ = inplace_view(reshaping.squeeze)
    unsqueeze = reshaping.unsqueeze
    unsqueeze_ = inplace_view(reshaping.unsqueeze)
    permute = permuting.permute
    transpose = permuting.transpose
    transpose_ = inplace_view(permuting.transpose)
    swapaxes = permuting.swapaxes
    swapaxes_ = inplace_view(permuting.swapaxes)
    t = permuting.t
    t_ = inplace_view(permuting.t)
    adjoint = permuting.adjoint
    movedim = permuting.movedim
    expand = broadcasting.expand
    expand_as = broadcasting.expand_as
    narrow = slicing.narrow
    select = slicing.select
    unbind = slicing.unbind
    split_with_sizes = slicing.split_with_sizes
    chunk = slicing.chunk
    tensor_split = slicing.tensor_split
    hsplit = slicing.hsplit
    vsplit = slicing.vsplit
    dsplit = slicing.dsplit
    unfold = slicing.unfold
    diagonal = matrices.diagonal
    diag_embed = matrices.diag_embed
    diag = matrices.diag
    diagflat = matrices.diagflat
    fill_diagonal_ = matrices.fill_diagonal_
    tril = matrices.tril
    tril_ = inplace(matrices.tril)
    triu = matrices.triu
    triu_ = inplace(matrices.triu)
    flip = rearranging.flip
    __reversed__ = rearranging.reverse
    flipud = rearranging.flipud
    fliplr = rearranging.fliplr
    rot90 = rearranging.rot90
    roll = rearranging.roll
    repeat = rearranging.repeat
    tile = rearranging.tile
    repeat_interleave = rearranging.repeat_interleave
    swapdims_ = transpose_
    split = slicing.split_method
    broadcast_to = broadcasting.expand
    moveaxis = permuting.movedim
    swapdims = permuting.transpose
    T = property(permuting.reverse_dims)
    mT = property(permuting.adjoint)
    H = property(permuting.t)
    mH = mT
    real = property(permuting.real)
    conj = resolve_conj = resolve_neg = to_dense = permuting.real
    as_strided = strided.as_strided
    as_strided_ = inplace_view(strided.as_strided)
    resize_ = strided.resize_
    resize_as_ = strided.resize_as_
    set_ = strided.set_
    is_set_to = strided.is_set_to
    diagonal_scatter = replacing.diagonal_scatter
    select_scatter = replacing.select_scatter
    slice_scatter = replacing.slice_scatter
