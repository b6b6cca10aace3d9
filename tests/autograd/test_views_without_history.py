"""Views taken under `no_grad` or `inference_mode`, and the version counter of `data`."""

import copy
import io
import pickle

import pytest
from jitted import jitted
from oracle import compare, raised


def described(x):
    return x, x.requires_grad, x.is_leaf


def saved_and_loaded(T, x):
    file = io.BytesIO()
    T.save(x, file)
    file.seek(0)
    return T.load(file)


def flags(T, x, view):
    frozen = T.nn.Parameter(view, requires_grad=view.requires_grad)
    return [described(y) for y in (view, view * 2, view[:1], view.detach(), frozen, view.requires_grad_(False))]


def copies(T, x, view):
    made = copy.copy(view), copy.deepcopy(view), pickle.loads(pickle.dumps(view)), saved_and_loaded(T, view)
    return [*map(described, made)], "requires_grad=True" in repr(view)


def gradients_are_dropped(T, x, view):
    weight, seen = T.ones(2, requires_grad=True), []
    view.register_hook(seen.append)
    (view * weight).sum().backward()
    (view * weight).sum().backward(inputs=[view])
    return x.grad, view.grad, weight.grad, seen, T.autograd.grad((view * weight).sum(), view, allow_unused=True)


def it_becomes_a_leaf_on_request(T, x, view):
    (view.requires_grad_() * view).sum().backward()
    return x.grad, view.grad


def refusals(T, x, view):
    actions = view.numpy, view.zero_, view[:1].zero_, lambda: view.backward(T.ones(2))
    return [*map(raised, actions)], x


def transformed(T, x, view):
    return T.func.grad(lambda y: (y * y * view).sum())(view), T.func.vmap(T.func.grad(T.sin))(view)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize(
    "use", [flags, copies, gradients_are_dropped, it_becomes_a_leaf_on_request, refusals, transformed]
)
def test_a_view_of_a_tensor_that_requires_grad(use, is_leaf, mode):
    def program(T, device):
        x = T.tensor([1.0, 2.0, 3.0], requires_grad=True)
        base = x if is_leaf else x * 2
        with getattr(T, mode)():
            view = base[:2]
        return use(T, x, view)

    compare(program)


def test_which_results_require_grad():
    def program(T, device):
        x = T.ones(2, 2, requires_grad=True)
        with T.no_grad():
            views = x.T, x.flatten(), x.split(1)[0], x.expand(2, 2, 2), x[0][0], x[:, 0].as_strided((2,), (1,))
            others = x.T.reshape(4), x[[0]], x.detach()[0], x.data[0], x.T * 1, x.T.contiguous()
        return [y.requires_grad for y in views + others]

    compare(program)


@pytest.mark.parametrize("has_history", [True, False])
def test_a_view_follows_a_later_change_of_its_base(has_history):
    def program(T, device):
        thawed, frozen = T.ones(2), T.ones(2, requires_grad=True)
        with T.set_grad_enabled(has_history):
            views = thawed[:1], frozen[:1]
        thawed.requires_grad_(), frozen.requires_grad_(False)
        return [(view.requires_grad, raised(view.numpy)) for view in views]

    compare(program)


def test_such_a_view_passes_into_and_out_of_a_replay():
    def program(T, device):
        weight, seen = T.ones(3, requires_grad=True), []

        def step(x):
            (x * weight[:2]).sum().backward()
            with T.no_grad():
                return weight[1:]

        step = jitted(T, step)
        for is_leaf in False, False, False, True, True, False:
            with T.no_grad():
                given = T.ones(3, requires_grad=True)[:2]
            result = step(given.requires_grad_() if is_leaf else given)
            result.sum().backward()
            seen.append((given.grad, described(result), result.grad, weight.grad.clone()))
        return seen

    compare(program)


def test_data_counts_its_own_writes():
    def program(T, device):
        x = T.ones(2).add_(1)
        data = x.data
        first, family = data._version, (x, data, data[0], data.detach(), data.data)
        data.add_(1), data[0].zero_(), x.mul_(2)
        return first, [y._version for y in family], hash(x) == id(x)

    compare(program)


def test_work_on_a_view_from_before_its_base_required_grad():
    def program(T, device):
        x = T.ones(3)
        view = x[1:]
        x.requires_grad_()
        y, further = view * 2, view[1:]
        y.sum().backward()
        before = [*map(described, (view, y, further)), x.grad, view.grad]
        with T.no_grad():
            x.add_(1)
        return before, T.autograd.grad((view * 2).sum(), x)

    compare(program)


def test_the_base_of_a_view_without_history():
    def program(T, device):
        class Flat(T.autograd.Function):
            forward, backward = staticmethod(lambda ctx, x: x.view(-1)), staticmethod(lambda ctx, g: g)

        x, leaf = T.ones(4), T.ones(4, requires_grad=True)
        with T.no_grad():
            cut, (first, second) = x[1:][1:], T.arange(4).chunk(2)
        with T.inference_mode():
            inferred, made = x[1:], T.ones(3)
        own = x[1:].requires_grad_()
        views = [cut, cut[1:], inferred, own, own[1:], x.detach(), x.data, T.nn.Parameter(cut), x.view(T.int32)]
        others = first._base, first._base is second._base, made[1:]._base, Flat.apply(leaf)._base is leaf
        return [view._base is x for view in views], others

    compare(program)


@pytest.mark.parametrize("has_history", [False, True])
def test_the_base_of_a_linear_layers_result(has_history):
    def program(T, device):
        w, b, x = T.ones(5, 4, requires_grad=has_history), T.ones(5), T.ones(2, 3, 4)
        inputs = x, x[0], x[0, 0], x[None], x.transpose(0, 1)
        results = [T.nn.functional.linear(given, w, bias) for given in inputs for bias in (b, None)] + [x @ w.T]
        shapes, y = [None if y._base is None else y._base.shape for y in results], results[0]
        base = y._base
        with T.no_grad():
            base[4] = 7
        return shapes, y, base._base, y._base is base, y[0]._base is base, base.requires_grad

    compare(program)


def test_a_tensor_keeps_its_version_when_it_gets_other_data():
    def program(T, device):
        x, y, layer = T.ones(2).add_(1), T.ones(2).add_(1).add_(1).add_(1), T.nn.Linear(1, 1)
        x.data, parameter, same, pointed = y, T.nn.Parameter(y.data), T.nn.Parameter(y), T.ones(2).set_(y)
        seen = [[z._version for z in (x, y, parameter, same, pointed)]]
        for written in x[1:], parameter.detach(), pointed:
            written.mul_(2)
            seen.append([z._version for z in (x, parameter, pointed)])
        before, loss = layer.weight._version, parameter.sin().sum()
        parameter.detach().add_(1)
        return seen, layer.double().weight._version - before, raised(loss.backward), y

    compare(program)
