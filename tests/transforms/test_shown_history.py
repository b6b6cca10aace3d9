"""Inside a `func` derivative, a computed tensor shows only the history of the innermost one."""

import pytest
from oracle import compare

NESTINGS = {
    "grad": lambda F, f, x: F.grad(f)(x),
    "jvp": lambda F, f, x: F.jvp(f, (x,), (x.detach(),)),
    "vmap of grad": lambda F, f, x: F.vmap(F.grad(f))(x),
    "grad of vmap": lambda F, f, x: F.grad(lambda u: F.vmap(f)(u).sum())(x),
    "grad of grad": lambda F, f, x: F.grad(lambda u: F.grad(f)(u, u, u * 2).sum())(x),
    "grad of grad, by a closure": lambda F, f, x: F.grad(lambda u: F.grad(lambda v: f(v, u))(u).sum())(x),
    "grad of jvp": lambda F, f, x: F.grad(lambda u: F.jvp(lambda v: f(v, u, u * 2), (u,), (x.detach(),))[0])(x),
    "jvp of grad": lambda F, f, x: F.jvp(F.grad(f), (x,), (x.detach(),)),
}


@pytest.mark.parametrize("name", NESTINGS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_requires_grad_is_leaf_and_grad_fn(name, requires_grad):
    def program(T, device):
        w, seen = T.ones(2, requires_grad=True), []
        hidden = w * 2

        def function(x, *outer):
            made, written = T.ones(2, requires_grad=True), T.ones(2).add_(w)
            given = [x, w, hidden, made, written, x.detach() * w, x * w, *outer]
            for y in (*given, *(y * 2 for y in given), *(y[:1] for y in given)):
                seen.append([y.requires_grad, y.is_leaf, y.grad_fn is None])
            return (x * x).sum()

        NESTINGS[name](T.func, function, T.ones(2, 2, requires_grad=requires_grad))
        return seen

    compare(program)


def test_the_hidden_history_still_carries_gradients():
    def program(T, device):
        w, seen = T.ones(2, requires_grad=True), []

        def function(x):
            scale = w.exp()
            seen.append(scale.requires_grad)
            return (x * x * scale).sum()

        slope = T.func.grad(function)(T.ones(2))
        return seen, slope.requires_grad, T.autograd.grad(slope.sum(), w)

    compare(program)


@pytest.mark.parametrize("name", NESTINGS)
def test_a_call_with_nothing_to_do_hides_history_too(name):
    def program(T, device):
        w, seen = T.ones(2, requires_grad=True), []
        hidden = w * 2

        def function(x, *outer):
            for y in w, hidden, x, *outer:
                casts = [y.to(y.dtype), y.float(), y.cpu(), y.type_as(x), y.type(y.dtype), T.as_tensor(y)]
                parts = [+y, y.real, y.resolve_conj(), y.resolve_neg(), y.conj_physical(), y.contiguous(), y.conj()]
                shapes = [y.flatten(-1), T.atleast_1d(y), T.broadcast_tensors(y, y)[0], y.sum_to_size(y.shape)]
                seen.append([z.requires_grad for z in (*casts, *parts, *shapes)])
            return (x * x * w.float()).sum()

        result = NESTINGS[name](T.func, function, T.ones(2, 2))
        return seen, T.autograd.grad(result[0].sum(), w)

    compare(program)
