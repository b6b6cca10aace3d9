"""Runs a program's text in lazygrad, in PyTorch, or in PyTorch with error bounds."""

import functools
import math

import numpy as np
import torch

import lazygrad
from differential.bounds import Bounds
from differential.composites import Composites

MAX_ELEMENTS = 1 << 19
_ODD_FLOATS = (math.nan, math.inf, -math.inf, -0.0, -0.0, -0.0, 0.5, 257, 2049, -60000)


def dtype_name(dtype):
    return str(dtype).rpartition(".")[2]


class Runner:
    """Its public methods are the functions that a program may call."""

    def __init__(self, T):
        self.T, self.run, self.results, self.kept, self.state = T, 0, [], [], {}
        helpers = ("new", "lasting", "places", "part", "gradients", "backward", "jit", "realize", "read", "keep")
        self.names = {"T": T, "F": T.nn.functional} | {name: getattr(self, name) for name in helpers}

    def execute(self, source):
        """What the program read, each with a description of where."""
        exec(compile(source, "<program>", "exec"), self.names)
        for run, arguments in enumerate(self.names["RUNS"]):
            self.run = run
            self.names["program"](**arguments)
        self.run = "after the last"
        self.read(*self.kept, *self.state.values())
        self.names.clear()
        return self.results

    def _random(self, seed, shape):
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError("the tensor would be too large")
        return np.random.default_rng([seed, self.run])

    def new(self, seed, shape, dtype="float32", odd=False):
        """Small integers, which differ from run to run. `odd` adds a few of the dtype's awkward values."""
        random, name = self._random(seed, shape), dtype_name(dtype)
        values = random.integers(-3, 4, tuple(shape)).astype("float32" if "float" in name else name)
        if odd and values.size and name != "bool":
            choices = _ODD_FLOATS if "float" in name else (np.iinfo(name).min, np.iinfo(name).max)
            values.flat[random.integers(0, values.size, 3)] = random.choice(np.array(choices, values.dtype), 3)
        return self.T.tensor(values, dtype=getattr(self.T, name))

    def lasting(self, seed, shape, dtype, odd=False):
        """As `new`, but later runs with this shape get the same storage, with what earlier ones wrote to it."""
        key = (seed, tuple(shape), dtype)
        if key not in self.state:
            self.state[key] = self.new(seed, shape, dtype, odd)
        return self.state[key].detach()

    def places(self, seed, shape, extent):
        return self.T.tensor(self._random(seed, shape).integers(0, extent, tuple(shape)))

    def part(self, x, axis, start, step):
        return x[(slice(None),) * axis + (slice(start, None, step),)]

    def gradients(self, seed, y, inputs, create_graph=False, second=False):
        """They are cloned because it is not defined which gradients share storage.

        Nor is it whether a gradient's history has an edge that carries only zeros, which a second gradient meets.
        """
        if second and not y.requires_grad:
            return [self.T.zeros_like(x).clone() for x in inputs]
        weights = self.new(seed, y.shape, y.dtype)
        return [
            x.clone() for x in self.T.autograd.grad(y, inputs, weights, True, create_graph, materialize_grads=second)
        ]

    def backward(self, seed, y):
        y.backward(self.new(seed, y.shape, y.dtype), retain_graph=True)

    def jit(self, function):
        """A replay keeps the data that its trace made, so inside it every run makes that of the first."""
        jitted = lazygrad.jit(function) if self.T is lazygrad else function

        def call(*args):
            run, self.run = self.run, 0
            results = jitted(*args)
            self.run = run
            return results

        return call

    def realize(self, *tensors):
        if self.T is lazygrad:
            lazygrad.realize(*tensors)

    def read(self, *tensors):
        self.realize(*tensors)
        for x in tensors:
            self.results.append((f"value {len(self.results)} that was read, in run {self.run}", self._observe(x)))

    def keep(self, *tensors):
        """They are read when all runs have ended."""
        self.kept += tensors

    def _observe(self, x):
        name = dtype_name(x.dtype)
        values = self._values(x, name)
        return name, np.array(values, "float64" if "float" in name else "int64").reshape(tuple(x.shape))

    def _values(self, x, name):
        """Lists are slow, but they are the way to read a bfloat16 without a further kernel."""
        if name == "bfloat16":
            return x.tolist() if self.T is lazygrad else x.float().numpy(force=True)
        return x.numpy(force=True)


def _as_gradient(method):
    @functools.wraps(method)
    def marked(self, *args, **kwargs):
        self.bounds.in_gradient, self.bounds.in_second_gradient = True, kwargs.get("second", False)
        result = method(self, *args, **kwargs)
        self.bounds.in_gradient = self.bounds.in_second_gradient = False
        return result

    return marked


class BoundingRunner(Runner):
    """What it reads is a value, its error bound, and whether its zeros have settled signs."""

    gradients, backward = _as_gradient(Runner.gradients), _as_gradient(Runner.backward)

    def __init__(self):
        super().__init__(torch)

    def execute(self, source):
        self.bounds = Bounds(may_attend="softmax" in source or "attention" in source)
        with Composites(self.bounds), self.bounds:
            return super().execute(source)

    def _observe(self, x):
        with torch.utils._python_dispatch._disable_current_modes():
            error = self.bounds.error(x)
            error = np.zeros(x.shape) if error is None else error.numpy().copy()
            return super()._observe(x)[1], error, self.bounds.is_signed(x)
