"""A write to a saved tensor is no error for a pass that needs no gradient which reads it."""

import pytest
from oracle import compare, noise

import lazygrad


def written_after_use(T):
    """For a batch that is not contiguous, PyTorch adds the bias in a step of its own."""
    x, weight, bias = (noise(T, "cpu", *shape, grad=True) for shape in ((2, 5, 3), (4, 3), (4,)))
    y = T.nn.functional.linear(x.transpose(0, 1), weight, bias)
    with T.no_grad():
        weight.mul_(2)
    return y.square().sum(), x, bias


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_that_does_not_read_it(create_graph):
    def program(T, device):
        loss, _, bias = written_after_use(T)
        first = T.autograd.grad(loss, bias, retain_graph=True, create_graph=create_graph)[0]
        loss.backward(inputs=[bias])
        return first.detach(), bias.grad

    compare(program, rtol=1e-4, atol=1e-5)


def test_a_gradient_that_reads_it_still_raises():
    loss, x, bias = written_after_use(lazygrad)
    lazygrad.autograd.grad(loss, bias, retain_graph=True)
    for call in (lambda: lazygrad.autograd.grad(loss, x, retain_graph=True), loss.backward):
        with pytest.raises(RuntimeError, match="inplace operation"):
            call()
