"""Operands and results that PyTorch lets a program overwrite before `backward`."""

import pytest
from oracle import compare, noise, with_gradient

import lazygrad

WRITES = {
    "erfinv": lambda x, other: x.erfinv().mul_(2),
    "copysign": lambda x, other: (x.copysign(other), other.neg_())[0],
    "ldexp": lambda x, other: (other.ldexp(x), other.neg_())[0],
    "quantile": lambda x, other: (x.quantile(0.3), x.neg_())[0],
}


@pytest.mark.parametrize("step", WRITES.values(), ids=WRITES)
def test_a_write_that_pytorch_allows_before_backward(step):
    compare(lambda T, _: with_gradient(T, lambda x: step(x * 1, T.tensor([2.0, -1])), T.tensor([0.1, 0.6])))


def test_the_gradient_of_kron_uses_the_factors_that_it_saw():
    x, other = lazygrad.ones(2, requires_grad=True), lazygrad.tensor([2.0, 3])
    product = x.kron(other)
    other.zero_()
    product.sum().backward()
    assert x.grad.tolist() == [5, 5]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", ["conv1d", "instance_norm", "attention"])
def test_an_operand_that_pytorch_copies_may_change_before_backward(name):
    def program(T, device):
        F, leaf, other = T.nn.functional, noise(T, device, 2, 2, 4, grad=True), noise(T, device, 2, 2, 4, grad=True)
        x = leaf * 2
        y = {
            "conv1d": lambda: F.conv1d(x, other, padding="same"),
            "instance_norm": lambda: F.instance_norm(other, weight=x[0, 0, :2]),
            "attention": lambda: F.scaled_dot_product_attention(x, other, other),
        }[name]()
        x.zero_()
        return T.autograd.grad(y, (leaf, other), noise(T, device, *y.shape, seed=1))

    compare(program)
