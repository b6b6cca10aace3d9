"""On Hopper a short kernel may start before those that it reads from have ended."""

import re

import pytest
from oracle import noise

import lazygrad as torch


def layers(x, w, count):
    """Short kernels in a row, each of which reads all that the last one wrote, in memory that is soon reused."""
    for _ in range(count):
        y = (w @ x).tanh()
        x = (y + y.flip(0)) / y.norm() + x.roll(1)
    return x


def sizes_touched_early(kernel):
    """The elements of each argument that a kernel touches before its wait."""
    before, after = kernel.source.split("  wait_for_earlier_kernels();")
    assert re.search(r"(in|out)\d+\[", after) and "__restrict__" not in kernel.source
    names = set(re.findall(r"((?:in|out)\d+)\[", before.split("__global__")[1]))
    return sorted(int(re.search(rf"{name}: \w+\[(\d+)\]", before)[1]) for name in names)


def test_only_what_no_kernel_writes_is_touched_before_the_wait():
    x, w = torch.realize(noise(torch, "cpu", 512), noise(torch, "cpu", 512, 512, seed=1))
    early = [sizes_touched_early(x) for x in torch.kernels(layers(x, w, 2), backend="cuda")]
    assert [x for x in early if x] == [[512, 512 * 512], [512], [512 * 512]]  # only the first layer reads an input x


def test_a_matrix_that_the_plan_makes_is_read_after_the_wait():
    x, w = torch.realize(noise(torch, "cpu", 512), noise(torch, "cpu", 512, 512, seed=1))
    product = torch.kernels(w.softmax(0) @ x, backend="cuda")[-1]
    assert sizes_touched_early(product) == [512]


def test_a_replayed_plan_gives_the_bits_of_its_first_run(device):
    """On CUDA the first runs launch one kernel after another, and the later ones are a graph."""
    w, *starts = torch.realize(
        noise(torch, device, 512, 512), *(noise(torch, device, 512, seed=seed) for seed in (1, 2))
    )
    step = torch.jit(lambda x: layers(x, w, 30))
    results = [step(starts[turn % 2]) for turn in range(200 if device == "cuda" else 4)]
    assert not torch.equal(*results[:2])
    assert all(torch.equal(x, results[turn % 2]) for turn, x in enumerate(results))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32"])
def test_a_matrix_that_fits_in_registers_is_loaded_a_little_at_a_time(device, dtype):
    width = 1792 // getattr(torch, dtype).itemsize
    x, w = torch.realize(
        *(noise(torch, device, *shape).sign().to(getattr(torch, dtype)) for shape in ((width,), (4800, width)))
    )
    (kernel,) = torch.kernels(w @ x, backend="cuda")
    assert "blockIdx.z" in kernel.source.partition("  wait_for_earlier_kernels();")[0]
    assert (w @ x).tolist() == torch.tensor(w.cpu().float().numpy() @ x.cpu().float().numpy()).to(x.dtype).tolist()
