"""Runs one of PyTorch's OpInfo samples under a transform in both frameworks."""

import random

import torch
from opinfo import replay
from oracle import noise

import lazygrad


class Case:
    """A sample's operation, as a function of the tensors among its arguments."""

    def __init__(self, T, device, name, sample):
        self.T, self.device, self.operation = T, device, replay.function(T, name)
        self.arguments, self.tensors = replay.Arguments(T, device, sample), []
        self._replaced((self.arguments.args, self.arguments.kwargs), self.tensors.append)
        self.tracked = [i for i, x in enumerate(self.tensors) if x.requires_grad]
        self.tensors = [x.detach() for x in self.tensors]

    def _replaced(self, tree, replace):
        if isinstance(tree, dict):
            return {key: self._replaced(x, replace) for key, x in tree.items()}
        if isinstance(tree, list | tuple):
            return (list if isinstance(tree, list) else tuple)(self._replaced(x, replace) for x in tree)
        return replace(tree) if isinstance(tree, self.T.Tensor) else tree

    def __call__(self, *tensors):
        given = iter(tensors)
        args, kwargs = self._replaced((self.arguments.args, self.arguments.kwargs), lambda _: next(given))
        return [y for y in replay._flat(self.operation(*args, **kwargs)) if isinstance(y, self.T.Tensor)]

    def of_tracked(self, tensors):
        """The results that are floats or complex, as a function of the tensors that take gradients, and those."""

        def function(*tracked):
            given = dict(zip(self.tracked, tracked, strict=True))
            results = self(*(given.get(i, x) for i, x in enumerate(tensors)))
            return [y for y in results if y.is_floating_point() or y.is_complex()]

        return function, tuple(tensors[i] for i in self.tracked)

    def noise_like(self, tensors, lead=()):
        return [noise(self.T, self.device, *lead, *x.shape, dtype=x.dtype, seed=i) for i, x in enumerate(tensors)]

    def batches(self):
        """Some of the tensors with two items, and their `in_dims`. Floats differ a little, to stay in their domain."""
        chosen = random.Random(sum(x.numel() for x in self.tensors))
        dims = [chosen.choice([0, None]) for _ in self.tensors]
        dims[chosen.randrange(len(dims))] = 0
        pairs = [self.T.stack([x, x * 0.97 if i in self.tracked else x]) for i, x in enumerate(self.tensors)]
        return [x if dim is None else pair for x, pair, dim in zip(self.tensors, pairs, dims, strict=True)], tuple(dims)

    def mapped(self, function, operands, dims):
        """PyTorch runs a loop, so that its own batching rules are not the oracle."""
        if self.T is lazygrad:
            return lazygrad.vmap(function, dims)(*operands)
        items = [function(*(x if d is None else x[i] for x, d in zip(operands, dims, strict=True))) for i in range(2)]
        return [*map(torch.stack, zip(*items, strict=True))]

    def gradients(self, *tensors):
        function, primals = self.of_tracked(tensors)
        results, pull = self.T.func.vjp(function, *primals)
        return [*pull([(y.detach() * 0 + self._weights(y)).nan_to_num(1, 1, 1) for y in results])]

    def _weights(self, y):
        return self.T.arange(y.numel(), dtype=y.dtype.to_real()).view(y.shape).cos()


def _jvp(case):
    function, primals = case.of_tracked(case.tensors)
    return case.T.func.jvp(function, primals, tuple(case.noise_like(primals)))[1]


def _jvp_of_gradient(case):
    def function(*tracked):
        given = dict(zip(case.tracked, tracked, strict=True))
        return case.gradients(*(given.get(i, x) for i, x in enumerate(case.tensors)))

    primals = tuple(case.tensors[i] for i in case.tracked)
    return case.T.func.jvp(function, primals, tuple(case.noise_like(primals)))[1]


def _gradient_of_vmap(case):
    operands, dims = case.batches()
    leaves = [operands[i].requires_grad_() for i in case.tracked]
    results = [y for y in case.mapped(case, operands, dims) if y.requires_grad]
    return case.T.autograd.grad(results, leaves, case.noise_like(results), materialize_grads=True)


KINDS = {
    "vmap": lambda case: case.mapped(case, *case.batches()),
    "jvp": _jvp,
    "vmap_of_gradient": lambda case: case.mapped(case.gradients, *case.batches()),
    "gradient_of_vmap": _gradient_of_vmap,
    "jvp_of_gradient": _jvp_of_gradient,
}


def check(kind, name, sample, device):
    """Whether there was something to compare, which there is not if PyTorch refuses."""
    theirs = Case(torch, "cpu", name, sample)
    if not (theirs.tensors if kind == "vmap" else theirs.tracked):
        return False
    try:
        want = KINDS[kind](theirs)
    except (RuntimeError, ValueError):
        return False
    with lazygrad.device(device):
        replay._assert_close(KINDS[kind](Case(lazygrad, device, name, sample)), want, kind, elementwise=False)
    return True
