"""Products of a function's Jacobian with a vector, from either side, and gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.transforms.scope import Scope, guarded
from lazygrad.core.base import Storage, mode
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.ops.creation import ones_like, zeros_like
from lazygrad.ops.random.defaults import rewinder
from lazygrad.ops.shapes.in_place import inplace_view
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.forward import Forward
from lazygrad.transforms.linear import Linear
from lazygrad.transforms.pullback import pullback
from lazygrad.transforms.steps import renewed, same_view, viewed
from lazygrad.transforms.tangent_storage import lie_alike
from lazygrad.trees import TreeSpec, tree_flatten, tree_map

Function = Callable[..., Any]
Positions = int | tuple[int, ...]


def _outside_inference() -> ModeSwitch:
    """Leaves inference mode, since a transform differentiates its function whatever the caller has turned off."""
    return ModeSwitch(mode.grad, inference=False)


def tensors_of(tree: Any, what: str, error: type[Exception] = RuntimeError) -> tuple[list[Tensor], TreeSpec]:
    leaves, structure = tree_flatten(tree)
    for x in leaves:
        if not isinstance(x, Tensor):
            raise error(f"{what} must be tensors, not {type(x).__name__}")
    return leaves, structure


def _split(result: Any, has_aux: bool, name: str) -> tuple[list[Tensor], TreeSpec, list[Tensor], TreeSpec]:
    """The leaves and the structure of a function's output, and of its auxiliary result."""
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise RuntimeError(f"{name}: with has_aux=True, the function must return a tuple (output, aux)")
    output, aux = result if has_aux else (result, ())
    outputs, structure = tensors_of(output, f"{name}: the function's outputs")
    if not outputs:
        raise RuntimeError(f"{name}: the function must return at least one tensor")
    return outputs, structure, *tensors_of(aux, f"{name}: the auxiliary results")


class Differentiated:
    """One run of a function whose arguments and results are trees, ready for gradients to be pulled back through."""

    def __init__(self, name: str, func: Function, primals: Sequence[Any], has_aux: bool) -> None:
        self.inputs, self.input_tree = tensors_of(tuple(primals), f"{name}: the differentiated arguments", ValueError)
        self._always_records = name == "grad"  # in PyTorch

        def flat(variables: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            scope = Scope(variables)
            result = scope.run(func, self.input_tree.unflatten(variables))
            outputs, self.output_tree, aux, self._aux_tree = _split(result, has_aux, name)
            self._aux_count = len(aux)
            return outputs, aux + scope.stopped

        with _outside_inference():
            self._pullback = pullback(flat, self.inputs, hides_hooks=True, is_kept=name == "vjp")
        aux, self._stopped = self._pullback.others[: self._aux_count], self._pullback.others[self._aux_count :]
        self.outputs = guarded(self._pullback.outputs, self._stopped)
        self.result = self.output_tree.unflatten(self.outputs)
        self.aux = (self._aux_tree.unflatten(guarded(aux, self._stopped)),) if has_aux else ()

    def pull(self, seeds: Sequence[Tensor | None], retain: bool = True, create: bool | None = None) -> list[Tensor]:
        before = mode.as_if_recorded
        try:
            with _outside_inference():
                mode.as_if_recorded = self._always_records or (mode.grad and create is None)
                found = self._pullback.pull(seeds, retain, create)
                pulled = [zeros_like(x) if g is None else g for x, g in zip(self.inputs, found, strict=True)]
                return pulled if create is False else guarded(pulled, self._stopped)
        finally:
            mode.as_if_recorded = before

    def end(self) -> None:
        self._pullback.end()

    def check_outputs_are_floats(self, name: str) -> None:
        for y in self.outputs:
            if not y.dtype.is_inexact:
                raise RuntimeError(f"{name}: the function's outputs must be floating point, not {y.dtype.name}")


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its gradient to those of the primals."""
    run = Differentiated("vjp", func, primals, has_aux)
    run.check_outputs_are_floats("vjp")

    def pull(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> tuple[Any, ...]:
        seeds, structure = tree_flatten(cotangents)
        if structure != run.output_tree:
            raise RuntimeError("vjp: the cotangents must have the structure of the function's output")
        return run.input_tree.unflatten(run.pull(seeds, retain_graph, create_graph))

    return run.result, pull, *run.aux


def _as_constants(tree: Any) -> Any:
    """The tree with a view in place of each tensor that has history. The running `Scope` hides that of a view."""
    if isinstance(tree, Tensor):
        return tree if tree._edge() is None else same_view(tree)
    leaves, structure = tree_flatten(tree)
    tracked = [isinstance(x, Tensor) and x._edge() is not None for x in leaves]
    if not any(tracked):
        return tree
    return structure.unflatten(same_view(x) if is_tracked else x for x, is_tracked in zip(leaves, tracked, strict=True))


def with_some(
    func: Function, argnums: Positions, args: Sequence[Any], kwargs: Any, other: Function = lambda x: x
) -> tuple[Function, tuple[Any, ...]]:
    """The function of the arguments at some positions, and those arguments. The rest pass through `other`."""
    given = (argnums,) if isinstance(argnums, int) else argnums
    if not (isinstance(given, tuple) and given and all(isinstance(i, int) for i in given)):
        raise RuntimeError(f"argnums must be an int or a tuple of some, not {argnums!r}")
    if not all(-len(args) <= i < len(args) for i in given):
        raise RuntimeError(f"argnums is {argnums}, but there are only {len(args)} positional arguments")
    positions = [i % len(args) for i in given]
    if len(set(positions)) < len(positions):
        raise RuntimeError(f"argnums must name each argument once, but is {argnums}")

    def partly(*chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen, strict=True))
        return func(*(replaced[i] if i in replaced else other(x) for i, x in enumerate(args)), **other(kwargs))

    return partly, tuple(args[i] for i in positions)


def grad_and_value(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of a scalar function for some of its arguments, and then its result."""

    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        run = Differentiated("grad", *with_some(func, argnums, args, kwargs, _as_constants), has_aux)
        if not isinstance(run.result, Tensor) or run.result.ndim:
            raise RuntimeError("grad: the function must return a tensor of no dimensions. For others, use jacrev.")
        if run.result.is_complex():
            raise RuntimeError(f"grad: the function must return a real scalar, not {run.result.dtype}")
        with _outside_inference() if mode.inference else contextlib.nullcontext():  # a gradient may view this seed
            found = run.input_tree.unflatten(run.pull([ones_like(run.result)]))
        run.end()
        return found[0] if isinstance(argnums, int) else found, (run.result, *run.aux) if has_aux else run.result

    return transformed


def grad(func: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of a scalar function for some of its arguments."""
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        gradient, value = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return transformed


_reshape_in_place = inplace_view(viewed)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and its derivative along the tangents, from one pass in forward mode."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp: the primals must be a tuple of arguments, not {type(primals).__name__}")
    (inputs, structure), (seeds, other) = tensors_of(primals, "jvp: primals"), tensors_of(tangents, "jvp: tangents")
    if structure != other or not inputs:
        raise RuntimeError("jvp: the primals and the tangents must have one structure, with at least one tensor")
    level = Forward()
    with _outside_inference():
        with level.opened():
            scope = Scope()  # first, so that it hides the duals' history from outside
            duals = [*map(level.dual, inputs, seeds)]
            chains = [x._chain for x in duals]
            outputs, output_tree, aux, aux_tree = _split(scope.run(func, structure.unflatten(duals)), has_aux, "jvp")
            level.check_inputs()
            storages: dict[Storage, Tensor] = {}
            pushed = [level.placed_tangent(y, storages) for y in outputs]
            level.note_results(storages)
            reshapings = [[*x._chain][len([*old]) :] for x, old in zip(duals, chains, strict=True)]
        level.release([*outputs, *aux])
        for x, seed, path in zip(inputs, seeds, reshapings, strict=True):
            if path and (seed.dtype, seed.shape) == (x.dtype, x.shape) and lie_alike(x, seed):
                _reshape_in_place(seed, path)  # PyTorch's dual has that very tensor as its tangent
        if strict and any(tangent is None for tangent in pushed):
            raise RuntimeError("jvp: an output does not depend on the inputs, which strict=True does not allow")
        filled = [zeros_like(y) if tangent is None else tangent for y, tangent in zip(outputs, pushed, strict=True)]
        outputs, filled, aux = (guarded(results, scope.stopped) for results in (outputs, filled, aux))
    return output_tree.unflatten(outputs), output_tree.unflatten(filled), *[aux_tree.unflatten(aux)] * has_aux


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """The result, and a function from tangents to its derivative along them. As in PyTorch, `func` runs twice."""
    point, structure = tensors_of(tree_map(Tensor.clone, primals), "linearize: primals")
    rewind, result = rewinder(), func(*primals)
    rewind()
    seeds = [renewed(zeros_like(x)) for x in point]
    level, specs = Linear(seeds), [x._spec for x in point]
    with level.opened():
        pushed, output_tree = tree_flatten(jvp(func, structure.unflatten(point), structure.unflatten(seeds))[1])
        pushed = [*map(level.operand, pushed)]

    def push(*tangents: Any) -> Any:
        given, other = tensors_of(tangents, "linearize: tangents")
        if other != structure or [x._spec for x in given] != specs:
            raise RuntimeError(
                "linearize: the tangents must have the structure, shapes, dtypes and devices of the primals"
            )
        return output_tree.unflatten(level.replay(given, pushed))

    return result, push
