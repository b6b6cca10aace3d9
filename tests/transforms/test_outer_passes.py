"""A transform's gradient and the backward passes outside it leave each other alone, as in PyTorch."""

import pytest
from oracle import compare, noise


@pytest.mark.parametrize("on_argument", [False, True])
def test_a_hook_that_the_function_registers_serves_only_its_gradient(on_argument):
    def program(T, device):
        def function(x):
            hidden = x * x
            (x if on_argument else hidden).register_hook(lambda g: g * 10)
            return (hidden * hidden).sum()

        gradient, value = T.func.grad_and_value(function)(x := noise(T, device, 3, grad=True))
        return gradient, T.autograd.grad(gradient.sum() + value, x)

    compare(program)


USES = {
    "write": lambda y: y.mul_(3),
    "hook": lambda y: y.register_hook(lambda g: g * 10),
    "detach_": lambda y: y.detach_(),
    "backward": lambda y: y.sum().backward(),
}


@pytest.mark.parametrize("use", USES)
def test_what_happens_to_the_result_of_vjp_does_not_change_its_function(use):
    def program(T, device):
        x, w = (noise(T, device, 3, grad=True, seed=seed) for seed in range(2))
        y, pull, part = T.func.vjp(lambda x: (y := x.exp() * w, y[1:]), x, has_aux=True)
        USES[use](y)
        return pull(T.ones(3)), y, x.grad, use == "write" and T.autograd.grad(part.sum(), x)

    compare(program)


def test_the_last_pull_frees_nothing_that_backward_needs():
    def program(T, device):
        y, pull = T.func.vjp(T.exp, x := noise(T, device, 3, grad=True))
        return pull(T.ones(3), retain_graph=False, create_graph=False), T.autograd.grad(y.sum(), x)

    compare(program)


def test_only_results_that_lead_outside_require_grad():
    def program(T, device):
        x, w = noise(T, device, 3), noise(T, device, 3, grad=True, seed=1)
        first, aux = T.func.grad(lambda x: ((x * x).sum(), (x * 2, x * w)), has_aux=True)(x)
        second = T.func.grad(lambda a, b: (a * a + b * w).sum(), (0, 1))(x, x)
        return [y.requires_grad for y in (first, *aux, *second)]

    compare(program)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_inputs_of_autograd_functional(create_graph, requires_grad):
    def program(T, device):
        x = noise(T, device, 3, grad=requires_grad)

        def function(x):
            x.sum().backward()
            return x * x

        jacobian = T.autograd.functional.jacobian(function, x, create_graph)
        return jacobian, jacobian.requires_grad, x.grad

    compare(program)


def test_a_hook_inside_autograd_functional_serves_every_pass():
    def program(T, device):
        def function(x):
            (hidden := x * x).register_hook(lambda g: g * 10)
            return (hidden * hidden).sum()

        return T.autograd.functional.hessian(function, noise(T, device, 3))

    compare(program)


def test_a_hook_inside_attention_serves_only_the_function_s_gradient():
    def program(T, device):
        q, k, v = (noise(T, device, 1, 2, 16, 16, grad=True, seed=seed) for seed in range(3))

        def function(q):
            (weights := (q @ k.mT).softmax(-1)).register_hook(lambda g: g * 2)
            return (weights @ v).square().sum()

        return T.autograd.grad(T.func.grad_and_value(function)(q)[1], q)

    compare(program, atol=1e-4)


def test_training_inside_a_dual_level_gives_the_parameters_no_tangent():
    def program(T, device):
        w, x, found = noise(T, device, 3, grad=True), noise(T, device, 3, seed=1), []
        optimizer = T.optim.SGD([w], 0.1)
        with (A := T.autograd.forward_ad).dual_level():
            for _ in range(2):
                optimizer.zero_grad()
                (y := A.make_dual(x, x) * w).square().sum().backward()
                found += [A.unpack_dual(y).tangent, A.unpack_dual(w.grad).tangent]
                optimizer.step()
        return found

    compare(program)


def test_what_grad_stores_or_writes_keeps_only_the_history_from_outside():
    def program(T, device):
        w, x, kept = noise(T, device, 3, grad=True), noise(T, device, 3, seed=1), []
        whole, total, weighted = T.zeros(4), T.zeros(3), T.zeros(3)
        part, other = whole[1:], whole[:2]

        def function(x, part, total, weighted):
            part.add_(x), total.add_(x), weighted.add_(x * w)
            kept.extend([x, x * 2, x[1:], x * w])
            return (x * part * total).sum()

        found = T.func.grad(function)(x, part, total, weighted)
        T.func.jacrev(lambda x: kept.append(y := x.sin()) or y)(x)
        used = [y * 1 for y in (*kept, whole, part, other, total, weighted)]
        are_tracked = [y.requires_grad for y in (*used, whole, part, total)]
        part.add_(w)
        return found, used, are_tracked, T.autograd.grad(whole.square().sum() + weighted.sum(), w)

    compare(program)
