"""A write through shared memory between the forward and the backward pass, which no version counter sees."""

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.func import grad, jvp, vmap
from lazygrad.utils.checkpoint import checkpoint

FOLLOWING = {
    "mul": lambda T, x, w: x * w,
    "matmul": lambda T, x, w: x @ w,
    "mm": lambda T, x, w: T.mm(w, x) + T.addmm(w, x, w) + T.bmm(x[None], w[None])[0],
    "vectors": lambda T, x, w: T.mv(x, w[0]) + x[1].dot(w[1]),
    "linear": lambda T, x, w: T.nn.functional.linear(x.T, w),
    "conv": lambda T, x, w: T.conv1d(x[None], w[..., None]) + T.conv2d(x[None, :, None], w[..., None, None])[:, :, 0],
    "pointwise": lambda T, x, w: x.sin() + x.cos() + x.log() + x.abs() + x**2 + x**3 + w,
}


@pytest.mark.parametrize("name", FOLLOWING)
@pytest.mark.parametrize("is_dropped", [False, True])
def test_the_gradient_reads_the_new_values(name, is_dropped):
    def program(T, device):
        x, w = T.tensor([[1.0, 2], [3, 4]], requires_grad=True), noise(T, device, 2, 2, grad=True)
        y = FOLLOWING[name](T, x, w).sum()
        array = x.detach().numpy()
        array += 2
        if is_dropped:
            del array
            (x + 1).tolist()
        return T.autograd.grad(y, (x, w))

    compare(program)


def test_a_batch_of_an_array_follows_a_write_to_it(default_device):
    def program(T, device):
        array, w = np.arange(8, dtype=np.float32), T.ones(2, requires_grad=True)
        y = (T.from_numpy(array)[2:4] * w).sum()
        array *= 3
        return T.autograd.grad(y, w)

    compare(program, default_device)


def test_a_function_finds_the_new_values_of_what_it_saved():
    def program(T, device):
        class Square(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, g):
                return 2 * g * ctx.saved_tensors[0]

        x = noise(T, device, 3, grad=True)
        middle = x * 2
        y = Square.apply(middle[1:]).sum()
        middle.detach().numpy()[:] = 7
        return T.autograd.grad(y, x)

    compare(program)


def _attend(x, w):
    return (w @ x.mT).softmax(-1) @ w


@pytest.mark.parametrize("function", [lambda x, w: lazygrad.nn.functional.layer_norm(x, [2], w[0, 0, 0]), _attend])
def test_it_raises_where_pytorch_may_have_saved_something_else(function):
    array, w = (
        np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2),
        lazygrad.ones(1, 1, 2, 2, device="cpu", requires_grad=True),
    )
    y = function(lazygrad.from_dlpack(array)[:1], w).sum()
    first = lazygrad.autograd.grad(y, w, retain_graph=True)[0].tolist()
    array[1] = 0  # which the view leaves out
    assert lazygrad.autograd.grad(y, w, retain_graph=True)[0].tolist() == first
    array[0] = 0
    with pytest.raises(NotImplementedError, match="modified through shared memory"):
        y.backward()


class _Product(lazygrad.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, w: x * w)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]))
    backward = staticmethod(lambda ctx, g: (None, g * ctx.saved_tensors[0]))


def _checkpoint(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


def _recurrent(kind, state):
    lazygrad.manual_seed(0)
    return lambda x, w: kind(2, 2, device="cpu")(w.expand(3, 2, 2), state(x[None]))[0]


READING_COPIES = {
    "vmap": lambda x, w: vmap(lambda u: u * w)(x),
    "vmap of a view": lambda x, w: vmap(lambda u: u[:1] * w, in_dims=1)(x),
    "vmap of vmap": lambda x, w: vmap(vmap(lambda u: u * w))(x),
    "vmap of a Function": lambda x, w: vmap(_Product.apply, in_dims=(0, None))(x, w),
    "vmap of grad": lambda x, w: vmap(grad(lambda u: (u * w).sin().sum()))(x),
    "jvp": lambda x, w: jvp(lambda u: u * w, (x,), (lazygrad.ones_like(x),))[0],
    "jvp of grad": lambda x, w: jvp(grad(lambda u: (u * w).sin().sum()), (x,), (lazygrad.ones_like(x),))[1],
    "checkpoint": lambda x, w: _checkpoint(lambda u: (u + w).tanh(), x),
    "checkpoint of checkpoint": lambda x, w: _checkpoint(lambda u: _checkpoint(lambda v: (v + w).tanh(), u + 1), x),
    "vmap of checkpoint": lambda x, w: vmap(lambda u: _checkpoint(lambda v: (v + w).tanh(), u))(x),
    "GRU": lambda x, w: _recurrent(lazygrad.nn.GRU, lambda h: h)(x, w),
    "LSTM": lambda x, w: _recurrent(lazygrad.nn.LSTM, lambda c: (c * 0, c))(x, w),
}


@pytest.mark.parametrize("name", READING_COPIES)
@pytest.mark.parametrize("is_shared_first", [False, True])
def test_it_raises_where_the_gradient_reads_a_copy(name, is_shared_first):
    x, w = lazygrad.tensor([[0.1, 0.2], [0.3, 0.4]], device="cpu"), lazygrad.ones(2, device="cpu", requires_grad=True)
    array = x.numpy() if is_shared_first else None
    y, of_clone = (READING_COPIES[name](given, w).sum() for given in (x, x.clone()))
    array = x.numpy() if array is None else array
    first = lazygrad.autograd.grad(y, w, retain_graph=True)[0].tolist()
    array += 1
    assert lazygrad.autograd.grad(of_clone, w)[0].tolist() == pytest.approx(first, abs=1e-6)
    with pytest.raises(NotImplementedError, match="modified through shared memory"):
        y.backward()


def test_an_argument_of_vmap_that_no_gradient_reads_may_change():
    def program(T, device):
        x, w = T.ones(2, 2), T.ones(2, requires_grad=True)
        y = T.vmap(lambda u: (u + w).tanh())(x).sum()
        x.numpy()[:] = 5
        return T.autograd.grad(y, w)

    compare(program)


def test_it_raises_for_a_result_of_vmap_and_for_recurrent_weights():
    x, layer = lazygrad.ones(3, 2, device="cpu", requires_grad=True), lazygrad.nn.GRU(2, 2, device="cpu")
    mapped = vmap(lazygrad.tanh)(x)
    for y, changed in (mapped, mapped), (layer(x)[0], layer.weight_hh_l0):
        loss = y.sum()
        changed.detach().numpy()[:] = 7
        with pytest.raises(NotImplementedError, match="modified through shared memory"):
            loss.backward()


def test_it_raises_for_a_write_before_a_second_gradient():
    x, w = lazygrad.ones(2, device="cpu"), lazygrad.ones(2, device="cpu", requires_grad=True)
    seed = lazygrad.ones(2, device="cpu", requires_grad=True)
    (slope,) = lazygrad.autograd.grad(x * w, w, seed, create_graph=True)
    x.numpy()[:] = 2
    with pytest.raises(NotImplementedError, match="modified through shared memory"):
        slope.sum().backward()


@pytest.mark.parametrize("write", [lambda x: x.detach().add_(1), lambda x: x.detach().numpy().fill(3)])
def test_a_checkpoint_raises_for_a_changed_parameter_only_if_it_computes_from_it_again(write):
    x, inner, last = (lazygrad.ones(2, device="cpu", requires_grad=True) for _ in range(3))
    y = _checkpoint(lambda u: (u + inner).tanh() + last, x).sum()
    write(last)
    assert lazygrad.autograd.grad(y, x, retain_graph=True)[0].tolist() == pytest.approx([np.cosh(2) ** -2] * 2, 1e-4)
    write(inner)
    with pytest.raises(RuntimeError, match="has been modified"):
        y.backward()


def test_it_raises_for_an_array_of_indices_that_has_been_refilled():
    w, places = lazygrad.zeros(4, device="cpu", requires_grad=True), np.array([0, 1])
    w[places].sum().backward()
    places[:] = 1, 2
    total = w[places].sum()
    places[:] = 2, 3
    with pytest.raises(NotImplementedError, match="modified through shared memory"):
        total.backward()
    assert w.grad.tolist() == [1, 1, 0, 0]
