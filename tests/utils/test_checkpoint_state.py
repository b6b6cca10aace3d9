"""Python state that a checkpointed function reads changes before the backward pass: PyTorch's result, or an error."""

import collections
import concurrent.futures
import contextvars
import dataclasses
import functools
import gc
import importlib
import io
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from oracle import assert_same, compare, noise

import lazygrad
from lazygrad.utils.python_state import scopes
from lazygrad.utils.python_state import state as python_state

SETTINGS = {"scale": [2.0]}
CASES = {}


def case(function):
    """From `T`, it gives a function, a change to make before `backward`, and any further arguments."""
    CASES[function.__name__] = function
    return function


def _checkpoint(T, function, *args, reentrant=False):
    module = importlib.import_module(f"{T.__name__}.utils.checkpoint")
    return module.checkpoint(function, *args, use_reentrant=reentrant)


def gradient(T, build, changes):
    function, change, *args = build(T)
    x = noise(T, "cpu", 2, grad=True)
    y = _checkpoint(T, function, x, *args)
    if changes:
        change()
    return T.autograd.grad(y.sum(), x)[0]


def _global_scale():
    return SETTINGS["scale"][0]


class Box:
    shared = [2.0]

    def __init__(self, k=2.0):
        self.k, self.__private = k, [k]

    @property
    def doubled(self):
        return 2 * self.k

    def private(self):
        return self.__private[0]

    def set_private(self):
        self.__private[0] = 3.0

    def __rmul__(self, x):
        return x * self.k


class Slotted:
    __slots__ = ("k",)


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


@dataclasses.dataclass
class Options:
    k: float = 2.0


def _item(x, key=0):
    return lambda: operator.setitem(x, key, 3.0)


def _attribute(x):
    return lambda: setattr(x, "k", 3.0)


def _filled(x):
    x.k = 2.0
    return x


def _look_up(x, name):
    return getattr(x, name)


def _memoized(box):
    return functools.cache(lambda: box)


# Each has what makes the state, what reads a number from it, and what changes that.
ROUTES = {
    "list": (lambda: [2.0], lambda s: s[0], _item),
    "whole list": (lambda: [2.0], lambda s: sum(s), lambda s: lambda: s.append(1.0)),
    "end of a list": (lambda: [2.0], lambda s: s[-1], lambda s: lambda: s.append(3.0)),
    "negative index": (lambda: [2.0], lambda s, i=-1: s[i], lambda s: lambda: s.append(3.0)),
    "deque": (lambda: collections.deque([2.0]), lambda s: s[0], _item),
    "nested": (lambda: {"a": [(Box(),)]}, lambda s: s["a"][0][0].k, lambda s: _attribute(s["a"][0][0])),
    "computed key": (lambda: {0: 2.0}, lambda s, key=0: s[key], _item),
    "missing key": (dict, lambda s: s.get("k", 2.0), lambda s: _item(s, "k")),
    "values": (lambda: {"a": 2.0}, lambda s: max(s.values()), _item),
    "user dict": (lambda: collections.UserDict(k=2.0), lambda s: s["k"], lambda s: _item(s, "k")),
    "attribute dict": (lambda: Attributes(k=2.0), lambda s: s.k, lambda s: _item(s, "k")),
    "set": (set, lambda s: 3.0 if "a" in s else 2.0, lambda s: lambda: s.add("a")),
    "array": (lambda: np.full(2, 2.0), lambda s: float(s[0]), _item),
    "property": (Box, lambda s: s.doubled, _attribute),
    "private": (Box, lambda s: s.private(), lambda s: s.set_private),
    "operator": (Box, lambda s: 1.0 * s, _attribute),
    "slots": (lambda: _filled(Slotted()), lambda s: s.k, _attribute),
    "class": (lambda: type("Local", (), {"k": 2.0}), lambda s: s.k, _attribute),
    "new instance": (lambda: type("Local", (), {"k": 2.0}), lambda s: s().k, _attribute),
    "hidden class attribute": (lambda: type("Local", (), {"k": 2.0})(), lambda s: s.k, _attribute),
    "missing attribute": (types.SimpleNamespace, lambda s: getattr(s, "k", 2.0), _attribute),
    "computed attribute": (Box, lambda s: _look_up(s, "K".lower()), _attribute),
    "format": (Box, lambda s: float("{0.k}".format(s)), _attribute),  # noqa: UP030, UP032
    "attrgetter": (Box, operator.attrgetter("k"), _attribute),
    "asdict": (Options, lambda s: sum(dataclasses.asdict(s).values()), _attribute),
    "wrapper": (lambda: Wrapper(Box()), lambda s: s.k, lambda s: _attribute(s.inner)),
    "thread local": (lambda: _filled(threading.local()), lambda s: s.k, _attribute),
    "Python module": (lambda: _filled(types.ModuleType("local")), lambda s: s.k, _attribute),
    "function attribute": (lambda: _filled(lambda: None), lambda s: s.k, _attribute),
    "context variable": (lambda: contextvars.ContextVar("k"), lambda s: s.get(2.0), lambda s: lambda: s.set(3.0)),
    "memoized": (lambda: _memoized(Box()), lambda s: s().k, lambda s: _attribute(s())),
    "weak reference": (lambda: (x := Box(), weakref.ref(x)), lambda s: s[1]().k, lambda s: _attribute(s[0])),
    "no source": (lambda: [2.0], eval("lambda s: s[0]"), _item),
}


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("way", ["closure", "argument", "layer"])
def test_a_change_on_any_route_raises(name, way):
    make, read, changer = ROUTES[name]

    def build(T):
        state = make()

        class Layer(T.nn.Module):
            def forward(self, x):
                return (x * read(self.state)).sin()

        if way == "argument":
            return (lambda x, given: (x * read(given)).sin()), changer(state), state
        if way == "closure":
            return (lambda x: (x * read(state)).sin()), changer(state)
        layers = T.nn.Sequential(Layer())
        layers[0].state = state
        return layers, changer(state)

    check_raises(build)


def check_raises(build):
    """PyTorch's gradient must be seen to follow the change, or else the case shows nothing."""
    unchanged = gradient(torch, build, changes=False)
    assert not torch.equal(gradient(torch, build, changes=True), unchanged)
    assert_same(gradient(lazygrad, build, changes=False), unchanged)
    with pytest.raises(RuntimeError, match="changed since the function ran"):
        gradient(lazygrad, build, changes=True)


@case
def a_global_behind_a_helper(T):
    SETTINGS["scale"] = [2.0]
    return lambda x: (x * _global_scale()).sin(), _item(SETTINGS["scale"])


@case
def a_list_of_the_class(T):
    Box.shared, box = [2.0], Box()
    return lambda x: (x * box.shared[0]).sin(), _item(Box.shared)


@case
def a_replaced_method(T):
    box = (kind := type("Local", (), {"k": lambda self: 2.0}))()
    return lambda x: (x * box.k()).sin(), lambda: setattr(kind, "k", lambda self: 3.0)


@case
def an_import_inside(T):
    sys.modules["checkpointed_settings"].k = 2.0

    def function(x):
        from checkpointed_settings import k

        return (x * k).sin()

    return function, _attribute(sys.modules["checkpointed_settings"])


@case
def the_environment(T):
    os.environ["CHECKPOINTED_K"] = "2"
    return lambda x: (x * int(os.environ["CHECKPOINTED_K"])).sin(), lambda: os.environ.update(CHECKPOINTED_K="3")


@case
def a_decorated_helper(T):
    k = [2.0]
    helper = T.no_grad()(lambda: k[0])
    return functools.partial(lambda x, f: (x * f()).sin(), f=helper), _item(k)


@case
def a_custom_function(T):
    k = [2.0]

    class Scaled(T.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * k[0])
        backward = staticmethod(lambda ctx, g: g)

    return lambda x: Scaled.apply(x).sin(), _item(k)


@case
def a_tensor_in_a_list(T):
    masks = [T.ones(2)]
    return lambda x: (x + masks[0]).sin(), lambda: masks.insert(0, T.zeros(2))


@case
def the_shape_of_a_tensor(T):
    held = types.SimpleNamespace(batch=T.ones(2))
    return lambda x: (x * held.batch.shape[0]).sin(), lambda: setattr(held, "batch", T.ones(3))


@case
def an_attribute_of_a_tensor(T):
    w = _filled(T.ones(2))
    return lambda x: (x * w.k).sin(), _attribute(w)


@case
def a_layer_among_many(T):
    layers = T.nn.ModuleList(T.nn.LeakyReLU(0.5) for _ in range(200))
    return lambda x, n=199: layers[n](-x.abs()).sin(), lambda: setattr(layers[199], "negative_slope", 3.0)


@case
def a_lazy_default(T):
    box = Box()

    def function(x):
        if box.k is None:
            box.k = 2.0
        return (x * box.k).sin()

    return function, _attribute(box)


@case
def an_object_that_a_layer_returns(T):
    class Provider(T.nn.Module):
        def forward(self):
            return self.box

    provider = Provider()
    provider.box = Box()
    return lambda x: (x * provider().k).sin(), _attribute(provider.box)


@case
def a_schedulers_rate(T):
    optimizer = T.optim.SGD([T.ones(1, requires_grad=True)], 2.0)
    schedule = T.optim.lr_scheduler.ExponentialLR(optimizer, 1.5)
    return lambda x: (x * schedule.get_last_lr()[0]).sin(), lambda: (optimizer.step(), schedule.step())


@case
def state_of_a_hook(T):
    k, layers = [2.0], T.nn.Sequential(T.nn.Identity(), T.nn.Tanh())
    layers[0].register_forward_hook(lambda module, args, y: y * k[0])
    return layers, _item(k)


@case
def a_removed_hook(T):
    layer = T.nn.Tanh()
    return layer, layer.register_forward_pre_hook(lambda module, args: args[0] + 1).remove


@case
def a_new_hook(T):
    layer = T.nn.Tanh()
    return layer, lambda: layer.register_forward_pre_hook(lambda module, args: args[0] + 1)


@case
def a_setting_that_a_context_keeps_under_its_name(T):
    class Scaled(T.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            ctx.k = k
            return x * k

        backward = staticmethod(lambda ctx, g: (g, None))

    box = Box()
    return lambda x: Scaled.apply(x, box.k).sin(), _attribute(box)


@case
def a_property_with_a_setter(T):
    class Scales:
        _all = [2.0]

        @property
        def k(self):
            return self._all[0]

        @k.setter
        def k(self, value):
            self._all = [value]

    scales = _filled(Scales())
    return lambda x: (x * scales.k).sin(), _attribute(scales)


@case
def a_setting_that_another_branch_resets(T):
    class Layer(T.nn.Module):
        def reset(self):
            self.k = 1.0

        def forward(self, x):
            if not len(x):
                self.reset()
            return (x * self.k).sin()

    layer = _filled(Layer())
    return layer, _attribute(layer)


@case
def a_list_that_is_filled_under_another_name(T):
    def function(x):
        groups = [[x], [x]]
        for group in groups:
            group.append(x * box.k)
        return sum(groups[0]).sin()

    box = Box()
    return function, _attribute(box)


@case
def an_update_that_is_read_under_another_name(T):
    class Mean:
        k = 2.0

        def update(self, value):
            self.k = value

    mean = alias = Mean()
    box = Box()

    def function(x):
        mean.update(box.k)
        return (x * alias.k).sin()

    return function, _attribute(box)


@case
def a_cache_that_is_reset(T):
    box = Box()

    def function(x):
        if box.k is None:
            box.k = 3.0
        return (x * box.k).sin()

    return function, lambda: setattr(box, "k", None)


@case
def a_cache_that_the_call_fills_and_that_is_reset(T):
    box, factors = Box(None), iter([2.0, 3.0])

    def function(x):
        if box.k is None:
            box.k = next(factors)
        return (x * box.k).sin()

    return function, lambda: setattr(box, "k", None)


@case
def a_lambda_on_the_same_line(T):
    k = [2.0]
    return lambda x: (x * sum(k)).sin(), lambda: k.append(1.0)


@case
def a_setting_that_another_checkpoint_changes(T):
    box = Box()

    def other(x):
        box.k = 3.0
        return x.sin()

    return lambda x: (x * box.k).sin(), lambda: _checkpoint(T, other, T.ones(2, requires_grad=True))


@case
def state_of_an_inner_checkpoint(T):
    box = Box()
    return lambda x: _checkpoint(T, lambda h: (h * box.k).sin(), x.exp()).cos(), _attribute(box)


@case
def a_default_that_the_call_fills(T):
    box = Box(None)

    def function(x):
        if box.k is None:
            box.k = 2.0
        return (x * box.k).sin()

    return function, _attribute(box)


@case
def a_tensor_that_the_call_caches(T):
    cache = {}
    return lambda x: (x * cache.setdefault("k", T.ones(2))).sin(), lambda: cache.update(k=T.zeros(2))


@case
def a_list_that_the_call_fills(T):
    ks = []
    return lambda x: (x * (ks or ks.append(2.0) or ks)[0]).sin(), _item(ks)


@case
def an_attribute_that_comes_as_another_goes(T):
    box = types.SimpleNamespace(other=1)
    return lambda x: (x * getattr(box, "k", 2.0)).sin(), lambda: (delattr(box, "other"), setattr(box, "k", 3.0))


@case
def a_default_of_the_class_of_a_derived_layer(T):
    class Layer(T.nn.LayerNorm):
        k = 2.0

        def forward(self, x):
            return (x * self.k).sin()

    return (layer := Layer(2)), _attribute(layer)


@case
def a_sparse_tensor(T):
    box = Box(T.eye(2).to_sparse())
    return lambda x: (x * box.k.to_dense()[0]).sin(), lambda: setattr(box, "k", T.ones(2, 2).to_sparse())


@case
def a_replaced_forward(T):
    layer = T.nn.Tanh()
    return layer, lambda: setattr(layer, "forward", lambda x: (x * 2).tanh())


@case
def a_value_from_an_assertion(T):
    def function(x):
        assert (k := box.k) > 0
        return (x * k).sin()

    box = Box()
    return function, _attribute(box)


def _in_turn(steps):
    return lambda x: functools.reduce(lambda h, step: step(h), steps.values(), x)


@case
def the_order_of_a_dictionary(T):
    steps = {"a": T.sin, "b": T.exp}
    return _in_turn(steps), lambda: steps.update(a=steps.pop("a"))


@case
def the_order_of_an_ordered_dictionary(T):
    steps = collections.OrderedDict(a=T.sin, b=T.exp)
    return _in_turn(steps), lambda: steps.move_to_end("a")


@case
def a_weight_that_is_unfrozen(T):
    weight = noise(T, "cpu", 2, seed=1)
    return lambda x: (x * weight).sin(), weight.requires_grad_


@pytest.mark.parametrize("name", CASES)
def test_a_change_raises(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "checkpointed_settings", types.ModuleType("checkpointed_settings"))
    monkeypatch.setenv("CHECKPOINTED_K", "2")
    check_raises(CASES[name])


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Sequential(nn.Dropout(), nn.Tanh()),
        lambda nn: nn.Dropout(),
        lambda nn: nn.RReLU(),
        lambda nn: nn.BatchNorm1d(2),
        lambda nn: nn.InstanceNorm1d(2, track_running_stats=True),
        lambda nn: nn.GRU(2, 2, 2, dropout=0.5),
        lambda nn: nn.TransformerEncoderLayer(2, 1, 2),
    ],
)
def test_eval_raises_for_a_layer_that_has_modes(make):
    layer = make(lazygrad.nn).cpu()
    y = lazygrad.utils.checkpoint.checkpoint(layer, noise(lazygrad, "cpu", 2, 2, 2, grad=True), use_reentrant=False)
    layer.eval()
    with pytest.raises(RuntimeError, match="`training`"):
        (y[0] if isinstance(y, tuple) else y).sum().backward()


@pytest.mark.parametrize("is_parametrized", [False, True])
def test_eval_of_spectral_norm_passes_since_it_then_reads_the_vectors_that_it_left(is_parametrized):
    def program(T, device):
        layer = T.nn.Linear(2, 2)
        layer = (T.nn.utils.parametrizations if is_parametrized else T.nn.utils).spectral_norm(layer)
        layer.load_state_dict({k: noise(T, device, *v.shape) for k, v in layer.state_dict().items()}, strict=False)
        y = _checkpoint(T, layer, x := noise(T, device, 2, 2, grad=True))
        layer.eval()
        y.sum().backward()
        return x.grad

    compare(program)


@pytest.mark.parametrize("way", ["state", "tensor"])
def test_a_change_raises_if_it_alters_only_a_loss_that_is_stored_outside(way):
    def program(T, changes):
        x, box, mask, losses = noise(T, "cpu", 2, grad=True), Box(), T.ones(2, device="cpu"), []
        y = _checkpoint(T, lambda h: losses.append((h * box.k + mask).sin()) or h.cos(), x)
        if changes:
            mask.add_(1) if way == "tensor" else _attribute(box)()
        return T.autograd.grad((y + losses[0]).sum(), x)[0]

    assert not torch.equal(program(torch, True), program(torch, False))
    assert_same(program(lazygrad, False), program(torch, False))
    with pytest.raises(RuntimeError, match="a checkpointed function"):
        program(lazygrad, True)


def test_a_backward_pass_in_another_thread_sees_that_threads_state():
    local, x = _filled(threading.local()), noise(lazygrad, "cpu", 2, grad=True)
    y = _checkpoint(lazygrad, lambda h: (h * getattr(local, "k", 3.0)).sin(), x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="`k`"):
        pool.submit(y.sum().backward).result()


def test_a_function_mode_that_has_ended_raises():
    def program(T):
        class Doubling(T.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func(*args) * 2 if func is T.sin else func(*args, **(kwargs or {}))

        x = noise(T, "cpu", 2, grad=True)
        with Doubling():
            ys = _checkpoint(T, lambda h: T.sin(h).cos(), x), T.sin(x).cos()
        return [T.autograd.grad(y.sum(), x)[0] for y in ys]

    assert not torch.equal(*program(torch))
    with pytest.raises(RuntimeError, match="TorchFunctionMode"):
        program(lazygrad)


def a_number_that_is_added_last(T):
    box = Box()
    return lambda x: x.sin() + box.k, _attribute(box)


def a_penalty_that_is_switched_on(T):
    box, penalties = Box(0), []

    def function(x):
        y = x.sin()
        if box.k:
            penalties.append(y.square())
        return y

    return function, _attribute(box)


def other_keys_and_attributes(T):
    batch, box, skips = {"k": 2.0}, Box(), [T.ones(2)]

    def change():
        batch["loss"], box.other = 1, 1
        skips.append(T.zeros(2))

    return lambda x, n=0: (x * batch["k"] * box.k + skips[n]).sin(), change


def equal_copies(T):
    box = Box([2.0])
    return lambda x: (x * sum(box.k)).sin(), lambda: setattr(box, "k", [2.0])


def logs_and_their_switches(T):
    log, run = [], types.SimpleNamespace(step=0, is_recording=True, calls=0)

    def function(x):
        run.calls += 1
        if run.is_recording:
            mean = x.detach().mean()
            log.append((run.step, len(log), mean))
            print(run.step)
        return x.sin()

    return function, lambda: (log.clear(), vars(run).update(step=1, is_recording=False, calls=0))


def a_cache_that_grows_in_a_plain_call(T):
    class Positions(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.table, self.scales = 2, T.arange(2.0), {2: 0.5}

        def forward(self, x):
            if (n := len(x)) > self.length:
                self.length, self.table = n, T.arange(float(n))
            if n not in self.scales:
                self.scales[n] = 1 / n
            return (x * self.scales[n] + self.table[:n]).sin()

    layer = Positions()
    return layer, lambda: layer(T.ones(4))


def hooks_that_observe(T):
    layer, seen, collector = T.nn.Tanh(), {}, contextvars.ContextVar("collector", default=[])  # noqa: B039

    def keep(name, y):
        seen[name] = y.detach()

    def hook(module, args, y):
        if collector.get() is not None:
            keep(len(seen), y)
        return y

    handles = [layer.register_forward_hook(x) for x in (hook, lambda module, args, y: keep("last", y))]

    def change():
        collector.set(None)
        seen.clear()
        for handle in handles:
            handle.remove()
        layer.register_forward_hook(lambda module, args, y: seen.update(later=y))

    return layer, change


def a_layer_that_is_not_called(T):
    layers = T.nn.ModuleList([T.nn.Tanh(), T.nn.Dropout()])
    return lambda x, n=0: layers[n](x), layers[1].eval


def eval_of_layers_that_have_no_modes(T):
    layers = T.nn.Sequential(T.nn.LayerNorm(2, eps=1.0), T.nn.Tanh()).cpu()
    return layers, layers.eval


def a_size_that_a_helper_notes_in_each_call(T):
    class Layer(T.nn.Module):
        def measure(self, x):
            self.k = float(len(x))

        def forward(self, x):
            self.measure(x)
            return (x * self.k).sin()

    layer = _filled(Layer())
    return layer, lambda: layer(T.ones(3))


def an_attribute_with_the_name_of_a_variable(T):
    def function(x):
        loss = x * _k_of(box)
        return loss.sin()

    box = Box()
    return function, lambda: setattr(box, "loss", 1.0)


def _k_of(box):
    return box.k


def a_progress_bar(T):
    bar = pytest.importorskip("tqdm").tqdm(file=io.StringIO(), mininterval=0)

    def function(x):
        bar.set_postfix(layer=1)
        bar.refresh()
        return x.sin()

    return function, bar.update


def a_batch_that_gains_a_key(T):
    class Layer(T.nn.Module):
        def forward(self, x, batch):
            return (x * sum(v for k, v in batch.items() if k != "pred")).sin()

    layer, batch = Layer(), {"scale": T.full((2,), 2.0)}
    return lambda x: layer(x, batch), _item(batch, "pred")


def a_new_hook_that_adds_up(T):
    layer, totals = T.nn.Tanh(), [0]

    def hook(module, args, y):
        total = totals[0]
        total += y.detach().sum()
        totals[0] = total

    return layer, lambda: layer.register_forward_hook(hook)


def a_cache_that_is_filled_again_alike(T):
    box = Box(None)

    def function(x):
        if box.k is None:
            box.k = T.tensor([2.0, 3.0]).sqrt()
        return (x * box.k).sin()

    return function, lambda: setattr(box, "k", None)


def a_log_of_an_inner_checkpoint(T):
    log, box = [], Box()
    return lambda x: _checkpoint(T, lambda h: log.append(box.k) or h.sin(), x.exp()).cos(), _attribute(box)


@pytest.mark.parametrize(
    "build",
    [
        a_number_that_is_added_last,
        a_penalty_that_is_switched_on,
        other_keys_and_attributes,
        equal_copies,
        logs_and_their_switches,
        a_cache_that_grows_in_a_plain_call,
        hooks_that_observe,
        a_layer_that_is_not_called,
        eval_of_layers_that_have_no_modes,
        a_size_that_a_helper_notes_in_each_call,
        an_attribute_with_the_name_of_a_variable,
        a_progress_bar,
        a_batch_that_gains_a_key,
        a_new_hook_that_adds_up,
        a_cache_that_is_filled_again_alike,
        a_log_of_an_inner_checkpoint,
    ],
)
def test_a_harmless_change_passes(build):
    assert_same(gradient(lazygrad, build, changes=True), gradient(torch, build, changes=True))


@pytest.mark.parametrize("way", ["plain", "reentrant", "autocast", "jit"])
def test_a_second_run_leaves_tensors_and_generators_as_they_were(way):
    def program(changes):
        lazygrad.manual_seed(0)
        nn, generator, box, log = lazygrad.nn, lazygrad.Generator().manual_seed(1), Box(), []
        layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).cpu()
        count = lazygrad.zeros(2, device="cpu")

        def function(x):
            log.append(box.k)
            count[0] += 1
            return (layers(x) * lazygrad.rand(2, generator=generator, device="cpu")).sin()

        def step(x):
            with lazygrad.autocast("cpu", enabled=way == "autocast"):
                y = _checkpoint(lazygrad, function, x, reentrant=way == "reentrant")
            lazygrad.rand(2, device="cpu")
            box.k += changes
            y.sum().backward()

        (lazygrad.jit(step) if way == "jit" else step)(noise(lazygrad, "cpu", 4, 2, grad=True))
        draws = [lazygrad.rand(2, generator=x, device="cpu") for x in (None, generator)]
        return len(log), [layers[0].weight.grad, count, *layers.buffers(), *draws]

    (once, want), (twice, got) = program(changes=False), program(changes=True)
    assert (once, twice) == (1, 2)
    for a, b in zip(got, want, strict=True):
        assert lazygrad.allclose(a, b, atol=1e-4)


def test_ordinary_training_runs_the_function_once():
    class Layer(lazygrad.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.table, self.sizes = 0, None, {}

        def forward(self, x):
            self.calls += 1
            self.sizes[len(x)] = self.sizes.get(len(x), 0) + 1
            if self.table is None or len(self.table) < len(x):
                self.table = lazygrad.arange(len(x), device="cpu")
            return (x + self.table[: len(x)]).sin()

    layer, head, log = Layer(), lazygrad.nn.Tanh(), []
    for module in layer, head:
        module.register_forward_hook(lambda module, args, y: log.append(y.detach()))
    for sizes in (2, 3, 2), (3, 4):
        sum(head(_checkpoint(lazygrad, layer, noise(lazygrad, "cpu", n, grad=True))).sum() for n in sizes).backward()
    assert (layer.calls, len(log)) == (5, 10)


def test_what_is_only_written_or_is_replaced_by_its_equal_causes_no_second_run():
    class Layer(lazygrad.nn.Module):
        def forward(self, x):
            self.calls += 1
            self.penalty = x.square().sum()
            return (x * len(self.adapters)).sin()

    layer, x = Layer(), noise(lazygrad, "cpu", 2, grad=True)
    layer.calls, layer.penalty, layer.adapters = 0, None, ["default"]
    loss = _checkpoint(lazygrad, layer, x).sum() + layer.penalty
    layer(x)
    layer.penalty, layer.adapters = None, ["default"]
    loss.backward()
    assert (layer.calls, layer.penalty) == (2, None)


def test_a_setting_that_each_call_hands_to_a_layer_causes_no_second_run():
    class Layer(lazygrad.nn.Module):
        def forward(self, x):
            return (x * self.k).sin()

    def function(x, k):
        layer.k = k
        calls.append(k)
        return layer(x)

    layer, x, calls = _filled(Layer()), noise(lazygrad, "cpu", 2, grad=True), []
    sum(_checkpoint(lazygrad, function, x, k) for k in (3.0, 4.0)).sum().backward()
    assert calls == [3.0, 4.0]


def test_a_checkpoint_runs_again_once_for_all_those_inside_it():
    def inner(x):
        log.append(box.k)
        return x.sin()

    box, log, x = Box(), [], noise(lazygrad, "cpu", 2, grad=True)
    y = _checkpoint(lazygrad, lambda h: _checkpoint(lazygrad, inner, _checkpoint(lazygrad, inner, h)), x)
    box.k = 3.0
    y.sum().backward()
    assert log == [2.0, 2.0, 3.0, 3.0]


def test_an_installed_hook_counts_only_if_it_acts(monkeypatch):
    monkeypatch.setattr(python_state, "is_installed", lambda code: True)
    layer, box, log, x = lazygrad.nn.Identity(), Box(), [], noise(lazygrad, "cpu", 2, grad=True)
    layer.register_forward_hook(lambda module, args, y: log.append(box.k))
    y, box.k = _checkpoint(lazygrad, lambda h: layer(h).sin(), x), 3.0
    y.sum().backward()
    assert log == [2.0]
    layer.register_forward_hook(lambda module, args, y: y * box.k)
    y, box.k = _checkpoint(lazygrad, lambda h: layer(h).sin(), x), 4.0
    with pytest.raises(RuntimeError, match="`k`"):
        y.sum().backward()


def test_a_change_raises_where_no_second_run_is_possible():
    log, box, x = [], Box(), noise(lazygrad, "cpu", 2, 2, grad=True)
    shared = lazygrad.from_numpy(array := np.zeros(1, np.float32))
    mapped = lazygrad.vmap(lambda row: _checkpoint(lazygrad, lambda h: log.append(box.k) or h.sin(), row))(x)
    writing = _checkpoint(lazygrad, lambda h: (log.append(box.k), shared.add_(1), h.sin())[-1], x)
    box.k = 3.0
    for y in mapped, writing:
        with pytest.raises(RuntimeError, match="`k`"):
            y.sum().backward()
    assert array[0] == 1


def test_the_closure_of_the_function_is_freed_by_backward():
    def run(mask):
        return _checkpoint(lazygrad, lambda h: (h + mask).sin(), noise(lazygrad, "cpu", 2, grad=True)), weakref.ref(
            mask
        )

    y, mask = run(lazygrad.ones(2, device="cpu"))
    y.sum().backward()
    assert mask() is None


def test_snapshots_keep_no_activation_and_no_model_alive():
    class Joined(lazygrad.nn.Module):
        def forward(self, parts):
            return lazygrad.cat(parts).sin()

    def function(x):
        hidden.append(weakref.ref((h := x.exp())._storage))
        return layer([h, x])

    layer, hidden, x = Joined(), [], noise(lazygrad, "cpu", 2, grad=True)
    y, model = lazygrad.utils.checkpoint.checkpoint(function, x, use_reentrant=False), weakref.ref(layer)
    assert hidden[0]() is None
    y.sum().backward()
    layer = y = None
    assert model() is None


def test_installed_code_past_the_limit_is_followed_once_it_runs(monkeypatch):
    monkeypatch.setattr(scopes, "MAX_INSTALLED", 0)
    monkeypatch.setattr(scopes, "is_installed", lambda code: True)
    settings = {"is_scaled": False, "factor": 2}

    class Inner:
        def scaled(self, x):
            return x * settings["factor"]

    class Outer:
        def __init__(self):
            self.inner = Inner()

        def choose(self, x):
            return self.inner.scaled(x) if settings["is_scaled"] else x + 1

    outer, x = Outer(), lazygrad.ones(2, requires_grad=True)

    def run():
        return lazygrad.utils.checkpoint.checkpoint(lambda h: outer.choose(h).sin(), x, use_reentrant=False).sum()

    hook = sys.gettrace()
    run().backward()
    settings["is_scaled"] = True
    loss = run()
    settings["factor"] = 3
    with pytest.raises(RuntimeError, match="factor"):
        loss.backward()
    assert sys.gettrace() is hook


def test_what_a_layer_keeps_of_one_step_does_not_hold_the_steps_before():
    class Keeping(lazygrad.nn.Module):
        def forward(self, x):
            self.latest = (x.exp().sin(),)
            return x.tanh(), *self.latest

    layer, x, kept = Keeping(), noise(lazygrad, "cpu", 2, grad=True), []
    for _ in range(4):
        lazygrad.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)[0].sum().backward()
        kept.append(weakref.ref(layer.latest[0]))
    gc.collect()
    assert [reference() is not None for reference in kept] == [False, False, False, True]
