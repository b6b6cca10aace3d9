"""`vmap`: calls a function once, with tensors that each stand for every item of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.aliasing.repeats import doubt_repeats
from lazygrad.core.aliasing.twins import keep_twins
from lazygrad.core.arguments import axis
from lazygrad.core.base import Storage
from lazygrad.core.conversion import in_order
from lazygrad.core.layout.strides import geometry_of
from lazygrad.core.layout.unknown import forget_strides, is_unknown
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.ops.random.defaults import rewinder
from lazygrad.ops.shapes import cat
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.batch import Batch
from lazygrad.trees import TreeSpec, tree_flatten, tree_leaves

Function = Callable[..., Any]


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """The function for a batch, which lies along `in_dims` of the arguments and `out_dims` of the results."""
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'different' or 'same', not {randomness!r}")
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"vmap: chunk_size must be None or greater than 0, not {chunk_size}")
    if type(out_dims) is not int and not all(dim is None or isinstance(dim, int) for dim in tree_leaves(out_dims)):
        raise ValueError(f"vmap: out_dims must be an int, None or a collection of them, not {out_dims!r}")

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = _input_dims(in_dims, structure, args, leaves)
        leaves = [x.movedim(dim, 0) if dim else x for x, dim in zip(leaves, dims, strict=True)]
        sizes = {x.shape[0] for x, dim in zip(leaves, dims, strict=True) if dim is not None}
        if len(sizes) != 1:
            raise ValueError(f"vmap: expected mapped tensors with one size along their in_dims, but got {[*sizes]}")
        (size,) = sizes

        def run(count: int, parts: Sequence[Any]) -> tuple[list[Any], list[int | None], TreeSpec]:
            level = Batch(count, randomness)
            with level.opened():
                items = [x if dim is None else level.enter(x) for x, dim in zip(parts, dims, strict=True)]
            before = [(x, x._chain, geometry_of(x)) for x, dim in zip(items, dims, strict=True) if dim is not None]
            called = _call(level, lambda: func(*structure.unflatten(items), **kwargs), out_dims)
            if chunk_size is None and any(x._chain is not chain and geometry_of(x) != old for x, chain, old in before):
                raise NotImplementedError(
                    "vmap: the function reshaped an argument in place, as with unsqueeze_, which in PyTorch reshapes "
                    "the caller's tensor too. Use the form that returns a view, such as unsqueeze."
                )
            return called

        if chunk_size is None:
            results, _, shape = run(size, leaves)
            return shape.unflatten(results)
        rewind, chunks = rewinder() if randomness == "same" else lambda: None, []
        for start in range(0, max(size, 1), chunk_size):
            rewind()
            parts = [x if d is None else _chunk(x, start, chunk_size) for x, d in zip(leaves, dims, strict=True)]
            results, places, shape = run(min(chunk_size, size - start), parts)
            chunks.append(results)
        return shape.unflatten(ys[0] if dim is None else cat(ys, dim) for dim, *ys in zip(places, *chunks, strict=True))

    return mapped


@unknown_gradient_strides
def _chunk(x: Tensor, start: int, size: int) -> Tensor:
    return x[start : start + size]


def _call(level: Batch, function: Callable[[], Any], out_dims: Any) -> tuple[list[Any], list[int | None], TreeSpec]:
    """The leaves of the result, the axis at which each has the batch, and their structure."""
    with level.opened():
        result = function()
        level.check_inputs()
        leaves, structure = tree_flatten(result)
        are_batched = [isinstance(y, Tensor) and level.owns(y._value()) for y in leaves]
    if isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    dims = _for_each_leaf(out_dims, structure, result, "out_dims")
    storages: dict[Storage, Tensor] = {}
    for i, (y, is_batched, dim) in enumerate(zip(leaves, are_batched, dims, strict=True)):
        if dim is None:
            if is_batched:
                raise ValueError("vmap: a result whose out_dim is None must not depend on the batch")
        elif not isinstance(y, Tensor):
            raise ValueError(f"vmap: the function must return tensors, not {type(y).__name__}, unless out_dim is None")
        else:
            dims[i] = dim = axis(dim, y.ndim + 1)
            items = level.leave(y, storages) if is_batched else _repeated(y, level.size)
            leaves[i] = items.movedim(0, dim) if dim else items
    keep_twins(storages)
    return leaves, dims, structure


def _repeated(y: Tensor, size: int) -> Tensor:
    """A result that is the same for all items. One with unknown strides may have had items in PyTorch."""
    items = y.expand(size, *y.shape)
    return doubt_repeats(forget_strides(in_order(items, range(items.ndim)))) if is_unknown(y) else items


def _input_dims(in_dims: Any, structure: TreeSpec, args: tuple[Any, ...], leaves: Sequence[Any]) -> list[int | None]:
    if not isinstance(in_dims, int | tuple):
        raise ValueError(f"vmap: in_dims must be an int or a tuple that matches the arguments, not {in_dims!r}")
    dims = _for_each_leaf(in_dims, structure, args, "in_dims")
    for i, (x, dim) in enumerate(zip(leaves, dims, strict=True)):
        if dim is None:
            continue
        if not isinstance(dim, int):
            raise ValueError(f"vmap: an in_dim must be an int or None, not {dim!r}")
        if not isinstance(x, Tensor):
            raise ValueError(f"vmap: an argument of type {type(x).__name__} cannot be mapped. Use None as its in_dim.")
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(f"vmap: in_dim {dim} is out of range for a tensor of shape {tuple(x.shape)}")
        dims[i] = dim % x.ndim
    return dims


def _for_each_leaf(dims: Any, structure: TreeSpec, tree: Any, name: str) -> list[int | None]:
    """One dimension for each leaf of the tree, of which `dims` may be a prefix."""
    if type(dims) is int:
        return [dims] * structure.num_leaves
    if type(dims) is type(tree) is tuple and len(dims) == len(tree) and {*map(type, dims)} <= {int, type(None)}:
        return [dim for dim, part in zip(dims, structure.children_specs, strict=True) for _ in range(part.num_leaves)]
    given, prefix = tree_flatten(dims)
    try:
        parts = prefix.flatten_up_to(tree)
    except ValueError:
        raise ValueError(f"vmap: {name}={dims!r} does not match the structure of what it describes") from None
    return [dim for dim, part in zip(given, parts, strict=True) for _ in tree_leaves(part)]
