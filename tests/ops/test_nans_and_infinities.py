"""Values and gradients at NaNs, infinities and zeros, where the obvious formula is not PyTorch's."""

import itertools
import math

import pytest
from oracle import compare, with_gradient


def test_infinities_and_zeros():
    def program(T, device):
        return (
            T.tensor([-math.inf, 1]).quantile(0.75),
            with_gradient(T, T.special.entr, T.tensor([0, 1, math.inf])),
            with_gradient(T, lambda x: x.renorm(2, 0, math.inf), T.tensor([[0.0, 0], [3, 4]])),
            T.linalg.matrix_rank(T.tensor([[1, 0], [0, 1e-9]]), 0.0),
            T.tensor([1e10, 1e10]).histc(3),
        )

    compare(program)


FLAT_SOMEWHERE = {
    "pow": lambda T, x, y: x ** y.detach(),
    "hardswish": lambda T, x, y: T.nn.functional.hardswish(x + y),
    "xlogy": lambda T, x, y: x.xlogy(y),
    "xlog1py": lambda T, x, y: T.special.xlog1py(x, y),
    "2-norm": lambda T, x, y: T.stack([x, y]).norm(2, 0),
    "3-norm": lambda T, x, y: T.stack([x, y]).norm(3, 0),
}


@pytest.mark.parametrize("function", FLAT_SOMEWHERE.values(), ids=FLAT_SOMEWHERE)
def test_a_flat_stretch_stops_the_nans_that_pytorch_stops(function, device):
    points = list(itertools.product([-7.0, 0, 0.5, 4], [-7.0, 0, 2], [-1.5, 0, math.nan]))

    def program(T, device):
        x, y, g = (T.tensor(column, dtype=T.float32) for column in zip(*points, strict=True))
        result = function(T, x.requires_grad_(), y.requires_grad_())
        return result, T.autograd.grad(result, (x, y), g, materialize_grads=True)

    compare(program, device)


def test_a_nan_has_no_equal_no_sign_and_no_hinge_gradient():
    def program(T, device):
        x = T.tensor([0, math.nan], requires_grad=True)
        loss = T.nn.functional.margin_ranking_loss(x, T.zeros(2), T.ones(2), reduction="none")
        most = T.tensor([math.nan, math.nan, math.nan, 2, 2]).mode().values
        return loss, T.autograd.grad(loss.sum(), x), most, T.tensor([[math.nan, 1], [1, 1]]).slogdet()

    compare(program)


def smoothed(T, x):
    return T.nn.functional.cross_entropy(x[None], T.tensor([0]), T.tensor([0.0, 1.0]), label_smoothing=0.1)


@pytest.mark.parametrize(
    ("values", "function"),
    [
        ([-math.inf, -math.inf, 1, -math.inf, 2], lambda T, x: x.logcumsumexp(0)),
        ([math.nan, 1, 0, 3], lambda T, x: T.cdist(x.view(2, 2), T.zeros(1, 2), p=1)),
        ([1, 2, 3], lambda T, x: x.var(correction=3)),
        ([-math.inf, math.inf], lambda T, x: T.nn.BCEWithLogitsLoss(reduction="none")(x, T.tensor([1, 0.5]))),
        ([1, 2], smoothed),
        ([0, math.inf, 2], lambda T, x: x.prod()),
        ([0, 0, math.inf], lambda T, x: x.prod()),
        ([math.nan, 0, 2, 0, 0, math.inf], lambda T, x: x.view(2, 3).prod(1)),
    ],
)
@pytest.mark.filterwarnings("ignore:var")
def test_values_and_gradients_at_degenerate_inputs(device, values, function):
    def program(T, device):
        x = T.tensor(values, dtype=T.float32, requires_grad=True)
        y = function(T, x)
        return y, T.autograd.grad(y.sum(), x)

    compare(program, device)
