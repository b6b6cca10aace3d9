"""Operations that are traced once for many sizes, and the symbols that they are traced with."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracle import assert_same, noise

import lazygrad
from lazygrad.core.composite import Composite, composite
from lazygrad.core.gradients import derivation
from lazygrad.engine.record import general_op
from lazygrad.graph import build
from lazygrad.graph.symbols import Arithmetic, NotGeneral, Replay

F = lazygrad.nn.functional


@pytest.fixture
def runs(monkeypatch):
    """The names of the formulas that run, and "gradient" for each derivation."""
    names, run, derive = [], Composite._run, derivation.gradient_graph
    monkeypatch.setattr(Composite, "_run", lambda self, *rest: (names.append(self.name), run(self, *rest))[1])
    monkeypatch.setattr(derivation, "gradient_graph", lambda *given: (names.append("gradient"), derive(*given))[1])
    lazygrad.set_default_dtype(lazygrad.float32)  # which drops what earlier tests have traced
    return names


def block(T, rows, length):
    """A little of everything that a Transformer calls, with its gradient."""
    F = T.nn.functional
    x, w = noise(T, "cpu", rows, length, 8).requires_grad_(), noise(T, "cpu", 8, 8, seed=1).requires_grad_()
    heads = F.layer_norm(F.linear(x, w), [8]).view(rows, length, 2, 4).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).reshape(x.shape)
    y = T.cat([mixed[:, 1:], x], 1).mean(1) * T.arange(length, device="cpu").sum()
    return y, *T.autograd.grad(y.log_softmax(-1).square().mean(), [x, w])


def test_new_sizes_run_no_formula_and_agree_with_pytorch(runs):
    for rows, length in [(3, 5), (5, 6), (6, 7), (7, 9), (9, 10), (10, 11)]:
        block(lazygrad, rows, length)
    runs.clear()
    for rows, length in [(11, 13), (12, 19), (3, 37)]:
        for got, want in zip(block(lazygrad, rows, length), block(torch, rows, length), strict=True):
            assert_same(got, want, 1e-3, 1e-3 * want.abs().max().item())
    assert not runs


CALLS = {
    "broadcast": lambda x, y: x * y[:1] + y,
    "matmul": lambda x, y: x @ y.T,
    "variance": lambda x, y: x.var(1) / y.mean(1),
    "cat": lambda x, y: lazygrad.cat([x, y, x], 1),
    "cumsum": lambda x, y: x.cumsum(1).flip(0),
    "sort": lambda x, y: x.sort(1).values,
    "squeeze": lambda x, y: x.squeeze().unsqueeze(0).reshape(-1),
    "pad": lambda x, y: F.pad(x, (len(y), 2)),
    "pool": lambda x, y: F.avg_pool1d(x, 3, 2, ceil_mode=True),
    "convolution": lambda x, y: F.conv1d(x[:, None], y[:, None, :2]),
    "interpolate": lambda x, y: F.interpolate(x[None], scale_factor=1.5, mode="linear"),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y.softmax(1)),
}


def outline(call, shape):
    """All that a plan takes from the calls of a forward and a backward pass, or the error that they raise."""
    x, y = (lazygrad.ones(shape, device="meta", requires_grad=True) for _ in range(2))
    try:
        result = call(x, y)
    except (RuntimeError, IndexError, ValueError) as error:
        return repr(error)
    values = [z._value() for z in (result, *lazygrad.autograd.grad(result.sum(), [x]))]
    for value in values:  # which grows
        values += [z for z in value.inputs if z not in values]
    operations = [z.traced_op for z in values if z.is_call]
    return [(z.structure, z.size_bits, z.constant_bits, z.specs, z.writable_rank, str(z.graph)) for z in operations]


@pytest.mark.parametrize("name", CALLS)
def test_an_instance_is_what_a_trace_gives_at_any_size(name, monkeypatch):
    shapes = [(5, 7), (6, 9), (8, 11), (9, 12), (11, 14), *itertools.product([0, 1, 2, 7, 300], [0, 1, 2, 7, 70_000])]
    lazygrad.set_default_dtype(lazygrad.float32)  # which drops all traces
    found = [outline(CALLS[name], shape) for shape in shapes]
    assert any(generalizer.general_ops for generalizer in general_op.generalizers.values())
    monkeypatch.setattr(general_op, "MIN_EXAMPLES", math.inf)
    lazygrad.set_default_dtype(lazygrad.float32)
    assert found == [outline(CALLS[name], shape) for shape in shapes]


FORMULAS = {
    "a branch": lambda x: x * 2 if x.shape[0] < 20 else x * 3,
    "a set": lambda x: x * (5 if x.shape[0] in {25, 30} else 2),
    "a loop": lambda x: x * sum(1 for _ in range(x.shape[0])),
    "a root": lambda x: x * math.sqrt(x.shape[0]),
    "a power": lambda x: x * x.shape[0] ** -0.5,
    "an array": lambda x: x * np.array(x.shape).sum().item(),
    "text": lambda x: x * len(f"{x.shape[0]}"),
    "bits": lambda x: x * x.shape[0].bit_length(),
    "a type": lambda x: x * (x.shape[0] if type(x.shape[0]) is int else 7),
    "a division": lambda x: x * (100 // (x.shape[0] - 25) if x.shape[0] != 25 else 0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_may_do_anything_with_a_size(name):
    operation = Composite(FORMULAS[name], "scale")
    for size in (5, 6, 7, 8, 9, 25, 100):
        expected = FORMULAS[name](np.ones(size, np.float32))
        np.testing.assert_allclose(operation(lazygrad.ones(size, device="cpu")).numpy(), expected, rtol=1e-6)


def test_sizes_that_do_not_fit_still_raise():
    for n in range(3, 9):
        lazygrad.ones(n, device="meta") + lazygrad.ones(n, device="meta")
    with pytest.raises(RuntimeError, match="do not broadcast"):
        lazygrad.ones(11, device="meta") + lazygrad.ones(12, device="meta")


def test_a_graph_that_is_made_late_has_the_default_dtype_of_its_call():
    operation = composite(lambda x: build.stop_gradient(x / 2))
    results = [operation(lazygrad.ones(n, dtype=lazygrad.int64, device="meta")) for n in range(3, 9)]
    traced_op = results[-1]._value().traced_op
    assert traced_op.known_graph is None
    lazygrad.set_default_dtype(lazygrad.float64)
    try:
        assert traced_op.graph.outputs[0].dtype is lazygrad.float32
    finally:
        lazygrad.set_default_dtype(lazygrad.float32)


def test_futile_attempts_grow_rare(runs):
    operation = Composite(lambda x: x * len({x.shape[0]}), "hashing")
    for n in range(2, 202):
        operation(lazygrad.ones(n, device="meta"))
    assert 200 < runs.count("hashing") < 210


def test_a_replay_follows_the_steps_within_the_guards():
    arithmetic = Arithmetic([12, 5])
    a, b = arithmetic.symbol(0), arithmetic.symbol(1)
    assert a > b and isinstance(a, int) and isinstance(a / b, float)
    place, replay = arithmetic.place_of(-(a * 4 // b) + 1), Replay(arithmetic)
    assert replay.values_for([30, 7])[place] == -16
    assert replay.values_for([5, 12]) is None and replay.values_for([5, 0]) is None
    with pytest.raises(NotGeneral):
        hash(a)
