"""Every test that asks for `device` runs on each backend, and skips with a reason where that cannot start."""

import dataclasses
import os

import pytest

from lazygrad.engine import plan, plan_cache, recorder
from lazygrad.graph.target import H100
from lazygrad.runtime.backends import device_count, open_device
from lazygrad.runtime.launch import Source
from lazygrad.settings import settings

BACKENDS = os.environ.get("LAZYGRAD_TEST_DEVICES", "cpu,opencl,cuda").split(",")
# Compiling for PoCL and for an absent GPU is slow, so by default only the tests of kernels and runtimes do it.
EVERYWHERE = os.environ.get("LAZYGRAD_TEST_ALL") == "1"
ABOUT_BACKENDS = {"codegen", "runtime", "test_semantics.py", "test_pressure.py"}
_compiled_for_cuda = set()
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL compiles each kernel twice


class PlanThatAlsoCompilesForCuda(plan.Plan):
    """NVRTC needs no GPU, so a machine without one still checks every kernel that the CUDA tests would run."""

    def __init__(self, graph, donated, device):
        from lazygrad.runtime.cuda.nvrtc import compile_cubin

        for kernel in plan.compile_graph(graph, donated, H100)[1]:
            if kernel.source not in _compiled_for_cuda:
                compile_cubin(Source(kernel.name, kernel.source), H100.capability)
                _compiled_for_cuda.add(kernel.source)
        super().__init__(graph, donated, device)


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    try:
        opened = open_device(request.param)
    except RuntimeError as error:
        pytest.skip(str(error))
    if not EVERYWHERE and ABOUT_BACKENDS.isdisjoint(request.path.parts[-2:]):
        if opened.target.emulates_threads and "cpu" in BACKENDS:
            pytest.skip("LAZYGRAD_TEST_ALL=1 runs it under OpenCL on a CPU too")
    elif request.param == "cpu" and "cuda" in BACKENDS and not device_count("cuda"):
        monkeypatch.setattr(plan_cache, "Plan", PlanThatAlsoCompilesForCuda)
    return request.param


@pytest.fixture
def gpu_schedules(device, monkeypatch):
    """OpenCL on a CPU gets the tiles and barriers of a real GPU, which it otherwise goes without."""
    opened = open_device(device)
    monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, emulates_threads=False))


@pytest.fixture(params=["newest", "mma", "plain"])
def each_path(request, device, monkeypatch):
    """A CUDA card also takes the templates of older ones. It gives the name of the path."""
    opened, older = open_device(device), {"mma": 80, "plain": 75}.get(request.param)
    if older and opened.target.capability <= older:
        pytest.skip("only a newer NVIDIA card has a second way to run this path")
    if older:
        monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, capability=older))
    return request.param


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    """The oracle runs on the CPU, where float32 convolutions keep all their digits."""
    monkeypatch.setattr(settings, "numerics", settings.numerics._replace(tf32_convolution=False))


@pytest.fixture(autouse=True)
def fresh_plans(monkeypatch):
    """What a test compiles does not depend on the sizes, or the pending work, that earlier tests left."""
    monkeypatch.setattr(recorder, "plans", plan_cache.PlanCache())
    monkeypatch.setattr(recorder.thread, "tape", recorder.Tape())
