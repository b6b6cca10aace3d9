"""The dtype that autocast gives each operation whose rule differs between the CPU and a GPU."""

import pytest
import torch
from oracle import compare
from torch._subclasses.fake_tensor import FakeTensorMode

import lazygrad

# Each takes the framework, its `nn.functional`, and a function that makes ones of a shape.
CALLS = {
    "mv": lambda T, F, x: x(2, 2).mv(x(2)),
    "addmv": lambda T, F, x: x(2).addmv(x(2, 2), x(2)),
    "addr": lambda T, F, x: x(2, 2).addr(x(2), x(2)),
    "inner of a number": lambda T, F, x: T.inner(x(), x(2)),
    "inner": lambda T, F, x: T.inner(x(2), x(2)),
    "einsum of one": lambda T, F, x: T.einsum("ii", x(2, 2)),
    "einsum of no sum": lambda T, F, x: T.einsum("i,j->ij", x(2), x(2)),
    "local_response_norm": lambda T, F, x: F.local_response_norm(x(1, 2, 2), 2),
    "tensordot": lambda T, F, x: T.tensordot(x(2, 2), x(2, 2), 1),
    "tensordot of all": lambda T, F, x: T.tensordot(x(2, 2), x(2, 2)),
    "trace": lambda T, F, x: x(2, 2).trace(),
    "rms_norm": lambda T, F, x: F.rms_norm(x(2, 2), [2], x(2)),
    "avg_pool3d": lambda T, F, x: F.avg_pool3d(x(1, 2, 2, 2), 2),
    "max_pool3d": lambda T, F, x: F.max_pool3d(x(1, 2, 2, 2), 2),
    "max_pool3d with indices": lambda T, F, x: F.max_pool3d(x(1, 2, 2, 2), 2, return_indices=True)[0],
    "adaptive_avg_pool3d": lambda T, F, x: F.adaptive_avg_pool3d(x(1, 4, 4, 4), 2),
    "adaptive_max_pool3d": lambda T, F, x: F.adaptive_max_pool3d(x(1, 4, 4, 4), 2),
    "max_unpool1d": lambda T, F, x: F.max_unpool1d(x(1, 1, 1), x(1, 1, 1).long(), 2),
    "reflect": lambda T, F, x: F.pad(x(1, 3), (1, 1), "reflect"),
    "reflect a volume": lambda T, F, x: F.pad(x(1, 3, 3, 3), (1,) * 6, "reflect"),
    "replicate": lambda T, F, x: F.pad(x(1, 3, 3, 3), (1,) * 6, "replicate"),
    "nearest": lambda T, F, x: F.interpolate(x(1, 1, 2, 2), scale_factor=2),
    "bilinear": lambda T, F, x: F.interpolate(x(1, 1, 2, 2), scale_factor=2, mode="bilinear"),
    "area": lambda T, F, x: F.interpolate(x(1, 1, 4, 4, 4), 2, mode="area"),
}
ON_THE_CPU = {
    "grid_sample": lambda T, F, x: F.grid_sample(x(1, 1, 2, 2), x(1, 1, 1, 2), align_corners=True),
    "quantile": lambda T, F, x: x(3).quantile(0.5),
    "solve": lambda T, F, x: T.linalg.solve(x(1, 1), x(1)),
    "cholesky": lambda T, F, x: T.linalg.cholesky(x(1, 1)),
    "svd": lambda T, F, x: T.linalg.svd(x(1, 1)).S,
    "pinv": lambda T, F, x: T.linalg.pinv(x(1, 1).float()),
    "lstsq": lambda T, F, x: T.linalg.lstsq(x(1, 1), x(1, 1)).solution,
}
ON_A_GPU = {"pdist": lambda T, F, x: F.pdist(x(2, 2))}


def result_dtypes(T, calls, device, half):
    def of(call, dtype):
        return str(call(T, T.nn.functional, lambda *shape: T.ones(shape, dtype=dtype, device=device)).dtype)

    return {name: [of(call, x).split(".")[1] for x in (T.float32, half)] for name, call in calls.items()}


def test_on_the_cpu():
    def program(T, device):
        with T.autocast("cpu"):
            return result_dtypes(T, CALLS | ON_THE_CPU, "cpu", T.bfloat16)

    compare(program)


def test_on_a_gpu(device):
    if device == "cpu":
        pytest.skip("the CPU has other rules")
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():  # which follows CUDA's rules on any machine
            wanted = result_dtypes(torch, CALLS | ON_A_GPU, "cuda", torch.float16)
    finally:
        torch.set_autocast_enabled("cuda", False)
    with lazygrad.autocast(device.partition(":")[0]):
        assert result_dtypes(lazygrad, CALLS | ON_A_GPU, device, lazygrad.float16) == wanted
        for kind in (lazygrad.nn.GRUCell, lazygrad.nn.LSTM):  # which PyTorch cannot run on fake tensors
            assert kind(2, 2, device=device)(lazygrad.ones(1, 2, device=device))[0].dtype is lazygrad.float16


def test_a_block_that_disables_autocast_keeps_its_dtype_for_those_inside():
    def program(T, device):
        with T.autocast("cpu", T.float16), T.autocast("cpu", enabled=False):
            kept = T.get_autocast_dtype("cpu")
            with T.autocast("cpu"):
                product = T.ones(2, 2) @ T.ones(2, 2)
        return kept, product, T.get_autocast_dtype("cpu")

    compare(program)
