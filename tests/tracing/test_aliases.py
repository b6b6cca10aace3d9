"""A view and its base stay related across the border of a jitted function, so a write to one reaches both histories."""

import pytest
from jitted import jitted
from oracle import compare, noise

import lazygrad as torch

PAIRS = {
    "a base and its view": lambda x: (x, x[1:]),
    "a view and its base": lambda x: (x[1:], x),
    "two views": lambda x: (x[1:], x[:2].t()),
    "a view and a detached base": lambda x: (x[1:], x.detach()),
    "a base that was transposed in place": lambda x: (x[1:], x.t_()),
}


def write_then_differentiate(T, written, read, w):
    written.mul_(w)
    return T.autograd.grad((read * w).sum(), w)[0]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_write_to_one_argument_reaches_the_gradient_through_another(pair):
    def program(T, device):
        w = T.tensor(3.0, requires_grad=True)
        f = jitted(T, lambda a, b: write_then_differentiate(T, a, b, w), most=1)
        return [f(*PAIRS[pair](noise(T, device, 3, 3, seed=seed))) for seed in range(3)]

    compare(program)


def test_arguments_of_the_same_kinds_may_be_related_or_not():
    def program(T, device):
        w = noise(T, device, 3, grad=True)
        f = jitted(T, lambda a, b: write_then_differentiate(T, a, b, w), most=3)
        others = [lambda x: x, lambda x: x.detach(), lambda x: x.clone()] * 2
        return [f((x := noise(T, device, 3, 3, seed=seed))[1:], other(x)) for seed, other in enumerate(others)]

    compare(program)


@pytest.mark.parametrize("pair", PAIRS)
def test_an_alias_may_be_captured_and_first_met_after_the_write(pair):
    def program(T, device):
        w = T.tensor(3.0, requires_grad=True)
        written, read = PAIRS[pair](noise(T, device, 3, 3))
        return jitted(T, lambda a: write_then_differentiate(T, a, read, w))(written)

    compare(program)


def test_a_gradient_cannot_leave_by_the_base_of_an_argument():
    w = noise(torch, "cpu", 3, grad=True)
    f = jitted(torch, lambda view: view.mul_(w), most=1)
    for _ in range(2):
        base = noise(torch, "cpu", 2, 3)
        f(base[1])
        with pytest.raises(RuntimeError, match="into or out of a jitted"):
            (base * w).sum().backward()


def test_a_gradient_cannot_leave_by_a_write_that_is_newer_than_the_view():
    w, base = noise(torch, "cpu", 3, grad=True), noise(torch, "cpu", 2, 3, grad=True) * 2
    view = base[1]
    base.add_(w)
    with pytest.raises(RuntimeError, match="into or out of a jitted"):
        torch.jit(lambda x: torch.autograd.grad((x * w).sum(), w))(view)


def test_results_keep_their_bases():
    def program(T, device):
        w, results = noise(T, device, 3, grad=True), []
        f = jitted(T, lambda x: (x[1:], (y := x * 2)[1:], y[:2]), most=1)
        for seed in range(3):
            x = noise(T, device, 3, 3, seed=seed)
            of_argument, first, second = f(x)
            results += [write_then_differentiate(T, of_argument, x, w), write_then_differentiate(T, first, second, w)]
        return results

    compare(program)


def test_a_view_of_a_leaf_keeps_its_history_when_the_leaf_is_updated():
    def program(T, device):
        w, results = noise(T, device, 2, 3, grad=True), []
        tied = w.t()
        f = jitted(T, T.no_grad()(lambda: w.mul_(2).sum() + tied.sum()), most=1)
        for _ in range(3):
            results += [f(), *T.autograd.grad(tied.square().sum(), w)]
        return results

    compare(program)
