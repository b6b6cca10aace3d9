"""Hooks for saved tensors replace what the backward pass reads."""

import functools
import importlib
import weakref

import pytest
from jitted import jitted
from oracle import compare, noise, raised
from weights import seeded

import lazygrad


def test_the_gradient_reads_what_is_unpacked():
    def program(T, device):
        class Cube(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x, None)
                return x**3

            @staticmethod
            def backward(ctx, g):
                return 3 * g * ctx.saved_tensors[0] ** 2

        x, calls, hooks = noise(T, device, 4, grad=True), [], T.autograd.graph.saved_tensors_hooks
        with hooks(lambda t: calls.append(T.is_grad_enabled()) or t.round(), lambda t: t + 1):
            y = x.sin() + x.exp() + Cube.apply(x)
            with hooks(lambda t: t.tolist(), T.tensor):
                y = y + x.cos()
        (first,) = T.autograd.grad((y + x.tanh()).sum(), x, create_graph=True)
        y.sum().backward(retain_graph=True)
        return first, x.grad, calls

    compare(program)


def test_second_gradients_writes_and_errors():
    def program(T, device):
        x, graph = noise(T, device, 4, grad=True), T.autograd.graph
        with graph.save_on_cpu():
            y = (x.exp() * x).relu_().sum()
        (first,) = T.autograd.grad(y, x, create_graph=True)
        first.sum().backward()
        with graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            z = (scaled := x * 2).sin().sum()
        scaled.detach().add_(1)
        with graph.saved_tensors_hooks(lambda t: t, lambda t: 1):
            bad = x.sin().sum()
        with graph.disable_saved_tensors_hooks("no hooks"):
            refusal = raised(graph.save_on_cpu().__enter__)
        return x.grad, T.autograd.grad(z, x), raised(z.backward), raised(bad.backward), refusal

    compare(program)


def _hooked_gradient(T, function, pack, unpack):
    x = noise(T, "cpu", 4, 4).abs().requires_grad_()
    with T.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = function(x)
    return T.autograd.grad(y, x, noise(T, "cpu", *y.shape, seed=1))[0]


@pytest.mark.parametrize("function", [lambda x: x.sqrt(), lambda x: x.tanh(), lambda x: x @ x, lambda x: x.log() * x])
def test_hooks_may_change_what_pytorch_saves_too(function):
    compare(lambda T, device: _hooked_gradient(T, function, lambda t: t * 0.5, lambda t: t + 0.25))


@pytest.mark.parametrize("function", [lambda x: x.softmax(1), lambda x: x.var(0)])
def test_otherwise_they_may_only_round(function):
    compare(lambda T, device: _hooked_gradient(T, function, lambda t: t.half(), lambda t: t.float()), atol=5e-3)
    with pytest.raises(NotImplementedError, match="by more than rounding"):
        _hooked_gradient(lazygrad, function, lambda t: t * 0.5, lambda t: t + 1).tolist()


def _checkpointed(T, x):
    return importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint(T.sin, x, use_reentrant=False)


def _recurrent(T, x):
    return seeded(T, T.nn.GRU(4, 4))(x)[0]


# Each may save other tensors than PyTorch's, or keep them for itself.
KEEPERS = {
    "softmax": lambda T, x: x.softmax(1),
    "attention by hand": lambda T, x: (x @ x.T).softmax(1) @ x,
    "decomposition": lambda T, x: T.linalg.cholesky(x + x.T + 16 * T.eye(4)),
    "recurrent": _recurrent,
    "checkpoint": _checkpointed,
    "dropout": lambda T, x: T.nn.functional.dropout(x, 1e-9),
}
CHANGES = {
    "permuted": lambda t: t.flatten().roll(1).view(t.shape),
    "slightly": lambda t: (t * 512).round() / 512,
}


@pytest.mark.parametrize("name", KEEPERS)
def test_a_change_that_pytorch_would_see_elsewhere_raises(name):
    def gradient(T, pack):
        return _hooked_gradient(T, functools.partial(KEEPERS[name], T), pack, lambda t: t)

    compare(lambda T, device: gradient(T, T.clone), atol=1e-5)
    for change in CHANGES.values():
        with pytest.raises(NotImplementedError, match="by more than rounding"):
            gradient(lazygrad, change).tolist()


def test_a_changed_index_raises_and_special_values_pass(device):
    def gradient(pack):
        x = lazygrad.tensor([float("nan"), -0.0, float("inf"), 2.0], device=device, requires_grad=True)
        with lazygrad.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            y = x.relu().gather(0, lazygrad.tensor([3, 1], device=device))
        return lazygrad.autograd.grad(y, x, lazygrad.tensor([1.0, 2.0], device=device))[0].tolist()

    assert gradient(lambda t: t + 0) == [0, 0, 0, 1]
    with pytest.raises(NotImplementedError, match="by more than rounding"):
        gradient(lambda t: t if t.is_floating_point() else t.flip(0))


def test_a_jitted_function_calls_the_hooks_around_it():
    def program(T, device):
        x = noise(T, device, 4, grad=True)
        step = jitted(T, lambda: T.autograd.grad(x.sin().sum(), x)[0])
        plain = [step() for _ in range(3)]
        with T.autograd.graph.saved_tensors_hooks(lambda t: t * 2, lambda t: t):
            return plain, step()

    compare(program)


def test_a_checkpoint_inside_hooks():
    def program(T, device):
        checkpoint, x = importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint, noise(T, device, 4)
        with T.autograd.graph.save_on_cpu():
            y = checkpoint(lambda x: x.sin().exp(), x.requires_grad_().cos(), use_reentrant=False).square()
        return T.autograd.grad(y.sum(), x)

    compare(program)


def test_history_lets_go_of_a_packed_tensor():
    with lazygrad.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), lazygrad.tensor):
        hidden = lazygrad.ones(3, requires_grad=True) * 2
        y = hidden.sin()
    storage = weakref.ref(hidden._storage)
    del hidden
    assert storage() is None and y.grad_fn is not None


def test_a_transform_refuses_hooks():
    with lazygrad.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="hooks for saved tensors"):
        lazygrad.func.grad(lambda x: x.sin().sum())(lazygrad.ones(2))
