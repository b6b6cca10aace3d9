"""PyTorch's reentrant checkpoint takes its whole history from the second run, so more changes reach its gradients."""

import functools
import importlib
import types

import pytest
import torch
from oracle import assert_same, noise

import lazygrad

CASES = {}


def case(function):
    """From `T`, some state and two equal weights, it gives a function and a change to make before `backward`."""
    CASES[function.__name__] = function
    return function


def _checkpoint(T, function, x, reentrant=True):
    return importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint(function, x, use_reentrant=reentrant)


def gradients(T, build, changes=True, reentrant=True):
    x, weights = noise(T, "cpu", 2, grad=True), [noise(T, "cpu", 2, grad=True, seed=1) for _ in range(2)]
    state = types.SimpleNamespace(k=2.0, weight=weights[0], log=[])
    function, change = build(T, state, weights)
    y = _checkpoint(T, function, x, reentrant)
    if changes:
        change()
    y.sum().backward()
    return T.stack([T.zeros_like(x) if z.grad is None else z.grad for z in (x, *weights)])


def _setting(state, **values):
    return lambda: vars(state).update(values)


@case
def a_function_that_saves_nothing(T, state, weights):
    return lambda x: x * state.k, _setting(state, k=3.0)


@case
def a_weight_that_no_recomputation_reads(T, state, weights):
    return lambda x: x.sin() + state.weight, _setting(state, weight=weights[1])


@case
def an_equal_weight(T, state, weights):
    return lambda x: (x * state.weight).sin(), _setting(state, weight=weights[1])


@case
def operands_that_change_places(T, state, weights):
    def function(x):
        a, b = x.sin(), x.cos()
        return a - b if state.k == 2 else b - a

    return function, _setting(state, k=3.0)


def _reversal(T):
    class Reversal(T.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.k = k
            return x.clone()

        backward = staticmethod(lambda ctx, g: (-ctx.k * g, None))

    return Reversal.apply


@case
def a_number_on_a_context(T, state, weights):
    reverse = _reversal(T)
    return lambda x: reverse(x, state.k).sin(), _setting(state, k=3.0)


@case
def a_tensor_on_a_context(T, state, weights):
    reverse = _reversal(T)
    return lambda x: reverse(x, T.full_like(x, state.k)).sin(), _setting(state, k=3.0)


@case
def a_weight_that_is_thawed(T, state, weights):
    state.weight.requires_grad_(False)
    return lambda x: x.sin() + state.weight, state.weight.requires_grad_


def _hooking(hook_for):
    def function(x):
        if (h := x * 2).requires_grad:
            h.register_hook(hook_for(h))
        return h.sin()

    return function


@case
def a_number_in_a_hook(T, state, weights):
    return _hooking(lambda h: lambda g, k=state.k: g * k), _setting(state, k=3.0)


@case
def a_tensor_in_a_hook(T, state, weights):
    return _hooking(lambda h: functools.partial(T.mul, T.full_like(h, state.k))), _setting(state, k=3.0)


@pytest.mark.parametrize("name", CASES)
def test_a_change_raises_only_if_the_checkpoint_is_reentrant(name):
    build = CASES[name]
    unchanged = gradients(torch, build, changes=False)
    assert not torch.equal(gradients(torch, build), unchanged)
    assert_same(gradients(lazygrad, build, changes=False), unchanged)
    with pytest.raises(RuntimeError, match="changed since the function ran"):
        gradients(lazygrad, build)
    assert_same(*(gradients(T, build, reentrant=False) for T in (lazygrad, torch)))


def test_it_counts_inside_one_that_is_not_reentrant():
    def build(T, state, weights):
        function, change = an_equal_weight(T, state, weights)
        return lambda x: _checkpoint(T, function, x.exp()), change

    assert gradients(torch, build, reentrant=False)[2].all()
    with pytest.raises(RuntimeError, match="`weight`"):
        gradients(lazygrad, build, reentrant=False)


def test_a_harmless_change_passes():
    def build(T, state, weights):
        reverse, outside = _reversal(T), weights[1].exp()

        def function(x):
            state.log.append(state.k)
            x = _hooking(lambda h: functools.partial(T.mul, h.detach()))(x)
            return reverse(x * state.weight, 2.0).sin() + outside + T.zeros_like(x, requires_grad=True)

        return function, _setting(state, k=3.0)

    assert_same(gradients(lazygrad, build), gradients(torch, build))
