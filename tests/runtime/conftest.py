"""`machine` is each runtime that can start here: the CPU, OpenCL, and CUDA by each binding."""

import functools
import os

import pytest

from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda.device import CudaDevice, find_binding
from lazygrad.settings import settings

WANTED = os.environ.get("LAZYGRAD_TEST_DEVICES", "cpu,opencl,cuda").split(",")
CUDA = ["cuda/cuda-bindings", "cuda/pycuda"] if "cuda" in WANTED else []


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of an empty disk cache, for this process and its children."""
    monkeypatch.setattr(settings, "cache", tmp_path)
    monkeypatch.setenv("LAZYGRAD_CACHE", str(tmp_path))
    return tmp_path / "lazygrad-kernels"


@pytest.fixture(params=[name for name in WANTED if name != "cuda"] + CUDA)
def machine(request):
    return open_or_skip(request.param)


@pytest.fixture(params=CUDA)
def cuda(request):
    return open_or_skip(request.param)


@functools.cache
def open_or_skip(description):
    name, *parts = description.split("/")
    try:
        device = open_device(name)
    except RuntimeError as error:
        pytest.skip(str(error))
    if not parts:
        return device
    [binding] = parts
    pytest.importorskip("pycuda.driver" if binding == "pycuda" else "cuda.bindings", exc_type=ImportError)
    return CudaDevice(0, find_binding(binding)(0))
