"""`jit.script`, `trace` and `freeze`."""

# ruff: noqa: UP006, UP035
import copy
from typing import List

import numpy as np
import torch
from cases import case, counting, error_of, filled
from torch import jit, nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(1.0))
        self.scale, self.seen = 2.0, [0]
        self.register_buffer("shift", torch.ones(1), persistent=False)
        filled(self)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.scale + self.shift


x = counting(3, 2)


def each_kind(function):
    case(function, jit.script)
    case(function, lambda module: jit.trace(module, x))


@each_kind
def flags_are_its_own(convert):
    net = Net().eval()
    other = convert(net)
    net.train()
    before = other.training, other(x), net(x)
    net.eval()
    return before, other.train().training, net.training, other(x), net(x)


@each_kind
def tensors_are_shared(convert):
    net = Net().eval()
    other = convert(net)
    optimizer = torch.optim.SGD(other.parameters(), 0.1)
    other(x).square().sum().backward()
    optimizer.step()
    net.shift.add_(1)
    return other(x), net(x), list(other.state_dict()), [a is b for a, b in zip(net.parameters(), other.parameters())]  # noqa: B905


@each_kind
def attributes_are_not(convert):
    net = Net().eval()
    other = convert(net)
    net.scale, net.layers[0] = 5.0, nn.Identity()
    net.register_forward_hook(lambda module, args, output: output * 0)
    return other(x), isinstance(other, Net), isinstance(other, jit.ScriptModule), other.original_name


@each_kind
def copies_and_conversions(convert):
    other = convert(Net().eval())
    twin = copy.deepcopy(other)
    twin.load_state_dict({name: value * 2 for name, value in twin.state_dict().items()})
    return other(x), twin(x), str(twin.double()(x.double()).dtype), jit.script(other) is other


@each_kind
def statistics_in_training(convert):
    net = Net()
    convert(net)(x)
    return net.layers[1].num_batches_tracked, net.layers[1].running_mean


@each_kind
def frozen(convert):
    net = Net().eval()
    other = jit.freeze(convert(net))
    net.train().layers[0].bias.data.add_(1)
    other.train()
    refused = error_of(jit.freeze, net.eval()), error_of(jit.freeze, convert(Net()))
    return other(x), other(x).requires_grad, list(other.state_dict()), net.layers[0].weight.requires_grad, refused


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, [1]

    def forward(self, x, rare: bool = False):
        self.calls += 1
        self.seen.append(2)
        return self.never(x) if rare else x, jit.is_scripting(), self.python()

    @jit.export
    def halve(self, n: float) -> float:
        return n / 2 if jit.is_scripting() else n

    @jit.ignore
    def python(self) -> bool:
        return jit.is_scripting()

    @jit.unused
    def never(self, x):
        return x


@case
def scripted_code_knows_it():
    module = Marked()
    other = jit.script(module)
    results = other(x), other.halve(3), error_of(other, x, True), other.calls
    return results, module.calls, module.seen, module(x, True)


@case
def scripted_functions_get_copies():
    @jit.script
    def grow(items: List[int], factor: float):
        items.append(1)
        return items, factor

    items = [0]
    return repr(grow(items, 2)), items, isinstance(grow, jit.ScriptFunction)


@jit.script
def sign_of_sum(x):
    return x + 1 if bool(x.sum() > 0) else x - 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone() if x.sum() > 0 else -x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def without_gradient(x):
    with torch.no_grad():
        return x * 2


def written(x):
    y = torch.zeros(x.size(0), 2)
    y[:, 0] = x[:, 1]
    y += 1
    return y


numbers, array = {"factor": 2.0}, np.ones(2, np.float32)
shared = torch.from_numpy(array)
TRACED = {
    "branch": lambda x: x * 2 if x.sum() > 0 else x * 3,
    "item": lambda x: x * x[0, 0].item(),
    "number": lambda x: x * numbers["factor"],
    "arrays": lambda x: x * shared + torch.from_numpy(array) + torch.tensor(x.detach().numpy()).sum(),
    "loop": lambda x: sum(x[n] for n in range(x.size(0))),
    "len": lambda x: x * len(x) + int(x.shape[0]),
    "sizes": lambda x: x.view(x.size(0) * 2, -1)[: x.shape[0] // 2] * (1.0 / x.numel()) + x.size(0) ** 0.5,
    "made": lambda x: torch.ones(x.shape) + torch.arange(x.size(0)).view(-1, 1) + x.new_zeros(x.shape[:-1] + (1,)),  # noqa: RUF005
    "listed": lambda x: torch.tensor([x.size(0)]) * x + torch.tensor(x.size(0)),
    "returned": lambda x: (x.max(0)[1], [x.size(0), x.size(0) > 2]),
    "masked": lambda x: x[x < 0],
    "scripted": sign_of_sum,
    "function": Doubled.apply,
    "no_grad": without_gradient,
    "written": written,
    "probe": lambda x: x + 1 if jit.is_tracing() else x,
}


def trace_freezes(name):
    numbers["factor"] = 2.0
    traced = jit.trace(lambda x: TRACED[name](x), torch.ones(2, 2), check_trace=False)
    numbers["factor"] = 7.0
    given = (-counting(4, 2).abs() - 1).requires_grad_()
    result = traced(given)
    return name, result, getattr(result, "requires_grad", False) and torch.autograd.grad(result.sum(), given)


for name in TRACED:
    case(trace_freezes, name)


@case
def inputs_of_a_trace():
    a, b = torch.ones(1), torch.full((1,), 5.0)
    twice = jit.trace(lambda x, y: x - y, (a, a))
    named = jit.trace(lambda x, y: x - y, example_kwarg_inputs={"y": a, "x": b})
    nested = jit.trace(lambda d: {"sum": d["a"] + 2 * d["b"]}, {"a": a, "b": b}, strict=False)
    refused = error_of(twice, a), error_of(jit.trace, lambda x, n: x * n, (a, 2)), error_of(jit.trace, lambda x: 1, a)
    return twice(b, a), twice(y=b, x=a), named(x=a, y=b), nested({"a": b, "b": a}), refused


@case
def trace_that_differs_from_run_to_run():
    runs = []

    def function(x):
        runs.append(1)
        return x.sin() if len(runs) > 1 else x.cos()

    return error_of(jit.trace, function, x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, 2, dropout=1.0)
        self.attention = nn.TransformerEncoderLayer(2, 1, 4)

    def forward(self, x):
        return self.lstm(x)[0] + self.attention(x)

    def last(self, x):
        return self.lstm(x)[1][0]


@case
def layers_take_other_lengths():
    module = filled(Recurrent()).eval()
    traced = jit.trace_module(module, {"forward": counting(2, 1, 2), "last": counting(2, 1, 2)}, check_trace=False)
    module.train()
    return traced(counting(3, 2, 2)), traced.last(counting(3, 2, 2))


def typed(x, gain: float | None, on: bool, count: int, more: List[float]):
    return x * (1.0 if gain is None else gain), x * on, x * count, x * more[0]


@case
def numbers_become_the_annotated_types():
    results = jit.script(typed)(torch.tensor([1]), 2, 2, torch.tensor(3), [4])
    return [(str(y.dtype), y) for y in results]


def rounded(x, gain: float):
    return x * round(gain), x.shape, [x.size()]


def pieces(x) -> tuple[List[torch.Tensor], float]:
    return x.split(1), x.sum().item()


@case
def results_have_the_types_of_scripted_code():
    x = torch.tensor([1, 2])
    product, shape, shapes = jit.script(rounded)(x, 2.5)
    return str(product.dtype), product, [type(y).__name__ for y in (shape, shapes[0], *jit.script(pieces)(x))]


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.gain = [1.0], 1.5

    def forward(self):
        self.seen.append(round(self.gain))
        return self.seen


@case
def only_scripted_code_changes_a_list_in_place():
    module, given = jit.script(Listing()), [7.0]
    module.seen.append(3.0)
    module().append(4.0)
    before, module.seen, module.gain = module.seen, given, 3
    given.append(8.0)
    return repr((before, module(), given, module.gain))
