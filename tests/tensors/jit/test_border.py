"""A gradient stops at the border of a jitted function. If that would change it, there is an error."""

import pytest
from jitted import Counted

import lazygrad as torch


def leaf():
    return torch.tensor([1.0, 2.0], requires_grad=True)


def refused():
    return pytest.raises(RuntimeError, match="into or out of a jitted")


def by_grad(x, other):
    return torch.autograd.grad((x * other).sum(), x)[0]


def by_backward(x, other):
    x.grad = None
    (x * other).sum().backward(inputs=[x])
    return x.grad


def test_a_gradient_cannot_cross_the_border():
    w, double = leaf(), torch.jit(lambda x: x * 2)
    for _ in range(2):
        doubled = double(w)
        assert doubled.requires_grad
        with refused():
            torch.autograd.grad((doubled + w).sum(), w)
    hidden = w * 3
    with refused():
        torch.jit(lambda x: x.sum().backward())(hidden)
    assert torch.autograd.grad(hidden.sum(), w)[0].tolist() == [3, 3]


@pytest.mark.parametrize("replays", [0, 3])
@pytest.mark.parametrize("gradient", [by_grad, by_backward])
@pytest.mark.parametrize("make", [leaf, lambda: leaf() * 3, lambda: (leaf() * 3)[:]], ids=["leaf", "result", "view"])
@pytest.mark.parametrize("derive", [lambda x: x * 2, lambda x: x[:], torch.jit(lambda x: x * 2)])
def test_an_argument_that_was_computed_from_an_input_is_refused(replays, gradient, make, derive):
    f = Counted(lambda other, x: gradient(x, other))
    for _ in range(replays):
        other = derive(make())
        assert f(other, make()).tolist() == other.tolist()
    assert f.runs == min(replays, 1)
    x = make()
    with refused():
        f(derive(x), x)


def test_an_argument_that_was_computed_from_a_captured_input_is_refused():
    w = leaf()
    f = Counted(lambda other: by_grad(w, other))
    assert f(leaf() * 3).tolist() == [3, 6]
    with refused():
        f(w * 3)
    assert f(leaf() * 4).tolist() == [4, 8]


def test_history_that_the_gradient_would_not_take_is_allowed():
    def body(x, made_from_x, maker_of_x):
        return by_grad(x, made_from_x.detach() + maker_of_x)

    f = Counted(body)
    for _ in range(3):
        earlier = leaf() * 2
        x = earlier * 3
        assert f(x, x * 2, earlier).tolist() == [14, 28]
    assert f.runs == 1


@pytest.mark.parametrize("factors", [(10, 20, None), (None, None, 10, None)])
def test_the_hooks_of_an_input_with_history_change_its_gradient(factors):
    f = torch.jit(lambda x: torch.autograd.grad([(x * x).sum()], x)[0] + by_grad(x, 1))
    for factor in factors:
        x = leaf() * 3
        if factor:
            x.register_hook(lambda gradient, factor=factor: gradient * factor)
        assert f(x).tolist() == [7 * (factor or 1), 13 * (factor or 1)]


def test_an_input_that_retains_its_gradient_gets_it():
    f = torch.jit(by_grad)
    for retains in (False, False, True, True):
        x, plain = leaf() * 3, leaf() * 3
        if retains:
            x.retain_grad(), plain.retain_grad()
        assert f(x, 2).tolist() == by_grad(plain, 2).tolist()
        assert not retains or x.grad.tolist() == plain.grad.tolist() == [2, 2]
