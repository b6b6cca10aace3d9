"""Every test that asks for `device` runs on each backend, and skips with a reason where that cannot start."""

import dataclasses
import functools
import os
import sys
import zlib

import pytest
import saved_kernels

from lazygrad.core import deferred_checks
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.plans import plan
from lazygrad.engine.record.general_op import forget_general_ops
from lazygrad.graph.target import H100, with_capability
from lazygrad.ops.creation import host
from lazygrad.runtime.backends import device_count, open_device
from lazygrad.runtime.launch import Source
from lazygrad.settings import settings

BACKENDS = os.environ.get("LAZYGRAD_TEST_DEVICES", "cpu,opencl,cuda").split(",")
# Compiling for PoCL and for an absent GPU is slow, so by default only the tests of kernels and runtimes do it.
EVERYWHERE = os.environ.get("LAZYGRAD_TEST_ALL") == "1"
ABOUT_BACKENDS = {"codegen", "runtime", "test_semantics.py", "test_pressure.py", "test_overlap.py"}
POCL_SHARE = float(os.environ.get("LAZYGRAD_TEST_POCL_SHARE", EVERYWHERE))  # of the other tests
KERNELS = os.environ.get("LAZYGRAD_TEST_KERNELS")  # a folder that gets the CUDA kernels, for `make test-cuda12`
PASCAL = with_capability(dataclasses.replace(H100, cores=28, shared_bytes=48 << 10), 61)
_compiled_for_cuda = set()
_passed_on = set()
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL compiles each kernel twice


def pytest_addoption(parser):
    parser.addoption("--require-device", action="append", default=[], help="fail unless a test passes on this backend")


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _passed_on.update(value for name, value in report.user_properties if name == "device")


def pytest_sessionfinish(session):
    """Skipping is no failure, so a backend that cannot start would otherwise go unnoticed."""
    missed = sorted(set(session.config.getoption("require_device")) - _passed_on)
    if missed and not hasattr(session.config, "workerinput"):
        print(f"\nNo test passed on {' or '.join(missed)}. `lazygrad devices` says why a backend cannot start.")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def _also_compiling_for_cuda(build, also_for_pascal):
    """NVRTC needs no GPU, so a machine without one still checks every kernel that the CUDA tests would run.

    Only NVRTC 12 can compile for Pascal, so those kernels are just saved.
    """

    def building(graph, donated, *rest):
        from lazygrad.runtime.cuda.nvrtc import compile_cubin

        for kernel in plan.compile_graph(graph, donated, plan.with_numerics(H100)).kernels:
            if kernel.source not in _compiled_for_cuda:
                compile_cubin(Source(kernel.name, kernel.source), H100.capability)
                _compiled_for_cuda.add(kernel.source)
                if KERNELS:
                    saved_kernels.save(KERNELS, kernel.source, H100.capability)
        if also_for_pascal:
            for kernel in plan.compile_graph(graph, donated, plan.with_numerics(PASCAL)).kernels:
                saved_kernels.save(KERNELS, kernel.source, PASCAL.capability)
        return build(graph, donated, *rest)

    return building


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    try:
        opened = open_device(request.param)
    except RuntimeError as error:
        pytest.skip(str(error))
    request.node.user_properties.append(("device", request.param))
    is_about_backends = not ABOUT_BACKENDS.isdisjoint(request.path.parts[-2:])
    is_on_pocl_too = opened.target.emulates_threads and "cpu" in BACKENDS
    if is_on_pocl_too and not is_about_backends and zlib.crc32(request.node.nodeid.encode()) >= POCL_SHARE * 2**32:
        pytest.skip("LAZYGRAD_TEST_POCL_SHARE=1 runs it under OpenCL on a CPU too")
    is_without_cuda = request.param == "cpu" and "cuda" in BACKENDS and not device_count("cuda")
    if is_without_cuda and (EVERYWHERE or is_about_backends):
        monkeypatch.setattr(plan, "build", _also_compiling_for_cuda(plan.build, bool(KERNELS) and is_about_backends))
    return request.param


@functools.cache
def _compiler_under_cbs(opened):
    """The variable becomes part of the key of each binary."""
    return type(opened.compiler)(opened.compiler._context, opened.compiler._device)


@pytest.fixture
def default_device(device, monkeypatch):
    """As under a backend whose default device is `device`, to which `from_numpy` goes too."""
    name = open_device(device).name
    monkeypatch.setattr(host, "default_device_name", lambda: name)
    return device


@pytest.fixture
def gpu_schedules(device, monkeypatch):
    """OpenCL on a CPU gets the tiles and barriers of a real GPU, which it otherwise goes without."""
    opened = open_device(device)
    monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, emulates_threads=False))
    if opened.description.startswith("cpu-"):  # a newer PoCL, whose default way with barriers reads stale shared memory
        monkeypatch.setenv("POCL_WORK_GROUP_METHOD", "cbs")
        monkeypatch.setattr(opened, "compiler", _compiler_under_cbs(opened))


@pytest.fixture(params=["newest", "mma", "plain"])
def each_path(request, device, monkeypatch):
    """A CUDA card also takes the templates of older ones. It gives the name of the path."""
    opened, older = open_device(device), {"mma": 80, "plain": 75}.get(request.param)
    if older and opened.target.capability <= older:
        pytest.skip("only a newer NVIDIA card has a second way to run this path")
    if older:
        monkeypatch.setattr(opened, "target", with_capability(opened.target, older))
    return request.param


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    """The oracle runs on the CPU, where float32 convolutions keep all their digits."""
    monkeypatch.setattr(settings, "numerics", settings.numerics._replace(tf32_convolution=False, tf32_rnn=False))


@pytest.fixture(autouse=True)
def validating_oracle():
    """For the rest of the process, `torch.compile` turns off the checks of distributions, and OpInfo freezes flags."""
    if "torch" in sys.modules:
        sys.modules["torch"].distributions.Distribution.set_default_validate_args(True)
        vars(sys.modules["torch"].backends.m)["__allow_nonbracketed_mutation_flag"] = True


@pytest.fixture(autouse=True)
def fresh_plans(monkeypatch):
    """What a test compiles does not depend on the sizes, or the pending work, that earlier tests left."""
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))  # many tests patch the compiler
    monkeypatch.setattr(recorder.thread, "tape", recorder.Tape())
    yield
    forget_general_ops()  # which also compares each of their instances that has a rule for gradients with its formula


@pytest.fixture(autouse=True)
def no_unseen_errors(fresh_plans):
    """An error in a value that a test leaves unread fails that test, and not the whole run at its exit."""
    yield
    deferred_checks.raise_unseen()
