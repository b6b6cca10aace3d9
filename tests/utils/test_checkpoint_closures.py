"""A checkpointed function reads tensors that are not its arguments, and they change before the backward pass."""

import importlib

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.core.gradients.history import read_listeners


def _checkpoint(T, function, *args, reentrant=False):
    return importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint(
        function, *args, use_reentrant=reentrant
    )


def _attend(u, mask):
    return lazygrad.nn.functional.scaled_dot_product_attention(u[None], u[None], u[None], mask)


READERS = {
    "whole": lambda u, mask: (u + mask).tanh(),
    "view": lambda u, mask: (u + mask[0]).tanh(),
    "copy of a view": lambda u, mask: (u + mask.T.contiguous()).tanh(),
    "clone": lambda u, mask: u * mask.clone(),
    "computed from it": lambda u, mask: u.masked_fill(mask > 0.5, 0),
    "indexed": lambda u, mask: (u + mask[lazygrad.tensor([0], device="cpu")]).tanh(),
    "before a read": lambda u, mask: (y := (u + mask).tanh()) * y.sum().item(),
    "item": lambda u, mask: (u + mask[0, 0].item()).tanh(),
    "branch": lambda u, mask: u.tanh() if mask.sum() > 1 else u.sin(),
    "list": lambda u, mask: (u + mask.tolist()[0][0]).tanh(),
    "attention": _attend,
    "attention by hand": lambda u, mask: (u @ u.T + mask).softmax(-1) @ u,
    "nested": lambda u, mask: _checkpoint(lazygrad, lambda v: (v + mask).tanh(), u * 2),
    "vmap": lambda u, mask: lazygrad.vmap(lambda v, m: (v + m).tanh())(u, mask),
    "jvp": lambda u, mask: lazygrad.func.jvp(lambda m: (u + m).tanh(), (mask,), (u.detach(),))[0],
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("writer", ["tensor", "new array", "old array"])
def test_a_changed_closure_raises(name, writer):
    x, mask = noise(lazygrad, "cpu", 2, 2, grad=True), lazygrad.tensor([[0.0, 1], [0, 0]], device="cpu")
    array = mask.numpy() if writer == "old array" else None
    y = _checkpoint(lazygrad, lambda u: READERS[name](u, mask), x).sum()
    if writer == "tensor":
        mask[0, 0] = 1
    else:
        (mask.numpy() if array is None else array)[0, 0] = 1
    with pytest.raises(RuntimeError, match="has been modified"):
        y.backward()
    assert not read_listeners


def test_a_changed_closure_raises_in_forward_mode():
    x, mask, last = noise(lazygrad, "cpu", 2, grad=True), *(lazygrad.zeros(2, device="cpu") for _ in range(2))
    with lazygrad.autograd.forward_ad.dual_level():
        y = _checkpoint(lazygrad, lambda u: (u + mask).tanh() + last, x).sum()
        last += 1
        y.backward(retain_graph=True)
        mask += 1
        with pytest.raises(RuntimeError, match="has been modified"):
            y.backward()


@pytest.mark.parametrize("part", [0, 1], ids=["result", "tangent"])
def test_a_changed_closure_raises_in_forward_mode_with_vmap(part):
    x, mask, mode = (
        noise(lazygrad, "cpu", 2, 2, grad=True),
        lazygrad.zeros(2, device="cpu"),
        lazygrad.autograd.forward_ad,
    )
    with mode.dual_level():
        mapped = lazygrad.vmap(lambda row: _checkpoint(lazygrad, lambda u: (u + mask).tanh(), row))
        y = mode.unpack_dual(mapped(mode.make_dual(x, lazygrad.ones_like(x))))[part].sum()
        y.backward(retain_graph=True)
        mask += 1
        with pytest.raises(RuntimeError, match="has been modified"):
            y.backward()


@pytest.mark.parametrize("write", [lambda state: state.add_(1), lambda state: state[0].fill_(1)], ids=["all", "part"])
def test_state_that_the_function_writes_may_be_changed_only_by_such_functions(write):
    x, state = noise(lazygrad, "cpu", 2, grad=True), lazygrad.zeros(2, device="cpu")

    def function(u):
        write(state)
        return (u + state).tanh()

    y = (_checkpoint(lazygrad, function, x) + _checkpoint(lazygrad, function, x)).sum()
    y.backward(retain_graph=True)
    state[1] = 7
    with pytest.raises(RuntimeError, match="has been modified"):
        y.backward()


SCALE = 2.0


class _Block(lazygrad.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.options, self.unread, self.calls = lazygrad.nn.Dropout(), {"shift": 1}, 0, 0
        self.register_buffer("mask", lazygrad.ones(2, device="cpu"))

    def forward(self, x):
        self.calls += 1
        return self._shifted(self.inner(x) + self.mask).tanh()

    def _shifted(self, x):
        return x + self.options["shift"]


@pytest.mark.parametrize("name", ["training", "shift", "mask", "SCALE", "power"])
def test_a_changed_python_variable_raises(name, monkeypatch):
    block, power, x = _Block(), 2, noise(lazygrad, "cpu", 2, grad=True)
    y = sum(_checkpoint(lazygrad, lambda u: (block(u) * SCALE) ** power, x) for _ in range(2)).sum()
    block.unread, block.mask = 1, block.mask.clone()
    y.backward(retain_graph=True)
    power += name == "power"
    block.train(name != "training")
    block.options["shift"] += name == "shift"
    block.mask = block.mask + (name == "mask")
    monkeypatch.setitem(globals(), "SCALE", SCALE + (name == "SCALE"))
    with pytest.raises(RuntimeError, match=f"{name}.*`, which a checkpointed function reads, has changed"):
        y.backward()


def test_the_variable_of_a_loop_raises():
    x = noise(lazygrad, "cpu", 2, grad=True)
    for layer in lazygrad.nn.Tanh(), lazygrad.nn.Sigmoid():
        x = _checkpoint(lazygrad, lambda u: layer(u), x)  # noqa: B023
    with pytest.raises(RuntimeError, match="`layer`"):
        x.sum().backward()


def test_variables_that_no_recomputation_reads_may_change():
    def program(T, device):
        first = x = noise(T, device, 2, grad=True)
        calls = 0

        def function(u):
            nonlocal calls
            calls = calls + 1
            return u.tanh() + residual

        for _ in range(2):
            residual = x * 2
            x = _checkpoint(T, function, x)
        return T.autograd.grad(x.sum(), first)

    compare(program)


def test_a_shared_parameter_that_is_read_through_a_view_raises():
    x, bias = lazygrad.ones(2, device="cpu"), lazygrad.ones(4, device="cpu", requires_grad=True)
    array = bias.detach().numpy()
    y = _checkpoint(lazygrad, lambda u: (u + bias[:2]).tanh(), x).sum()
    array[3] = 5
    assert lazygrad.autograd.grad(y, bias, retain_graph=True)[0][0].item() == pytest.approx(np.cosh(2) ** -2, 1e-4)
    array[0] = 5
    with pytest.raises(NotImplementedError, match="modified through shared memory"):
        y.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_the_recomputation_does_not_read_may_change(reentrant):
    def program(T, device):
        x, rows, last, count = noise(T, device, 2, grad=True), T.ones(2, 2), T.ones(2), T.ones(())
        twin, same = rows.clone(), T.ones(2)

        def function(u):
            (count * 2).realize() if T is lazygrad else None
            return (u + rows[0] + same).tanh() + last, same.clone()

        y, copy = _checkpoint(T, function, x, reentrant=reentrant)
        for changed in rows[1], last, count, twin, copy.detach():
            changed += 1
        same.fill_(1)
        y.sum().backward()
        return x.grad

    compare(program)


@pytest.mark.parametrize("is_shared", [False, True])
def test_statistics_may_change_between_passes_and_a_buffer_after_backward(is_shared):
    def program(T, device):
        norm, x, buffer = T.nn.BatchNorm1d(2), noise(T, device, 4, 2, grad=True), np.zeros((4, 2), np.float32)
        batch = T.from_numpy(buffer)
        if is_shared:
            norm.running_mean.data_ptr()
        for step in range(2):
            buffer[step] = 1
            first, second = (_checkpoint(T, lambda u: norm(u + batch).tanh(), given) for given in (x, x * 2))
            (first * second).sum().backward()
        return x.grad, norm.weight.grad

    compare(program)
