"""Compares what a program reads in lazygrad with what it reads in PyTorch."""

import contextlib
import dataclasses
import textwrap
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import torch

import lazygrad
from differential.running import BoundingRunner, Runner
from lazygrad.engine import plan_cache, recorder
from lazygrad.runtime.backends import open_device
from lazygrad.schedule import packing
from lazygrad.settings import settings


class Refused(Exception):
    """PyTorch does not run the program, so there is nothing to compare."""


@contextlib.contextmanager
def plain_pytorch():
    """Its plain kernels have second gradients, and use no fast algorithms that round in other ways."""
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with warnings.catch_warnings(action="ignore"), math_only, torch.backends.nnpack.flags(False):
        was_enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            yield
        finally:
            torch.backends.mkldnn.enabled = was_enabled


@contextlib.contextmanager
def _fresh_lazygrad(device, gpu_schedules):
    """No plan or pending work is left from another program, so a failure can be repeated on its own."""
    opened = open_device(device)
    target = dataclasses.replace(opened.target, emulates_threads=False) if gpu_schedules else opened.target
    with (
        mock.patch.object(recorder, "plans", plan_cache.PlanCache()),
        mock.patch.object(recorder.thread, "tape", recorder.Tape()),
        mock.patch.object(settings, "numerics", settings.numerics._replace(tf32_convolution=False)),
        mock.patch.object(packing, "MIN_LODGER", 1024),  # or only temporaries of megabytes would live in outputs
        mock.patch.object(opened, "target", target),
        warnings.catch_warnings(action="ignore"),
        lazygrad.device(device),
    ):
        yield


def check(source, device="cpu", gpu_schedules=False):
    """Raises if lazygrad does, or differs. It counts the elements that were compared, by how sharply."""
    source = textwrap.dedent(source)
    with plain_pytorch():
        try:
            expected = Runner(torch).execute(source)
        except Exception as error:
            raise Refused(str(error)) from error
        bounds = BoundingRunner().execute(source)
    with _fresh_lazygrad(device, gpu_schedules):
        results = Runner(lazygrad).execute(source)
    counts = Counter()
    for (where, got), (_, want), (_, bound) in zip(results, expected, bounds, strict=True):
        types = [f"{dtype}{list(values.shape)}" for dtype, values in (got, want)]
        assert types[0] == types[1], f"{where}: {types[0]}, but PyTorch gives {types[1]}"
        with np.errstate(all="ignore"):
            counts.update(_compare(got[1], want[1], *bound, f"{where}, {types[0]}"))
    return counts


def _equal(a, b):
    return (a == b) | ((a != a) & (b != b))


def _compare(got, want, center, error, is_signed, where):
    """The bound is about `center`, the value of the run that found it, which PyTorch's own kernels may round apart."""
    allowed = np.nan_to_num(error + np.where(_equal(want, center), 0, abs(want - center)), nan=np.inf, posinf=np.inf)
    is_same = _equal(got, want) & ~(is_signed & (want == 0) & (np.signbit(got) != np.signbit(want)))
    is_right = is_same | (allowed == np.inf) | ((allowed > 0) & (abs(got - want) <= allowed))
    if not is_right.all():
        first = tuple(np.argwhere(~is_right)[0].tolist())
        raise AssertionError(
            f"{where}: {np.sum(~is_right)} of {want.size} elements differ. At {list(first)} it is {got[first]}, "
            f"but PyTorch gives {want[first]} ± {allowed[first]:.3g}"
        )
    exact, free = int(np.sum(allowed == 0)), int(np.sum(allowed == np.inf))
    return {"exactly": exact, "within a bound": want.size - exact - free, "not at all": free}
