"""What `compile` returns for a module, against PyTorch."""

import copy
import pickle

import pytest
import torch

import lazygrad
from lazygrad import nn


def model(T):
    layer = T.nn.Linear(2, 1)
    T.nn.init.ones_(layer.weight), T.nn.init.zeros_(layer.bias)
    return T.nn.Sequential(layer, T.nn.Dropout(1.0))


def test_wrapper_is_pytorchs():
    def observed(T):
        inner = model(T).eval()
        compiled = T.compile(inner, backend="eager")
        yield compiled._orig_mod is inner, isinstance(compiled, T.nn.Sequential), compiled.training, len(compiled)
        yield [*compiled.state_dict()], [name for name, _ in compiled.named_modules()]
        compiled.note, compiled.extra = 1, T.nn.Parameter(T.ones(1))
        yield inner.note, [name for name, _ in compiled.named_parameters()], "note" in dir(compiled)
        del compiled.note, compiled.extra
        yield (
            hasattr(inner, "note"),
            inner.train().training,
            compiled.training,
            compiled.eval().training,
            inner.training,
        )
        yield tuple(compiled.load_state_dict({"_orig_mod.0.bias": T.ones(1), "other": T.ones(1)}, strict=False))
        yield tuple(compiled.load_state_dict({"other": T.ones(1)}, strict=False))
        inner.register_forward_hook(lambda module, args, output: output * 2)
        yield compiled(T.ones(2)).tolist(), copy.deepcopy(compiled)._orig_mod is inner
        yield T.compile(inner, disable=True) is inner, inner.compile(backend="eager"), [*inner.state_dict()]

    assert [*observed(lazygrad)] == [*observed(torch)]


@pytest.mark.parametrize("outer", [lambda x: x, lazygrad.compile])
def test_state_saved_without_the_prefix_loads(outer):
    plain = nn.ModuleDict({"body": model(lazygrad), "head": nn.Linear(1, 1)})
    compiled = outer(nn.ModuleDict({"body": lazygrad.compile(model(lazygrad)), "head": nn.Linear(1, 1)}))
    state = {name: x + 3 for name, x in plain.state_dict().items()}
    before = [*state]
    compiled.load_state_dict(state)
    assert [x.tolist() for x in compiled.parameters()] == [x.tolist() for x in state.values()]
    assert [*state] == before
    del state["body.0.bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*body\._orig_mod\.0\.bias"):
        compiled.load_state_dict(state)


def test_pickle_keeps_the_wrapper():
    compiled = pickle.loads(pickle.dumps(lazygrad.compile(model(lazygrad).eval())))
    assert compiled(lazygrad.ones(2)).tolist() == [2] and "_orig_mod.0.bias" in compiled.state_dict()


def test_bad_arguments():
    with pytest.raises(NotImplementedError, match="backend"):
        lazygrad.compile(abs, backend=lambda graph, inputs: graph)
    with pytest.raises(TypeError, match="not int"):
        lazygrad.compile(3)
