"""einops on tensors, beside einops on PyTorch's."""

import copy
import importlib

import pytest
from oracle import compare, noise
from runtime.handwritten import run_python

import lazygrad

einops = pytest.importorskip("einops")


def test_operations_and_their_gradients(device):
    def program(T, device):
        x, w = noise(T, device, 2, 3, 4, grad=True), noise(T, device, 4, 5, grad=True, seed=1)
        packed, shapes = einops.pack([x, x[:, 0]], "b * c")
        results = [
            einops.rearrange(x, "b n (h d) -> h (b d) n 1", h=2),
            einops.rearrange([x, x * 2], "k ... c -> (c k) ..."),
            einops.repeat(x, "b n c -> r c (n s) b", r=2, s=3),
            einops.einsum(x, w, "batch n inner, inner out -> out batch"),
            *(einops.reduce(x, "b n (c k) -> c n", how, k=2) for how in ("min", "max", "sum", "mean", "prod")),
            *einops.unpack(packed * 3, shapes, "b * c"),
        ]
        gradients = T.autograd.grad(sum(y.square().sum() for y in results), [x, w])
        truths = [einops.reduce(x > 0, "b n c -> n", how) for how in ("any", "all")]
        return results, gradients, truths, einops.parse_shape(x, "b _ c"), einops.asnumpy(x)

    compare(program, device)


def test_layers():
    def program(T, device):
        layers = importlib.import_module("lazygrad.utils.einops" if T is lazygrad else "einops.layers.torch")
        mix = layers.EinMix("b (h d) n -> b (h e) n", weight_shape="h d e", bias_shape="e", h=2, d=2, e=3)
        model = T.nn.Sequential(layers.Rearrange("b n c -> b c n"), mix, layers.Reduce("b c n -> b c", "mean"))
        assert 0 < mix.weight.abs().max() <= (3 / 2) ** 0.5
        model.load_state_dict({name: noise(T, device, *x.shape) for name, x in model.state_dict().items()})
        model = copy.deepcopy(model)
        y = model(noise(T, device, 2, 3, 4))
        return y, T.autograd.grad(y.square().sum(), list(model.parameters())), list(model.state_dict())

    compare(program)


@pytest.mark.parametrize("first", ["einops", "lazygrad", "lazygrad.utils.einops"])
def test_either_is_imported_first_and_pytorch_is_not(first):
    code = f"""
        import sys, {first}
        print("einops" in sys.modules)
        import einops, lazygrad
        print(*einops.rearrange(lazygrad.ones(2, 3, device="cpu"), "a b -> b a").shape, "torch" in sys.modules)
    """
    assert run_python(code).split() == [str(first != "lazygrad"), "3", "2", "False"]
