"""Files that lazygrad 0.1.0 wrote still open, whole. The samples here must never be written again."""

import argparse
import collections
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from checkpoints import check_state

import lazygrad as lg
from lazygrad.serialization import migration

HERE = Path(__file__).parent
# What that release went on to give
ONE_CYCLE = [0.004, 0.0036180721853510196, 0.0026181721853510195, 0.0013822278146489802]
CYCLIC = [0.04, 0.07, 0.1, 0.07, 0.04, 0.01, 0.025, 0.04]


def rates(schedule, count):
    return [schedule.step() or schedule.get_last_lr()[0] for _ in range(count)]


def check_tied(first, second):
    first.add_(1)
    assert second.tolist() == [1, 2, 3]


def test_plain_data():
    check_state(lg.load(HERE / "format_1.safetensors"))


def test_the_state_of_a_training_run():
    saved, model = lg.load(HERE / "training_1.safetensors"), lg.nn.Linear(2, 2)
    optimizer = lg.optim.AdamW(model.parameters())
    schedule = lg.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, 100)
    for name, part in {"model": model, "optimizer": optimizer, "schedule": schedule}.items():
        part.load_state_dict(saved[name])
    assert rates(schedule, 4) == pytest.approx(ONE_CYCLE) and optimizer.state[model.bias]["step"] == 3
    check_tied(*saved["tied"])
    array, *others = saved["others"]
    assert repr(array) == repr(np.arange(6, dtype=np.uint16).reshape(2, 3))
    assert others == [np.float32(1.5), frozenset([1]), lg.device("cuda:1")]


def test_pickled_objects():
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        lg.load(HERE / "pickled_1.pt")
    saved = lg.load(HERE / "pickled_1.pt", weights_only=False)
    for name, layer in saved["layers"].items():
        output = layer(saved["x"])
        lg.testing.assert_close(output[0] if name == "gru" else output, saved["outputs"][name], rtol=1e-4, atol=1e-5)
    lg.nn.utils.remove_weight_norm(saved["layers"]["weight_norm"])
    model, optimizer = saved["model"], saved["optimizer"]
    assert model.weight.no_decay and optimizer.param_groups[0]["params"][0] is model.weight
    model(lg.ones(2)).sum().backward()
    optimizer.step()
    assert optimizer.state[model.bias]["step"] == 4
    assert rates(saved["schedule"], 4) + rates(saved["cyclic"], 8) == pytest.approx(ONE_CYCLE + CYCLIC)
    assert saved["lazy"](lg.ones(5)).shape == (2,)
    assert lg.rand(2, generator=saved["generator"]).tolist() == saved["draw"].tolist()
    assert saved["normal"].log_prob(lg.arange(3.0)).tolist() == pytest.approx([-0.9189385] * 3)
    check_tied(*saved["tied"])
    *others, buffer = saved["others"]
    assert others[:2] == [argparse.Namespace(rate=0.5), {}] and type(others[1]) is collections.defaultdict
    assert others[2:] == [(2, 3, 4), lg.bfloat16, lg.device("cpu"), lg.channels_last, lg.FloatTensor]
    assert isinstance(buffer, lg.nn.Buffer) and not buffer.persistent


def test_tensors_in_a_plain_pickle():
    weight, table, half = pickle.loads((HERE / "tensors_1.pickle").read_bytes())
    assert isinstance(weight, lg.nn.Parameter) and weight.requires_grad and weight.no_decay
    assert (table.tolist(), half.tolist(), half.dtype) == ([[0, 3], [1, 4], [2, 5]], [1], lg.bfloat16)


def test_every_public_object_of_the_release_is_found_by_the_name_that_it_was_pickled_under():
    for line in (Path(__file__).parent / "released_names.txt").read_text().splitlines():
        module, *names = line.split()
        for name in names:
            found = migration.Unpickler(io.BytesIO(f"c{module}\n{name}\n.".encode())).load()
            assert found.__name__ == name, f"{module}.{name}"


def test_a_released_name_keeps_its_meaning_where_two_namespaces_have_it():
    assert migration.moved("lazygrad.tensors.ops.matrices.older", "svd") is lg.svd
    assert migration.moved("lazygrad.tensors.ops.matrices.rotations", "svd") is lg.linalg.svd
    assert migration.moved("lazygrad.tensors.ops.neural.dropouts", "dropout") is lg.nn.functional.dropout
    assert migration.moved("lazygrad.tensors.ops.reductions.exponential", "softmax") is lg.softmax


def test_a_module_that_the_release_pickled_keeps_its_hooks_and_its_items():
    """The hooks are `str.format` methods, which raise if they get too few arguments."""
    with (Path(__file__).parent / "hooks_1.pickle").open("rb") as file:
        hooked, listed, keyed = migration.Unpickler(file).load()
    assert hooked(3) == "(3,) {} 3" and len(listed) == 1 and list(keyed) == ["a"]
    assert [hook.with_module for hook in hooked._load_state_dict_pre_hooks.values()] == [False, True]
    hooked.load_state_dict({})
