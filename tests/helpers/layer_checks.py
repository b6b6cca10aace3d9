"""Compares a call of `nn.functional` with PyTorch's, along with its first and second gradients."""

import importlib

from oracle import compare, noise, raised


def functional(T):
    return importlib.import_module(f"{T.__name__}.nn.functional")


def check(call, *shapes, device="cpu", order=1, dtype="float32", rtol=None, atol=None):
    """`call(T, F, *inputs)` gets noise of the given shapes. Gradients are those of its first result."""

    def program(T, device):
        inputs = [noise(T, device, *shape, dtype=dtype, grad=order > 0, seed=i) for i, shape in enumerate(shapes)]
        results = [call(T, functional(T), *inputs)]
        ends = [results[0][0] if isinstance(results[0], tuple) else results[0]]
        for level in range(order):
            # The square keeps the second gradients of a linear layer from vanishing.
            loss = sum(((y + noise(T, device, *y.shape, dtype=y.dtype, seed=9)) ** 2).sum() for y in ends)
            ends = T.autograd.grad(loss, inputs, create_graph=level + 1 < order)
            results.append(ends)
        return results

    compare(program, device, rtol, atol)


def check_twice(call, *shapes):
    check(call, *shapes, order=2, dtype="float64", rtol=1e-7, atol=1e-8)


def check_refused(call, *shapes):
    """The call, or the read of its result, raises the class of exception that PyTorch raises."""

    def program(T, device):
        error = raised(lambda: call(T, functional(T), *(noise(T, device, *shape) for shape in shapes)).tolist())
        assert error is not None
        return error

    compare(program)
