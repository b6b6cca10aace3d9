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
    no_nnpack, no_mkldnn = torch.backends.nnpack.flags(False), torch.backends.mkldnn.flags(enabled=False)
    with warnings.catch_warnings(action="ignore"), math_only, no_nnpack, no_mkldnn:
        yield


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
    """Raises if lazygrad does, or differs. It counts the elements that were read, by how closely they agree."""
    source = textwrap.dedent(source)
    with plain_pytorch():
        try:
            expected = Runner(torch).execute(source)
        except Exception as error:
            raise Refused(str(error)) from error
    with _fresh_lazygrad(device, gpu_schedules):
        results = Runner(lazygrad).execute(source)
    counts, bounds = Counter(), None
    for place, ((where, got), (_, want)) in enumerate(zip(results, expected, strict=True)):
        types = [f"{dtype}{list(values.shape)}" for dtype, values in (got, want)]
        assert types[0] == types[1], f"{where}: {types[0]}, but PyTorch gives {types[1]}"
        differs = ~_equal(got[1], want[1]) | ((want[1] == 0) & (np.signbit(got[1]) != np.signbit(want[1])))
        counts["identical"] += int(np.sum(~differs))
        if differs.any():
            with plain_pytorch(), np.errstate(all="ignore"):
                bounds = bounds or BoundingRunner().execute(source)  # which is slow, and most programs need none
                counts.update(_judge(got[1], want[1], differs, *bounds[place][1], f"{where}, {types[0]}"))
    return counts


def _equal(a, b):
    return (a == b) | ((a != a) & (b != b))


def _judge(got, want, differs, center, error, is_signed, where):
    """The bound is about `center`, the value of the run that found it, which PyTorch's own kernels may round apart."""
    allowed = np.nan_to_num(error + np.where(_equal(want, center), 0, abs(want - center)), nan=np.inf, posinf=np.inf)
    is_open = differs & (allowed == np.inf)
    is_near = np.where(allowed > 0, abs(got - want) <= allowed, (got == want) & (not is_signed))
    if (is_wrong := differs & ~is_open & ~is_near).any():
        first = tuple(np.argwhere(is_wrong)[0].tolist())
        raise AssertionError(
            f"{where}: {np.sum(is_wrong)} of {want.size} elements differ. At {list(first)} it is {got[first]}, "
            f"but PyTorch gives {want[first]} ± {allowed[first]:.3g}"
        )
    return {"within their bounds": int(np.sum(differs & ~is_open)), "left open": int(np.sum(is_open))}
