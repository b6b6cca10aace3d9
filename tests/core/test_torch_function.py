"""Subclasses of `Tensor`, other types with `__torch_function__`, and modes, against PyTorch."""

import copy
import gc
import inspect
import operator
import pickle
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import lazygrad


@pytest.fixture(autouse=True, scope="module")
def forget_classes():
    """So that other tests run the code that programs without a subclass do."""
    reducers = ForkingPickler._extra_reducers  # which keeps every subclass alive
    before = set(reducers)
    yield
    for kind in reducers.keys() - before:
        if issubclass(kind, lazygrad.Tensor) and kind.__module__ == __name__:
            del reducers[kind]
    gc.collect()


def plain(T, x):
    """A result as Python's data, with the name of each tensor's class."""
    if isinstance(x, T.Tensor):
        with T._C.DisableTorchFunction():
            return type(x).__name__, np.round(np.array(x.tolist(), float), 4).tolist(), x.requires_grad
    return [plain(T, item) for item in x] if isinstance(x, list | tuple) else x


def agree(program):
    assert plain(lazygrad, program(lazygrad)) == plain(torch, program(torch))


def result_or_refusal(call, names):
    try:
        return eval(call, names)
    except TypeError:
        return TypeError


def logging_class(T, log):
    class Logged(T.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            log.append((func, len(args), sorted(kwargs or ())))
            return super().__torch_function__(func, types, args, kwargs)

    return Logged


def names_of(T, x):
    p = T.arange(4.0).view(2, 2) + 1
    return {"T": T, "F": T.nn.functional, "nn": T.nn, "np": np, "copy": copy, "x": x, "p": p}


# An expression in a subclass's `x` and a plain `p`, and the function that the handler gets first.
CALLS = {
    "x + p": "T.Tensor.add",
    "p + x": "T.Tensor.add",
    "2 * x": "T.Tensor.mul",
    "2 - x": "T.Tensor.__rsub__",
    "p / x": "T.Tensor.div",
    "p @ x": "T.Tensor.matmul",
    "x ** 2": "T.Tensor.__pow__",
    "x == p": "T.Tensor.__eq__",
    "x < 2": "T.Tensor.lt",
    "-x": "T.Tensor.neg",
    "x.__iadd__(1)": "T.Tensor.add_",
    "x[0]": "T.Tensor.__getitem__",
    "p.__setitem__(..., x)": "T.Tensor.__setitem__",
    "p.add(x, alpha=2)": "T.Tensor.add",
    "p.add_(x)": "T.Tensor.add_",
    "T.Tensor.sum(x)": "T.Tensor.sum",
    "x.max(0)": "T.Tensor.max",
    "x.split(1)": "T.Tensor.split",
    "x.new_ones(2)": "T.Tensor.new_ones",
    "x.to(T.float64)": "T.Tensor.to",
    "x.tolist()": "T.Tensor.tolist",
    "len(x)": "T.Tensor.__len__",
    "x.shape": "T.Tensor.shape.__get__",
    "x.T": "T.Tensor.T.__get__",
    "x.data": "T.Tensor.data.__get__",
    "setattr(x, 'requires_grad', True)": "T.Tensor.requires_grad.__set__",
    "T.add(p, x)": "T.add",
    "T.add(p, other=x)": "T.add",
    "T.add(p, p, out=x)": "T.add",
    "T.abs(x)": "T.abs",
    "T.absolute(x)": "T.absolute",
    "T.relu(x)": "T.relu",
    "T.cat([p, x])": "T.cat",
    "T.stack(tensors=(p, x), dim=1)": "T.stack",
    "T.einsum('ij,jk', p, x)": "T.einsum",
    "T.zeros_like(x)": "T.zeros_like",
    "T.linalg.vector_norm(x)": "T.linalg.vector_norm",
    "T.special.expit(x)": "T.special.expit",
    "F.relu(x)": "F.relu",
    "F.softmax(x, 1)": "F.softmax",
    "F.sigmoid(x)": "T.Tensor.sigmoid",
    "F.layer_norm(p, [2], x[0])": "T.Tensor.__getitem__",
    "F.dropout(x, 0.5, False)": "F.dropout",
    "F.linear(p, x)": "F.linear",
    "F.conv1d(x, T.ones(1, 2, 1))": "T.conv1d",
    "nn.functional.mse_loss(p, x)": "F.mse_loss",
    "nn.ReLU()(x)": "F.relu",
    "nn.LayerNorm(2)(x)": "F.layer_norm",
    "nn.init.constant_(x, 3)": "nn.init.constant_",
    "x.as_subclass(T.Tensor)": None,
    "T.as_tensor(x)": None,
    "T.as_tensor(x, dtype=T.float64)": None,
    "T.tensor(x)": None,
    "type(x)([1, 2])": None,
    "T.Tensor._make_subclass(type(x), p, True)": None,
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("call", CALLS)
def test_handler_gets_the_public_function(call):
    def program(T):
        log = []
        names = names_of(T, (T.arange(4.0).view(2, 2) - 1.5).as_subclass(logging_class(T, log)))
        result = eval(call, names)
        assert (log[0][0] if log else None) == eval(CALLS[call] or "None", names)
        return result, log[0][1:] if log else None

    agree(program)


@pytest.mark.parametrize(
    "call",
    [
        "x + np.ones(2, np.float32)",
        "x + 'text'",
        "x == None",
        "list(x)",
        "x.sort().values",
        "p[:, (x[0] > 0).long()]",
        "copy.copy(x)",
        "nn.Parameter(x) * 2",
        "nn.Buffer(x), nn.Buffer(p)",
        "isinstance(nn.Parameter(x), nn.Parameter), isinstance(x, nn.Parameter)",
        "nn.Parameter(p) * 2, nn.Parameter(p) * x",
        "T.utils.data.default_collate([x, x])",
        "T.distributions.Normal(x, 1).log_prob(p)",
        "T.distributions.Categorical(logits=x).entropy()",
        "type(nn.LSTM(2, 2)(x)[0]).__name__, type(nn.GRUCell(2, 2)(x)).__name__",
        "type(nn.TransformerEncoderLayer(2, 1, 2)(x)).__name__",
        "type(nn.BatchNorm1d(2)(x)).__name__",
        "T.overrides.has_torch_function([p, x]), T.overrides.has_torch_function([p, nn.Parameter(p), [x]])",
        "T.overrides.is_tensor_like(x), T.overrides.is_tensor_like(1)",
        "[T.overrides.is_tensor_method_or_property(f) for f in (T.add, T.Tensor.add, T.Tensor.shape.__get__)]",
        "[T.overrides.resolve_name(f).partition('.')[2] for f in (T.add, F.relu, T.Tensor.shape.__get__)]",
        "repr(x)",
    ],
)
def test_subclass_without_a_handler_of_its_own(call):
    def program(T):
        class Marked(T.Tensor):
            pass

        return result_or_refusal(call, names_of(T, (T.arange(4.0).view(2, 2) - 1.5).as_subclass(Marked)))

    agree(program)


def test_handler_changes_a_layer_that_trains(device):
    def program(T):
        linear = T.nn.functional.linear  # a reference from before the class exists

        class Halved(T.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                result = super().__torch_function__(func, types, args, kwargs)
                return result.as_subclass(T.Tensor) / 2 if func is linear else result

        place = device if T is lazygrad else "cpu"
        layer, x = T.nn.Linear(2, 1, bias=False), T.ones(3, 2, device=place)
        layer.weight = T.nn.Parameter(T.ones(1, 2, device=place).as_subclass(Halved))
        optimizer = T.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            layer(x).sum().backward()
            optimizer.step()
        return layer(x), linear(x, layer.weight), layer.weight, layer.weight.grad, layer.state_dict()["weight"]

    agree(program)


@pytest.mark.parametrize("call", ["a + b", "b + a", "T.add(a, b)", "T.cat([a, b])", "a + c", "T.add(b, c)"])
def test_order_among_subclasses(call):
    def program(T):
        base = type("Base", (T.Tensor,), {})
        kinds = {"a": base, "b": type("Derived", (base,), {}), "c": type("Other", (T.Tensor,), {})}
        return result_or_refusal(call, {"T": T} | {name: T.ones(1).as_subclass(kind) for name, kind in kinds.items()})

    agree(program)


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_layer_is_one_call(batch_first):
    def program(T):
        layer, log = T.nn.MultiheadAttention(2, 1, batch_first=batch_first), []
        for n, weight in enumerate(layer.parameters()):
            weight.data = (T.arange(float(weight.numel())) + n).sin().view_as(weight)
        x = T.arange(12.0).view(2, 3, 2).cos().as_subclass(logging_class(T, log))
        return layer(x, x, x), [func.__name__ for func, *_ in log if func.__name__ not in ("dim", "__get__")]

    agree(program)


def test_handler_sees_a_state_dict_being_loaded():
    def program(T):
        class Rounded(T.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                args = (args[0], args[1].round()) if func is T.Tensor.copy_ else args
                return super().__torch_function__(func, types, args, kwargs)

        layer = T.nn.Linear(1, 1, bias=False)
        layer.weight = T.nn.Parameter(T.ones(1, 1).as_subclass(Rounded))
        layer.load_state_dict({"weight": T.full((1, 1), 2.3)})
        return layer.weight

    agree(program)


def test_subclass_of_parameter():
    def program(T):
        class Quiet(T.nn.Parameter):
            pass

        class Negated(T.nn.Parameter):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                result = super().__torch_function__(func, types, args, kwargs or {})
                return -result if func is T.Tensor.mul else result

        return [(x, x * 2, x + 1, copy.deepcopy(x)) for x in (Quiet(T.ones(1)), Negated(T.ones(1)))]

    agree(program)


@pytest.mark.parametrize(
    ("call", "func"),
    [
        ("T.mean(duck)", "T.mean"),
        ("T.zeros_like(duck)", "T.zeros_like"),
        ("T.add(p, duck, alpha=2)", "T.add"),
        ("T.add(input=p, other=duck)", "T.add"),
        ("T.cat([p, duck])", "T.cat"),
        ("F.dropout(duck, training=False)", "F.dropout"),
        ("nn.Linear(2, 2)(duck)", "F.linear"),
        ("p * duck", "T.Tensor.mul"),
        ("duck - p", "T.Tensor.__rsub__"),
        ("p @ duck", "T.Tensor.matmul"),
        ("p.add(duck)", "T.Tensor.add"),
        ("p.matmul(other=duck)", "T.Tensor.matmul"),
        ("p.clone().mul_(duck)", "T.Tensor.mul_"),
        ("p.masked_fill(duck, 0)", "T.Tensor.masked_fill"),
    ],
)
@pytest.mark.parametrize("T", [lazygrad, torch])
def test_type_that_is_no_tensor(T, call, func):
    class Duck:
        def __getattr__(self, name):
            return getattr(names["p"], name)

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func, Duck in types

    names = names_of(T, None) | {"duck": Duck()}
    assert eval(call, names) == (eval(func, names), True)


def test_images_that_keep_their_class_only_when_copied():
    """The design of torchvision's `tv_tensors`."""

    def program(T):
        keeping = {T.Tensor.clone, T.Tensor.to, T.Tensor.detach, T.Tensor.requires_grad_}

        class Image(T.Tensor):
            def __new__(cls, data):
                return T.as_tensor(data).as_subclass(cls)

            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                with T._C.DisableTorchFunctionSubclass():
                    result = func(*args, **kwargs or {})
                if func in keeping and isinstance(args[0], cls):
                    return result.as_subclass(cls)
                return result.as_subclass(T.Tensor) if isinstance(result, cls) else result

            @property
            def shape(self):
                with T._C.DisableTorchFunctionSubclass():
                    return super().shape

        x = Image([[1.0, 2.0]])
        return x + 1, x.clone(), T.clone(x), x.to(T.float64), x.double(), x.mul_(2), x, x.shape, T.ones(1).to(x)

    agree(program)


def test_modes_nest_and_belong_to_a_thread():
    def program(T):
        log = []

        class Scaling(T.overrides.TorchFunctionMode):
            def __init__(self, factor):
                super().__init__()
                self.factor = factor

            def __torch_function__(self, func, types, args=(), kwargs=None):
                log.append((self.factor, func.__name__))
                result = func(*args, **kwargs or {})
                return result * self.factor if func is T.ones else result

        layer, results = T.nn.Linear(2, 2), []
        with Scaling(2), Scaling(3):
            results.append(x := T.ones(2))
            layer(x).sum().backward()
            T.tensor([x.size(0)]), T.from_numpy(np.ones(1))
            other = threading.Thread(target=lambda: results.append(T.ones(1)))
            other.start()
            other.join()
            with T._C.DisableTorchFunction():
                results.append(T.ones(1))
            with T._C.DisableTorchFunctionSubclass():
                results.append(T.ones(1))
        return results, T.ones(1), log

    agree(program)


def test_own_function_joins_the_protocol():
    def program(T):
        @T.overrides.wrap_torch_function(lambda x, power: (x,))
        def raised(x, power):
            return x**power

        log = []
        x = T.full((1,), 2.0).as_subclass(logging_class(T, log))
        return raised(x, power=3), raised(T.ones(1), 2), [(func is raised, *rest) for func, *rest in log]

    agree(program)


def test_torch_dispatch_is_refused():
    class Low(lazygrad.Tensor):
        __torch_function__ = lazygrad._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError

    x = lazygrad.ones(1).as_subclass(Low)
    for call in (lambda: x + 1, lambda: lazygrad.cat([x]), lambda: lazygrad.ones(1).mul(x)):
        with pytest.raises(NotImplementedError, match="Low defines __torch_dispatch__"):
            call()


@pytest.mark.parametrize("path", ["", "nn.functional", "fft", "linalg", "special", "Tensor"])
def test_all_that_pytorch_lets_a_handler_take_is_offered(path):
    ours, theirs = (operator.attrgetter(path)(T) if path else T for T in (lazygrad, torch))
    overridable = {id(x) for x in torch.overrides.get_testing_overrides()}
    names = [name for name in dir(ours) if id(getattr(theirs, name, None)) in overridable]
    assert names and [name for name in names if not lazygrad.overrides.resolve_name(getattr(ours, name))] == []


def test_public_functions_pickle_as_themselves():
    functions = [lazygrad.tanh, lazygrad.Tensor.tanh, lazygrad.nn.functional.relu, lazygrad.linalg.inv]
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_calls_take_no_detour_while_no_subclass_or_mode_exists():
    program = """
import sys, lazygrad
def calls():
    seen, x = [], lazygrad.ones(2)
    sys.setprofile(lambda frame, event, _: seen.append(frame.f_code.co_filename))
    (x + x).view(x.shape).exp() * lazygrad.nn.Parameter(x)
    sys.setprofile(None)
    return sum("overriding" in file for file in seen if not file.endswith("protocol.py"))
counts = [calls()]
with lazygrad.overrides.BaseTorchFunctionMode():
    counts.append(calls())
counts.append(calls())
class Quiet(lazygrad.nn.Parameter): pass
counts.append(calls())
class Marked(lazygrad.Tensor): pass
print([bool(n) for n in (*counts, calls())])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == "[False, True, False, False, True]"


def bounded(T):
    """A class whose values stay within a half after each step of an optimizer."""

    class Bounded(T.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            is_update = func in (T.Tensor.add_, T.Tensor.addcdiv_) and args[0].requires_grad
            return result.clamp_(-0.5, 0.5) if is_update else result

    return T.nn.Parameter(T.tensor([0.4, -0.1], device="cpu").as_subclass(Bounded))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_a_handler_sees_an_optimizers_update(name, settings):
    def program(T):
        params = [bounded(T), T.nn.Parameter(T.ones(2, device="cpu"))]
        optimizer = getattr(T.optim, name)(params, lr=0.1, maximize=True, **settings)
        for _ in range(3):
            optimizer.zero_grad()
            (params[0] * params[0] + params[1]).sum().backward()
            optimizer.step()
        return params

    agree(program)


def test_an_optimizer_that_would_bypass_a_handler_raises():
    w = bounded(lazygrad)
    w.sum().backward()
    with pytest.raises(NotImplementedError, match="RMSprop would update a Bounded"):
        lazygrad.optim.RMSprop([w]).step()


def test_only_the_program_reaches_a_subclass_s_overrides():
    def program(T):
        class Mixin:
            def view(self, *shape):
                return super().view(*shape) * 2

        class Packed(Mixin, T.Tensor):
            @property
            def shape(self):
                return (7, *super().shape)

            def __getitem__(self, index):
                return super().__getitem__(index) + 1

        x = T.arange(6.0, device="cpu").reshape(2, 3).as_subclass(Packed)
        inside = x.flatten(), x.view_as(x), x.unflatten(1, (1, 3)), x.t() @ x, T.zeros_like(x), x.unbind(), x.size()
        return inside, x.shape, x.view(6), x[0], Packed.view(x, 6), x.double().sum(-1), T.cat([x, x]), x.expand_as(x)

    agree(program)


def test_functions_keep_their_parameters_while_a_handler_exists():
    functions = (
        lazygrad.celu_,
        lazygrad.add,
        lazygrad.nn.functional.relu_,
        lazygrad.Tensor.softmax,
        lazygrad.gru_cell,
    )
    with lazygrad.overrides.BaseTorchFunctionMode():
        names = [list(inspect.signature(function).parameters)[1:2] for function in functions]
    assert names == [["alpha"], ["other"], ["inplace"], ["dim"], ["hx"]]


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"])
def test_a_recurrent_layer_reports_its_operation(name):
    def program(T):
        calls, operation = [], getattr(T, name.lower().replace("rnn", "rnn_tanh").replace("cell", "_cell"))

        class Noting(T.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                calls.extend([args] * (func is operation))
                return func(*args, **(kwargs or {}))

        layer, x = getattr(T.nn, name)(2, 3), T.arange(8.0).reshape(2, 2, 2) / 8
        for place, weight in enumerate(layer.parameters()):
            T.nn.init.constant_(weight, place / 8)
        inputs = [x[0], x[0, 0]] if "Cell" in name else [x, x[0], T.nn.utils.rnn.pack_sequence([x[0, :1], x[1]], False)]
        with Noting():
            results = [layer(given) for given in inputs]
        return len(calls), calls, results

    agree(program)
