"""A program as it is written. It grows by trial: a line stays if PyTorch accepts it in every run."""

import itertools
import random
import re
from types import SimpleNamespace

import numpy as np
import torch

from differential.inputs import dtype_name
from differential.program import Line
from differential.running import Runner

_TENSOR_OR_ARRAY = re.compile(r"\b[av]\d+\b")


class Unfit(Exception):
    """The lines of an attempt are not to be kept."""


class Unrepeatable(Exception):
    """PyTorch accepted a line only because of what a discarded attempt had done before it."""


REFUSALS = (Unfit, RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, AssertionError, AttributeError)
REFUSALS += (BufferError, OverflowError)


def named_in(text):
    """The tensors and arrays."""
    return list(dict.fromkeys(_TENSOR_OR_ARRAY.findall(text)))


def overlaps_itself(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach and x.numel():
            return True
        reach += stride * max(size - 1, 0)
    return False


def _allocation(x):
    if isinstance(x, np.ndarray):
        return np.lib.array_utils.byte_bounds(x)
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _share_allocation(a, b):
    (first, first_end), (second, second_end) = _allocation(a), _allocation(b)
    is_same = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.untyped_storage() is b.untyped_storage()
    return is_same or max(first, second) < min(first_end, second_end)


def share_elements(a, b):
    return bool(a.numel() and b.numel()) and np.shares_memory(*map(_as_array, (a, b)))


def _as_array(x):
    """Without `numpy()`, which refuses some tensors and keeps the others from growing."""
    steps = tuple(step * x.itemsize for step in x.stride())
    fields = {"data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": steps, "typestr": f"<u{x.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=fields))


class Trials:
    """Tensors are named v0, v1 and so on, arrays a0, and attempts that may have met a bad value d0."""

    def __init__(self, runs, seed, most):
        self.runs = [run for place, run in enumerate(runs) if run not in runs[:place]]
        self.random, self.most = random.Random(seed), most  # elements of a tensor
        self.batch = 1  # how many times the lines will run, under `vmap`
        self.lines, self.numbers, self.is_jitted = [], itertools.count(), False
        self.draft, self.defined, self.has_written = [], [], False  # by the step that is being tried
        self.restart()

    def restart(self):
        """Run the lines and the draft afresh. No trial has a bad value."""
        self.trials = [Runner(torch).names | run | {"c2": 0, "c3": 0} for run in self.runs]
        try:
            for line in self.lines:
                self.execute(line.text)
        except RuntimeError as error:
            raise Unrepeatable from error
        for line in self.draft:
            self.execute(line.text)

    def execute(self, text):
        code = compile(text, "<trial>", "exec")
        for names in self.trials:
            exec(code, names)

    def values(self, name):
        return [names[name] for names in self.trials]

    def is_tracked(self, name):
        return any(getattr(x, "requires_grad", False) for x in self.values(name))

    def is_leaf(self, name):
        try:
            return all(x.is_leaf for x in self.values(name))
        except RuntimeError:  # PyTorch cannot give a piece of a split a history after a write to its base
            return False

    def sharing(self, name):
        """The tensors and arrays that lie in the same allocation in some run, the oldest first."""
        own, names = self.values(name), named_in(" ".join(line.text for line in self.lines + self.draft))
        return [y for y in names if y in self.trials[0] and any(map(_share_allocation, self.values(y), own))]

    def seed(self):
        return self.random.randrange(100)

    def name(self, letter):
        return f"{letter}{next(self.numbers)}"

    def emit(self, text, *features):
        self.execute(text)
        self.draft.append(Line(text, features, self.is_jitted))

    def define(self, expression, *features, count=None, after=""):
        """New tensors. `after` is text that the line starts with."""
        names = [self.name("v") for _ in range(count or 1)]
        self.emit(f"{after}{names[0] if count is None else '[' + ', '.join(names) + ']'} = {expression}", *features)
        copies = 1 if expression.startswith("new(") else self.batch
        if any(x.numel() * copies > self.most or x.ndim > 5 for name in names for x in self.values(name)):
            raise Unfit
        self.draft[-1] = self.draft[-1]._replace(features=(*features, dtype_name(self.values(names[0])[0].dtype)))
        self.defined += names
        return names
