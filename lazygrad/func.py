"""Transforms of functions. Each is built on `autograd.grad` or on a loop, so they nest freely."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad import autograd
from lazygrad.nn.modules.module import Module
from lazygrad.nn.utils.stateless import functional_call
from lazygrad.tensors.base import mode
from lazygrad.tensors.jit.spies import current_trace
from lazygrad.tensors.ops.creation import zeros_like
from lazygrad.tensors.ops.random import default_generator
from lazygrad.tensors.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state", "vjp",
    "vmap",
]  # fmt: skip

Function = Callable[..., Any]
Positions = int | tuple[int, ...]


def _reaches_beyond(tree: Any, own: Sequence[Tensor]) -> bool:
    """Whether the history of a tree has a leaf other than these."""
    seen = set(map(id, own))
    edges = [x._edge() for x in tree_leaves(tree) if isinstance(x, Tensor)]
    while edges:
        source = edges.pop()
        source = source[0] if isinstance(source, tuple) else source  # type: ignore[assignment]
        if source is not None and id(source) not in seen:
            if isinstance(source, Tensor):
                return True
            seen.add(id(source))
            edges += source.edges  # type: ignore[attr-defined]
    return False


def _variable(x: Tensor) -> Tensor:
    """A tensor of its own, so that other uses of `x` are constants to this transform."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _detached(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, tree)


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its gradient to those of the primals."""
    with autograd.enable_grad():
        variables, shape = tree_flatten(given := tree_map(_variable, primals))
        result = func(*given)
    outputs, structure = tree_flatten(result[0] if has_aux else result)
    is_inner = mode.grad and _reaches_beyond(result, variables)  # so the results need a history too

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> tuple[Any, ...]:
        seeds = structure.flatten_up_to(cotangents)
        if create_graph is None:
            create_graph = mode.grad and (is_inner or any(seed.requires_grad for seed in seeds))
        used = [i for i, y in enumerate(outputs) if y.requires_grad]
        if not used:
            return shape.unflatten(map(zeros_like, variables))
        ends, seeds = [outputs[i] for i in used], [seeds[i] for i in used]
        found = autograd.grad(ends, variables, seeds, retain_graph, create_graph, allow_unused=True)
        return shape.unflatten(zeros_like(x) if g is None else g for x, g in zip(variables, found, strict=True))

    shown = result if is_inner else _detached(result)
    return (shown[0], pull, shown[1]) if has_aux else (shown, pull)


def _vjp_at(func: Function, argnums: Positions, has_aux: bool, args: Sequence[Any], kwargs: Any) -> tuple[Any, ...]:
    """As `vjp`, for the arguments at some positions. The third item is a list of the auxiliary result, if any."""
    positions = [range(len(args))[i] for i in ([argnums] if isinstance(argnums, int) else argnums)]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"argnums must name each argument once, but is {argnums}")

    def partly(*chosen: Any) -> Any:
        given = dict(zip(positions, chosen, strict=True))
        return func(*(given.get(i, x) for i, x in enumerate(args)), **kwargs)

    result, pull, *aux = vjp(partly, *(args[i] for i in positions), has_aux=has_aux)
    return result, (lambda seed: pull(seed)[0]) if isinstance(argnums, int) else pull, aux


def grad_and_value(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        value, pull, aux = _vjp_at(func, argnums, has_aux, args, kwargs)
        if not isinstance(value, Tensor) or value.ndim:
            raise RuntimeError("grad: the function must return a tensor of no dimensions. For others, use jacrev.")
        return pull(value.new_ones(())), (value, *aux) if has_aux else value

    return transformed


def grad(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        gradient, value = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return transformed


def jvp(func: Function, primals: Any, tangents: Any, *, has_aux: bool = False) -> tuple[Any, ...]:
    """`vjp`'s function is linear, and this is its transpose."""
    result, pull, *aux = vjp(func, *primals, has_aux=has_aux)
    is_inner = any(x.requires_grad for x in tree_leaves((result, tangents)))
    (pushed,) = vjp(pull, tree_map(zeros_like, result))[1](tuple(tangents), create_graph=mode.grad and is_inner)
    return result, pushed, *aux


def jacrev(func: Function, argnums: Positions = 0, *, has_aux: bool = False, chunk_size: int | None = None) -> Function:
    """It takes one backward pass for each element of the result."""

    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, pull, aux = _vjp_at(func, argnums, has_aux, args, kwargs)

        def rows(y: Tensor) -> Any:
            units = y.new_ones(y.numel()).diag().view(-1, *y.shape)
            found = vmap(lambda unit: pull(tree_map(lambda x: unit if x is y else zeros_like(x), result)))(units)
            return tree_map(lambda x: x.reshape(y.shape + x.shape[1:]), found)

        result = tree_map(lambda y: y.view_as(y), result)  # so that a tensor which is returned twice is two
        return (tree_map(rows, result), *aux) if has_aux else tree_map(rows, result)

    return transformed


def jacfwd(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """As `jacrev`."""
    return jacrev(func, argnums, has_aux=has_aux)


def hessian(func: Function, argnums: Positions = 0) -> Function:
    return jacrev(jacrev(func, argnums), argnums)


def _dimensions(dims: Any, tree: Any) -> list[int | None]:
    """One for each leaf of the tree, of which `dims` may be a prefix."""
    given, prefix = tree_flatten(tuple(dims) if isinstance(dims, list) and isinstance(tree, tuple) else dims)
    return [dim for dim, part in zip(given, prefix.flatten_up_to(tree), strict=True) for _ in tree_leaves(part)]


def _rewinder() -> Callable[[], None]:
    """A function that takes the default generator back to where it is now. Under `jit`, each replay does the same."""
    trace, calls = current_trace(), 0

    def note() -> None:
        nonlocal calls
        calls = default_generator._calls

    def rewind() -> None:
        default_generator._calls = calls

    if trace is None:
        note()
        return rewind
    trace.repeat(note)
    return functools.partial(trace.repeat, rewind)


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Function:
    """It calls the function once for each item, so its cost grows with their number."""
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"vmap: randomness must be 'error', 'different' or 'same', not {randomness!r}")

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        pairs = list(zip(leaves, _dimensions(in_dims, args), strict=True))
        counts = {x.shape[dim] if isinstance(x, Tensor) and x.ndim else 0 for x, dim in pairs if dim is not None}
        if len(counts) != 1 or 0 in counts:
            raise ValueError(f"vmap: the mapped tensors must have one size above 0, but have {sorted(counts)}")
        columns = [[x] * max(counts) if dim is None else x.unbind(dim) for x, dim in pairs]
        draws, results = default_generator._calls, []
        rewind = _rewinder() if randomness == "same" else lambda: None
        for items in zip(*columns, strict=True):
            rewind()
            results.append(func(*structure.unflatten(items), **kwargs))
            if randomness == "error" and default_generator._calls != draws:
                raise RuntimeError("vmap: the function draws random numbers, so pass randomness='different' or 'same'")
        dims = iter(_dimensions(out_dims, results[0]))
        return tree_map(lambda *parts: parts[0] if (dim := next(dims)) is None else stack(parts, dim), *results)

    return mapped


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    def stacked(*parts: Tensor) -> Tensor:
        return stack(parts).detach().requires_grad_(parts[0].requires_grad)

    return tree_map(stacked, *((dict(x.named_parameters()), dict(x.named_buffers())) for x in models))
