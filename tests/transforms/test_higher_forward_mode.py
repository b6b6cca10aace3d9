"""Forward mode with other transforms: the history, the items and the shape that PyTorch gives a tangent."""

import pytest
from oracle import compare, noise

import lazygrad


def ramp(T, length):
    return T.linspace(-1, 1, length, device="cpu")


OPERATIONS = {
    "relu": lambda T, x: x.relu(),
    "avg_pool2d": lambda T, x: T.nn.functional.avg_pool2d(x, 2),
    "adaptive_avg_pool1d": lambda T, x: T.nn.functional.adaptive_avg_pool1d(x, 2),
    "max_pool2d": lambda T, x: T.nn.functional.max_pool2d(x, 2),
    "mul": lambda T, x: x * x.flip(0),
    "scale": lambda T, x: x * ramp(T, 4),
    "linear": lambda T, x: T.nn.functional.linear(x, ramp(T, 12).view(3, 4)),
    "conv1d": lambda T, x: T.nn.functional.conv1d(x, ramp(T, 24).view(3, 4, 2)),
    "double": lambda T, x: x * 2,
}


@pytest.mark.parametrize("name, order", [("relu", 4), ("avg_pool2d", 2), ("adaptive_avg_pool1d", 2)])
def test_a_derivative_of_a_tangent_is_zero_where_pytorch_has_one(name, order):
    def program(T, device):
        x = noise(T, device, 2, 4, 4, grad=True)
        found = [T.func.jvp(lambda x: OPERATIONS[name](T, x), (x,), (x * 2,))[1]]
        for _ in range(order):
            found += T.autograd.grad(found[-1].sum(), x, create_graph=True)
        return [y.detach() for y in found]

    compare(program)


def test_the_tangent_of_the_gradient_of_pooling_leads_to_the_given_tangent():
    def program(T, device):
        x, t = noise(T, device, 2, 4, 4), noise(T, device, 2, 4, 4, seed=1, grad=True)
        gradient = T.func.grad(lambda x: OPERATIONS["max_pool2d"](T, x).sum())
        return T.autograd.grad(T.func.jvp(gradient, (x,), (t,))[1].sum(), t)

    compare(program)


@pytest.mark.parametrize("name", ["relu", "avg_pool2d", "max_pool2d", "mul"])
def test_a_gradient_and_its_tangent_have_items_though_they_ignore_the_batch(name):
    def program(T, device):
        def pull(x):
            y, pullback = T.func.vjp(lambda x: OPERATIONS[name](T, x), x)
            return pullback(T.ones(y.shape, device=device))[0].sum(0)

        t = noise(T, device, 2, 4, 4, seed=1)
        results = T.vmap(lambda x: T.func.jvp(pull, (x,), (t,)))(noise(T, device, 3, 2, 4, 4))
        return [(y.stride(0) == 0, y.clone()) for y in results]

    compare(program)


@pytest.mark.parametrize("name", ["scale", "linear", "conv1d", "double"])
def test_a_tangent_that_all_items_share_has_pytorchs_strides(name):
    def program(T, device):
        t = noise(T, device, 2, 4, 4, seed=1)
        push = T.vmap(lambda x: T.func.jvp(lambda x: OPERATIONS[name](T, x), (x,), (t,))[1])
        return (y := push(noise(T, device, 3, 2, 4, 4))), y.stride()

    compare(program, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("jacobian", ["jacrev", "jacfwd"])
def test_a_constant_jacobian_for_each_item_can_be_written_to(jacobian):
    def program(T, device):
        matrices = T.vmap(getattr(T.func, jacobian)(lambda x: 2 * x + 1))(noise(T, device, 5, 3))
        matrices[0] += T.eye(3, device=device)
        return matrices

    compare(program)


@pytest.mark.parametrize("view", ["x", "x[:]", "x.view(2, 3)", "x[...] * 1"])
def test_reshaping_in_place_reaches_the_tangents_that_it_does_in_pytorch(view):
    def program(T, device):
        x, t = noise(T, device, 2, 3), noise(T, device, 2, 3, seed=1)
        return T.func.jvp(lambda x: (eval(view).transpose_(0, 1), x), (x,), (t,)), x, t

    compare(program)


@pytest.mark.parametrize("function", [lambda x: x[...].t_(), lambda x: x[:, :].t_(), lambda x: (x[0:, :], x.t_())])
def test_reshaping_in_place_raises_after_a_whole_subscript(function):
    x = noise(lazygrad, "cpu", 2, 3)
    with pytest.raises(NotImplementedError, match="tangent of both"):
        lazygrad.func.jvp(function, (x,), (x * 2,))
