"""Backward passes, grad modes, hooks and anomaly mode."""

import inspect
import threading

import pytest
from oracle import compare, noise, raised

import lazygrad


def accumulation(T, x):
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    first = x.grad
    loss.backward()
    return x.grad, x.grad is first


def gradients_have_storage_of_their_own(T, x):
    y, given = T.ones(3, requires_grad=True), T.ones(3)
    (x + y).backward(given)
    x.grad.mul_(3)
    return x.grad, y.grad, given


def chosen_inputs(T, x):
    y = T.ones(3, requires_grad=True)
    middle = x * y
    middle.sin().sum().backward(inputs=[y, middle, y])
    return x.grad, y.grad, middle.grad


def several_outputs(T, x):
    T.autograd.backward([x.sum(), x * x, x], [None, T.arange(3.0), T.ones(3)])
    return x.grad


def unused_inputs(T, x):
    y = T.ones(2, requires_grad=True)
    return [T.autograd.grad(x.sum(), [x, y], **{flag: True}) for flag in ("allow_unused", "materialize_grads")]


def third_order(T, x):
    y = x.tanh() * x
    for _ in range(3):
        (y,) = T.autograd.grad(y.sum(), x, create_graph=True)
    return y, y.requires_grad


def gradient_of_a_given_gradient(T, x):
    v = T.ones(3, requires_grad=True)
    (same,), (scaled,) = (T.autograd.grad(y, x, v, create_graph=True) for y in (x, x * x))
    return T.autograd.grad((same * scaled).sum(), [v, x])


def hooks(T, x):
    seen, y = [], x * 2
    y.retain_grad()
    y.register_hook(lambda g: g * 10)
    y.register_hook(seen.append)
    x.register_hook(lambda g: g * 0).remove()
    x.register_hook(lambda g: g + 1)
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad))
    (y.sum() + (y * y).sum()).backward()
    return seen, x.grad, y.grad


def retained_gradient_follows_a_write(T, x):
    y = x * 1
    y.retain_grad()
    y.mul_(3).sum().backward()
    return y.grad, x.grad


def modes(T, x):
    @T.no_grad
    def bare():
        return (x * 2).requires_grad

    @T.set_grad_enabled(False)
    def steps():
        yield T.is_grad_enabled()
        yield (x * 2).requires_grad

    seen = [T.is_grad_enabled(), bare(), [(inside, T.is_grad_enabled()) for inside in steps()]]
    for outer in T.no_grad(), T.inference_mode(), T.inference_mode(False):
        with outer:
            seen += [(x * 2).requires_grad, T.is_inference_mode_enabled()]
            with T.enable_grad():
                seen.append((x * 2).requires_grad)
    T.set_grad_enabled(False)
    seen.append(T.is_grad_enabled())
    with T.set_grad_enabled(True):
        seen.append(T.is_grad_enabled())
    T.set_grad_enabled(True)
    return seen


def leaves(T, x):
    tensors = x, x * 2, x[0], x.detach(), (x * 2).detach_(), x.long(), x.double(), x.clone()
    return [(y.is_leaf, y.requires_grad, y.grad_fn is None) for y in tensors]


PROGRAMS = [
    accumulation,
    gradients_have_storage_of_their_own,
    chosen_inputs,
    several_outputs,
    unused_inputs,
    third_order,
    gradient_of_a_given_gradient,
    hooks,
    retained_gradient_follows_a_write,
    modes,
    leaves,
]

ERRORS = {
    "not a scalar": lambda T, x: (x * 2).backward(),
    "no history": lambda T, x: x.detach().sum().backward(),
    "wrong shape": lambda T, x: (x * 2).backward(T.ones(2)),
    "twice": lambda T, x: [loss.backward() for loss in [x.exp().sum()] * 2],
    "unused": lambda T, x: T.autograd.grad(x.sum(), T.ones(1, requires_grad=True)),
    "constant input": lambda T, x: T.autograd.grad(x.sum(), T.ones(1)),
    "not a leaf": lambda T, x: (x * 2).requires_grad_(False),
    "grad of another shape": lambda T, x: setattr(x, "grad", T.ones(2)),
    "hook on a constant": lambda T, x: T.ones(1).register_hook(print),
    "hook changes the shape": lambda T, x: (x.register_hook(lambda g: g[1:]), x.sum().backward()),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program):
    compare(lambda T, device: program(T, noise(T, device, 3, grad=True)))


@pytest.mark.parametrize("name", ERRORS)
def test_error(name):
    compare(lambda T, device: raised(lambda: ERRORS[name](T, noise(T, device, 3, grad=True))) or pytest.fail("none"))


def test_grad_mode_belongs_to_one_thread():
    seen = []
    with lazygrad.no_grad():
        thread = threading.Thread(target=lambda: seen.append(lazygrad.is_grad_enabled()))
        thread.start()
        thread.join()
    assert seen == [True]


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}."


def test_anomaly_mode_names_the_line_whose_gradient_is_nan():
    x = lazygrad.zeros(2, requires_grad=True)
    with lazygrad.autograd.detect_anomaly():
        (x + 1).sqrt().sum().backward()
        y, line = x.sqrt(), here()
        with pytest.raises(RuntimeError, match="returned nan") as error:
            (y * 0).sum().backward()
    assert str(error.value).endswith(line)
    assert not lazygrad.is_anomaly_enabled()


def test_anomaly_mode_follows_a_nan_back_through_the_forward_pass():
    x = lazygrad.tensor([-1.0, 1.0], requires_grad=True)
    with lazygrad.autograd.set_detect_anomaly(True):
        y, line = (x * 2).log(), here()
        loss = ((y + 1) * x).sum()
        with pytest.raises(RuntimeError) as error:
            loss.backward()
    assert str(error.value).endswith(f"first NaN came from the call at {line}")


@pytest.mark.parametrize("way", ["tensor", "module"])
def test_a_hook_sees_the_gradients_that_are_finished(way):
    def program(T, device):
        layers = [T.nn.Linear(2, 2, bias=False) for _ in range(3)]
        for n, layer in enumerate(layers):
            layer.weight.data = noise(T, device, 2, 2, seed=n)
        (tied, middle, last), seen = layers, []

        def look(*_):
            seen.append([None if x.weight.grad is None else x.weight.grad.clone() for x in (tied, last)])

        if way == "module":
            middle.register_full_backward_hook(look)
        last.weight.register_hook(lambda g: g * 2)
        hidden = middle(tied(noise(T, device, 2)))
        if way == "tensor":
            hidden.register_hook(look)
        tied(last(hidden)).sum().backward()
        return seen, [x.weight.grad for x in layers]

    compare(program)


@pytest.mark.parametrize("has_inputs", [False, True])
def test_a_function_sees_the_gradients_that_are_finished(has_inputs):
    def program(T, device):
        first, last, seen = noise(T, device, 2, grad=True), noise(T, device, 2, grad=True, seed=1), []

        def look(gradient):
            seen.append([None if x.grad is None else x.grad.clone() for x in (first, last)])
            return gradient

        class Looking(T.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, g: look(g) * 2)

        late = Looking.apply(first * first) * last
        late.sin().sum().backward(inputs=[first, last, late] if has_inputs else None)
        first.grad = last.grad = None
        (early := first * 2).register_hook(look)
        (early * last).sum().backward(inputs=[first, last] if has_inputs else None)
        return seen, first.grad, last.grad, late.retains_grad

    compare(program)


def test_hooks_off_the_way_to_the_inputs_do_not_run():
    def program(T, device):
        x, y, seen = T.ones(2, requires_grad=True), T.ones(2, requires_grad=True), []
        (aside := y * 2).register_hook(seen.append)
        aside.retain_grad()
        (x * aside).sum().backward(inputs=[x], retain_graph=True)
        return T.autograd.grad((x * aside).sum(), x), x.grad, aside.grad, seen

    compare(program)


def test_each_pass_retains_a_new_row_major_gradient():
    def program(T, device):
        (hidden := (noise(T, device, 2, 3, grad=True) * 2).t()).retain_grad()
        seen = []
        for row in hidden * hidden:
            row.sum().backward(retain_graph=True)
            seen += [hidden.grad, hidden.grad.stride()]
        return seen

    compare(program)


def test_what_history_cannot_show_or_do_raises():
    x = lazygrad.ones(2, requires_grad=True)
    x.grad_dtype = x.grad_dtype
    with pytest.raises(NotImplementedError, match="grad_dtype"):
        x.grad_dtype = lazygrad.float64
    with pytest.raises(NotImplementedError, match="next_functions"):
        hasattr((x * 2).grad_fn, "next_functions")
