"""Compares what a program reads in lazygrad with what it reads in PyTorch."""

import contextlib
import dataclasses
import functools
import re
import tempfile
import textwrap
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import lazygrad
from differential.bounding import BoundingRunner
from differential.running import LOW_THRESHOLDS, UNKNOWN, Runner
from lazygrad.core.layout.rules import layers
from lazygrad.core.layout.rules.common import Result
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.flush.segments import Segmenter
from lazygrad.engine.record import checks
from lazygrad.ops.creation import host
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cache import DiskCache
from lazygrad.runtime.counters import counters
from lazygrad.schedule.allocation import packing
from lazygrad.settings import settings

# PyTorch refuses these calls too, but skips its checks if an operand is empty.
_INVALID = re.compile("floating.point|operands are not supported|have the same dtype|attention: (the heads|a query)")
# The gaps that programs can reach, of those for which docs/differences.md lists a `NotImplementedError`.
_UNSUPPORTED = re.compile(
    "a value that has a derivative cannot be written|not supported through a result of `as_strided`"
    "|this view of an argument cannot follow a write|does not know the strides that PyTorch would give"
    "|reshaping a tensor in place is not supported after a subscript"
)


class Refused(Exception):
    """PyTorch does not run the program, or lazygrad says what it lacks, so there is nothing to compare."""


@contextlib.contextmanager
def plain_pytorch():
    """Its plain kernels have second gradients, and use no fast algorithms that round in other ways."""
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    no_nnpack, no_mkldnn = torch.backends.nnpack.flags(False), torch.backends.mkldnn.flags(enabled=False)
    with warnings.catch_warnings(action="ignore"), math_only, no_nnpack, no_mkldnn:
        yield


@contextlib.contextmanager
def fresh_lazygrad(device, gpu_schedules):
    """No plan, check or pending work is left from another program, so a failure can be repeated on its own."""
    opened = open_device(device)
    target = dataclasses.replace(opened.target, emulates_threads=False) if gpu_schedules else opened.target
    with (
        contextlib.ExitStack() as stack,
        tempfile.TemporaryDirectory() as folder,  # so that the plans of a planted fault reach no other program
        mock.patch.object(recorder, "executor", Executor(functools.cache(lambda: DiskCache(Path(folder))))),
        mock.patch.object(recorder.thread, "tape", recorder.Tape()),
        mock.patch.object(settings, "numerics", settings.numerics._replace(tf32_convolution=False, tf32_rnn=False)),
        mock.patch.object(packing, "MIN_BORROWER", 1024),  # or only temporaries of megabytes would live in outputs
        mock.patch.object(opened, "target", target),
        mock.patch.object(host, "default_device_name", lambda: opened.name),  # where `from_numpy` goes
        mock.patch.object(Result, "is_cuda", False),  # the oracle runs on the CPU. test_cuda_strides.py has the others.
        mock.patch.object(layers, "is_fused_attention", lambda call: False),  # as in `plain_pytorch`
        warnings.catch_warnings(action="ignore"),
        lazygrad.device(device),
    ):
        for module, name, _ in LOW_THRESHOLDS:
            stack.enter_context(mock.patch.object(module, name, getattr(module, name)))
        try:
            yield
        finally:
            for pending in (checks.undecided, checks.unseen, checks.active):
                pending.clear()


@contextlib.contextmanager
def engine_features():
    """A set that gets what the engine has done in the block, for a campaign's tally."""
    found, loaded, split = set(), counters.plans_loaded, Segmenter.split

    def watched(*args):
        if pieces := split(*args):
            found.add("ran in segments")
        return pieces

    with mock.patch.object(Segmenter, "split", watched):
        yield found
    if counters.plans_loaded > loaded:
        found.add("loaded plans from disk")


def check(source, device="cpu", gpu_schedules=False):
    """Raises if lazygrad does, or differs. It counts the elements that were read, by how closely they agree."""
    source = textwrap.dedent(source)
    with plain_pytorch():
        try:
            expected = Runner(torch, device).execute(source)
        except Exception as error:
            raise Refused(str(error)) from error
    with fresh_lazygrad(device, gpu_schedules):
        try:
            results = Runner(lazygrad, device).execute(source)
        except RuntimeError as error:
            if _UNSUPPORTED.search(str(error)) or (_INVALID.search(str(error)) and _has_empty_operand(error)):
                raise Refused(str(error)) from error
            raise
    counts, bounds = Counter(), None
    for place, ((where, facts, got, error), reading) in enumerate(zip(results, expected, strict=True)):
        without_strides = re.sub("(?<= with strides ).*", UNKNOWN, reading.facts or "")
        assert facts in (reading.facts, without_strides, None), f"{where}: {facts}, but PyTorch gives {reading.facts}"
        assert error is None or issubclass(error, reading.error), f"{where}: {error}, but PyTorch has {reading.error}"
        want = reading.values
        differs = ~_equal(got, want) | ((want == 0) & (np.signbit(got) != np.signbit(want)))
        counts["identical"] += int(np.sum(~differs))
        if differs.any():
            with plain_pytorch(), np.errstate(all="ignore"):
                bounds = bounds or BoundingRunner(device).execute(source)  # which is slow, and most need none
                counts.update(_judge(got, want, differs, *bounds[place].values, f"{where}, {facts}"))
    return counts


def _has_empty_operand(error):
    """Of the call that the program made."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    start = max(place for place, frame in enumerate(frames) if frame.f_code.co_filename == "<program>") + 1
    values = [value for frame in frames[start:] for value in frame.f_locals.values()]
    operands = [x for value in values for x in (value if isinstance(value, tuple | list) else [value])]
    return any(isinstance(x, lazygrad.Tensor) and not x.numel() for x in operands)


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
