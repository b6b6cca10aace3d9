"""What libraries count on when they subclass modules and parameters, or reach into them."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from oracle import compare, noise, raised
from weights import seeded

import lazygrad
from lazygrad.tensors.attributes import RESERVED

CLASSES = ["Module", "Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"]
# They are too particular for a subclass to choose.
SHARED_WITH_OTHER_LAYERS = {"_shown", "_is_guarded_whole", "_is_scratch", "_shown_to", "_guarded_tables"}


def private_names(x):
    return {name for name in dir(x) if name.startswith("_") and not name.startswith(("__", "_lazygrad_"))}


@pytest.mark.parametrize("name", CLASSES)
def test_a_module_takes_no_private_name_that_pytorch_leaves_free(name):
    ours, theirs = getattr(lazygrad.nn, name)(), getattr(torch.nn, name)()
    assert private_names(ours) - SHARED_WITH_OTHER_LAYERS <= private_names(theirs)
    assert list(vars(theirs)) == list(vars(ours))


@pytest.mark.parametrize("name", CLASSES[1:])
def test_a_container_calls_the_overrides_that_pytorch_calls(name):
    def program(T, device):
        calls, base = [], getattr(T.nn, name)

        def noting(method):
            def noted(self, *args, **kwargs):
                calls.append(method)
                return getattr(base, method)(self, *args, **kwargs)

            return noted

        methods = ["add_module", "register_parameter", "append", "extend", "update", "__setitem__", "__delitem__"]
        kind = type("Noting", (base,), {method: noting(method) for method in methods if hasattr(base, method)})
        item = T.ones(1) if "Parameter" in name else T.nn.ReLU()
        kind(), calls.append("filled")
        filled = kind(item if name == "Sequential" else {"a": item} if "Dict" in name else [item])
        filled.update({"b": item}) if "Dict" in name else filled.extend([item])
        if name != "ParameterList":
            filled.pop("a" if "Dict" in name else 0)
        return calls, len(filled), list(filled._modules), list(filled._parameters)

    compare(program)


def test_overrides_of_a_module_are_called_as_in_pytorch():
    def program(T, device):
        calls = []

        class Mixin:
            def __init__(self, label):
                calls.append(label)

        class Noting(T.nn.Module, Mixin):
            call_super_init = True

            def __setattr__(self, name, value):
                calls.append(name)
                super().__setattr__(name, value)

            def __getattr__(self, name):
                return 7 if name == "seven" else super().__getattr__(name)

            def to(self, *args, **kwargs):
                raise AssertionError

            def _call_impl(self, x):
                return super()._call_impl(x) + 1

            def forward(self, x):
                return x * self.__getattr__("gain") * self.seven

        module = Noting("mixin")
        module.gain = T.nn.Parameter(T.ones(1))
        return module.double()(T.ones(1)), calls, raised(lambda: module.absent), raised(lambda: T.nn.Module(1))

    compare(program)


def test_parameter_containers_hold_other_objects_too():
    def program(T, device):
        listed, keyed = T.nn.ParameterList([T.ones(1), 3, None]), T.nn.ParameterDict({"a": T.ones(1), "b": "text"})
        keyed.setdefault("c", T.ones(2))
        merged = keyed | T.nn.ParameterDict({"d": T.ones(3)})
        return list(listed), len(listed[1:]), dict(merged.items()), keyed.popitem(), list(keyed.state_dict())

    compare(program)


class Restoring(lazygrad.nn.BatchNorm1d):
    def __setstate__(self, state):
        self.__dict__.update(state)


class Copying(lazygrad.nn.BatchNorm1d):
    def __deepcopy__(self, memo):
        result = memo[id(self)] = object.__new__(Copying)
        result.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return result


@pytest.mark.parametrize(
    ("kind", "copied"),
    [(Restoring, copy.deepcopy), (Restoring, lambda x: pickle.loads(pickle.dumps(x))), (Copying, copy.deepcopy)],
    ids=["setstate", "pickle", "deepcopy"],
)
def test_a_module_that_restores_itself_keeps_its_members(kind, copied):
    original = kind(2, device="cpu")
    twin = copied(original).double()
    assert (twin.running_mean.dtype, original.running_mean.dtype) == (lazygrad.float64, lazygrad.float32)


def test_hooks_that_are_put_into_the_tables_directly():
    def program(T, device):
        first, second, third = (T.nn.Identity() for _ in range(3))
        first._forward_hooks["double"] = lambda module, args, output: 2 * output
        second._forward_pre_hooks = table = {}
        table[0] = lambda module, args: args[0] + 1
        third.register_forward_hook(print)
        listed = list(third._forward_hooks.values()) == [print]
        third._forward_hooks.clear()
        twin, shallow = copy.deepcopy(third), copy.copy(third)
        twin._forward_hooks.update(first._forward_hooks)
        third._forward_pre_hooks.update(table)
        return first(5), second(5), listed, twin(5), third(5), shallow(5)

    compare(program)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_hooks_for_all_modules():
    def program(T, device):
        hooks, seen = T.nn.modules.module, []
        model, x = seeded(T, T.nn.Sequential(T.nn.Linear(3, 2), T.nn.Tanh())), noise(T, device, 4, 3).requires_grad_()
        model[1].register_forward_hook(lambda module, args, y: y + 1)
        with (
            hooks.register_module_forward_pre_hook(lambda module, args: seen.append(type(module).__name__)),
            hooks.register_module_forward_hook(lambda module, args, kwargs, y: y * 2, with_kwargs=True),
            hooks.register_module_full_backward_pre_hook(lambda module, outputs: (outputs[0] + 1,)),
            hooks.register_module_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs))),
        ):
            (y := model(x)).sum().backward()
        return y, x.grad, model(x), seen

    compare(program)


def test_hooks_that_see_every_registration():
    def program(T, device):
        hooks, seen = T.nn.modules.module, []
        with (
            hooks.register_module_parameter_registration_hook(lambda _, name, x: T.nn.Parameter(x.detach() * 2)),
            hooks.register_module_buffer_registration_hook(lambda _, name, x: seen.append(name)),
            hooks.register_module_module_registration_hook(lambda _, name, x: T.nn.Tanh()),
        ):
            model = T.nn.Sequential(T.nn.ReLU())
            model.gain, model.count = T.nn.Parameter(T.ones(1)), T.nn.Buffer(T.ones(1))
        return model.gain, type(model[0]).__name__, seen

    compare(program)


def test_a_jitted_function_follows_hooks_that_come_and_go():
    layer, x = lazygrad.nn.Identity(), lazygrad.ones(1, device="cpu")
    jitted = lazygrad.jit(lambda x: layer(x) + 0)
    for register in lazygrad.nn.modules.module.register_module_forward_hook, layer.register_forward_hook:
        results = [jitted(x).item() for _ in range(3)]
        with register(lambda module, args, y: y * 2):
            results += [jitted(x).item() for _ in range(3)]
        assert [*results, jitted(x).item()] == [1, 1, 1, 2, 2, 2, 1]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_the_older_backward_hook_gets_the_gradient_of_the_output():
    def program(T, device):
        model, seen = seeded(T, T.nn.Sequential(T.nn.Conv1d(2, 3, 2), T.nn.ReLU(inplace=True))), []
        model[0].register_backward_hook(lambda module, inputs, outputs: seen.append(outputs))
        model(noise(T, device, 1, 2, 5)).square().sum().backward()
        return seen, raised(lambda: model[0].register_full_backward_hook(print))

    compare(program)
    layer = lazygrad.nn.Tanh()
    layer.register_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    with pytest.raises(NotImplementedError, match="register_full_backward_hook"):
        layer(lazygrad.ones(1, device="cpu", requires_grad=True)).backward()


def test_a_tensors_dict_has_only_the_programs_attributes():
    def program(T, device):
        class Scaled(T.nn.Parameter):
            @functools.cached_property
            def scale(self):
                return []

        w, other = Scaled(T.ones(2)), T.zeros(2)[1:]
        empty = dict(w.__dict__), dict(vars(other))
        w.label, w.__dict__["rate"] = "w", 2
        other.__dict__.update(w.__dict__)
        w.scale.append(vars(w).pop("label"))
        shown = dict(vars(w)), hasattr(w, "label"), "rate" in dir(w)
        w.__dict__ = {"new": 1}
        return empty, shown, other.rate, other, copy.deepcopy(vars(other)), w.new, hasattr(w, "rate"), w

    compare(program)


def test_a_subclass_may_use_the_private_names_that_are_not_reserved():
    def program(T, device):
        class Tagged(T.nn.Parameter):
            _value_range = 3

        class Logged(Tagged):
            def __setattr__(self, name, value):
                super().__setattr__(name, value)

        x = Logged(noise(T, device, 3))
        x._shape, x._data, x.tensor_type, x._grad = "shape", "data", "type", noise(T, device, 3)
        (x * 2).sum().backward()
        return x.grad, sorted(vars(x).items())

    compare(program)
    assert RESERVED.isdisjoint(dir(torch.Tensor))


@pytest.mark.parametrize("name", ["_wants_gradient", "_spec", "_storage", "_value"])
def test_a_subclass_that_takes_a_reserved_name_raises(name):
    x, mixin = lazygrad.ones(2), type("Mixin", (), {name: None})
    plain, mixed = (type("Own", (*bases, lazygrad.nn.Parameter), {}) for bases in ((), (mixin,)))
    for call in (lambda: setattr(plain(x), name, False), lambda: mixed(x), lambda: vars(x).update({name: 0})):
        with pytest.raises(NotImplementedError, match=f"its own attribute {name}"):
            call()


def test_a_parameter_refuses_a_reserved_name_and_stays_usable():
    p, x = lazygrad.nn.Parameter(lazygrad.ones(2, device="cpu")), lazygrad.ones(2, device="cpu")
    for name in sorted(RESERVED):
        with pytest.raises(NotImplementedError, match=f"its own attribute {name}"):
            setattr(p, name, "the program's")
    assert (p * 2).tolist() == [2, 2]
    x._spec = "the program's"
    with pytest.raises(NotImplementedError, match="its own attribute _spec"):
        x * 2


def test_another_vendors_device_can_be_named_but_not_used():
    assert lazygrad.device("mps") != lazygrad.device("cpu") and lazygrad.device("xpu", 1).index == 1
    with pytest.raises(RuntimeError, match="no 'mps' backend"):
        lazygrad.ones(1, device="cpu").to("mps")


def test_an_optimizer_leaves_short_private_names_to_its_subclasses():
    kinds = [x for x in vars(lazygrad.optim).values() if isinstance(x, type) and hasattr(x, "zero_grad")]
    for kind in kinds:
        added = private_names(kind) - private_names(getattr(torch.optim, kind.__name__))
        assert len(kinds) > 5 and [name for name in sorted(added) if name.count("_") < 2] == [], kind


def test_an_optimizers_hooks_run_in_pytorchs_order():
    def program(T, device):
        every, seen = sys.modules[f"{T.__name__}.optim.optimizer"], []
        optimizer = T.optim.SGD([T.ones(1, requires_grad=True)], 0.1)

        def noting(name, result=lambda *_: None):
            return lambda _, *more: (seen.append(name), result(*more))[1]

        optimizer.register_step_pre_hook(noting("before"))
        optimizer._optimizer_step_post_hooks["key"] = noting("after")
        optimizer.register_state_dict_pre_hook(noting("saving"))
        optimizer.register_state_dict_pre_hook(noting("saving first"), prepend=True)
        optimizer.register_state_dict_post_hook(noting("saved", lambda state: {"inner": state}))
        optimizer.register_load_state_dict_pre_hook(noting("loading", lambda state: state["inner"]))
        optimizer.register_load_state_dict_post_hook(noting("loaded"))
        with (
            every.register_optimizer_step_pre_hook(noting("all")),
            every.register_optimizer_step_post_hook(noting("end")),
        ):
            optimizer.step()
        optimizer.load_state_dict(saved := optimizer.state_dict())
        optimizer.step()
        return seen, list(saved), len(copy.deepcopy(optimizer)._optimizer_step_pre_hooks)

    compare(program)


@pytest.mark.parametrize("take", [lambda a, b: vars(a).update(vars(b)), lambda a, b: setattr(a, "__dict__", vars(b))])
def test_a_module_that_takes_the_attributes_of_another(take):
    def program(T, device):
        old, new = T.nn.BatchNorm1d(2), T.nn.BatchNorm1d(2)
        take(new, old)
        new.weight = T.nn.Parameter(T.full((2,), 3.0))
        seen = [old.weight.clone()]
        old.bias = T.nn.Parameter(T.full((2,), 5.0))
        del old
        return seen, new.double()(T.eye(2).double()), new.running_mean, new.state_dict()

    compare(program)


@pytest.mark.parametrize("is_shallow_copy", [False, True])
def test_a_copy_of_a_module_sees_changes_to_the_original(is_shallow_copy):
    def program(T, device):
        old = T.nn.BatchNorm1d(2)
        new = copy.copy(old) if is_shallow_copy else T.nn.BatchNorm1d(2)
        vars(new).update({} if is_shallow_copy else vars(old))
        old.weight = T.nn.Parameter(T.full((2,), 3.0))
        old.child = T.nn.ReLU()
        del old.num_batches_tracked
        seen = [new.weight, new._parameters is old._parameters, hasattr(new, "num_batches_tracked"), [*new._modules]]
        new._parameters = new._parameters.copy()
        old.bias = T.nn.Parameter(T.full((2,), 5.0))
        return seen, new.bias, old.double().bias, new.running_mean

    compare(program)


def test_a_modules_dict_has_none_of_its_members():
    def program(T, device):
        model = T.nn.Module()
        model.norm, model.gain, model.rate = T.nn.BatchNorm1d(2), T.nn.Parameter(T.ones(1)), 0.5
        model.count, model.scratch = T.nn.Buffer(T.ones(1)), T.ones(1)
        model.add_module("0", T.nn.ReLU())
        copies = model, copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        listed = [name for name in ("norm", "gain", "rate", "count", "0") if name in dir(model)]
        return [list(vars(x)) for x in copies], listed, sorted(vars(model.norm)), type(model._parameters).__name__

    compare(program)


def test_a_module_uses_the_very_table_that_it_is_given():
    def program(T, device):
        first, second, table = T.nn.Module(), T.nn.Module(), {}
        first._buffers = second._buffers = table
        table["count"] = T.ones(1)
        seen = [first.count, second.double().count, first.count]
        vars(first)["count"] = "hides it"
        return seen, first.count, first.state_dict()

    compare(program)


def test_an_override_of_getattr_sees_the_members():
    def program(T, device):
        class Doubled(T.nn.Linear):
            def __getattr__(self, name):
                return super().__getattr__(name) * 2 if name == "weight" and self.doubles else super().__getattr__(name)

        Doubled.doubles = False
        layer = seeded(T, Doubled(3, 2))
        layer.doubles = True
        return layer(noise(T, device, 3))

    compare(program)


def test_a_hook_reaches_a_module_that_has_copied_the_attributes():
    def program(T, device):
        old, new = T.nn.Identity(), T.nn.Identity()
        vars(new).update(vars(old))
        old.register_forward_hook(lambda module, args, y: y + 1)
        return new(1)

    compare(program)


def test_children_that_are_equal_count_once():
    def program(T, device):
        same = type("Same", (T.nn.ReLU,), {"__eq__": lambda self, other: True, "__hash__": lambda self: 0})
        return [name for name, _ in T.nn.Sequential(T.nn.Tanh(), same(), same()).named_children()]

    compare(program)


def test_a_norm_layer_starts_with_the_values_of_its_subclass():
    def program(T, device):
        class Silent(T.nn.BatchNorm1d):
            def reset_parameters(self):
                super().reset_parameters()
                T.nn.init.zeros_(self.weight)

        return Silent(2).state_dict()

    compare(program)
