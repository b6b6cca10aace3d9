"""Parametrizations, lazy layers, and layers that few models have."""

import copy
import math

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

import lazygrad

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


def filled(T, module):
    state = module.state_dict()
    module.load_state_dict({k: noise(T, "cpu", *x.shape, seed=len(k)).abs().to(x.dtype) for k, x in state.items()})
    return module


def trained(T, module, *inputs):
    y = module(*inputs)
    y.square().sum().backward()
    return y, {name: p.grad for name, p in module.named_parameters()}, module.state_dict()


@pytest.mark.parametrize("name", ["weight_norm", pytest.param("spectral_norm", marks=slow)])
def test_normalized_weights(name):
    def program(T, device):
        layer = filled(T, getattr(T.nn.utils.parametrizations, name)(T.nn.Linear(3, 2)))
        results, twin = copy.deepcopy(trained(T, layer, noise(T, device, 4, 3))[1:]), copy.deepcopy(layer.eval())
        copied = twin.weight
        T.nn.utils.parametrize.remove_parametrizations(layer, "weight")
        return results, type(layer).__name__, type(twin).__name__, layer.state_dict(), copied

    compare(program)


def test_parametrizations():
    def program(T, device):
        class Double(T.nn.Module):
            def forward(self, x):
                return 2 * x

            def right_inverse(self, x):
                return x / 2

        layer, P = filled(T, T.nn.Linear(2, 2)), T.nn.utils.parametrize
        own = layer.weight
        P.register_parametrization(P.register_parametrization(layer, "weight", Double()), "weight", Double())
        layer.weight = T.ones(2, 2)
        with P.cached():
            once = layer.weight is layer.weight
        refused = raised(lambda: P.register_parametrization(layer, "bias", T.nn.Unflatten(0, (1, 2))))
        P.remove_parametrizations(layer, "weight", leave_parametrized=False)
        return once, refused, layer.weight is own, own, P.is_parametrized(layer)

    compare(program)


@slow
def test_lazy_layers():
    def program(T, device):
        def build(nn):
            convolutions = nn.LazyConv1d(4, 2, groups=2), nn.LazyConvTranspose1d(3, 2)
            return nn.Sequential(*convolutions, nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))

        model, loaded, x = build(T.nn), build(T.nn), noise(T, device, 3, 2, 5)
        held = list(model.parameters())
        model(x)
        is_initialized = bool(model[4].weight.any()) and model[2].running_var.min().item() > 0.5
        loaded.load_state_dict(filled(T, model).state_dict())
        same = [a is b for a, b in zip(held, model.parameters(), strict=True)]
        return loaded(x), is_initialized, same, [type(layer).__name__ for layer in loaded]

    compare(program)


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


@slow
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_loss(joined):
    def program(T, device):
        scores = noise(T, device, 6, 4, 4).log_softmax(-1).requires_grad_()
        targets = T.tensor([1, 1, 2, 3, 2, 2, 2] if joined else [[1, 1, 2], [3, 9, 9], [9, 9, 9], [2, 2, 2]])
        lengths = [6, 3, 2, 4], T.tensor([3, 1, 0, 3])
        loss = T.nn.CTCLoss(zero_infinity=True)(scores, targets, T.tensor(lengths[0]), lengths[1])
        each = T.nn.functional.ctc_loss(scores, targets, lengths[0], lengths[1].tolist(), reduction="none")
        return loss, each, T.autograd.grad(loss, scores)

    compare(program)


@slow
def test_ctc_loss_of_large_scores_and_of_a_target_that_cannot_fit():
    def program(T, device):
        scores, rest = noise(T, device, 3, 2, 3, grad=True), (T.tensor([[1, 2], [1, 1]]), [3, 2], [2, 2])
        each = T.nn.functional.ctc_loss(scores, *rest, reduction="none")
        return each, T.autograd.grad(each.sum(), scores), T.nn.CTCLoss(zero_infinity=True)(scores + 100, *rest)

    compare(program)


def test_soft_margin_loss_keeps_the_inputs_dtype_and_autocast_widens_it():
    def program(T, device):
        x, loss = noise(T, device, 3), T.nn.SoftMarginLoss()
        with T.autocast("cpu", T.bfloat16):
            widened = loss(x.bfloat16(), x.sign().bfloat16())
        return widened, loss(x, x.sign().double())

    compare(program)


@slow
def test_attention_as_a_function():
    def program(T, device):
        q, k, w = noise(T, device, 1, 2, 4), noise(T, device, 3, 2, 4, seed=1), noise(T, device, 4, 4, 4, seed=2)
        weights = {"q_proj_weight": w[0], "k_proj_weight": w[1], "v_proj_weight": w[2]}
        arguments = (q, k, k, 4, 2, None, w.flatten()[:12], None, None, False, 0, w[3, :3], None)
        return T.nn.functional.multi_head_attention_forward(*arguments, use_separate_proj_weight=True, **weights)

    compare(program)


@slow
def test_fusing_a_batch_norm():
    def program(T, device):
        layers = filled(T, T.nn.Conv1d(2, 3, 2)).eval(), filled(T, T.nn.BatchNorm1d(3)).eval()
        return T.nn.utils.fuse_conv_bn_eval(*layers).state_dict()

    compare(program)


@pytest.mark.filterwarnings("ignore")
def test_what_subclasses_and_older_programs_reach_for():
    def program(T, device):
        own = T.nn.modules.conv._ConvNd(2, 4, (3, 1), (1, 1), (1, 2), (1, 1), True, (0, 0), 2, False, "zeros")
        rnn, x = T.nn.utils.rnn, T.zeros(2, 3)
        unpacked = rnn.unpack_sequence(rnn.pack_sequence([x[0], x[1, :2]]))
        shapes = [T.Tensor(shape).shape for shape in (x.shape + (4,), (4,) + x.shape)]
        return (
            own.weight.shape,
            own._reversed_padding_repeated_twice,
            list(own.state_dict(None, "a.")),
            unpacked,
            shapes,
        )

    compare(program)


def test_a_lazy_batch_norm_gets_its_class_at_its_first_call():
    def program(T, device):
        layer = T.nn.LazyBatchNorm2d()
        before = isinstance(layer, T.nn.BatchNorm2d), isinstance(layer, T.nn.modules.batchnorm._BatchNorm)
        return before, layer(noise(T, device, 2, 3, 2, 2)), type(layer) is T.nn.BatchNorm2d

    compare(program)


def test_a_parameter_that_is_an_attribute_of_a_container_is_no_item():
    def program(T, device):
        listed, keyed = T.nn.ParameterList([T.ones(1)]), T.nn.ParameterDict({"a": T.ones(1)})
        for container in listed, keyed:
            container.scale = T.nn.Parameter(T.zeros(2))
        listed.append(T.ones(3))
        keyed["b"] = T.ones(3)
        seen = list(listed), listed[-1], list(keyed), "scale" in keyed, len(copy.deepcopy(keyed))
        keyed.clear()
        return seen, dict(listed.state_dict()), dict(keyed.state_dict())

    compare(program)


@pytest.mark.parametrize("name", ["GRUCell", "RNNCell"])
def test_the_strides_of_a_cell_with_a_transposed_state(name):
    compare(lambda T, device: getattr(T.nn, name)(4, 4)(T.ones(3, 4), T.ones(4, 3).t()).stride())
