"""What every routine gets from the compiler, shown on two small ones that are defined here."""

from dataclasses import dataclass

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.codegen.cpu.loops import task_points, tasks
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import threads_over
from lazygrad.codegen.items import Items
from lazygrad.codegen.routines import ROUTINES, Templates
from lazygrad.core.composite import composite
from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import ceildiv
from lazygrad.graph.interpret import interpret
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import ItemType, Routine
from lazygrad.graph.value import placeholder


@dataclass(frozen=True)
class Tail(Routine):
    """The last `k` elements of each row, backwards, and the row's sum."""

    name = "tail"

    def results(self, call):
        return [ItemType(call.sizes, call.operands[0].dtype), ItemType((), call.operands[0].dtype)]

    def formula(self, call):
        (x,), last = call.operands, len(call.batch)
        return [build.narrow(build.flip(x, [last]), last, 0, call.sizes[0]), build.reduce(x, Op.ADD, [last])]

    def has_template(self, call, target):
        return not target.emulates_threads

    def workspace(self, call, target):
        return [ItemType(call.item_shape(0), call.operands[0].dtype)]


def finish_tail(b, items, item):
    ((length,),), (k,), (row, start) = items.operand_shapes, items.sizes, items.workspace(item, 0)
    total = b.variable("total", b.const(0, row.dtype))
    with b.loop("j", length) as j:
        b.assign(total, b.read(total) + b.load(row, start + j))
    items.write(item, [], {1: b.read(total)})
    with b.loop("j", k) as j:
        items.write(item, [j], {0: b.load(row, start + length - 1 - j)})


def write_tail_on_a_cpu(b, loop):
    items = Items(loop)
    for item in tasks(b, loop.outer, 1, task_points(loop)):
        row, start = items.workspace(item, 0)
        with b.loop("j", items.operand_shapes[0][0]) as j:
            b.store(row, start + j, items.read(item, 0, [j]))
        finish_tail(b, items, item)


def write_tail_on_a_gpu(b, loop):
    """A block fills the workspace, and its first thread reads what the others wrote."""
    items = Items(loop)
    (block, thread), ((length,),) = b.launch(items.count, 8), items.operand_shapes
    item = ElementEmitter(b).at(loop.outer, block)
    row, start = items.workspace(item, 0)
    with b.loop("j", ceildiv(length, 8)) as j:
        at, inside = j * 8 + thread, (length - 1 - j * 8 - thread,)
        b.store(row, start + at, items.read(item, 0, [at], inside), inside)
    b.barrier("global")
    with b.when(b.holds((-thread,))):
        finish_tail(b, items, item)


@dataclass(frozen=True)
class Butterfly(Routine):
    """The sum and the difference of two operands."""

    name, rereads, writes_together = "butterfly", (1,), True

    def results(self, call):
        return [ItemType((), call.operands[0].dtype)] * 2

    def formula(self, call):
        return [call.operands[0] + call.operands[1], call.operands[0] - call.operands[1]]


def write_butterfly(b, loop):
    items = Items(loop)
    for item in threads_over(b, loop.outer, 1) if b.target.is_gpu else tasks(b, loop.outer, 4, task_points(loop)):
        x, y = (items.read(item, operand, []) for operand in range(2))
        items.write(item, [], {0: x + y, 1: x - y})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ROUTINES, Tail, Templates(write_tail_on_a_cpu, write_tail_on_a_gpu))
    monkeypatch.setitem(ROUTINES, Butterfly, Templates(write_butterfly, write_butterfly))


@composite
def _tail(x, *, k):
    return Tail()(x, batch_axes=x.ndim - 1, sizes=(k,))


@composite
def _butterfly(x, y):
    return Butterfly()(x, y, batch_axes=x.ndim)


def tail(T, x, k):
    return _tail(x, k=k) if T is lazygrad else (x.flip(-1)[..., :k], x.sum(-1))


def butterfly(T, x, y):
    return _butterfly(x, y) if T is lazygrad else (x + y, x - y)


def together(T, *results):
    return T.realize(*results) if T is lazygrad else results


def test_results_with_work_on_both_sides(device, gpu_schedules):
    def program(T, device):
        last, total = tail(T, noise(T, device, 21, 3, 5).permute(2, 1, 0).sin(), 4)
        return together(T, last.exp(), total * 2, last / total[..., None], last.argmax(-1))

    compare(program, device)


def test_the_formula_stands_in_for_a_template(device):
    compare(lambda T, device: tail(T, noise(T, device, 3, 12), 5), device)


@pytest.mark.parametrize("shape, k", [((0, 6), 2), ((3, 0), 0), ((3, 6), 0), ((1, 1), 1), ((6,), 6)], ids=str)
def test_empty_and_single_items(shape, k):
    compare(lambda T, device: together(T, *tail(T, noise(T, device, *shape), k)))


@pytest.mark.parametrize("backend", ["llvm", "cuda"])
@pytest.mark.parametrize(
    "program, expected",
    [
        (lambda x: [y * 2 + 1 for y in _tail(x.T.exp(), k=3)], "tail"),
        (lambda x: [_tail(x, k=3)[1] > 0], "tail"),
        (lambda x: [(y := _tail(x, k=3))[0] / y[1][:, None]], "tail map"),
        (lambda x: [lazygrad.hypot(*_butterfly(x.exp(), x))], "butterfly"),
        (lambda x: [_butterfly(x, x.exp())[0]], "map butterfly"),
    ],
    ids=["both sides", "one result", "results written apart", "results written together", "an operand that is reread"],
)
def test_what_is_fused(backend, program, expected):
    results = program(noise(lazygrad, "cpu", 12, 20).realize())
    assert [x.name.partition("_")[0] for x in lazygrad.kernels(*results, backend=backend)] == expected.split()


def test_results_that_are_written_together(device):
    compare(lambda T, device: T.hypot(*butterfly(T, noise(T, device, 5, 7).exp(), noise(T, device, 5, 7))), device)


def test_one_plan_serves_all_sizes():
    built = []
    for rows, length, k in [(3, 20, 4), (5, 31, 7), (11, 23, 9), (8, 50, 6), (2, 17, 13), (7, 41, 1)]:
        x = noise(lazygrad, "cpu", rows, length).realize()
        before = lazygrad.stats().plans_built
        last, total = lazygrad.realize(*_tail(x, k=k))
        built.append(lazygrad.stats().plans_built - before)
        np.testing.assert_array_equal(last.tolist(), np.flip(x.tolist(), 1)[:, :k])
        np.testing.assert_allclose(total.tolist(), np.sum(x.tolist(), 1), atol=1e-5)
    assert built[-2:] == [0, 0]


def test_transforms_follow_from_the_formula():
    def program(T, device):
        def f(x):
            last, total = tail(T, T.mul(*butterfly(T, x, x.sin())), 3)
            return last * total[..., None] + butterfly(T, last, last)[0]

        x, t = noise(T, device, 2, 4, 6), noise(T, device, 2, 4, 6, seed=1)
        gradient = T.func.grad(lambda x: f(x).square().sum())
        return gradient(x), T.func.jvp(f, (x,), (t,)), T.vmap(f, 1)(x), T.vmap(gradient)(x)

    compare(program, atol=1e-4)


def test_the_interpreter_runs_the_formula():
    x, rows = placeholder((2, 5), lazygrad.int64), np.arange(10).reshape(2, 5)
    last, total = interpret(Graph((x,), Tail()(x, batch_axes=1, sizes=(2,))), [rows])
    assert (last.tolist(), total.tolist()) == ([[4, 3], [9, 8]], [10, 35])
