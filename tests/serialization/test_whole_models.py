"""Pickled modules pass between lazygrad and PyTorch, although their private attributes differ."""

import argparse
import inspect
import operator
import os
import pickle
import subprocess
import sys

import pytest
import torch
from checkpoints import DIRECTION_IDS, DIRECTIONS, saved
from oracle import assert_same, noise

import lazygrad as lg
from lazygrad.serialization import names

both_ways = pytest.mark.parametrize(("writer", "reader"), DIRECTIONS, ids=DIRECTION_IDS)
pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = dict.fromkeys(["in_features", "out_features", "in1_features", "in2_features", "in_channels", "d_model"], 4)
SIZES |= dict.fromkeys(["out_channels", "num_features", "num_embeddings", "embedding_dim", "normalized_shape"], 4)
SIZES |= dict.fromkeys(["num_channels", "input_size", "hidden_size", "embed_dim"], 4)
SIZES |= {"padding": 1, "value": 0.5, "threshold": 0.1, "dim": 1, "unflattened_size": (2, 2)}
SPECIAL = {
    "RNN": lambda nn: nn.RNN(4, 4, nonlinearity="relu", bias=False),
    "GRU": lambda nn: nn.GRU(4, 4, batch_first=True),
    "LSTM": lambda nn: nn.LSTM(4, 4, 2, bidirectional=True, proj_size=2),
    "RNNCell": lambda nn: nn.RNNCell(4, 4, nonlinearity="relu"),
    "PairwiseDistance": lambda nn: nn.PairwiseDistance(3),
    "Upsample": lambda nn: nn.Upsample(scale_factor=2),
    "UpsamplingNearest2d": lambda nn: nn.UpsamplingNearest2d(5),
    "UpsamplingBilinear2d": lambda nn: nn.UpsamplingBilinear2d(5),
    "Transformer": lambda nn: nn.Transformer(4, 2, 1, 1, 8, activation="gelu", batch_first=True),
    "TransformerEncoderLayer": lambda nn: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True),
    "TransformerEncoder": lambda nn: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
    "TransformerDecoder": lambda nn: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 1),
    "AdaptiveLogSoftmaxWithLoss": lambda nn: nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2]),
    "FractionalMaxPool2d": lambda nn: nn.FractionalMaxPool2d(2, output_ratio=0.5),  # two windows lie at the ends
    "FractionalMaxPool3d": lambda nn: nn.FractionalMaxPool3d(2, 2),
    "DataParallel": lambda nn: nn.DataParallel(nn.ReLU()),
    "Sequential": lambda nn: nn.Sequential(*[nn.Linear(4, 4)] * 2),
    "weight_norm": lambda nn: nn.utils.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda nn: nn.utils.spectral_norm(nn.Linear(4, 4)),
}
CONTAINERS = {"Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "RNNBase"}
LAYERS = sorted({*lg.nn.modules.__all__, *SPECIAL} - CONTAINERS)


def make(T, name):
    if name in SPECIAL:
        return SPECIAL[name](T.nn)
    parameters = inspect.signature(getattr(torch.nn, name)).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return getattr(T.nn, name)(*(SIZES.get(argument, 2) for argument in needed))


def calls(T, layer):
    """With arguments of many kinds, of which one suits the layer."""
    for shape in (4, 4, 4), (4, 4), (2, 4, 4, 4), (2, 4, 4, 4, 4), (4, 1):
        x = noise(T, "cpu", *shape).sigmoid()
        labels = T.arange(4, device="cpu")
        tries = [[x], [x, x.flip(0)], [x, x.flip(0), x.flip(1)], [x, labels], [x, x.long()], [labels.view(2, 2)]]
        for arguments in [*tries, [x, x, labels * 0 + 1], [x, labels.view(4, 1) % 3 + 1, [4] * 4, [1] * 4]]:
            yield lambda arguments=arguments: layer(*arguments)


def results(layers, name):
    """Of each layer, for the first arguments that PyTorch's takes."""
    for ours, theirs in zip(calls(lg, layers[lg]), calls(torch, layers[torch]), strict=True):
        try:
            want = theirs()
        except Exception:
            continue
        return ours(), want
    raise AssertionError(f"no arguments suit {name}")


@pytest.mark.parametrize("name", [name for name in LAYERS if not name.startswith("Lazy")])
def test_every_layer_passes_both_ways(name):
    for writer, reader in DIRECTIONS[1:]:
        with lg.device("cpu"), torch.no_grad(), lg.no_grad():
            layer = make(writer, name).eval()
            loaded = reader.load(saved(writer, layer), weights_only=False)
            assert type(loaded).__name__ == type(layer).__name__ and isinstance(loaded, reader.nn.Module)
            assert list(loaded.state_dict()) == list(layer.state_dict()) and repr(loaded)
            assert_same(*results({writer: layer, reader: loaded}, name), rtol=1e-3, atol=1e-4)
    assert all(hasattr(loaded, attribute) for attribute in vars(make(torch, name)))


def test_classes_are_written_under_the_names_that_pytorch_gives_them():
    for path in "nn", "optim", "optim.lr_scheduler", "utils.data":
        ours, theirs = (operator.attrgetter(path)(T) for T in (lg, torch))
        for name in [name for name in dir(ours) if not name.startswith("_")]:
            if isinstance(x := getattr(ours, name), type) and (known := names.name_of(x)) and hasattr(theirs, name):
                assert known == (getattr(theirs, name).__module__, getattr(theirs, name).__name__)
                assert names.find(*known) is x


@both_ways
def test_containers_ties_and_buffers(writer, reader):
    nn, weight = writer.nn, writer.nn.Parameter(writer.ones(2))
    model = nn.ModuleDict({"list": nn.ParameterList([weight, weight]), "dict": nn.ParameterDict({"w": weight})})
    model.register_buffer("scratch", writer.zeros(1), persistent=False)
    model = reader.load(saved(writer, model), "cpu", weights_only=False)
    assert model["list"][1] is model["dict"]["w"] and (len(model["list"]), list(model["dict"])) == (2, ["w"])
    assert list(model.state_dict()) == ["list.0", "list.1", "dict.w"] and model.scratch.tolist() == [0]
    model.scratch = reader.ones(1)
    assert next(model.buffers()) is model.scratch


@both_ways
def test_a_compiled_module(writer, reader):
    layer = writer.nn.Linear(1, 1)
    loaded = reader.load(saved(writer, writer.compile(layer)), "cpu", weights_only=False)
    assert loaded.state_dict()["_orig_mod.bias"].tolist() == layer.bias.tolist()


@both_ways
def test_distributions(writer, reader):
    reader.manual_seed(0)
    D, p = writer.distributions, writer.tensor([0.2, 0.8], device="cpu")
    warped = D.TransformedDistribution(D.Normal(p, p), [D.AffineTransform(1, p, event_dim=1), D.ExpTransform()])
    made = [D.Categorical(p), D.Beta(p, p), D.LogNormal(p, p), D.Independent(D.Normal(p, p), 1), warped]
    made.append(D.MultivariateNormal(p, p.diag()))
    for before, after in zip(made, reader.load(saved(writer, made), "cpu", weights_only=False), strict=True):
        x = after.sample()
        want = before.log_prob(writer.tensor(x.tolist(), device="cpu"))
        assert after.log_prob(x).tolist() == pytest.approx(want.tolist(), rel=1e-3, abs=1e-4)
        assert (after.has_rsample, after.batch_shape) == (before.has_rsample, before.batch_shape)


def test_a_parametrized_module_is_refused_as_in_pytorch():
    with pytest.raises(RuntimeError, match="state_dict"):
        saved(lg, lg.nn.utils.parametrizations.weight_norm(lg.nn.Linear(1, 1)))


def double_input(module, args, kwargs):
    return (args[0] * 2,), kwargs


def add_one(module, args, output):
    return output + 1


def triple_gradient(module, grad_input, grad_output):
    return (grad_input[0] * 3,)


def note_saving(module, state, prefix, metadata):
    state["note"] = 1


def note_loading(module, state, *others):
    module.note = state.pop("note")


def drop_extra(state, *others):
    del state["extra"]


@both_ways
def test_hooks_and_their_handles(writer, reader):
    layer = writer.nn.ReLU()
    layer.register_forward_pre_hook(double_input, with_kwargs=True)
    handle = layer.register_forward_hook(add_one)
    layer.register_full_backward_hook(triple_gradient)
    layer.register_state_dict_post_hook(note_saving)
    layer.register_load_state_dict_pre_hook(note_loading)
    layer._register_load_state_dict_pre_hook(drop_extra)
    handle, layer = reader.load(saved(writer, [handle, layer]), weights_only=False)
    y = layer(x := reader.ones(1, requires_grad=True))
    y.backward()
    layer.load_state_dict(layer.state_dict() | {"extra": 0})
    handle.remove()
    assert (y.item(), x.grad.item(), layer.note, layer(x).item()) == (3, 6, 1, 2)


@both_ways
def test_a_normalized_weight_can_be_made_plain_again(writer, reader):
    for name in "weight_norm", "spectral_norm":
        layer = reader.load(saved(writer, make(writer, name)), "cpu", weights_only=False)
        assert set(getattr(reader.nn.utils, f"remove_{name}")(layer).state_dict()) == {"weight", "bias"}


@pytest.mark.parametrize("is_zip", [True, False])
@both_ways
def test_a_model_loads_with_its_classes_among_the_safe_globals(writer, reader, is_zip):
    model = writer.nn.Sequential(writer.nn.Embedding(3, 2), writer.nn.LSTM(2, 2))
    file, safe = saved(writer, model, _use_new_zipfile_serialization=is_zip), reader.serialization
    with pytest.raises(pickle.UnpicklingError, match="Sequential"):
        reader.load(file)
    file.seek(0)
    if is_zip or reader is lg:
        unsafe = [f"torch.nn.modules.{name}" for name in ("container.Sequential", "rnn.LSTM", "sparse.Embedding")]
        assert sorted(safe.get_unsafe_globals_in_checkpoint(file)) == unsafe
    file.seek(0)
    with safe.safe_globals([reader.nn.Sequential, reader.nn.Embedding, reader.nn.LSTM]):
        assert reader.load(file, "cpu")[0].weight.tolist() == model[0].weight.tolist()


def test_the_list_of_safe_globals():
    safe, renamed = lg.serialization, (dict, "argparse.Namespace")
    safe.add_safe_globals([argparse.Namespace])
    try:
        with safe.safe_globals([argparse.Namespace, range]):
            assert safe.get_safe_globals() == [argparse.Namespace, range]
            assert lg.load(saved(torch, range(3))) == range(3)
        assert lg.load(saved(torch, argparse.Namespace(a=1))).a == 1
    finally:
        safe.clear_safe_globals()
    assert safe.get_safe_globals() == []
    with safe.safe_globals([renamed]):
        assert lg.load(saved(torch, argparse.Namespace)) is dict
    with pytest.raises(TypeError, match="class or a function"):
        safe.add_safe_globals(["argparse.Namespace"])


def test_a_class_that_lazygrad_lacks_is_named_and_not_taken_for_another():
    with pytest.raises(RuntimeError, match=r"torch.ao.nn.qat.modules.linear.Linear, which lazygrad lacks"):
        lg.load(saved(torch, torch.ao.nn.qat.Linear), weights_only=False)


PROGRAM = """
import pickle, sys, torch

with torch.serialization.safe_globals([torch.nn.Linear]), torch.device("meta"):
    layer = torch.load(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    x = pickle.load(file)
torch.save({"layer": layer, "y": layer(x), "version": torch.__version__}, sys.argv[1])
"""


def test_a_program_under_run_exchanges_files_with_pytorch(tmp_path):
    layer, x = torch.nn.Linear(2, 2), torch.arange(4.0).view(2, 2).T
    torch.save(layer, path := tmp_path / "model.pt")
    (plain := tmp_path / "x.pickle").write_bytes(pickle.dumps(x))
    (script := tmp_path / "main.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-m", "lazygrad", "run", script, path, plain], env=environment, check=True)
    with torch.serialization.safe_globals([torch.nn.Linear, torch.torch_version.TorchVersion]):
        loaded = torch.load(path)
    torch.testing.assert_close([loaded["y"], loaded["layer"](x)], [layer(x)] * 2)
