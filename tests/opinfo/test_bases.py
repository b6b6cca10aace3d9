"""A result's `_base` is PyTorch's, or raises, where either library makes it as a view of a temporary."""

import pytest
import torch
from opinfo import replay

import lazygrad

pytestmark = pytest.mark.filterwarnings("ignore")
FUNCTIONALS = """
    adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d conv1d conv2d conv_transpose1d instance_norm interpolate
    max_unpool1d
"""


def bases(T, name, sample):
    with lazygrad.device("cpu"):
        results = replay.Arguments(T, "cpu", sample).call(replay.function(T, name))
    results = results if isinstance(results, tuple | list) else [results]
    return [y._base if y._base is None else (tuple(y._base.shape), y._base.requires_grad) for y in results]


@pytest.mark.parametrize("name", [*(f"nn.functional.{x}" for x in FUNCTIONALS.split()), "unsafe_chunk", "unsafe_split"])
def test_the_base_is_pytorchs(name):
    samples = replay.samples(name, torch.float32)
    for sample in samples[:: 1 + len(samples) // 16]:
        assert bases(lazygrad, name, sample) == bases(torch, name, sample)


@pytest.mark.parametrize("name", ["tensordot", "fft.ifft", "repeat_interleave", "nn.functional.bilinear", "put"])
def test_an_irregular_base_raises(name):
    with pytest.raises(NotImplementedError, match=name.rpartition(".")[2]):
        bases(lazygrad, name, replay.samples(name, torch.float32)[0])


def test_only_asking_for_an_irregular_base_raises():
    x = lazygrad.ones(2, 3)
    y = lazygrad.einsum("ij,kj->ik", x, x)
    with pytest.raises(NotImplementedError, match="einsum"):
        y[0]._base  # noqa: B018
    assert y[0].requires_grad_().tolist() == [3, 3] and y.clone()._base is None and x.ravel()._base is x


def test_the_base_of_a_layer_with_several_kernels_raises():
    x, nn = lazygrad.ones(2, 3, 4), lazygrad.nn
    for y, _ in nn.GRU(4, 2, batch_first=True)(x), nn.MultiheadAttention(4, 2, batch_first=True)(x, x, x):
        with pytest.raises(NotImplementedError, match="_base"):
            y._base  # noqa: B018


@pytest.mark.parametrize("left", [(2, 3), (1, 3), (1, 1, 3), (4, 1, 3), (3,)])
@pytest.mark.parametrize("right", [(4, 3, 2), (4, 3, 1), (4, 3, 0)])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_the_base_of_a_product_with_a_batch(left, right, is_tracked):
    def base(T):
        y = T.ones(left, device="cpu", requires_grad=is_tracked) @ T.ones(right, device="cpu")
        return None if y._base is None else tuple(y._base.shape)

    assert base(lazygrad) == base(torch)


@pytest.mark.parametrize("T", [lazygrad, torch])
def test_local_response_norm_returns_an_empty_input_itself(T):
    x = T.ones(2, 3, 0, 4, device="cpu")[1:]
    assert T.nn.functional.local_response_norm(x, 2) is x
