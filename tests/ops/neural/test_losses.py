"""The losses, beside PyTorch's."""

import math

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare


def test_cross_entropy(device):
    check(lambda T, F, x: F.cross_entropy(x, T.tensor([2, -100, 0, 6, 2])), (5, 7), device=device)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name, settings", [("cross_entropy", {"label_smoothing": 0.2}), ("nll_loss", {})])
def test_weights_ignored_targets_and_extra_dimensions(name, settings, reduction):
    def call(T, F, x):
        target, weight = T.tensor([[0, 1, 3], [3, 2, 1]]), T.tensor([0.5, 1, 2, 3], dtype=x.dtype)
        return getattr(F, name)(x, target, weight, ignore_index=1, reduction=reduction, **settings)

    check_twice(call, (2, 4, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x, y: F.cross_entropy(x, y.softmax(1), T.arange(4.0).double(), label_smoothing=0.1),
        lambda T, F, x, y: F.cross_entropy(x[0] * y[0], T.tensor(2)),
        lambda T, F, x, y: F.mse_loss(x, y, weight=T.arange(12.0).double().reshape(3, 4)),
        lambda T, F, x, y: F.l1_loss(x, y, reduce=False),
        lambda T, F, x, y: F.huber_loss(x, y, delta=0.7),
        lambda T, F, x, y: F.smooth_l1_loss(x, y, size_average=False, beta=0.6),
        lambda T, F, x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
        lambda T, F, x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=T.arange(4.0).double()),
        lambda T, F, x, y: F.kl_div(x, y.softmax(1), reduction="batchmean"),
        lambda T, F, x, y: F.margin_ranking_loss(x, y, T.ones(3, 4).double(), 0.3),
        lambda T, F, x, y: F.hinge_embedding_loss(x * y, y.detach().sign()),
    ],
)
@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_second_gradients(call):
    check_twice(call, (3, 4), (3, 4))


def test_multi_margin_loss():
    check(lambda T, F, x: F.multi_margin_loss(x, T.tensor([1, 3, 0]), 2, 0.5, T.arange(1.0, 5)), (3, 4))


@pytest.mark.parametrize("target", [[0, 2], [-100, -100]])
def test_cross_entropy_of_extreme_scores(target):
    def program(T, device):
        x = T.tensor([[1.0, -math.inf, 0.5], [-900.0, 900.0, 0.0]], requires_grad=True)
        loss = functional(T).cross_entropy(x, T.tensor(target))
        return loss, T.autograd.grad(loss, x)

    compare(program)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_gradient_of_cross_entropy_keeps_its_digits_beside_huge_scores(smoothing, device):
    def program(T, device):
        x = T.tensor([[-1e9] * 3, [1e6, 1e6 + 1, 1e6 - 2]], requires_grad=True)
        loss = functional(T).cross_entropy(x, T.tensor([0, 1]), label_smoothing=smoothing)
        return loss, T.autograd.grad(loss, x)

    compare(program, device)


def test_binary_cross_entropy_of_certainties():
    def program(T, device):
        x = T.tensor([0.0, 0.0, 1.0, 1.0], requires_grad=True)
        loss = functional(T).binary_cross_entropy(x, T.tensor([0.0, 1.0, 0.0, 1.0]), reduction="none")
        return loss, T.autograd.grad(loss.sum(), x)

    compare(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.cross_entropy(x, T.tensor([0, 3])),
        lambda T, F, x: F.cross_entropy(x, T.tensor([0, -1])),
        lambda T, F, x: F.cross_entropy(x, T.tensor([0, 1, 2])),
        lambda T, F, x: F.cross_entropy(x, T.tensor([0.0, 1.0])),
        lambda T, F, x: F.cross_entropy(x, T.tensor([[0], [1]])),
        lambda T, F, x: F.cross_entropy(x, T.tensor([0, 1]), T.ones(2)),
        lambda T, F, x: F.cross_entropy(x, T.tensor([0, 1]), label_smoothing=1.5),
        lambda T, F, x: F.nll_loss(x, T.tensor([0, 3])),
        lambda T, F, x: F.mse_loss(x, x, reduction="batchmean"),
        lambda T, F, x: F.binary_cross_entropy(x.abs() + 2, x.sigmoid()),
        lambda T, F, x: F.binary_cross_entropy_with_logits(x, x[0]),
        lambda T, F, x: F.huber_loss(x, x, delta=0.0),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (2, 3))


def test_broadcasting_a_target_warns():
    def program(T, device):
        with pytest.warns(UserWarning):
            return functional(T).mse_loss(T.ones(3, 1), T.arange(3.0))

    compare(program)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_the_older_reduction_arguments_may_be_integers():
    check(lambda T, F, x, y: (F.mse_loss(x, y, size_average=0), T.nn.L1Loss(reduce=0)(x, y)), (3,), (3,), order=0)


@pytest.mark.parametrize("name", ["huber_loss", "smooth_l1_loss"])
def test_an_infinite_error_has_a_finite_gradient(name):
    def program(T, device):
        x = T.tensor([-math.inf, -1, 0.5, math.inf, math.nan], requires_grad=True)
        losses = getattr(functional(T), name)(x, T.zeros(5), reduction="none")
        return losses, T.autograd.grad(losses.sum(), x)

    compare(program)
