"""A jitted function notices each change in the Python state that it reads, and replays while there is none."""

import argparse
import array
import collections
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import itertools
import logging
import operator
import os
import random
import re
import subprocess
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
from jitted import Counted, jitted
from oracle import compare

import lazygrad as torch
from lazygrad.engine import diagnostics

SCALE = step = 1.0
this = sys.modules[__name__]
CHANGED, ADVANCED = {}, {}


@pytest.fixture
def traces(monkeypatch):
    """For each trace, why it cannot be replayed, or None."""
    seen = []
    monkeypatch.setattr(diagnostics, "traced", lambda name, refusal: seen.append(refusal))
    return seen


def one():
    return torch.ones(1, device="cpu")


def case(table):
    return lambda make: table.setdefault(make.__name__.replace("_", " "), make)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Scaling(torch.nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor


def holding(x):
    module = torch.nn.Module()
    module.inner = x
    return module


def global_scale():
    return SCALE


# Each gives a function that should return its argument times n, after the second function has been called with n.
def attribute(owner, name="n"):
    return functools.partial(setattr, owner, name)


def item(table, key):
    return functools.partial(operator.setitem, table, key)


def through(state, read, change):
    return (lambda x: x * read(state)), change(state)


CHANGED |= {
    "a global": lambda: (lambda x: x * SCALE, attribute(this, "SCALE")),
    "a helper's global": lambda: (lambda x: x * global_scale(), attribute(this, "SCALE")),
    "a module's global": lambda: (lambda x: x * this.SCALE, attribute(this, "SCALE")),
    "globals()": lambda: (
        eval("lambda x: x * globals()['n' + 'm']", scope := {}),
        item(scope, "nm"),
    ),
    "a shadowed builtin": lambda: (
        eval("lambda x: x * abs(1)", scope := {}),
        lambda n: scope.update(abs=lambda _: n) if n > 1 else scope.pop("abs", None),
    ),
    "an object": lambda: through(Box(), lambda s: s.n, attribute),
    "a namespace": lambda: through(types.SimpleNamespace(), lambda s: s.n, attribute),
    "parsed arguments": lambda: through(argparse.Namespace(), lambda s: (lambda n: n)(**vars(s)), attribute),
    "a thread's own": lambda: through(threading.local(), lambda s: s.n, attribute),
    "a function's attribute": lambda: through(lambda: 0, lambda s: s.n, attribute),
    "a tensor's attribute": lambda: through(one(), lambda s: s.n, attribute),
    "an enum's list": lambda: through(enum.Enum("E", {"A": [0]}).A, lambda s: s.value[0], lambda s: item(s.value, 0)),
    "a number's attribute": lambda: through(type("Rate", (float,), {})(), lambda s: s.n, attribute),
    "a polynomial": lambda: through(np.polynomial.Polynomial([0]), lambda s: float(s(1)), lambda s: s.coef.fill),
    "a mask": lambda: through(
        np.ma.ones(2), lambda s: float(s.sum()), lambda s: lambda n: setattr(s, "mask", [n < 2, 0])
    ),
    "a pattern's callback": lambda: through(Box(), lambda s: int(re.sub("a", lambda _: str(s.n), "a")), attribute),
    "a class": lambda: through(type("Config", (), {}), lambda s: s.n, attribute),
    "a base class": lambda: through(
        type("C", (type("B", (), {}),), {})(), lambda s: s.n, lambda s: attribute(type(s).__base__)
    ),
    "slots": lambda: through(type("Config", (), {"__slots__": ["n"]})(), lambda s: s.n, attribute),
    "a property": lambda: through(type("C", (), {"m": property(lambda s: s.n)})(), lambda s: s.m, attribute),
    "an operator": lambda: through(type("C", (), {"__neg__": lambda s: s.n})(), lambda s: -s, attribute),
    "a computed name": lambda: through(Box(), lambda s: getattr(s, "N".lower()), attribute),
    "a computed name behind modules": lambda: through(
        holding(holding(Box())), lambda s: getattr(s.inner.inner, "N".lower()), lambda s: attribute(s.inner.inner)
    ),
    "a computed name of a weight": lambda: through(
        holding(torch.nn.Parameter(one())), lambda s: getattr(s.inner, "N".lower()), lambda s: attribute(s.inner)
    ),
    "an attrgetter": lambda: through(Box(), operator.attrgetter("n"), attribute),
    "a copy": lambda: through(Box(), lambda s: copy.deepcopy(s).n, attribute),
    "a deep path": lambda: through(
        {"a": [(Box(b={"c": [Box()]}),)]},
        lambda s: s["a"][0][0].b["c"][0].n,
        lambda s: attribute(s["a"][0][0].b["c"][0]),
    ),
    "a dict": lambda: through({}, lambda s: s["n"], lambda s: item(s, "n")),
    "a dict's key": lambda: through({}, lambda s: sum(s), lambda s: lambda n: (s.clear(), s.setdefault(n))),
    "a list": lambda: through([0], lambda s: s[0], lambda s: item(s, 0)),
    "a length": lambda: through([], len, lambda s: lambda n: s.__init__([0] * n)),
    "a set": lambda: through(set(), max, lambda s: lambda n: s.__init__([n])),
    "a deque": lambda: through(collections.deque(maxlen=1), sum, lambda s: s.append),
    "a UserDict": lambda: through(collections.UserDict(), lambda s: s.get("n"), lambda s: item(s, "n")),
    "a string": lambda: through(Box(), lambda s: len(s.n), lambda s: lambda n: setattr(s, "n", "ab"[0] * n)),
    "a flag": lambda: through(Box(), lambda s: 1 if s.n else 2, lambda s: lambda n: setattr(s, "n", n == 1)),
    "an array": lambda: through(np.zeros(3), lambda s: torch.tensor(s, device="cpu")[1], lambda s: s.fill),
    "from_numpy": lambda: through(np.zeros(3), lambda s: torch.from_numpy(s)[1], lambda s: s.fill),
    "an array's base": lambda: through(np.zeros(4)[::2], lambda s: float(s.mean()), lambda s: s.base.fill),
    "packed numbers": lambda: through(array.array("d", [0]), lambda s: s[0], lambda s: item(s, 0)),
    "a bytearray": lambda: through(bytearray(1), lambda s: s[0], lambda s: item(s, 0)),
    "a rebound tensor": lambda: through(Box(), lambda s: s.n, lambda s: lambda n: setattr(s, "n", one() * n)),
    "a tensor's shape": lambda: through(one(), len, lambda s: lambda n: setattr(s, "data", one().repeat(n))),
    "a context variable": lambda: through(contextvars.ContextVar("n"), lambda s: s.get(), lambda s: s.set),
    "a weak reference": lambda: through(weakref.ref(box := Box()), lambda s: s().n, lambda _: attribute(box)),
    "the environment": lambda: (lambda x: x * int(os.environ["JIT_N"]), lambda n: os.environ.update(JIT_N=str(n))),
    "a default": lambda: (f := lambda x, n=0: x * n, lambda n: setattr(f, "__defaults__", (n,))),
    "a keyword's default": lambda: (f := lambda x, *, n=0: x * n, item(f.__kwdefaults__, "n")),
    "a partial": lambda: (functools.partial(lambda x, s: x * s.n, s=(box := Box())), attribute(box)),
    "a rebound function": lambda: through(Box(), lambda s: s.n(), lambda s: lambda n: setattr(s, "n", lambda: n)),
    "a module": lambda: (m := Scaling(), attribute(m, "factor")),
    "a module's class": lambda: (kind := type("M", (Scaling,), {}), kind(), attribute(kind, "factor"))[1:],
    "a module's list": lambda: through(
        Scaling(), lambda s: s.sizes[0], lambda s: (setattr(s, "sizes", [0]), item(s.sizes, 0))[1]
    ),
    "a module's private dict": lambda: through(
        Scaling(), lambda s: s._c["n"], lambda s: (setattr(s, "_c", {}), item(s._c, "n"))[1]
    ),
    "a layer's setting": lambda: (lambda m: (lambda x: -m(-x), attribute(m, "negative_slope")))(torch.nn.LeakyReLU()),
    "a distribution": lambda: through(
        torch.distributions.Normal(one(), one()), lambda s: s.mean, lambda s: lambda n: setattr(s, "loc", one() * n)
    ),
}


@case(CHANGED)
def a_closure():
    beta = 0

    def change(n):
        nonlocal beta
        beta = n

    return (lambda x: sum([x * beta for _ in range(1)])), change


@case(CHANGED)
def a_decorated_helpers_closure():
    helper, change = a_closure()
    helper = torch.no_grad()(torch.jit(helper))
    return (lambda x: helper(x)), change


@case(CHANGED)
def an_attribute_that_appears():
    box = Box()
    return (lambda x: x * getattr(box, "n", 1)), lambda n: setattr(box, "n", n) if n > 1 else vars(box).pop("n", 0)


@case(CHANGED)
def a_tensor_that_is_only_compared():
    w, box = one(), Box()
    return (lambda x: x * w * (2 if box.chosen is w else 1)), lambda n: setattr(box, "chosen", w if n > 1 else one())


@case(CHANGED)
def a_dataclass():
    config = dataclasses.make_dataclass("Config", ["n"])(0)
    return (lambda x: x * sum(dataclasses.asdict(config).values())), attribute(config)


@case(CHANGED)
def a_memoized_object():
    config = functools.cache(Box)
    return (lambda x: x * config().n), lambda n: setattr(config(), "n", n)


@case(CHANGED)
def an_object_in_a_bounded_cache():
    config = functools.lru_cache(4)(lambda name: Box())
    return (lambda x: x * config("a").n), lambda n: setattr(config("a"), "n", n)


@case(CHANGED)
def an_import_inside():
    def f(x):
        from jit_settings import n

        return x * n

    return f, attribute(sys.modules.setdefault("jit_settings", types.ModuleType("jit_settings")))


@case(CHANGED)
def a_method():
    class Trainer:
        def __init__(self):
            self.__config = self.public = Box()

        def step(self, x):
            return x * self.__config.n

    return (trainer := Trainer()).step, attribute(trainer.public)


@case(CHANGED)
def a_replaced_forward():
    kind = type("M", (Scaling,), {})
    return torch.nn.Sequential(kind()), lambda n: setattr(kind, "forward", lambda self, x: x * n)


@case(CHANGED)
def a_hooks_state():
    model, box = torch.nn.Identity(), Box()
    model.register_forward_hook(lambda module, args, y: y * box.n)
    return model, attribute(box)


@case(CHANGED)
def the_backward_of_a_function():
    box = Box()

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g * box.n)

    w = one().requires_grad_()
    return (lambda x: torch.autograd.grad(Reverse.apply(w), w, x)[0]), attribute(box)


@case(CHANGED)
def a_callback_that_numpy_holds():
    helper, change = a_closure()
    scale = np.vectorize(helper, otypes=[float])
    return (lambda x: x * float(scale(1))), change


@case(CHANGED)
def a_module_from_the_table():
    return (lambda x: x * sys.modules[__name__].SCALE), attribute(this, "SCALE")


@case(CHANGED)
def a_replaced_module():
    def change(n):
        sys.modules["jit_settings"] = modules[n]

    modules = {n: types.SimpleNamespace(n=n) for n in (1, 2)}
    return (lambda x: x * sys.modules.get("jit_settings").n), change


@case(CHANGED)
def a_reassigned_class():
    kinds = {n: type("Config", (), {"n": n}) for n in (1, 2)}
    return through(kinds[1](), lambda s: s.n, lambda s: lambda n: setattr(s, "__class__", kinds[n]))


@case(CHANGED)
def a_layers_reassigned_class():
    kinds, layer = {1: torch.nn.Identity, 2: type("Doubling", (Scaling,), {"factor": 2.0})}, torch.nn.Identity()
    return (lambda x: layer(x)), lambda n: setattr(layer, "__class__", kinds[n])


def trading(owner):
    """The attribute `factor` takes the place of one that nothing reads."""

    def change(n):
        vars(owner).pop("factor" if n == 1 else "unread", None)
        setattr(owner, "unread" if n == 1 else "factor", 2.0)

    return change


CHANGED |= {
    "a traded attribute": lambda: through(Box(), lambda s: getattr(s, "factor", 1), trading),
    "a module's traded attribute": lambda: (m := Scaling(), trading(m)),
}


def test_a_module_whose_name_is_computed(traces, monkeypatch):
    f = torch.jit(lambda x: x * sys.modules[Box.__module__].SCALE)
    for n in 1, 2:
        monkeypatch.setattr(this, "SCALE", n)
        assert f(one()).item() == n
    assert "sys.modules" in traces[0]


@case(CHANGED)
def a_hook_on_a_parameter():
    w, handles = one().requires_grad_(), []

    def change(n):
        while handles:
            handles.pop().remove()
        handles.extend([w.register_hook(lambda g: g * n)] if n > 1 else [])

    return (lambda x: torch.autograd.grad(w * x, w)[0]), change


@pytest.mark.parametrize("name", CHANGED)
def test_state_that_changes_between_calls(name, traces):
    function, change = CHANGED[name]()
    f = torch.jit(function)
    for n in 1, 2, 1:
        change(n)
        assert [f(one()).item() for _ in range(2)] == [n, n]
        before = len(traces)
        assert f(one() * 3).item() == 3 * n and len(traces) == before
    assert traces[-1] is None and len(traces) <= 4


def count_up(box):
    box.n += 1
    return box.n


def drawing(state, draw):
    return lambda x: x * draw(state)


ADVANCED |= {
    "a counter": lambda: drawing(Box(n=0), count_up),
    "a module's counter": lambda: drawing((m := Scaling(), setattr(m, "n", 0))[0], count_up),
    "a class's counter": lambda: drawing(type("C", (), {"n": 0}), count_up),
    "a flag that flips": lambda: drawing(Scaling(), lambda m: 1 + m.train(not m.training).training),
    "an iterator": lambda: drawing(itertools.count(), next),
    "a generator": lambda: drawing((n * n for n in range(999)), next),
    "a bound next": lambda: drawing(iter(range(999)).__next__, operator.call),
    "a list that shrinks": lambda: drawing(list(range(999)), lambda s: s.pop()),
    "a list that grows": lambda: drawing([], lambda s: (s.append(0), len(s))[1]),
    "an array that counts": lambda: drawing(np.zeros(1), lambda s: float(np.add(s, 1, out=s)[0])),
    "a RandomState": lambda: drawing(np.random.RandomState(0), lambda s: s.beta(1, 1)),
    "a NumPy generator": lambda: drawing(np.random.default_rng(0), lambda s: s.random()),
    "spawned generators": lambda: drawing(np.random.default_rng(0), lambda s: s.spawn(1)[0].random()),
    "NumPy's own generator": lambda: (np.random.seed(0), lambda x: x * np.random.rand())[1],
    "a Random": lambda: drawing(random.Random(0), lambda s: s.gauss(0, 1)),
    "Python's own generator": lambda: (random.seed(0), lambda x: x * random.uniform(0, 1))[1],
    "a loader": lambda: drawing(iter(torch.utils.data.DataLoader(range(999))), lambda s: next(s).cpu()),
    "a sampler": lambda: (
        torch.manual_seed(0),
        drawing(torch.utils.data.RandomSampler(range(999)), lambda s: next(iter(s))),
    )[1],
}


@case(ADVANCED)
def a_tally_that_a_helper_reads():
    n = 0

    def read():
        return n

    def f(x):
        nonlocal n
        n += 1
        return x * read()

    return f


@case(ADVANCED)
def a_log_that_a_helper_reads():
    log = []
    box = Box(other=log)

    def read():
        return len(box.other)

    return lambda x: (log.append(0), x * read())[1]


@case(ADVANCED)
def a_running_mean():
    box = Box(mean=one() * 0)

    def f(x):
        box.mean = 0.5 * box.mean + x
        return box.mean

    return f


@pytest.mark.parametrize("name", ADVANCED)
def test_state_that_the_function_advances(name, traces):
    def results(wrap):
        f = wrap(ADVANCED[name]())
        return [f(one()).item() for _ in range(30)]

    assert results(torch.jit) == pytest.approx(results(lambda f: f)) and len(traces) <= 6


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter_ns(),
        functools.partial(time.perf_counter_ns),
        lambda: datetime.datetime.now().microsecond,
        lambda: int.from_bytes(os.urandom(4)),
        lambda: random.SystemRandom().getrandbits(32),
        lambda: int(np.random.default_rng().integers(1 << 32)),
        lambda: torch.Generator().seed() >> 8,
    ],
)
def test_answers_from_outside(read):
    f, x = torch.jit(lambda x: x * read()), one().long()
    assert len({f(x).item() for _ in range(8)}) == 8


def test_a_clock_that_the_cycle_collector_reads_is_not_the_functions(traces):
    def f(x):
        return x * len([[] for _ in range(5000)])

    def timed(phase, info):
        time.perf_counter()

    f = torch.jit(f)
    gc.enable()  # an earlier test may have left it off
    gc.collect()  # and its garbage must not die between two calls
    gc.callbacks.append(timed)
    try:
        assert [f(one()).item() for _ in range(8)] == [5000] * 8
    finally:
        gc.callbacks.remove(timed)
    assert len(traces) == 1 and gc.isenabled()


def test_a_file_is_read_in_each_call(tmp_path):
    path = tmp_path / "n"
    for read in (lambda: int(path.read_text())), lambda: float(np.loadtxt(path)):
        f = torch.jit(lambda x, read=read: x * read())
        assert [(path.write_text(str(n)), f(one()).item())[1] for n in range(4)] == [0, 1, 2, 3]


def test_a_function_that_seeds_numpy_does_so_in_each_call():
    f = torch.jit(lambda x: (np.random.seed(0), x * np.random.rand())[1])
    assert len({(f(one()).item(), np.random.rand() if n > 2 else 0) for n in range(8)}) == 2


def test_what_the_function_stores_reaches_the_program():
    losses, rates, box = [], [], Box(seen=0)

    @torch.jit
    def f(x, rate):
        losses.append(x * rate), rates.append(rate)
        box.last, box.rate = x + 1, rate
        box.seen += len(x)

    for n in range(12):
        f(one() * n, n / 2)
        assert (box.last.item(), box.rate, type(box.rate), box.seen) == (n + 1, n / 2, float, n + 1)
    assert [x.item() for x in losses] == [n * n / 2 for n in range(12)] and set(map(type, rates)) == {float}


def test_tallies_and_printing_happen_only_in_a_trace(capsys, caplog):
    calls, log, table, model = 0, [], {"n": 0}, Scaling()
    model.calls = 0

    @torch.jit
    def f(x):
        nonlocal calls
        calls += 1
        model.calls += 1
        table["n"] += 1
        log.append("ran")
        print("tracing", x.shape[0])
        logging.getLogger("jit").warning("tracing")
        return model(x)

    assert [f(one() * n).item() for n in range(4)] == [0, 1, 2, 3]
    assert (calls, model.calls, table, log) == (1, 1, {"n": 1}, ["ran"])
    assert (capsys.readouterr().out, len(caplog.records)) == ("tracing 1\n", 1)


def test_state_inside_native_code():
    libc = ctypes.CDLL(None)

    def draws(wrap, draw):
        libc.srand(1)
        f = wrap(lambda x: x * (draw() % 1000))
        return [f(one()).item() for _ in range(9)]

    for draw in libc.rand, lambda: libc.rand():
        assert draws(torch.jit, draw) == draws(lambda f: f, draw)
    f = torch.jit(lambda x: x * decimal.getcontext().prec)
    for digits in 5, 5, 5, 7:
        with decimal.localcontext(prec=digits):
            assert f(one()).item() == digits


def test_a_checkpoint_is_loaded_in_each_call(tmp_path):
    f = torch.jit(lambda x: x * torch.load(tmp_path / "n.pt"))
    assert [(torch.save(one() * n, tmp_path / "n.pt"), f(one()).item())[1] for n in range(4)] == [0, 1, 2, 3]


def test_a_function_that_goes_by_a_tensors_version():
    w = one()
    f = torch.jit(lambda x: x * w._version)
    assert [(w.add_(1), f(one()).item())[1] for _ in range(4)] == [1, 2, 3, 4]


def test_a_replaced_function_and_a_switch_of_the_library(monkeypatch):
    f = Counted(lambda x: torch.nn.functional.relu(x) + torch.backends.mha.get_fastpath_enabled(), most=3)
    assert [f(one()).item() for _ in range(3)] == [2] * 3
    monkeypatch.setattr(torch.nn.functional, "relu", lambda x: x * 5)
    assert f(one()).item() == 6
    monkeypatch.setattr(torch.backends.mha, "_is_enabled", False)
    assert f(one()).item() == 5


def test_a_function_that_goes_by_a_loggers_level(caplog):
    logger = logging.getLogger("jit.level")
    f = Counted(lambda x: x * (1 + logger.isEnabledFor(logging.DEBUG)), most=2)
    assert [f(one()).item() for _ in range(3)] == [1] * 3
    with caplog.at_level(logging.DEBUG, logger.name):
        assert f(one()).item() == 2


def test_state_that_the_function_does_not_read_may_change(traces):
    global step
    model = torch.nn.Linear(1, 1, device="cpu")
    trainer = Box(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), batches=iter(range(9)), rate=0.5)

    @torch.jit
    def train(x):
        trainer.optimizer.zero_grad()
        loss = Box(loss=(trainer.model(x) * trainer.rate).sum()).loss
        loss.backward()
        trainer.optimizer.step()
        return loss

    model.epoch, trainer.step, trainer.loss = 0, 0, one()
    for step in trainer.batches:
        model.epoch, trainer.step, trainer.rate = step, step, float("0.5")
        trainer.loss = train(one() * random.random() * np.random.rand())
    assert traces == [None]


def test_a_program_that_has_no_file():
    program = """if True:
        import lazygrad as torch
        runs, x = [], torch.ones(1, device="cpu")
        f = torch.jit(lambda x: (runs.append(1), x.sum() * scale)[1])
        for sum, scale in enumerate([2, 2, 2, 3]):
            print(f(x).item(), len(runs))"""
    done = subprocess.run([sys.executable, "-c", program, "a"], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["2.0", "1", "2.0", "1", "2.0", "1", "3.0", "2"]


def test_a_schedule_runs_as_plain_python_and_is_replayed_once_it_is_level(traces):
    box = Box()
    f = Counted(lambda x: x * box.beta)
    for n in range(400):
        box.beta = min(n, 100)
        assert f(one()).item() == box.beta
    assert len(traces) < 25 and f.runs < 250


def test_arguments_that_are_always_new_end_the_tracing(traces):
    f = torch.jit(lambda x, box: x * box.n)
    assert all(f(one(), Box(n=n % 2)).item() == n % 2 for n in range(250)) and len(traces) < 135


def test_equal_arguments_with_other_attributes():
    class Named(Box):
        __eq__, __hash__ = lambda a, b: True, lambda _: 0

    f = torch.jit(lambda x, box: x * box.n)
    assert [f(one(), Named(n=n)).item() for n in range(3)] == [0, 1, 2]


def test_a_large_array_is_not_compared(traces):
    data = np.zeros(2 << 20)
    f = torch.jit(lambda x: x * float(data[-1]))
    assert [(data.fill(n // 3), f(one()).item())[1] for n in range(6)] == [0, 0, 0, 1, 1, 1]
    assert "too large" in traces[0]


def test_results_that_can_change_are_not_shared():
    f = torch.jit(lambda x: (x + 1, np.zeros(1), {0}))
    for n in range(1, 4):
        _, numbers, members = f(one())
        assert (numbers[0], members) == (0, {0})
        numbers.fill(n), members.add(n)


def test_results_that_hold_tensors_are_made_in_each_call():
    output = dataclasses.make_dataclass("Output", ["y"], bases=(collections.OrderedDict,))
    f, g = torch.jit(lambda x: torch.distributions.Normal(x + 1, 1.0)), torch.jit(lambda x: output(x + 1))
    assert [(f(one() * n).mean.item(), g(one() * n).y.item()) for n in range(8)] == [(n + 1, n + 1) for n in range(8)]


def test_attributes_of_tensors_pass_in_and_out():
    def tag(x):
        y = x * getattr(x, "scale", 1)
        y.tag = "out"
        return y

    for body in tag, lambda x: x * getattr(x, "scale", 1):
        f = torch.jit(body)
        for n in 1, 1, 2, 3, 1:
            x = one()
            vars(x).update({"scale": n} if n > 1 else {})
            assert f(x).item() == n and (body is not tag or f(x).tag == "out")


def test_a_subclass_handles_each_call():
    def program(T, device):
        class Doubling(T.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                seen.append(func)
                return super().__torch_function__(func, types, args, kwargs)

        seen, w = [], T.ones(2).as_subclass(Doubling)
        functions = [jitted(T, f) for f in (lambda x: x + 1, lambda x: x * w, lambda x: x.as_subclass(Doubling))]
        inputs = T.ones(2), T.ones(2), w, w, T.ones(2)
        return [type(f(x)).__name__ for f in functions for x in inputs], seen.count(T.Tensor.mul)

    compare(program)


def test_a_mode_that_the_function_leaves_set():
    f = torch.jit(lambda x: (torch.set_grad_enabled(False), x + 1)[1])
    for _ in range(3):
        with torch.enable_grad():
            f(one())
            assert not torch.is_grad_enabled()


def test_random_state_inside():
    def body(x):
        with torch.random.fork_rng():
            peek = torch.rand_like(x)
        return peek, torch.rand_like(x), torch.rand(1, generator=torch.Generator(), device="cpu")

    def draws(f):
        torch.manual_seed(0)
        return [[y.item() for y in f(one())] for _ in range(4)]

    assert draws(Counted(body, most=1)) == draws(body)


def test_a_profiler_outlasts_a_trace():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        torch.jit(lambda x: x + 1)(one())
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()] and sys.getprofile() is None


def test_settings_of_libraries_and_a_list_inside_a_slice(monkeypatch):
    def program(T, device):
        holder, numbers, seen = slice([1.0], None), np.array([1 / 3]), []
        monkeypatch.setattr(T.backends.cudnn, "benchmark", False)

        def body(x):
            return x * holder.start[0] + T.backends.cudnn.benchmark, f"{numbers}"

        f = jitted(T, body, most=4)
        seen += f(T.ones(1)), f(T.ones(1))
        holder.start[0] = 2.0
        seen += f(T.ones(1)), f(T.ones(1))
        T.backends.cudnn.benchmark = True
        seen += f(T.ones(1)), f(T.ones(1))
        with np.printoptions(precision=2):
            seen += f(T.ones(1)), f(T.ones(1))
        return seen

    compare(program)


def test_a_member_that_getattr_gives_under_another_name_is_guarded():
    class Renaming(torch.nn.Module):
        def __getattr__(self, name):
            return super().__getattr__(name.lower())

    holder = Renaming()
    holder.gain = torch.nn.Buffer(one())
    replayed = torch.jit(lambda x: x * holder.GAIN)
    seen = [replayed(one()).item() for _ in range(3)]
    holder.gain = one() * 2
    assert [*seen, replayed(one()).item()] == [1, 1, 1, 2]


def with_bias(layer):
    return layer._parameters | {"bias": layer.weight}


LATE_CHANGES = {
    "attribute": lambda layer: vars(layer).update(eps=3.0),
    "hiding a method": lambda layer: vars(layer).update(forward=torch.neg),
    "weight": lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.detach() * 2)),
    "__dict__": lambda layer: setattr(layer, "__dict__", vars(layer) | {"eps": 3.0}),
    "__class__": lambda layer: setattr(layer, "__class__", torch.nn.Tanh),
    "__setstate__": lambda layer: layer.__setstate__(vars(layer) | {"_parameters": with_bias(layer)}),
    "table of parameters": lambda layer: setattr(layer, "_parameters", with_bias(layer)),
    "item of that table": lambda layer: layer._parameters.update(with_bias(layer)),
    "hiding a weight": lambda layer: vars(layer).update(bias=layer.weight),
    "hiding a buffer": lambda layer: layer._parameters.update(shift=layer.weight),
    "submodule": lambda layer: layer._modules.update(last=torch.nn.Tanh()),
    "item of the hooks": lambda layer: layer._forward_hooks.update({0: lambda module, args, y: -y}),
    "table of hooks": lambda layer: vars(layer).update(_forward_hooks={0: lambda module, args, y: -y}),
    "__dict__ of a plain object": lambda layer: setattr(layer.config, "__dict__", {"gain": 2.0}),
    "shape of a weight": lambda layer: setattr(layer.scale, "data", torch.full((1,), 2.0, device="cpu")),
    "view for a weight": lambda layer: setattr(layer.weight, "data", torch.arange(6.0, device="cpu")[::2]),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_a_change_in_a_module_is_noticed_after_many_replays(change):
    layer, x = torch.nn.LayerNorm(3, device="cpu"), torch.tensor([1.0, 2.0, 4.0], device="cpu")
    layer.scale = torch.nn.Parameter(torch.ones(3, device="cpu"))
    layer.shift, layer.last, layer.config = torch.nn.Buffer(x * 2), torch.nn.Identity(), Box(gain=1.0)

    def function(x):
        return layer.last(layer(x) * layer.scale) * layer.config.gain + layer.shift

    replayed = torch.jit(function)
    for _ in range(4):
        before = replayed(x).tolist()
    LATE_CHANGES[change](layer)
    assert before != replayed(x).tolist() == pytest.approx(function(x).tolist())
