"""A program cannot tell from its gradients, hooks or errors that its attention became one call."""

import gc
import weakref

import pytest
from attention_checks import check, inputs, is_fused
from oracle import compare, noise, raised

import lazygrad
from lazygrad.engine import recorder

SHAPES = (2, 5, 8), (2, 7, 8), (2, 7, 4), (5, 7)


class Attention:
    """Keeps every tensor, as a program that inspects them does."""

    def __init__(self, T, dtype="float32"):
        self.operands = self.q, self.k, self.v, self.bias = inputs(T, "cpu", SHAPES, dtype)
        self.scores = self.q @ self.k.mT
        self.logits = self.scores.tanh() + self.bias
        self.weights = self.logits.softmax(-1)
        self.out = self.weights @ self.v
        assert T is not lazygrad or is_fused(self.out)

    def loss(self):
        return self.out.square().sum()

    def grads(self):
        return [x.grad for x in self.operands]


def test_held_weights_can_be_read_and_leave_the_gradient_fused():
    def program(T, device):
        a = Attention(T)
        a.loss().backward()
        assert T is not lazygrad or is_fused(a.q.grad)
        return a.grads(), a.weights, a.scores

    compare(program)


def test_a_loss_on_the_weights_and_the_scores():
    def program(T, device):
        a = Attention(T)
        (a.loss() + a.weights.square().sum() + a.scores.sin().sum()).backward()
        return a.grads()

    compare(program)


@pytest.mark.parametrize("name", ["scores", "logits", "weights"])
def test_retained_and_requested_gradients(name):
    def program(T, device):
        a, b = Attention(T), Attention(T)
        getattr(a, name).retain_grad()
        (a.loss() + a.weights.square().sum()).backward()
        return getattr(a, name).grad, a.grads(), T.autograd.grad(b.loss(), [getattr(b, name), b.q])

    compare(program)


@pytest.mark.parametrize("early", [True, False])
def test_a_hook_runs_once_for_two_products_though_its_tensor_is_gone(early):
    def program(T, device):
        q, k, v, _ = inputs(T, device, SHAPES)
        seen = []
        scores = q @ k.mT

        def hook(gradient):
            seen.append(gradient)
            return gradient.clamp(min=0)

        early and scores.register_hook(hook)
        weights = (scores / 2).softmax(-1)
        loss = (weights @ v).square().sum() + (weights @ v.sin()).sum()
        early or scores.register_hook(hook)
        del scores, weights
        loss.backward()
        return seen, q.grad, k.grad, v.grad

    compare(program)


def test_second_gradients_reach_the_operands_and_the_weights():
    def program(T, device):
        a = Attention(T, "float64")
        (first,) = T.autograd.grad(a.loss(), a.q, create_graph=True)
        return first, T.autograd.grad(first.square().sum(), [*a.operands, a.weights])

    compare(program, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "scores", "logits", "weights", "out"])
def test_a_later_write_is_an_error_just_where_it_is_in_pytorch(name):
    def program(T, device):
        a = Attention(T)
        loss = a.out.sum()
        with T.no_grad():
            getattr(a, name).mul_(2)
        return raised(loss.backward) or a.grads()

    compare(program)


def test_a_write_to_an_operand_is_noticed_once_the_scores_are_gone():
    def program(T, device):
        q, k, v, _ = (x * 1 for x in inputs(T, device, SHAPES))
        loss = ((q @ k.mT).softmax(-1) @ v).sum()
        k.add_(1)
        return T.autograd.grad(loss, v, retain_graph=True), raised(loss.backward)

    compare(program)


def test_a_write_to_the_softmax_is_an_error_in_the_backward_pass():
    def program(T, device):
        q, k, v, _ = inputs(T, device, SHAPES)
        out = (q @ k.mT).softmax(-1).mul_(2) @ v
        return out, raised(out.sum().backward)

    compare(program)


def test_a_second_backward_pass_needs_the_graph_retained():
    def program(T, device):
        a = Attention(T)
        loss = a.out.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.clone() for x in a.grads()], raised(loss.backward)

    compare(program)


def scaled_without_history(T, q, k, v):
    scores = q @ k.mT * 0.5
    with T.no_grad():
        scores.mul_(0.5)
    return scores.softmax(-1) @ v


def weights_without_history(T, q, k, v):
    with T.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


def with_a_gradient_of_its_own(T, q, k, v):
    class Reversed(T.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: -g)

    return Reversed.apply(q @ k.mT).softmax(-1) @ v


def read_on_the_way(T, q, k, v):
    scores = q @ k.mT
    scores.tolist()
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "fused"),
    [
        (lambda T, q, k, v: (q @ k.mT).detach().softmax(-1) @ v, True),
        (lambda T, q, k, v: (q @ k.mT).softmax(-1) @ v.detach(), True),
        (lambda T, q, k, v: ((q @ k.mT).softmax(-1) @ v).mul_(2), True),
        (weights_without_history, True),
        (scaled_without_history, False),
        (with_a_gradient_of_its_own, False),
        (read_on_the_way, False),
    ],
)
def test_breaks_in_the_history(attend, fused):
    check(attend, SHAPES[:3], fused)


def test_a_history_that_starts_at_the_scores_or_at_a_pending_bias():
    def program(T, device):
        q, k, v, _ = inputs(T, device, SHAPES)
        scores, bias = (q @ k.mT).detach().requires_grad_(), (noise(T, device, 5, 7) * 2).requires_grad_()
        (scores.softmax(-1) @ v + (q @ k.mT + bias).softmax(-1) @ v).square().sum().backward()
        return scores.grad, bias.grad, q.grad

    compare(program)


def test_anomaly_mode_names_the_plain_call():
    q, k, v, _ = inputs(lazygrad, "cpu", SHAPES)
    with lazygrad.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="matmul_grad"):
        ((q @ k.mT - float("inf")).softmax(-1) @ v).sum().backward()


def test_history_does_not_keep_the_weights_pending():
    gc.disable()
    try:
        a = Attention(lazygrad)
        loss, q, gone = a.loss(), a.q, [weakref.ref(x._value()) for x in (a.scores, a.weights)]
        del a
        assert [value() for value in gone] == [None, None]
    finally:
        gc.enable()
    recorder.flush_held()
    loss.backward()
    assert is_fused(q.grad)
