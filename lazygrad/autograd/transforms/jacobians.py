"""Whole Jacobians and Hessians: `vmap` over the unit vectors, in reverse or in forward mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.transforms.derivatives import Differentiated, Function, Positions, jvp, tensors_of, with_some
from lazygrad.autograd.transforms.mapping import vmap
from lazygrad.core.aliasing.views import alias
from lazygrad.core.base import mode
from lazygrad.ops.creation import arange
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.writing import batched_like
from lazygrad.trees import tree_flatten, tree_map


def unit_vectors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor, its part of every unit vector of the space that they span together."""
    total, start, parts = sum(x.numel() for x in tensors), 0, []
    for x in tensors:
        rows, columns = arange(total, device=x.device), arange(start, start + x.numel(), device=x.device)
        parts.append((rows[:, None] == columns).to(x.dtype).view(total, *x.shape))
        start += x.numel()
    return parts


def blocks(whole: Tensor, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """The dimension that counts `unit_vectors`, as one part in the shape of each tensor."""
    dim %= whole.ndim
    parts = zip(whole.split([x.numel() for x in tensors], dim), tensors, strict=True)
    return [part.reshape(whole.shape[:dim] + x.shape + whole.shape[dim + 1 :]) for part, x in parts]


def rows_of(
    pull: Callable[[Any], Sequence[Tensor]], outputs: Sequence[Tensor], chunk_size: int | None = None
) -> list[tuple[Tensor, ...]]:
    """For each output, its Jacobian by each input."""
    columns = vmap(pull, chunk_size=chunk_size)(unit_vectors(outputs))
    return [*zip(*(blocks(_with_items_of(outputs, column), outputs, 0) for column in columns), strict=True)]


def _with_items_of(tensors: Sequence[Tensor], y: Tensor) -> Tensor:
    """Under `vmap`, PyTorch's unit vectors have the items of their tensors. So even a constant Jacobian has."""
    if not mode.levels or all(batched_like(x, y) is y for x in tensors):
        return y
    return mode.levels[-1].hide_layout(tensors, y)


def _check_real(name: str, tensors: Sequence[Tensor]) -> None:
    """Only a holomorphic function has a complex Jacobian."""
    if any(x.is_complex() for x in tensors):
        raise RuntimeError(f"{name}: expected real tensors, but got a complex one. Pass its view_as_real")


def jacrev(func: Function, argnums: Positions = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """A function that gives the Jacobian, from one backward pass for all rows, or for `chunk_size` at a time."""
    if chunk_size is not None and chunk_size <= 0:
        raise ValueError(f"jacrev: chunk_size must be None or greater than 0, not {chunk_size}")

    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        run = Differentiated("jacrev", *with_some(func, argnums, args, kwargs), has_aux)
        run.check_outputs_are_floats("jacrev")
        _check_real("jacrev", [*run.inputs, *run.outputs])
        rows = [*map(run.input_tree.unflatten, rows_of(run.pull, run.outputs, chunk_size))]
        run.end()
        jacobian = run.output_tree.unflatten(row[0] if isinstance(argnums, int) else row for row in rows)
        return (jacobian, *run.aux) if has_aux else jacobian

    return transformed


def jacfwd(func: Function, argnums: Positions = 0, has_aux: bool = False, *, randomness: str = "error") -> Function:
    """A function that gives the Jacobian, from one forward pass for all columns."""

    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        partly, primals = with_some(func, argnums, args, kwargs)
        inputs, structure = tensors_of(primals, "jacfwd: the differentiated arguments")
        _check_real("jacfwd", inputs)

        def push(units: list[Tensor]) -> Any:
            return jvp(partly, primals, structure.unflatten([*map(alias, units)]), has_aux=has_aux)[1:]

        columns, *aux = vmap(push, randomness=randomness)(unit_vectors(inputs))
        leaves, output_tree = tree_flatten(columns)
        leaves = [_with_items_of(inputs, y) for y in leaves]
        rows = [structure.unflatten(blocks(y.movedim(0, -1), inputs, -1)) for y in leaves]
        jacobian = output_tree.unflatten(row[0] if isinstance(argnums, int) else row for row in rows)
        return (jacobian, tree_map(lambda x: x[0], *aux)) if has_aux else jacobian

    return transformed


def hessian(func: Function, argnums: Positions = 0) -> Function:
    """A function that gives the second derivatives, in forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)
