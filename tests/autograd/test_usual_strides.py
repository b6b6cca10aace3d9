"""The gradients that ordinary programs ask for have known strides, which are PyTorch's."""

import pytest
import torch
from oracle import compare, noise

import lazygrad


def layers(T, device, kind):
    """A small model, and a batch for it."""
    nn = T.nn
    first, x = {
        "convolution": (nn.Conv2d(2, 4, 3, groups=2), noise(T, device, 5, 2, 4, 4)),
        "embedding": (nn.Embedding(7, 4), T.arange(20, device=device).view(5, 4) % 7),
        "linear": (nn.Linear(3, 16), noise(T, device, 5, 3, grad=True)),
    }[kind]
    model = nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)).to(device)
    model.load_state_dict({k: noise(T, device, *p.shape, seed=2) / 4 for k, p in model.state_dict().items()})
    return model, x


def clipped(gradients):
    """What needs their strides to be known."""
    rows = [g.detach().reshape(len(g), -1) for g in gradients]
    return [(row.clamp_(-0.1, 0.1), g.detach(), g.stride()) for row, g in zip(rows, gradients, strict=True)]


@pytest.mark.parametrize("kind", ["convolution", "embedding", "linear"])
def test_those_of_the_gradients_for_each_sample_are_known(kind):
    def program(T, device):
        model, x = layers(T, device, kind)
        gradient = T.func.grad(lambda p, x: T.func.functional_call(model, p, x[None]).square().sum())
        return clipped([*T.vmap(gradient, (None, 0))(dict(model.named_parameters()), x).values()])

    compare(program, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("order", [2, 3])
def test_those_of_the_higher_gradients_of_linear_layers_are_known(order):
    def program(T, device):
        model, x = layers(T, device, "linear")
        gradients, weights = [model(x)], [*model.parameters()]
        for _ in range(order):
            gradients = T.autograd.grad(sum((g * g).mean() for g in gradients), weights, create_graph=True)
        return clipped(gradients)

    compare(program, rtol=1e-3, atol=1e-5)


def same_strides(program):
    """No kernel runs on the meta device."""

    def strides(T, device):
        return [[step for step, n in zip(g.stride(), g.shape, strict=True) if n > 1] for g in program(T, device)]

    with lazygrad.device("meta"):
        assert strides(lazygrad, "meta") == strides(torch, "cpu")


@pytest.mark.parametrize(
    "spectrum",
    ["fft.fft(x)", "fft.ifft(x, dim=1)", "fft.fft2(x)", "fft.fftn(x, dim=(0, 2))", "fft.fft2(x, s=(6, 4))"]
    + ["fft.rfft(x)", "fft.rfft(x, n=12, dim=0)", "fft.rfft(x, n=4)", "fft.rfft2(x)", "fft.rfftn(x.mT, dim=(2, 0))"]
    + ["fft.irfft2(fft.rfft2(x) * 2)", "fft.irfft(x, dim=0)", "fft.irfft(x * 1j, n=4)", "fft.fft(x * 1j, n=9, dim=1)"]
    + ["x * 1j", "x + 1j * x.detach()", "x / (1j * x.detach().mT.contiguous().mT)", "1j / x", "(1j * x).exp()"]
    + ["x.view(3, 20).stft(8, window=T.ones(8), return_complex=True)"],
)
def test_those_of_a_spectral_loss_are_known(spectrum):
    def program(T, device):
        x = noise(T, device, 3, 4, 5, grad=True)
        return T.autograd.grad(eval(spectrum, {"T": T, "fft": T.fft, "x": x}).abs().square().mean(), x)

    same_strides(program)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_of_a_spectrum_has_gaps(device, create_graph):
    def program(T, device):
        x = noise(T, device, 3, 4, grad=True)
        (g,) = T.autograd.grad(T.fft.rfft(x).abs().sum(), x, create_graph=create_graph)
        second = T.autograd.grad((g * x).square().sum(), x) if create_graph else None
        g = g.detach()
        g.contiguous().zero_()
        g.reshape(-1)[0] = 7
        return g, g.is_contiguous(), g.numpy().strides, second

    compare(program, device, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    ["Conv2d(3, 4, 3, padding=1)", "Conv2d(3, 6, 4, 2, 1, groups=3)", "ConvTranspose2d(3, 4, 4, 2, 1)"]
    + ["Sequential(Flatten(2), Conv1d(3, 4, 3, dilation=2))", "Linear(8, 5)"],
)
@pytest.mark.parametrize("of_input", [True, False], ids=["gradient penalty", "Hessian-vector product"])
def test_those_of_the_second_gradients_of_a_critic_are_known(layer, of_input):
    def program(T, device):
        model = T.nn.Sequential(T.nn.Conv2d(2, 3, 1), T.nn.Tanh(), eval(layer, vars(T.nn)), T.nn.Tanh())
        x, weights = noise(T, device, 2, 2, 8, 8, grad=of_input), [*model.parameters()]
        first = T.autograd.grad(model(x).sum(), [x] if of_input else weights, create_graph=True)
        return T.autograd.grad(sum(g.square().sum() for g in first), weights)

    same_strides(program)


def test_those_of_a_residual_with_a_third_derivative_are_known():
    def program(T, device):
        model, x = layers(T, device, "linear")
        u = model(x)
        for _ in range(3):
            (u,) = T.autograd.grad(u.sum(), x, create_graph=True)
        return u, *T.autograd.grad(u.square().mean(), [model[0].weight, model[0].bias, model[3].weight])

    same_strides(program)


def test_those_of_a_transformer_layer_for_each_sample_are_known():
    def program(T, device):
        model = T.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        gradient = T.func.grad(lambda p, x: T.func.functional_call(model, p, x[None]).square().sum())
        return T.vmap(gradient, (None, 0))(dict(model.named_parameters()), noise(T, device, 3, 5, 8)).values()

    same_strides(program)


@pytest.mark.parametrize("left, right", [((4,), (4,)), ((4,), (4, 5)), ((2, 4), (4, 5)), ((6, 2, 4), (4, 5))])
def test_those_of_a_product_under_vmap_are_known(left, right):
    def program(T, device):
        samples, weight = noise(T, device, 3, *left), noise(T, device, *right)
        for_each = T.vmap(T.func.grad(lambda x, w: (x @ w).sin().sum(), (0, 1)), (0, None))(samples, weight)
        return *for_each, *T.func.jacrev(T.matmul, (0, 1))(samples[0], weight)

    same_strides(program)
