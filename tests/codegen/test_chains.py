"""On a GPU, the small loops around a product with a vector share its kernel."""

import pytest
import torch as pytorch
from codegen.templates import decoder_layer
from oracle import noise

import lazygrad as torch


def names(*results):
    return [x.name for x in torch.kernels(*results, backend="cuda")]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_decoder_layer(device, gpu_schedules, batch):
    found, expected = (decoder_layer(T, x, batch) for T, x in ((torch, device), (pytorch, "cpu")))
    pytorch.testing.assert_close(pytorch.tensor(found.tolist()), expected, rtol=1e-4, atol=1e-4)


def test_chains_change_no_bit(device, gpu_schedules):
    """Rows of 300 get teams of three warps, which do not fill a block."""
    shapes = (300,), (64, 300), (2, 300, 32)
    x, w, k = torch.realize(*(noise(torch, device, *shape, seed=n) for n, shape in enumerate(shapes)))

    def attend(then):
        q = then(w @ then(x.softmax(0))).view(2, 32, 1)
        weights = then(then(k @ q).softmax(1))
        return k.mT @ weights

    assert len(names(attend(lambda x: x))) == 2
    assert torch.equal(attend(lambda x: x).realize(), attend(torch.Tensor.realize).realize())


def test_a_decoder_layer_takes_five_kernels():
    """The norm and three products, attention, a product, the norm and the gated products, and a product."""
    assert len(names(decoder_layer(torch, "cpu"))) == 5


def test_a_norm_that_is_kept_has_its_own_kernel():
    x, w = torch.realize(torch.randn(1, 96), torch.randn(40, 96))
    normed = torch.nn.functional.layer_norm(x, (96,))
    assert len(names(normed, normed @ w.T)) == 2
    product = normed @ w.T
    del normed
    assert len(names(product)) == 1


def test_a_product_that_needs_its_sibling_comes_after_it():
    x, a, b = torch.realize(torch.randn(96), torch.randn(40, 96), torch.randn(48, 96))
    assert len(names(a @ x, b @ x)) == 1
    assert len(names(b @ x + (a @ x)[3])) == 2


def test_a_long_cache_of_few_heads_is_shared_among_all_multiprocessors():
    q, k = torch.realize(torch.randn(1, 4, 1, 64), torch.randn(1, 4, 4096, 64))
    assert len(names(torch.nn.functional.scaled_dot_product_attention(q, k, k))) > 1


def test_packed_products_share_a_kernel_with_their_norm(device, gpu_schedules):
    torch.manual_seed(0)
    layers = torch.quantize(torch.nn.ModuleList(torch.nn.Linear(160, n) for n in (70, 33)).to(device), "int4")
    x = torch.randn(2, 160, device=device)
    torch.realize(x, *layers.parameters())
    with torch.no_grad():
        normed = torch.nn.functional.rms_norm(x, (160,)).realize()
        expected = [layer(normed).realize() for layer in layers]
        normed = torch.nn.functional.rms_norm(x, (160,))
        found = [layer(normed) for layer in layers]
    del normed
    assert len(names(*found)) == 1
    assert all(torch.equal(x, y) for x, y in zip(torch.realize(*found), expected, strict=True))


@pytest.mark.parametrize(("lines", "width", "dtype"), [(333, 1000, "float16"), (70, 40, "bfloat16")])
def test_a_half_precision_matrix_times_a_vector(device, lines, width, dtype):
    """On Hopper that takes tensor cores. An infinity stays in its own line."""
    x, w = (noise(torch, device, *shape, dtype=dtype) for shape in ((width,), (lines, width)))
    w[5, -1] = float("inf")
    torch.realize(x, w)
    assert "mma.sync" in torch.kernels(w @ x, backend="cuda")[0].source
    found, a, b = (pytorch.tensor(y.tolist(), dtype=pytorch.float64) for y in (w @ x, w, x))
    pytorch.testing.assert_close(found, a @ b, rtol=pytorch.finfo(getattr(pytorch, dtype)).eps / 2, atol=1e-4)


def test_a_table_that_many_layers_read_is_computed_once():
    x, angles, w = torch.realize(torch.randn(64), torch.randn(64), torch.randn(64, 64))
    table = angles.cos()
    for _ in range(16):
        x = w @ (x.flip(0) * table)
    del table
    assert sum("cosf(" in kernel.source for kernel in torch.kernels(x, backend="cuda")) == 1
