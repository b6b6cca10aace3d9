"""A jitted function gives what the plain one gives, whatever its arguments, and runs its Python only when it must."""

import dataclasses
import gc
import math
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from jitted import Counted, jitted
from oracle import compare, noise

import lazygrad as torch
from lazygrad.settings import settings


def vector(*values, device="cpu", **options):
    return torch.tensor([float(x) for x in values], device=device, **options)


def test_a_replay_runs_no_python_and_leaves_earlier_results_intact(device):
    def program(T, device):
        w = noise(T, device, 4, 3)
        f = jitted(T, lambda x: (x @ w).relu().sum(0), most=1)
        return [f(noise(T, device, 5, 4, seed=seed)) for seed in range(6)]

    compare(program, device)


def test_each_shape_and_dtype_is_traced_once(device):
    def program(T, device):
        f = jitted(T, lambda x: x.sum(0) / x.shape[0], most=4)
        kinds = [(2, "float32"), (5, "float32"), (2, "float16"), (7, "float32")]
        return [f(noise(T, device, n, 3, dtype=dtype, seed=seed)) for seed, (n, dtype) in enumerate(kinds * 3)]

    compare(program, device)


def test_equal_keys_of_other_types_are_other_arguments():
    def program(T, device):
        f, x = jitted(T, lambda terms: sum(k * v for k, v in terms.items()), most=2), T.arange(3, device=device)
        return [f({k: x}) for k in (2, 2, 2.0, 2, 2.0)]

    compare(program)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: object
    scale: float
    name: str


def test_nested_arguments_and_results():
    def body(pair, table, *, batch, flag=None):
        total = pair.first + pair.second[0] * table["w"] + batch.x * batch.scale
        return {"total": total, "parts": [Pair(total * 2, None), (batch.name, Batch(-total, batch.scale, "out"))]}

    f = Counted(body)
    for n in range(1, 6):
        result = f(Pair(vector(n), [vector(2)]), {"w": vector(3 * n)}, batch=Batch(vector(1), n / 2, "in"))
        (pair, (name, batch)), total = result["parts"], 7.5 * n
        assert (result["total"].item(), pair.first.item(), pair.second, name) == (total, 2 * total, None, "in")
        assert (batch.x.item(), batch.scale, type(batch.scale)) == (-total, n / 2, float)
    assert f.runs == 2


def test_results_of_other_kinds():
    f = Counted(lambda x, dtype: (x.to(dtype).topk(1), x.shape, x.device, dtype))
    g = torch.jit(lambda x: SimpleNamespace(twice=x * 2))
    for n in range(1, 5):
        top, *rest = f(vector(0, n), torch.int32)
        assert (top.values.tolist(), top.indices.tolist(), rest) == ([n], [1], [(2,), torch.device("cpu"), torch.int32])
        assert g(vector(n)).twice.item() == 2 * n
    assert f.runs == 1


NUMBERS = {
    "an operand": (lambda T, x, n: n * x + x / n, 2),
    "a bound": (lambda T, x, n: x.clamp(max=n), 2),
    "a factor": (lambda T, x, n: T.add(x, x, alpha=n), 3),
    "a comparison": (lambda T, x, n: x * n if n > 2 else x - n, 3),
    "a type test": (lambda T, x, n: x * n if isinstance(n, int) else x - n, 2),
    "arithmetic": (lambda T, x, n: x * (1 - n / 8), 5),
    "a function of C": (lambda T, x, n: x * math.sin(n), 5),
    "a function of NumPy": (lambda T, x, n: x * float(np.sqrt(n)), 5),
    "a loop": (lambda T, x, n: sum(x + i for i in range(int(n))), 5),
    "a slice": (lambda T, x, n: x[int(n) :] * n, 5),
    "a new tensor": (lambda T, x, n: x + T.tensor([n]) + T.full((1,), n), 5),
    "text": (lambda T, x, n: x * float(f"{n:.1f}"), 5),
}


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("name", NUMBERS)
def test_number_arguments(name, kind):
    def program(T, device):
        body, most = NUMBERS[name]
        f, x = jitted(T, lambda x, n: body(T, x, n), most), noise(T, device, 8) * 3
        return [f(x, kind(n)) for n in (1, 2, 3, 4, 5, 1, 3, 2, 5)]

    compare(program)


def test_numbers_that_are_equal_but_not_alike():
    f, x = torch.jit(lambda x, n: 1 / (x * n)), torch.ones(1, device="cpu")
    assert [f(x, n).item() for n in (0.0, -0.0, 0.0, 2.0)] == [math.inf, -math.inf, math.inf, 0.5]
    g, x = torch.jit(lambda x, n: x * n), torch.ones(1, dtype=torch.bool, device="cpu")
    assert [g(x, n).dtype for n in (1, 1.0, True)] == [torch.int64, torch.float32, torch.bool]


def test_integers_as_dimensions_and_sizes():
    def program(T, device):
        f, x = jitted(T, lambda x, dim, k: x.softmax(dim).topk(k, dim)[0][k - 1], 4), noise(T, device, 3, 4)
        return [f(x, dim, k) for dim, k in [(0, 1), (1, 1), (0, 2), (1, 3)] * 2]

    compare(program)


def test_views_of_a_dataset_share_one_trace(device):
    def program(T, device):
        data, f = noise(T, device, 32, 3), jitted(T, lambda x: (x.T @ x, x[1]), most=1)
        return [f(data[at : at + 4]) for at in (0, 4, 8, 20, 0)]

    compare(program, device)


def test_writes_reach_the_caller_and_spare_earlier_copies(device):
    def program(T, device):
        cache, total, seen = T.zeros(4, 2), T.zeros(2), []

        def body(row, x):
            row.copy_(x)
            return total.add_(cache.sum(0))

        f = jitted(T, body, most=1)
        for n in range(4):
            assert f(cache[n], noise(T, device, 2, seed=n)) is total
            seen += [total.clone(), cache * 2] if n != 2 else []
        return seen, cache, total._version

    compare(program, device)


def test_a_write_is_noticed_by_a_gradient_that_needs_the_old_value():
    x, w, f = vector(1, 2), vector(3, 4, requires_grad=True), torch.jit(lambda x: x.mul_(2))
    f(x)
    loss = (x * w).sum()
    f(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_arguments_that_share_storage_or_happen_to_be_globals():
    def program(T, device):
        w, a, b = (noise(T, device, 3, seed=seed) for seed in range(3))
        f = jitted(T, lambda x, y: x.add_(1) * y + w, most=6)
        return [f(x, y) for x, y in [(w, a), (b, a), (a, a), (a, a.detach()), (a, b), (a, w), (w, a), (b, w.clone())]]

    compare(program)


def test_tensors_that_start_as_clones_may_part():
    a = vector(1)
    b = a.clone()
    f = Counted(lambda: a * 10 + b)
    assert f().item() == 11
    b.add_(1)
    assert (f().item(), f.runs) == (12, 1)


def test_results_that_were_not_computed():
    def program(T, device):
        state = T.zeros(2)

        def body(x):
            old, constant = state.clone(), T.tensor([1.0, 2.0])
            state.add_(x)
            return old, x, constant, constant.view(2, 1), T.tensor([3.0, 4.0]).mul_(x), T.ones(2)

        f, results = jitted(T, body, most=1), []
        for seed in range(4):
            results.append(f(noise(T, device, 2, seed=seed)))
            results[-1][2].add_(seed)
        return results

    compare(program)


def test_rebound_variables_are_followed():
    w, table = vector(1), {"b": vector(10)}
    f = Counted(lambda x: x * w + table["b"])
    results = [f(vector(2)).item()]
    w = vector(3)
    results.append(f(vector(2)).item())
    table["b"] = vector(20)
    assert (*results, f(vector(2)).item(), f(vector(1)).item(), f.runs) == (12, 16, 26, 23, 3)


def test_a_function_that_rebinds_its_state_stays_right():
    state = {}

    @torch.jit
    def f(x):
        state["total"] = state.get("total", 0) + x
        return state["total"]

    assert [f(vector(n)).item() for n in range(1, 7)] == [1, 3, 6, 10, 15, 21]


def test_gradients_of_arguments(device):
    def program(T, device):
        def body(x, y):
            out = (x * y).tanh()
            out.sum().backward(retain_graph=True, inputs=[y])
            return out, T.autograd.grad(out.square().sum(), x)

        f, y, results = jitted(T, body, most=2), noise(T, device, 3, grad=True), []
        for seed in range(5):
            results += [f(noise(T, device, 3, grad=True, seed=seed), y), y.grad.clone()]
        return results

    compare(program, device)


def test_a_leaf_that_is_both_an_argument_and_captured():
    def program(T, device):
        w, other = noise(T, device, 3, grad=True), noise(T, device, 3, grad=True, seed=1)
        f = jitted(T, lambda x: T.autograd.grad((x * w).sum(), w), most=2)
        return [f(x) for x in (w, w, other, w, other)]

    compare(program)


def test_modes_are_followed():
    w = noise(torch, "cpu", 2, 2, grad=True)
    f = Counted(lambda: w @ w)
    for _ in range(2):
        with torch.no_grad():
            assert not f().requires_grad
        with torch.autocast("cpu"):
            assert f().dtype is torch.bfloat16
        assert f().requires_grad and f().dtype is torch.float32
    assert f.runs == 3


def test_random_numbers_are_those_of_the_plain_function(device):
    def body(x):
        fixed = torch.rand(16, generator=torch.Generator().manual_seed(3), device=device)
        return torch.nn.functional.dropout(x, 0.5) + fixed, torch.rand(16, generator=own, device=device)

    def draws(f):
        torch.manual_seed(0), own.manual_seed(1)
        return [[y.tolist() for y in f(torch.ones(16, device=device))] for _ in range(4)]

    own, f = torch.Generator(), Counted(body)
    expected = draws(body)
    assert draws(f) == draws(f) == expected and expected[2][0] != expected[3][0] and f.runs == 1


READS = [lambda x: x.sum().item(), lambda x: bool(x[0]), repr, torch.nonzero, lambda x: x[x > 0], lambda x: x.numpy()]


@pytest.mark.parametrize("read", READS)
def test_a_read_is_an_error_that_leaves_tensors_usable(read):
    x = vector(1, 2, 3)[1:]
    with pytest.raises(RuntimeError, match="cannot be read inside a jitted function"):
        torch.jit(lambda x: read(x.mul_(2)))(x)
    assert x.tolist() == [4, 6]


def test_bad_uses_are_errors():
    with pytest.raises(TypeError, match="a function or a module, not int"):
        torch.jit(3)
    with pytest.raises(TypeError, match="ndarray would go unnoticed"):
        torch.jit(torch.tensor)(np.zeros(2))
    with pytest.raises(RuntimeError, match="changed a list"):
        torch.jit(lambda items: items.append(items[0] + 1))([vector(1)])
    with pytest.raises(RuntimeError, match="cannot differ between its parts"):
        torch.jit(lambda: [torch.set_float32_matmul_precision(level) for level in ("high", "highest")])()


def test_a_gradient_that_is_set_to_an_outside_tensor():
    w, g = vector(1, requires_grad=True), vector(2)
    f = torch.jit(lambda: setattr(w, "grad", g))
    for n in range(3):
        w.grad = None
        g.add_(1)
        f()
        assert w.grad is g and g.item() == 3 + n


def test_two_devices_in_one_function(device):
    f = Counted(lambda x, y: (x.add_(1) * 2, y.sub_(1) * 3))
    x, y = vector(0), vector(0, device=device)
    assert [[z.item() for z in f(x, y)] for _ in range(3)] == [[2, -3], [4, -6], [6, -9]] and f.runs == 1


def test_methods_nesting_and_realize_inside():
    inner = torch.jit(lambda x: (x + 1).realize())

    class Scaler:
        def __init__(self, w):
            self.w = w

        @torch.jit
        def apply(self, x):
            """Scales."""
            return inner(x) * self.w

    a, b = Scaler(vector(2)), Scaler(vector(3))
    assert [s.apply(vector(n)).item() for n, s in enumerate([a, b, a, b])] == [2, 6, 6, 12]
    a.w = vector(5)
    assert (a.apply(vector(0)).item(), inner(vector(0)).item(), Scaler.apply.__doc__) == (5, 1, "Scales.")


def test_other_threads_are_not_traced():
    x, seen = vector(1, 2), []

    def body(y):
        worker = threading.Thread(target=lambda: seen.append((x * 2).tolist()))
        worker.start(), worker.join()
        return y + 1

    assert (torch.jit(body)(vector(1)).item(), seen) == (2, [[2, 4]])


def test_it_keeps_no_argument_or_result_alive():
    gc.collect()
    f, before = torch.jit(lambda x: (x[1:] * 2).sum(0)), torch.stats().bytes_in_use
    for _ in range(3):
        f(noise(torch, "cpu", 100, 100)[2:])
        assert torch.stats().bytes_in_use == before


def test_eager_mode_runs_the_python_each_time(monkeypatch):
    monkeypatch.setattr(settings, "eager", True)
    f = Counted(lambda x: x + 1)
    assert ([f(vector(n)).item() for n in range(3)], f.runs) == ([1, 2, 3], 3)
