"""A gradient stops at the boundary of a jitted function. If that would change it, there is an error."""

import pytest
from jitted import Counted, jitted
from oracle import compare, noise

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


def test_each_result_of_each_call_has_a_history_of_its_own():
    def program(T, device):
        w = noise(T, device, 2, grad=True)
        f = jitted(T, lambda x: (x * w, x + w), most=1)
        results = [y for seed in range(3) for y in f(noise(T, device, 2, seed=seed))]
        results[2].register_hook(lambda gradient: gradient * 10)
        return T.autograd.grad(sum(y * (i + 1) for i, y in enumerate(results)).sum(), results)

    compare(program)


def test_a_result_leads_only_to_the_arguments_that_it_was_computed_from():
    f = Counted(lambda x, y: x.detach() * y)
    for _ in range(3):
        x, y = leaf(), leaf()
        assert torch.autograd.grad((f(x, y) + 2 * x).sum(), x)[0].tolist() == [2, 2]
        with refused():
            torch.autograd.grad((f(x, y) + y).sum(), y)
    assert f.runs == 1


def test_a_result_leads_to_an_argument_that_the_function_reached_by_another_route():
    w = leaf()
    f = Counted(lambda unused: w * 2)
    for _ in range(3):
        with refused():
            torch.autograd.grad((f(w) + w).sum(), w)
    assert f.runs == 1


def attention(x):
    q = x.expand(1, 2, 16, 2) * 1
    weights = (q @ q.transpose(-1, -2)).softmax(-1)
    return weights, weights @ q


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


DEPENDENT = {
    "a result": lambda x: (y := x * 2, y * 3),
    "a new leaf": lambda x: (y := x.detach().requires_grad_(), y * 3),
    "a view of a result": lambda x: (y := (x * 2)[:], y * 3),
    "a view, by its own view": lambda x: (y := (x * 2)[:], y[:]),
    "a result, by a function that returns a view": lambda x: (y := x * 2, Reversed.apply(y)),
    "an argument that is a view, by its own view": lambda x: (x, x[:]),
    "an argument that was written": lambda x: (x.mul_(2), x * 3),
    "the weights of attention": attention,
}


@pytest.mark.parametrize("case", DEPENDENT)
def test_a_gradient_cannot_pass_from_one_result_to_another(case):
    f = Counted(DEPENDENT[case])
    for _ in range(3):
        earlier, later = f((leaf() * 3)[:])
        with refused():
            torch.autograd.grad(earlier.sum() + later.sum(), earlier)
        earlier, later = f((leaf() * 3)[:])
        assert (torch.autograd.grad(earlier.sum() + 2 * later.sum(), later)[0] == 2).all()
    assert f.runs == 1


def test_a_gradient_passes_from_a_view_among_the_results_to_its_base():
    def program(T, device):
        f = jitted(T, lambda x: ((y := x * 2)[1:], y), most=1)
        pairs = [f(noise(T, device, 3, grad=True, seed=seed)) for seed in range(3)]
        return [T.autograd.grad(view.square().sum() + base.sum(), base)[0] for view, base in pairs]

    compare(program)


@pytest.mark.parametrize("given", [lambda view, base: view, lambda view, base: base, lambda view, base: base.detach()])
def test_a_view_keeps_its_history_when_its_storage_is_only_read(given):
    def program(T, device):
        f, results = jitted(T, lambda x: x * 2, most=1), []
        for seed in range(3):
            base = noise(T, device, 3, grad=True, seed=seed) * 2
            view = base[1:]
            view.register_hook(lambda gradient: gradient * 10)
            before = view.square()
            results += [f(given(view, base))]
            results += [T.autograd.grad((before + view).sum(), x, retain_graph=True)[0] for x in (view, base)]
        return results

    compare(program)


def test_a_result_leads_to_the_new_history_of_a_view_whose_base_was_written():
    f = Counted(lambda x: x * 2)
    for _ in range(3):
        base = leaf() * 3
        view = base[:]
        base.add_(1)
        with refused():
            torch.autograd.grad((f(view) + view).sum(), view)
    assert f.runs == 1
