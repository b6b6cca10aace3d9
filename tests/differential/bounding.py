"""Runs a program in PyTorch, with a bound on the error of each element that it reads."""

import contextlib

import numpy as np
import torch

from differential.bounds import Bounds, unobserved
from differential.composites import Composites
from differential.running import Runner


class BoundingRunner(Runner):
    """The values of a reading are the elements, their bounds, and whether their zeros have settled signs."""

    def __init__(self, device="cpu"):
        super().__init__(torch, device)

    def execute(self, source):
        self.bounds = Bounds(may_attend="softmax" in source or "attention" in source)
        with Composites(self.bounds), self.bounds:
            return super().execute(source)

    @contextlib.contextmanager
    def _derivative(self, order, is_forward=False):
        bounds, before = self.bounds, (self.bounds.order, self.bounds.in_forward_mode)
        bounds.order, bounds.in_forward_mode = bounds.order + order, bounds.in_forward_mode or is_forward
        try:
            yield
        finally:
            bounds.order, bounds.in_forward_mode = before

    def array(self, *args, **kwargs):
        made = super().array(*args, **kwargs)
        self.bounds.export(torch.from_numpy(made))
        return made

    def refill(self, seed, array):
        super().refill(seed, array)
        with unobserved():
            self.bounds.note(torch.from_numpy(array), None)

    def exportable(self, x):
        self.bounds.export(x)
        with unobserved():
            return super().exportable(x)

    def _values(self, x):
        with unobserved():
            return super()._values(x)

    def _observed(self, x, values):
        with unobserved():
            x = torch.from_numpy(x) if isinstance(x, np.ndarray) else x.detach()
            error = self.bounds.error(x)
            return values, np.zeros(x.shape) if error is None else error.numpy().copy(), self.bounds.is_signed(x)
