"""Each layer passes its settings on, and has PyTorch's state."""

import inspect

import pytest
import torch
from conftest import EVERYWHERE
from oracle import compare, noise, raised
from weights import filled, seeded, with_gradients

import lazygrad
from lazygrad.nn.modules import data_parallel

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")

LINE, IMAGE, VOLUME = (2, 4, 7), (2, 4, 6, 6), (1, 4, 4, 4, 4)
PLAIN = [
    "ReLU",
    "ReLU6",
    "SELU",
    "SiLU",
    "Mish",
    "Hardsigmoid",
    "Hardswish",
    "Sigmoid",
    "Tanh",
    "LogSigmoid",
    "Softsign",
    "Flatten",
]
LAYERS = [(name, (), LINE) for name in PLAIN] + [
    ("LeakyReLU", (0.2,), LINE), ("ELU", (0.5,), LINE), ("CELU", (0.5,), LINE), ("Hardtanh", (-0.5, 0.2), LINE),
    ("GELU", ("tanh",), LINE), ("GLU", (1,), LINE), ("Softplus", (2.0, 1.0), LINE), ("Softmax", (1,), LINE),
    ("LogSoftmax", (2,), LINE), ("PReLU", (4,), LINE), ("Linear", (7, 3), LINE),
    ("Conv1d", (4, 2, 4, 1, "same", 1, 2, True, "circular"), LINE),
    ("Conv2d", (4, 2, 3, 2, (1, 2), 1, 1, False, "reflect"), IMAGE), ("Conv3d", (4, 2, 2), VOLUME),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2, True, 2), LINE),
    ("MaxPool1d", (2, None, 1, 2, False, True), LINE), ("MaxPool2d", (3, 2), IMAGE),
    ("AvgPool1d", (3, 2, 1, True, False), LINE), ("AvgPool2d", (2, None, 0, False, True, 3), IMAGE),
    ("AdaptiveAvgPool2d", ((2, None),), IMAGE), ("AdaptiveMaxPool1d", (3,), LINE),
    ("LayerNorm", ((4, 7), 0.1, True, False), LINE), ("RMSNorm", (7,), LINE), ("GroupNorm", (2, 4, 0.1), LINE),
    ("InstanceNorm1d", (4, 0.1, 0.3, True, True), LINE), ("InstanceNorm2d", (2,), LINE),
    ("Unflatten", (1, (2, 2)), LINE), ("PixelShuffle", (2,), IMAGE), ("PixelUnshuffle", (2,), IMAGE),
    ("Unfold", (2, 2, 1, 3), IMAGE), ("Upsample", (None, 2, "linear"), LINE), ("UpsamplingBilinear2d", (5,), IMAGE),
    ("Softmin", (1,), LINE), ("Threshold", (0.2, 3.0), LINE), ("Hardshrink", (0.3,), LINE),
    ("Softshrink", (0.3,), LINE), ("Tanhshrink", (), LINE), ("LocalResponseNorm", (2, 0.5, 0.6, 2.0), LINE),
    ("Fold", ((3, 7), 2, (2, 1), (0, 1), (1, 1)), (2, 8, 8)), ("Fold", (5, 3, 1, 1, 2), (9, 9)),
    ("ConstantPad1d", (2, 3.0), LINE), ("ZeroPad2d", ((1, 0, 2, 0),), IMAGE), ("ReplicationPad2d", (1,), IMAGE),
]  # fmt: skip


@pytest.mark.parametrize("name, arguments, shape", LAYERS, ids=[case[0] for case in LAYERS])
def test_layer(name, arguments, shape):
    def program(T, device):
        layer, x = seeded(T, getattr(T.nn, name)(*arguments)), noise(T, device, *shape, grad=True)
        return with_gradients(T, layer, layer(x), x), layer.state_dict()

    compare(program)


def test_constructors_have_pytorchs_arguments():
    def arguments(kind):
        found = inspect.signature(kind if hasattr(kind, "__signature__") else kind.__init__).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in found if p.name != "self"]

    layers = {
        name: x for name, x in vars(lazygrad.nn).items() if isinstance(x, type) and issubclass(x, lazygrad.nn.Module)
    }
    open_ended = {name for name in layers if any(x[0] == "args" for x in arguments(getattr(torch.nn, name)))}
    assert len(layers) > 90
    different = {
        name for name in layers.keys() - open_ended if arguments(layers[name]) != arguments(getattr(torch.nn, name))
    }
    assert different == {"Hardtanh"}  # which lacks two deprecated names


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"track_running_stats": False, "affine": False}])
def test_batch_norm_statistics(settings):
    def program(T, device):
        layer = seeded(T, T.nn.BatchNorm1d(4, **settings))
        outputs = [layer(noise(T, device, *LINE, seed=seed)) for seed in range(3)]
        return outputs, layer.eval()(noise(T, device, *LINE)), layer.state_dict(), raised(lambda: layer(T.ones(4)))

    compare(program)


def test_batch_norm_loads_old_checkpoints_without_a_counter():
    def program(T, device):
        layer = T.nn.BatchNorm2d(2)
        state = layer.state_dict()
        del state["num_batches_tracked"]
        return [tuple(layer.load_state_dict(given, strict=False)) for given in (dict(state), state)]

    compare(program)


def test_embedding_and_transposed_sizes():
    def program(T, device):
        table, up = T.nn.Embedding(5, 3, padding_idx=-1), T.nn.ConvTranspose1d(4, 1, 3, 3)
        fresh, x = table.weight[4].tolist(), noise(T, device, *LINE)
        frozen = T.nn.Embedding.from_pretrained(noise(T, device, 4, 2))
        looked_up = with_gradients(T, table, seeded(T, table)(T.tensor([4, 1, 1])))
        return fresh, looked_up, frozen.weight.requires_grad, up(x, [23]).shape, raised(lambda: up(x, [24]))

    compare(program)


def test_dropout_follows_the_mode():
    layer, x = lazygrad.nn.Dropout(0.75), lazygrad.ones(200, device="cpu")
    assert set(layer(x).tolist()) == {0, 4} and set(layer.eval()(x).tolist()) == {1}


def test_losses():
    def program(T, device):
        nn, x, y = T.nn, noise(T, device, 4, 3), noise(T, device, 4, 3, seed=1).sigmoid()
        labels, weight = T.tensor([0, 2, 1, 2]), T.tensor([1.0, 2.0, 3.0])
        by_class = [
            nn.CrossEntropyLoss(weight, ignore_index=1, label_smoothing=0.1),
            nn.NLLLoss(weight, reduction="sum"),
            nn.MultiMarginLoss(2, 0.5, weight),
        ]
        by_value = [
            nn.L1Loss(reduction="none"),
            nn.MSELoss(),
            nn.SmoothL1Loss(beta=0.5),
            nn.HuberLoss("sum", 0.5),
            nn.BCEWithLogitsLoss(weight, pos_weight=weight),
            nn.KLDivLoss(reduction="batchmean", log_target=True),
            nn.CosineSimilarity(0),
            nn.PairwiseDistance(1, 0.1, True),
            nn.PoissonNLLLoss(full=True, reduction="sum"),
        ]
        signs = (y - 0.5).sign()
        others = [
            nn.BCELoss(weight)(x.sigmoid(), y),
            nn.HingeEmbeddingLoss(0.5)(x, signs),
            nn.MarginRankingLoss(0.5)(x, y, signs),
            nn.CosineEmbeddingLoss(-0.5)(x, y, signs[:, 0]),
            nn.TripletMarginLoss(2.0, 1, 0.1, True)(x, y, signs),
            nn.GaussianNLLLoss(full=True, eps=0.5)(x, signs, y),
        ]
        return [f(x, labels) for f in by_class], [f(x, y) for f in by_value], others, by_value[4].state_dict()

    compare(program)


def test_layers_with_two_inputs():
    def program(T, device):
        nn, x, image = T.nn, noise(T, device, 4, 3), noise(T, device, 1, 2, 5, 5)
        bilinear, bag = seeded(T, nn.Bilinear(3, 2, 4)), nn.EmbeddingBag.from_pretrained(x, mode="sum", padding_idx=2)
        words, offsets = T.tensor([1, 2, 3, 0, 1]), T.tensor([0, 3, 3])
        return (
            (bilinear(x, x[:, :2]), bilinear.state_dict()),
            (bag(words, offsets), bag.weight.requires_grad, raised(lambda: bag(words, offsets + 1).tolist())),
            nn.MaxUnpool2d(2)(*nn.MaxPool2d(2, return_indices=True)(image), image.shape),
        )

    compare(program)


def test_data_parallel_with_no_gpu_only_calls_the_model(monkeypatch):
    monkeypatch.setattr(data_parallel, "cuda_count", lambda: 0)

    def program(T, device):
        model = T.nn.DataParallel(seeded(T, T.nn.Linear(3, 2)), None if T.cuda.is_available() else [0, 1])
        return model(noise(T, device, 4, 3)), model.state_dict()

    compare(program)


@pytest.mark.parametrize("device_ids", [None, [0, 1]])
def test_data_parallel_refuses_to_divide_a_batch(monkeypatch, device_ids):
    monkeypatch.setattr(data_parallel, "cuda_count", lambda: 2)
    with pytest.raises(NotImplementedError, match="device_ids"):
        lazygrad.nn.DataParallel(lazygrad.nn.ReLU(), device_ids)


def test_bad_settings():
    def program(T, device):
        cases = [
            ("Conv2d", 3, 4, 1, 1, 0, 1, 2),
            ("Conv1d", 1, 1, 1, 2, "same"),
            ("Dropout", 2),
            ("GroupNorm", 2, 3),
            ("Embedding", 2, 2, 2),
            ("MultiheadAttention", 5, 2),
            ("LSTM", 2, 0),
            ("RNN", 2, 2, 1, "gelu"),
        ]
        return [raised(lambda case=case: getattr(T.nn, case[0])(*case[1:])) for case in cases]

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
