"""The `_copy` forms of the views, which give row-major tensors with storage of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.base import Tensor
from lazygrad.core.layout.layouts import contiguous_format
from lazygrad.core.unknown_layouts import unknown_batch_sharing, unknown_gradient_sharing
from lazygrad.ops.keywords import common_keywords

__all__ = [
    "alias_copy", "as_strided_copy", "as_strided_scatter", "detach_copy", "diagonal_copy", "expand_copy", "narrow_copy",
    "permute_copy", "select_copy", "slice_copy", "split_copy", "split_with_sizes_copy", "squeeze_copy", "t_copy",
    "transpose_copy", "unbind_copy", "unfold_copy", "unsafe_chunk", "unsafe_split", "unsqueeze_copy", "view_copy",
    "_CopiesMethods",
]  # fmt: skip


def _copying(name: str, view: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def copy(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        views = getattr(input, name)(*args, **kwargs) if view is None else view(input, *args, **kwargs)
        if isinstance(views, tuple | list):
            return tuple(x.clone(memory_format=contiguous_format) for x in views)
        return views.clone(memory_format=contiguous_format)

    copy.__name__ = copy.__qualname__ = f"{name}_copy"
    return common_keywords(unknown_batch_sharing(copy))


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return x.transpose(0, dim)[start:end:step].transpose(0, dim)


def _view(x: Tensor, size: Any = None, dtype: Any = None) -> Tensor:
    return x.reshape(size) if isinstance(size, Sequence) else x.view(dtype or size)


alias_copy, slice_copy, view_copy = _copying("alias", lambda x: x), _copying("slice", _slice), _copying("view", _view)
as_strided_copy, detach_copy, diagonal_copy = map(_copying, ("as_strided", "detach", "diagonal"))
expand_copy, narrow_copy, permute_copy, select_copy = map(_copying, ("expand", "narrow", "permute", "select"))
split_copy, split_with_sizes_copy, squeeze_copy, t_copy = map(_copying, ("split", "split_with_sizes", "squeeze", "t"))
transpose_copy, unbind_copy, unfold_copy, unsqueeze_copy = map(_copying, ("transpose", "unbind", "unfold", "unsqueeze"))


def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    return input.chunk(chunks, dim)


def unsafe_split(input: Tensor, split_size: int, dim: int = 0) -> Sequence[Tensor]:
    return input.split(split_size, dim)


@unknown_gradient_sharing
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    if src.shape != tuple(size):
        raise RuntimeError(f"as_strided_scatter: src has shape {tuple(src.shape)}, and its place has {tuple(size)}")
    result = input.clone()
    if input.storage_offset() or result.stride() != input.stride():
        raise NotImplementedError("as_strided_scatter: an input with gaps or an offset is not supported")
    result.as_strided(size, stride, storage_offset).copy_(src)
    return result


class _CopiesMethods:
    as_strided_scatter = as_strided_scatter
    narrow_copy = narrow_copy
    unsafe_chunk = unsafe_chunk
    unsafe_split = unsafe_split
