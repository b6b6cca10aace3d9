"""Layers and losses that are a few calls of other operations."""

import math

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

import lazygrad

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


LAYERS = {
    "LPPool2d": lambda nn, x, y: nn.LPPool2d(2, (2, 1))(x),
    "LPPool1d of infinite orders": lambda nn, x, y: nn.LPPool1d(math.inf, 2)(x) + nn.LPPool1d(-math.inf, 3)(x),
    "ChannelShuffle": lambda nn, x, y: nn.ChannelShuffle(2)(x) * y,
    "Softmax2d": lambda nn, x, y: nn.Softmax2d()(x),
    "RReLU": lambda nn, x, y: nn.RReLU().eval()(x),
    "SoftMarginLoss": lambda nn, x, y: nn.SoftMarginLoss()(x, y.sign()),
    "MultiLabelSoftMarginLoss": lambda nn, x, y: nn.MultiLabelSoftMarginLoss(y[0, 0])(x[0], y[0].sigmoid()),
    "labels of uint8": lambda nn, x, y: nn.MultiLabelSoftMarginLoss()(x[0], (y[0] > 0).byte()),
    "Hardshrink at a rounded width": lambda nn, x, y: nn.Hardshrink(0.1)((x.sign() / 10).bfloat16()),
    "TripletMarginWithDistanceLoss": lambda nn, x, y: nn.TripletMarginWithDistanceLoss(swap=True)(x, y, x * y),
    "pdist": lambda nn, x, y: nn.functional.pdist(x[0]),
    "upsample_bilinear": lambda nn, x, y: nn.functional.upsample_bilinear(x[None], scale_factor=2),
    "SyncBatchNorm": lambda nn, x, y: nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(4)))(x) * y,
}


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    def program(T, device):
        x = noise(T, device, 2, 4, 3, grad=True)
        y = LAYERS[name](T.nn, x, noise(T, device, 2, 4, 3, seed=1))
        return y, T.autograd.grad(y.square().sum(), x)

    compare(program)


@slow
def test_random_layers():
    lazygrad.manual_seed(0)
    x = lazygrad.randn(200, 200, 2)
    for layer in (lazygrad.nn.AlphaDropout(0.3), lazygrad.nn.FeatureAlphaDropout(0.3)):
        y = layer(x)
        assert (y.mean().item(), y.std().item()) == pytest.approx((0, 1), abs=0.02)
        assert (y == y.flatten().mode().values).float().mean().item() == pytest.approx(0.3, abs=0.01)
    slopes = (lazygrad.nn.RReLU(0.2, 0.4)(x) / x)[x < 0]
    assert [slopes.min().item(), slopes.mean().item(), slopes.max().item()] == pytest.approx([0.2, 0.3, 0.4], abs=0.005)
    assert (lazygrad.nn.init.sparse_(lazygrad.empty(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]


def test_soft_margin_loss_keeps_the_inputs_dtype_and_autocast_widens_it():
    def program(T, device):
        x, loss = noise(T, device, 3), T.nn.SoftMarginLoss()
        with T.autocast("cpu", T.bfloat16):
            widened = loss(x.bfloat16(), x.sign().bfloat16())
        return widened, loss(x, x.sign().double())

    compare(program)
