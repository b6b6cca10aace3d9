"""Kernels keep within what other devices allow a launch, and within what their languages define."""

import dataclasses

import numpy as np
import pytest
from codegen.templates import with_gradients

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate, ir
from lazygrad.engine import inspect
from lazygrad.graph.target import H100, OPENCL_GPU, with_capability
from lazygrad.runtime.backends import open_device

TARGETS = {
    "sm_61": with_capability(dataclasses.replace(H100, shared_bytes=48 << 10), 61),
    "sm_75": with_capability(dataclasses.replace(H100, shared_bytes=64 << 10), 75),
    "sm_120": with_capability(dataclasses.replace(H100, shared_bytes=99 << 10), 120),
    "the least OpenCL": dataclasses.replace(OPENCL_GPU, max_threads=64, float64=False),
}


def stored(*shape, dtype=np.float32):
    return lazygrad.tensor(np.zeros(shape, dtype), device="cpu", requires_grad=True)


@pytest.mark.parametrize("name", TARGETS)
def test_the_greediest_kernels_fit(name, monkeypatch):
    target, written = TARGETS[name], []
    monkeypatch.setattr(inspect, "target_for", lambda _: target)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    monkeypatch.setattr(ir, "verify", written.append)
    results = [stored(8, 12000).softmax(1), sum(stored(3) for _ in range(300))]
    for dtype in np.float16, np.float32:
        q, matrix = stored(1, 200, 256, dtype=dtype), stored(2048, 2048, dtype=dtype)
        results += [*with_gradients(lazygrad.nn.functional.scaled_dot_product_attention(q, q, q), q), matrix @ matrix]
    sources = [kernel.source for kernel in lazygrad.kernels(*results, backend=target.backend)]
    assert max(kernel.nbytes("shared") for kernel in written) <= target.shared_bytes
    assert max(kernel.threads for kernel in written) <= target.max_threads
    assert max(len(kernel.parameters) for kernel in written) <= target.max_arguments
    assert not any("double" in source for source in sources)


@pytest.mark.parametrize("real, whole", [("float32", "int32"), ("float32", "int64"), ("float64", "int32")])
def test_floats_beyond_an_integer_type_give_its_limits(device, real, whole):
    """They are whatever PyTorch gives on such a device. In C they are undefined, and could be any index at all."""
    limits, target = np.iinfo(whole), open_device(device).target
    x = lazygrad.tensor([1e30, np.inf, -1e30, -2.9, 2.9], dtype=getattr(lazygrad, real), device=device)
    if not target.runs_threads and not open_device("cpu").target.triple.startswith("x86"):
        pytest.skip("other CPUs saturate")
    high = limits.max if target.runs_threads else limits.min
    assert x.to(getattr(lazygrad, whole)).tolist() == [high, high, limits.min, -2, 2]
