"""Registration, state dicts, hooks and containers."""

import collections
import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from oracle import compare, noise, raised
from weights import seeded

import lazygrad
from lazygrad.engine import recorder


def model_of(T):
    model = T.nn.Module()
    model.first, model.norm, model.last = T.nn.Linear(3, 3), T.nn.BatchNorm1d(3), T.nn.Linear(3, 3, bias=False)
    model.last.weight, model.again = model.first.weight, model.first
    model.gain = T.nn.Parameter(T.ones(2))
    model.register_buffer("scratch", T.zeros(2), persistent=False)
    model.count = T.nn.Buffer(T.arange(2))
    return seeded(T, model)


def test_members_are_listed_in_order_and_once():
    def program(T, device):
        model = model_of(T)
        walks = (
            model.named_parameters(),
            model.named_parameters("x", remove_duplicate=False),
            model.named_buffers(),
            model.named_modules(),
            model.named_children(),
            model.named_parameters(recurse=False),
        )
        return [[name for name, _ in walk] for walk in walks], model.state_dict(), model.get_parameter("norm.bias")

    compare(program)


def test_assignment_and_deletion():
    def program(T, device):
        model = model_of(T)
        mistakes = [
            lambda: setattr(model, "gain", T.ones(2)),
            lambda: setattr(model, "first", 3),
            lambda: setattr(model, "scratch", "text"),
            lambda: model.register_buffer("gain", T.ones(1)),
            lambda: model.add_module("a.b", T.nn.ReLU()),
            lambda: model.get_submodule("first.weight"),
            lambda: model.absent,
            lambda: model(1),
            lambda: model.to(T.int32),
            lambda: setattr(object.__new__(T.nn.Module), "early", T.nn.ReLU()),
        ]
        errors = [raised(x) for x in mistakes]
        model.plain = 1
        model.plain, model.scratch, model.gain = T.nn.Parameter(T.ones(1)), T.ones(5), None
        model.count = T.nn.Identity()
        del model.again
        return errors, model.state_dict(), model.scratch, model.gain, hasattr(model, "again")

    compare(program)


def test_direct_edits_of_the_registries_show_as_attributes():
    model = model_of(lazygrad)
    model._modules["first"] = relu = lazygrad.nn.ReLU()
    del model._parameters["gain"]
    model._buffers.pop("scratch")
    assert model.first is relu and not hasattr(model, "gain") and not hasattr(model, "scratch")
    model._modules = OrderedDict(only=relu)
    assert model.only is relu and not hasattr(model, "norm")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_ties_and_are_independent(duplicate):
    def program(T, device):
        model = model_of(T)
        twin = duplicate(model)
        T.nn.init.zeros_(twin.first.weight)
        twin.norm.bias = T.nn.Parameter(T.ones(3))
        return model.state_dict(), twin.state_dict(), twin.norm.bias, twin.last.weight is twin.first.weight

    compare(program)


def test_a_dropped_model_is_freed_without_the_collector():
    gc.disable()
    try:
        weight = weakref.ref(model_of(lazygrad).first.weight)
        assert weight() is None
    finally:
        gc.enable()


def test_loading_reports_and_adopts():
    def program(T, device):
        model = model_of(T)
        state = {name: x + 1 for name, x in model.state_dict().items()}
        odd = {k: x for k, x in state.items() if k != "gain"} | {"first.extra": T.ones(1), "other.x": T.ones(1)}
        report = model.load_state_dict(odd, strict=False)
        errors = [raised(lambda x=x: model.load_state_dict(x)) for x in (odd, state | {"gain": T.ones(3)}, [])]
        model.load_state_dict(state | {"gain": T.ones(2).double()}, assign=True)
        return report.missing_keys, sorted(report.unexpected_keys), errors, model.state_dict(), model.gain.requires_grad

    compare(program)


def test_conversion_keeps_parameters_and_integers(device):
    def program(T, device):
        model = model_of(T)
        weight = model.first.weight
        weight.sum().backward()
        model.to(device, T.bfloat16)
        assert weight is model.last.weight and weight.device.type == model.count.device.type == device
        return weight, weight.grad, model.count, model.norm.running_var, weight.is_leaf

    compare(program, device)


def test_forward_hooks():
    def program(T, device):
        layer, x, calls = seeded(T, T.nn.Linear(3, 2)), noise(T, device, 4, 3), []
        layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: ((args[0] + 1,), kwargs), prepend=True, with_kwargs=True
        )
        with layer.register_forward_hook(lambda _, args, output: -output):
            hooked = layer(x)
        layer.register_forward_hook(lambda _, args, output: calls.append(output is None), always_call=True)
        return hooked, layer(x), raised(lambda: layer(x.t())), calls

    compare(program)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_backward_hooks():
    def program(T, device):
        model, seen = seeded(T, T.nn.Sequential(T.nn.Linear(3, 4), T.nn.Tanh(), T.nn.Linear(4, 2))), []
        for layer in model:
            layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append((inputs, outputs)))
        model[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,))
        model[2].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] + 1,))
        model(noise(T, device, 5, 3)).square().sum().backward()
        return seen, [p.grad for p in model.parameters()]

    compare(program)


def test_containers():
    def program(T, device):
        nn = T.nn
        chain = nn.Sequential(OrderedDict(a=nn.Linear(1, 2), b=nn.ReLU(), c=nn.Linear(2, 3)))
        listed = nn.ModuleList(chain)
        listed.insert(1, nn.Linear(4, 4))
        del listed[0]
        listed += [nn.PReLU()]
        listed[-2] = nn.Linear(5, 5)
        keyed = nn.ModuleDict({"z": chain[1:], "y": listed, "x": chain + nn.Sequential(nn.PReLU())})
        keyed["p"] = nn.ParameterList([T.ones(2), nn.Parameter(T.ones(3))])
        keyed["q"] = nn.ParameterDict({"b": nn.Parameter(T.ones(1)), "a": T.ones(4)})
        shapes = {name: tuple(x.shape) for name, x in keyed.state_dict().items()}
        return shapes, list(keyed), len(listed[:2]), raised(lambda: chain[3]), repr(chain[0])

    compare(program)


def test_depth_is_counted_and_survives_errors():
    class Probe(lazygrad.nn.Module):
        def forward(self, divisor):
            return recorder.thread.tape.module_depth // divisor

    model = lazygrad.nn.Sequential(Probe())
    with pytest.raises(ZeroDivisionError):
        model(0)
    assert (model(1), recorder.thread.tape.module_depth) == (2, 0)


def test_forward_hooks_that_the_call_itself_adds_and_removes():
    def program(T, device):
        layer = T.nn.Identity()
        doubling = layer.register_forward_hook(lambda module, args, output: 2 * output)

        def swap(module, args):
            doubling.remove()
            module.register_forward_hook(lambda module, args, output: output + 1)

        layer.register_forward_pre_hook(swap)
        return layer(10), layer(10)

    compare(program)


def test_a_functional_call_hands_back_a_buffer_that_it_assigns():
    def program(T, device):
        class Counter(T.nn.Module):
            def forward(self):
                self.count = self.count + 1

        counter, given = Counter(), {"count": T.ones(())}
        counter.register_buffer("count", T.zeros(()))
        T.func.functional_call(counter, given, ())
        return given, counter.count

    compare(program)


def test_a_sequential_repeats_in_place_and_a_parameter_dict_sorts_unordered_keys():
    def program(T, device):
        layers = held = T.nn.Sequential(T.nn.ReLU(), T.nn.Tanh())
        layers *= 2
        table = T.nn.ParameterDict(collections.defaultdict(None, b=T.ones(1), a=T.ones(1)))
        return [type(layer).__name__ for layer in held], list(table)

    compare(program)


def test_a_deep_copy_of_a_parameter_lacks_its_attributes():
    def program(T, device):
        w = T.nn.Parameter(T.ones(2))
        w.skips_decay = True
        first, second = copy.deepcopy([w, w])
        first.data.add_(1)
        return w, second, hasattr(first, "skips_decay"), type(first).__name__, first.requires_grad

    compare(program)


def test_a_layer_that_is_frozen_after_the_forward_pass_gets_no_gradient():
    def program(T, device):
        layer, x = T.nn.Linear(2, 1), T.ones(2, requires_grad=True)
        T.nn.init.ones_(layer.weight)
        loss = layer(x).sum()
        layer.requires_grad_(False)
        loss.backward()
        return layer.weight.grad, layer.bias.grad, x.grad

    compare(program)


def test_a_parameter_that_is_an_attribute_of_a_container_is_no_item():
    def program(T, device):
        listed, keyed = T.nn.ParameterList([T.ones(1)]), T.nn.ParameterDict({"a": T.ones(1)})
        for container in listed, keyed:
            container.scale = T.nn.Parameter(T.zeros(2))
        listed.append(T.ones(3))
        keyed["b"] = T.ones(3)
        seen = list(listed), listed[-1], list(keyed), "scale" in keyed, len(copy.deepcopy(keyed))
        keyed.clear()
        return seen, dict(listed.state_dict()), dict(keyed.state_dict())

    compare(program)


def test_a_move_to_or_from_the_meta_device_makes_new_parameters():
    def program(T, device):
        model = seeded(T, T.nn.Sequential(T.nn.Linear(2, 2), T.nn.Linear(2, 2)))
        model[1].weight = kept = model[0].weight
        model[0].bias.grad = T.ones(2)
        model.to("meta")
        seen = [kept, model[0].bias.grad.is_meta, [name for name, _ in model.named_parameters()]]
        model[1].weight = on_meta = model[0].weight.requires_grad_(False)
        model.to_empty(device="cpu")
        return seen, on_meta.is_meta, model[1].weight is model[0].weight, model[0].weight.requires_grad

    compare(program)


def test_pythons_integer_types_are_no_dtypes_for_a_module():
    compare(lambda T, device: [raised(lambda: T.nn.Linear(2, 2).to(kind)) for kind in (int, bool)])  # noqa: B023


@pytest.mark.filterwarnings("ignore:.*always_call")
def test_a_hook_that_is_always_called_does_not_hide_the_error_of_the_call():
    def program(T, device):
        layer, seen = T.nn.Linear(2, 2), []
        layer.register_forward_hook(lambda module, args, output: output.shape, always_call=True)
        layer.register_forward_hook(lambda module, args, output: seen.append(output), always_call=True)
        return raised(lambda: layer(T.ones(3))), seen

    compare(program)


def test_an_insertion_keeps_the_names_before_it():
    def program(T, device):
        model, listed = T.nn.Sequential(OrderedDict(first=T.nn.Linear(2, 2))), T.nn.ModuleList([T.nn.ReLU()])
        table = model._modules
        model.insert(1, T.nn.PReLU()).insert(-1, T.nn.LayerNorm(2))
        listed.insert(0, None)
        merged = {"z": T.ones(1)} | T.nn.ParameterDict({"a": T.ones(1)})
        return list(model.state_dict()), table is model._modules, [x is None for x in listed], list(merged)

    compare(program)


def test_functional_call_assigns_to_a_parametrized_weight():
    def program(T, device):
        layer = T.nn.utils.parametrizations.weight_norm(seeded(T, T.nn.Linear(2, 2)))
        return T.func.functional_call(layer, {"weight": noise(T, device, 2, 2)}, T.ones(2)), layer.weight

    compare(program)


class Tagging:
    def __init__(self, data, requires_grad=True):
        self.tag = "new"


class TaggedParameter(lazygrad.nn.Parameter, Tagging):
    pass


class TaggedByPyTorch(torch.nn.Parameter, Tagging):
    pass


def test_copies_of_a_parameters_subclass():
    def program(T, device):
        x = (TaggedParameter if T is lazygrad else TaggedByPyTorch)(T.ones(2))
        x.tag, x.more = "changed", 1
        return [
            (y.tolist(), type(y) is type(x), dict(vars(y))) for y in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)))
        ]

    compare(program)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_layers_keep_their_settings_as_pytorchs_do():
    def program(T, device):
        recurrent = seeded(T, T.nn.LSTM(1, 2, bias=False, bidirectional=True, proj_size=1))
        return (
            repr([T.nn.Upsample(scale_factor=x).scale_factor for x in (2, (2, 3), None)]),
            recurrent.all_weights,
            list(vars(T.nn.utils.weight_norm(T.nn.Linear(1, 1))).keys() - vars(T.nn.Linear(1, 1))),
        )

    compare(program)
