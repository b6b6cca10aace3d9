"""`autograd.Function`, against PyTorch."""

import gc
import importlib
import weakref

import pytest
from oracle import compare, noise, raised

import lazygrad


def function(T, forward, backward, **more):
    methods = {"forward": forward, "backward": backward, **more}
    return type("Custom", (T.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}).apply


def scaled_exp(T, decorate=lambda backward: backward):
    """It saves both an operand and its result."""

    def forward(ctx, x, scale):
        y = x * x.exp() * scale
        ctx.scale = scale
        ctx.save_for_backward(x, None, y)
        return y

    def backward(ctx, g):
        x, _, y = ctx.saved_tensors
        return g * (y + x.exp() * ctx.scale), None

    return function(T, forward, decorate(backward))


def second_order(T, x):
    (first,) = T.autograd.grad(scaled_exp(T)(x, 3).sum(), x, create_graph=True)
    return first, T.autograd.grad(first.sum(), x)


def reversal(T, x):
    y = function(T, lambda ctx, x: x, lambda ctx, g: -g)(x)
    (y * x).sum().backward()
    return y, x.is_leaf, x.grad


def several_results(T, x, materialize=True):
    seen = []

    def forward(ctx, x, other):
        constant = x + 1
        ctx.mark_non_differentiable(constant)
        ctx.set_materialize_grads(materialize)
        return x * 2, x * 3, constant, x.long(), "text"

    def backward(ctx, *gradients):
        seen.extend([ctx.needs_input_grad, gradients])
        return gradients[0].double().expand(2, 3), gradients[0]

    results = function(T, forward, backward)(x, T.ones(3))
    results[0].sum().backward()
    return [getattr(y, "requires_grad", y) for y in results], seen, x.grad


def missing_gradients_stay_none(T, x):
    return several_results(T, x, materialize=False)


def in_place(T, x):
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    apply, whole = function(T, forward, lambda ctx, g: g * ctx.saved_tensors[0] * 2), x * 1
    part = whole[1:]
    same = apply(part) is part
    whole.sum().backward()
    return same, whole, x.grad


def separate_context(T, x):
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]

    apply = function(T, lambda x, scale=4: x * scale, lambda ctx, g: (g * ctx.scale, None), setup_context=setup_context)
    (apply(x) + apply(x, scale=2)).sum().backward()
    return x.grad


def recomputation(T, x):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, g):
        again = ctx.saved_tensors[0].detach().requires_grad_()
        with T.enable_grad():
            again.sin().backward(g)
        return again.grad

    function(T, forward, backward)(x * 2).sum().backward()
    return x.grad


def differentiated_twice(T, x):
    y = scaled_exp(T, T.autograd.function.once_differentiable)(x, 2)
    T.autograd.grad((y * y).sum(), x, create_graph=True)[0].sum().backward()


def once_differentiable_with_a_constant_seed(T, x):
    y = scaled_exp(T, T.autograd.function.once_differentiable)(x, 2)
    (first,) = T.autograd.grad(y.sum(), x, create_graph=True)
    return first.requires_grad, T.autograd.grad((first * x).sum(), x)


def behind_a_gradient_of_none(T, x):
    extra, other = (T.ones(3, requires_grad=True) for _ in range(2))
    inject = function(T, lambda ctx, x, loss: x.clone(), lambda ctx, g: (g, T.ones(())))
    stop = function(T, lambda ctx, x: x.clone(), lambda ctx, g: None)
    loss = stop(inject(x, (extra * extra).sum()).exp() * other).sum()
    found = T.autograd.grad(loss, (x, other), allow_unused=True, retain_graph=True)
    loss.backward()
    return found, x.grad, extra.grad, other.grad


def behind_a_gradient_of_none_in_a_checkpoint(T, x):
    stop = function(T, lambda ctx, x: x.clone(), lambda ctx, g: None)
    checkpoint = importlib.import_module(f"{T.__name__}.utils.checkpoint").checkpoint
    y = checkpoint(lambda x: stop(scaled_exp(T)(x.sin(), 2)), x, use_reentrant=False)
    return T.autograd.grad(y.sum(), x)


def backward_writes_to_what_it_saved(T, x):
    seen = []

    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp())
        return y

    def backward(ctx, g):
        operand, result = ctx.saved_tensors
        seen.extend([operand is hidden, operand.stride()])
        operand.data.zero_()
        return ctx.saved_tensors[0] + result.mul_(g)

    y = function(T, forward, backward)(hidden := (x * 2)[::2])
    (y * 3).sum().backward()
    return seen, hidden, y, x.grad


def saved_tensors_keep_their_retained_gradients(T, x):
    def forward(ctx, x):
        with T.enable_grad():
            (inner := x.detach().requires_grad_() * 2).retain_grad()
            ctx.save_for_backward(inner, y := inner.sin())
        return y.detach()

    def backward(ctx, g):
        ctx.saved_tensors[1].backward(g)
        return ctx.saved_tensors[0].grad

    return T.autograd.grad(function(T, forward, backward)(x).sum(), x)


def one_result_in_two_places(T, x):
    a, b = function(T, lambda ctx, x: (x * 2,) * 2, lambda ctx, g, h: g + 10 * h)(x)
    return a is b, T.autograd.grad((a * a + b).sum(), x)


def the_context_through_grad_fn(T, x):
    y = scaled_exp(T)(x, 3)
    y.grad_fn.scale += 2
    return y.grad_fn.saved_tensors, T.autograd.grad(y.sum(), x)


def a_result_kept_on_the_context_in_forward_mode(T, x):
    def forward(ctx, x, index):
        ctx.y = x.exp()
        return ctx.y

    seen, A = [], T.autograd.forward_ad
    apply = function(T, forward, lambda ctx, g: (g * ctx.y, None), jvp=lambda ctx, t, i: seen.append(i) or t * ctx.y)
    with A.dual_level():
        tangent = A.unpack_dual(apply(A.make_dual(x, T.ones(3)), T.tensor(1))).tangent
    return seen, T.autograd.grad(tangent.sum(), x)


def keywords_without_defaults(T, x):
    return T.autograd.grad(function(T, lambda ctx, x, a=2, b=3: x * a, lambda ctx, g: (g, None))(x, a=4).sum(), x)


def named_inputs(T, x):
    (x * x).sum().backward(inputs={"x": x})
    inputs, seeds = {"x": x, "unused": T.ones(3, requires_grad=True)}, T.eye(3)[:2]
    return x.grad, T.autograd.grad(x * x, inputs, seeds, is_grads_batched=True, materialize_grads=True)


PROGRAMS = [
    once_differentiable_with_a_constant_seed,
    behind_a_gradient_of_none,
    behind_a_gradient_of_none_in_a_checkpoint,
    backward_writes_to_what_it_saved,
    saved_tensors_keep_their_retained_gradients,
    one_result_in_two_places,
    the_context_through_grad_fn,
    a_result_kept_on_the_context_in_forward_mode,
    keywords_without_defaults,
    named_inputs,
    second_order,
    reversal,
    several_results,
    missing_gradients_stay_none,
    in_place,
    separate_context,
    recomputation,
]
ERRORS = {
    "too few": lambda T, x: function(T, lambda ctx, a, b: a + b, lambda ctx, g: g)(x, x).sum().backward(),
    "wrong shape": lambda T, x: function(T, lambda ctx, a: a * 2, lambda ctx, g: g[1:])(x).sum().backward(),
    "for a number": lambda T, x: function(T, lambda ctx, a, n: a * n, lambda ctx, g: (g, g))(x, 2).sum().backward(),
    "modified": lambda T, x: scaled_exp(T)(x, 2).add_(1).sum().backward(),
    "freed": lambda T, x: [loss.backward() for loss in [scaled_exp(T)(x, 2).sum()] * 2],
    "once differentiable": differentiated_twice,
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program):
    compare(lambda T, device: program(T, noise(T, device, 3, grad=True)))


@pytest.mark.parametrize("name", ERRORS)
def test_error(name):
    compare(lambda T, device: raised(lambda: ERRORS[name](T, noise(T, device, 3, grad=True))) or pytest.fail("none"))


def test_a_saved_result_is_freed_without_the_cycle_collector():
    apply, x = scaled_exp(lazygrad), lazygrad.ones(2, requires_grad=True)
    gc.disable()
    try:
        node = weakref.ref(apply(x, 2).grad_fn)
        assert node() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("returned", [lambda x: x, lambda x: x.view_as(x), lambda x: x.t(), lambda x: x.detach()])
def test_a_returned_argument_shares_its_storage(device, returned):
    def program(T, device):
        w = noise(T, device, 2, 2, grad=True)
        apply = function(T, lambda ctx, x: returned(x), lambda ctx, g: -g)
        y = apply(w)
        w.data.mul_(2)
        (y * y).sum().backward()
        y.data.add_(1)
        with T.no_grad():
            z = apply(w)
        return y, w, w.grad, z is w, z.requires_grad and z.grad_fn is not None

    compare(program, device)


def test_a_write_cannot_bypass_a_function_that_returns_its_argument(device):
    def program(T, device):
        apply = function(T, lambda ctx, x: x, lambda ctx, g: -g)
        x = noise(T, device, 3, grad=True) * 2
        y, root = apply(x), apply(x)
        errors = [raised(lambda: y.relu_()), raised(lambda: y[:1].mul_(2))]
        x.mul_(2)
        errors.append(raised(lambda: root.backward(T.ones(3))))
        return errors, raised(lambda: (y * 2).sum().backward()), raised(lambda: y[:1].sum().backward()), y.tolist()

    compare(program, device)


def test_a_module_with_a_backward_hook_passes_views(device):
    def program(T, device):
        passing, writing = T.nn.Identity(), T.nn.ReLU(inplace=True)
        for module in passing, writing:
            module.register_full_backward_hook(lambda module, inward, outward: (inward[0] * 3,))
        w = noise(T, device, 3, grad=True)
        y = passing(w)
        w.data.add_(1)
        (y * y).sum().backward()
        return y, w.grad, raised(lambda: writing(w * 2))

    compare(program, device)


def test_a_module_with_a_backward_hook_gives_zeros_for_an_unused_result():
    def program(T, device):
        class Pair(T.nn.Module):
            def forward(self, a, b, c):
                return a * 2, b * 2

        module, seen, leaves = Pair(), [], [T.ones(3, requires_grad=True) for _ in range(3)]
        module.register_full_backward_hook(lambda module, inward, outward: seen.extend([inward, outward]))
        module(*leaves)[0].sum().backward()
        return seen, [x.grad for x in leaves]

    compare(program)


@pytest.mark.parametrize("way", ["backward", "grad"])
def test_hooks_get_none_where_a_function_gives_or_gets_no_gradient(way):
    def program(T, device):
        class Stop(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2, x * 3

            @staticmethod
            def backward(ctx, g, _):
                return None

        x, y, z, seen = *(T.ones(2, requires_grad=True) for _ in range(3)), {}
        hidden = x * y
        used, unused = Stop.apply(hidden.sin())
        for name, tensor in {"x": x, "y": y, "z": z, "hidden": hidden, "unused": unused}.items():
            tensor.register_hook(lambda g, name=name: seen.update({name: g}))
        x.register_post_accumulate_grad_hook(lambda x: seen.update(after=x.grad))
        loss = (used + y + Stop.apply(z)[0]).sum()
        found = loss.backward() if way == "backward" else T.autograd.grad(loss, (x, y, z), allow_unused=True)
        z.register_hook(lambda g: T.ones(2))
        return found, sorted(seen.items()), x.grad, y.grad, raised(Stop.apply(z)[0].sum().backward)

    compare(program)
