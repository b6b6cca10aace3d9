"""The templates in which a warp's threads exchange registers. OpenCL on a CPU runs them with a stand-in for that."""

import dataclasses

import numpy as np
import pytest
from codegen.accuracy import check_error
from oracle import compare, noise

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate, ir
from lazygrad.codegen.render import dialects
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import int32
from lazygrad.runtime.backends import open_device


@pytest.fixture
def warps(device, gpu_schedules, monkeypatch):
    """A GPU without warps gets some of 8 threads, which exchange through shared memory."""
    opened, here = open_device(device), Writer.here

    def through_memory(b, op, x, attr=None):
        if op != ir.EXCHANGE or b.target.backend != "opencl":
            return here(b, op, x, attr)
        threads = b.launch_size[1]
        shared = b.array("exchanged", x.dtype, "shared", threads)
        b.store(shared, b.name(b.thread, threads), x)
        b.barrier()
        value = b.load(shared, b.name(b.thread ^ b.const(attr, int32), threads))
        b.barrier()
        return value

    if opened.target.is_gpu and not opened.target.warp:
        monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, warp=8, cores=2))
        monkeypatch.setattr(dialects, "opencl_dialect", lambda _: dialects.OPENCL)
        monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
        monkeypatch.setattr(Writer, "here", through_memory)


def test_a_scan_keeps_the_order_of_its_states(device, warps):
    x = np.random.default_rng(0).integers(-9, 99, (3, 1107)).astype(np.int32)
    compare(lambda T, device: T.tensor(x, device=device).cummax(1), device, 0, 0)


def test_a_long_sum_is_resumed_in_each_piece(device, warps):
    def program(T, device):
        x = (noise(T, device, 2, 13_001) * 3).round().requires_grad_()
        total = (x + 1).cumsum(1) - x
        return total, T.autograd.grad(total, x, x.detach())

    compare(program, device, 0, 0)


def test_a_warp_searches_for_each_eigenvalue(device, warps):
    """Of a tiny matrix, whose reflections take no block."""

    def program(T, device):
        a = noise(T, device, 2, 7, 7) * T.logspace(0, -3, 7, device=device)
        return T.linalg.eigvalsh(a), T.linalg.svdvals(a.double())

    compare(program, device)


@pytest.mark.parametrize("shape", [(2, 150, 3), (1, 70, 70), (1, 500, 70)], ids=str)
def test_teams_sum_the_columns_of_a_matrix(device, warps, shape):
    if shape[2] > 3 and not open_device(device).target.has_ptx:
        pytest.skip("so many exchanges would take the stand-in long to compile")
    compare(lambda T, device: T.linalg.qr(noise(T, device, *shape), "r").R, device, atol=1e-4)


@pytest.mark.parametrize("m, n, k", [(3, 1101, 523), (4301, 2, 1028), (8, 4400, 2048), (13, 1060, 640)])
def test_a_few_rows_stream_the_other_operand(device, warps, m, n, k):
    if 3 < m < n and not open_device(device).target.has_ptx:
        pytest.skip("so many exchanges would take the stand-in long to compile")
    a, b = (noise(lazygrad, "cpu", rows, k).realize() for rows in (m, n))
    assert "__shared__" not in lazygrad.kernels(a @ b.T, backend="cuda")[0].source
    check_error(lambda T, make: (make(m, k) @ make(n, k, seed=1).T + make(n, seed=2)).relu(), device, "float32")


@pytest.mark.parametrize("share", [0.8, 1.4])
def test_a_row_that_takes_all_shared_memory_or_more(device, warps, share, monkeypatch):
    opened = open_device(device)
    room = opened.target.shared_bytes if device == "cuda" else 192 << 10
    monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, cores=2, shared_bytes=room))

    def program(T, device):
        x = noise(T, device, 3, int(share * room) // 16 * 4)
        y = (x.realize() if T is lazygrad else x).log_softmax(1)
        if T is lazygrad and opened.target.is_gpu and room >= 192 << 10:
            (kernel,) = T.kernels(y)
            assert "row[" in kernel.source
        return y

    compare(program, device)
