"""The strides and the sharing of gradients and of `vmap`'s results, on one of PyTorch's samples in several layouts."""

import functools
import random
from typing import NamedTuple

import numpy as np
import torch

from lazygrad.core.aliasing.twins import twins_of
from lazygrad.core.layout.strides import root_storage

# Of the operands, and of the results' gradients.
GRADIENT_LAYOUTS = [
    ("row-major", "row-major"),
    ("row-major", "permuted"),
    ("row-major", "expanded"),
    ("permuted", "row-major"),
    ("permuted", "permuted"),
    ("channels-last", "expanded"),
    ("channels-last", "channels-last"),
    ("gapped", "gapped"),
    ("sliced", "sliced"),
    ("sliced", "expanded"),
    ("any", "any"),
    ("any", "permuted"),
]
# Of the whole batch, and which operands have one.
BATCH_LAYOUTS = [(layout, chosen) for layout in ("row-major", "any") for chosen in ("all", "first", "last")]
BATCH_LAYOUTS += [("permuted", "all"), ("channels-last", "all"), ("sliced", "all")]
BATCH_LAYOUTS += [("inner batch", chosen) for chosen in ("all", "first", "last")]


def arranged(T, x, layout, rng):
    """The same values, unless they are expanded, with other strides."""
    layout = rng.choice(["row-major", "permuted", "channels-last", "gapped", "sliced"]) if layout == "any" else layout
    if layout == "row-major" or not (x.numel() and x.ndim):
        return x
    if layout == "expanded":
        return x.flatten()[0].clone().expand(x.shape)
    if layout == "inner batch":
        return x.movedim(0, axis := rng.randrange(x.ndim) or x.ndim - 1).contiguous().movedim(axis, 0)
    if layout == "sliced":
        return T.stack([x, x], axis := rng.randint(1, x.ndim)).select(axis, 0)
    order = rng.sample(range(x.ndim), x.ndim)
    if layout == "channels-last" and x.ndim > 2:
        order = [0, *range(2, x.ndim), 1]
    elif order == sorted(order):
        order.reverse()
    x = x.permute(order).contiguous()
    x = T.stack([x, x], -1)[..., 0] if layout == "gapped" else x
    return x.permute(np.argsort(order).tolist())


class Layout(NamedTuple):
    strides: list[int] | None  # along the axes where they matter. None if lazygrad says that it does not know them.
    shares: int  # the place of the first result that has its storage, or -1 if a tensor that was given has
    may_share: int  # the same, if the storages that lazygrad has doubts about are one

    def agrees_with(self, theirs):
        return self.strides in (None, theirs.strides) and self.may_share <= theirs.shares <= self.shares


def _layout(T, y, tensors, places):
    try:
        steps = [step for step, extent in zip(y.stride(), y.shape, strict=True) if extent > 1]
    except NotImplementedError:
        steps = None
    if T is torch:
        place = places[[x.untyped_storage()._cdata for x in tensors].index(y.untyped_storage()._cdata)]
        return Layout(steps, place, place)
    storages, own = [*map(root_storage, tensors)], root_storage(y)
    first_twin = min(i for i, x in enumerate(storages) if x is own or x in twins_of(own))
    return Layout(steps, places[storages.index(own)], places[first_twin])


def described(T, given, results):
    """A `Layout` for each result, or None if it has no elements in memory."""
    kept = [y is not None and y.numel() and y.layout == T.strided for y in results]
    kept = [is_kept and not (T is torch and y._is_zerotensor()) for is_kept, y in zip(kept, results, strict=True)]
    tensors = [*given, *(y if is_kept else T.ones(1) for is_kept, y in zip(kept, results, strict=True))]
    places = [*[-1] * len(given), *range(len(results))]
    return [_layout(T, y, tensors, places) if is_kept else None for is_kept, y in zip(kept, results, strict=True)]


def _seeds(T, results, layout, rng):
    return [arranged(T, T.ones(y.shape, dtype=y.dtype, device=y.device), layout, rng) for y in results]


def _gradients(case, function, tensors, layout, rng, create_graph=False):
    """The seeds, and a gradient for each tensor that takes one."""
    leaves = [tensors[i].requires_grad_() for i in case.tracked]
    results = [y for y in function(*tensors) if y is not None and y.requires_grad]
    seeds = _seeds(case.T, results, layout, rng)
    return seeds, case.T.autograd.grad(results, leaves, seeds, allow_unused=True, create_graph=create_graph)


def _batches(case, layout, chosen, rng):
    """The tensors, of which the chosen ones have three items, and their `in_dims`."""
    places = range(len(case.tensors))
    dims = tuple(0 if i in {"all": places, "first": places[:1], "last": places[-1:]}[chosen] else None for i in places)
    wholes = [x if dim is None else case.T.stack([x] * 3) for x, dim in zip(case.tensors, dims, strict=True)]
    layouts = ["row-major" if dim is None and layout == "inner batch" else layout for dim in dims]
    return [arranged(case.T, x, own, rng).detach() for x, own in zip(wholes, layouts, strict=True)], dims


def _gradient(case, layouts, rng, create_graph=False):
    tensors = [arranged(case.T, x, layouts[0], rng).detach() for x in case.tensors]
    return _gradients(case, case, tensors, layouts[1], rng, create_graph)


def _second_gradient(case, layouts, rng):
    tensors = [arranged(case.T, x, layouts[0], rng).detach() for x in case.tensors]
    return _gradients(case, lambda *xs: _gradients(case, case, xs, "row-major", rng, True)[1], tensors, layouts[1], rng)


def _vmap(case, layouts, rng):
    tensors, dims = _batches(case, *layouts, rng)
    return tensors, case.T.vmap(case, dims, randomness="different")(*tensors)


def _gradient_of_vmap(case, layouts, rng):
    tensors, dims = _batches(case, *layouts, rng)
    return _gradients(case, case.T.vmap(case, dims, randomness="different"), tensors, layouts[0], rng)


def _vmap_of_gradient(case, layouts, rng):
    def gradients(*tensors):
        function, primals = case.of_tracked(tensors)
        results, pull = case.T.func.vjp(function, *primals)
        return pull([y.detach().new_ones(y.shape) for y in results])

    tensors, dims = _batches(case, *layouts, rng)
    return tensors, case.T.vmap(gradients, dims, randomness="different")(*tensors)


# Each kind's function gives some tensors that were there before, and the results.
KINDS = {
    "gradient": (_gradient, GRADIENT_LAYOUTS),
    "gradient_with_graph": (functools.partial(_gradient, create_graph=True), GRADIENT_LAYOUTS),
    "second_gradient": (_second_gradient, GRADIENT_LAYOUTS),
    "vmap": (_vmap, BATCH_LAYOUTS),
    "gradient_of_vmap": (_gradient_of_vmap, BATCH_LAYOUTS),
    "vmap_of_gradient": (_vmap_of_gradient, BATCH_LAYOUTS),
}


def run(kind, case, layouts, seed):
    return described(case.T, *KINDS[kind][0](case, layouts, random.Random(seed)))
