"""A write through shared memory between the forward and the backward pass, which no version counter sees."""

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad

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
