"""The gradients of many slices of one tensor, and of lookups in it."""

import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.schedule.rewrites import accumulate

PIECES = {
    "unbind": lambda x: x.unbind(0),
    "columns": lambda x: [x[:, t] for t in range(x.shape[1])],
    "overlapping": lambda x: [x[t : t + 2] for t in range(30)],
    "strided": lambda x: [x[t % 7 :: 20, t:] for t in range(0, 40, 2)],
    "among dense readers": lambda x: [x if t % 10 == 0 else x[t % 5] for t in range(40)],
}


def gradient(T, x, pieces):
    return T.autograd.grad([y * y for y in pieces(x)], x, [T.ones_like(y) for y in pieces(x)])[0]


@pytest.mark.parametrize("name", PIECES)
def test_pieces_add_up(name, device, monkeypatch):
    monkeypatch.setattr(accumulate, "MIN_SKIPPED", 0)

    def program(T, device):
        found = gradient(T, noise(T, device, 40, 41, 3, grad=True), PIECES[name])
        assert T is not lazygrad or any(k.name.startswith("scatter") for k in T.kernels(found))
        return found

    compare(program, device)


def test_more_pieces_do_not_go_through_the_whole_tensor_more_often():
    def passes(count):
        x = lazygrad.empty(count, 1 << 15).realize().requires_grad_()
        return sum("select_grad" in k.name for k in lazygrad.kernels(gradient(lazygrad, x, PIECES["unbind"])))

    assert 0 < passes(128) <= passes(40)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_lookups_gradient_is_added_into_that_of_a_tied_layer(keeps, device, monkeypatch):
    monkeypatch.setattr(accumulate, "MIN_SKIPPED", 0)

    def program(T, device):
        table, ids = noise(T, device, 50, 16, grad=True), T.tensor([[3, 0, 3], [49, 7, 3]], device=device)
        view = table.view(50, 16)
        loss = (T.nn.functional.embedding(ids, view, padding_idx=0) @ table.T).tanh().sum()
        found = T.autograd.grad(loss, [table, view][: 1 + keeps])
        assert T is not lazygrad or any("accumulate" in k.name for k in T.kernels(*found)) == keeps
        return found

    compare(program, device)
