"""A loop of nested transforms holds no more memory after each turn."""

import gc

import pytest
from oracle import noise

import lazygrad
from lazygrad.func import grad, hessian, vmap


def loss(w, x):
    return (w @ x).tanh().sum()


NESTED = {
    "vmap of grad": lambda w, x: vmap(grad(loss), (None, 0))(w, x),
    "two vmaps of grad": lambda w, x: vmap(vmap(grad(loss), (None, 0)), (None, 0))(w, x.view(2, 3, 4)),
    "vmap of hessian": lambda w, x: vmap(hessian(loss, 1), (None, 0))(w, x),
}


@pytest.mark.parametrize("name", NESTED)
def test_a_nested_transform_keeps_nothing(name):
    def in_use_after_a_call():
        w, x = noise(lazygrad, "cpu", 4, 4), noise(lazygrad, "cpu", 6, 4)
        NESTED[name](w, x).realize()
        del w, x
        gc.collect()
        return lazygrad.stats().bytes_in_use

    before = in_use_after_a_call()
    assert in_use_after_a_call() <= before
