"""An `autograd.Function` under the transforms, against PyTorch's."""

import numpy as np
import pytest
from oracle import compare, noise, raised

import lazygrad


def _cube(T, rule):
    """Its derivatives are not those of its formula, so a result shows which were used."""

    class Cube(T.autograd.Function):
        generate_vmap_rule = rule == "generated"

        @staticmethod
        def forward(x, w, scale):
            return x**3 * w * scale, x > 0

        @staticmethod
        def setup_context(ctx, inputs, output):
            x, w, ctx.scale = inputs
            ctx.save_for_backward(x, w, output[0])
            ctx.save_for_forward(x, w, output[0])
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, g, _):
            x, w, y = ctx.saved_tensors
            return g * x * w + g * y, g * x * ctx.scale, None

        @staticmethod
        def jvp(ctx, dx, dw, _):
            x, w, _ = ctx.saved_tensors
            return dx * x.sin() - dw * w, None

        if rule == "own":

            @staticmethod
            def vmap(info, in_dims, x, w, scale):
                pairs = zip((x, w), in_dims, strict=False)
                x, w = (t[:, None].expand(-1, info.batch_size) if d is None else t.movedim(d, 1) for t, d in pairs)
                return Cube.apply(x, w, scale), (1, 1)

    return lambda x, w: Cube.apply(x, w, 2)[0]


@pytest.mark.parametrize("rule", ["generated", "own"])
def test_every_composition(rule):
    def program(T, device):
        f, func = _cube(T, rule), T.func
        xs, w = noise(T, device, 2, 3, grad=True), noise(T, device, 3, seed=1, grad=True)

        def total(x, w):
            return f(x, w).sin().sum()

        mapped, each = T.vmap(f, (0, None)), T.vmap(func.grad(total, (0, 1)), (0, None))(xs, w)
        return (
            mapped(xs, w),
            T.autograd.grad(mapped(xs, w).square().sum(), (xs, w)),
            each,
            T.autograd.grad(each[0].sum(), (xs, w)),
            func.jvp(f, (xs[0], w), (xs[1], w)),
            func.jvp(mapped, (xs, w), (xs, w)),
            func.jacfwd(f)(xs[0], w),
            func.jacrev(f, 1)(xs[0], w),
            func.hessian(total)(xs[0], w),
            func.jacrev(func.jacfwd(f))(xs[0], w),
        )

    compare(program, atol=1e-4)


def test_jvp_is_used_where_backward_says_something_else():
    def program(T, device):
        class Reversal(T.autograd.Function):
            @staticmethod
            def forward(x):
                return x.clone()

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

            @staticmethod
            def backward(ctx, g):
                with T.no_grad():
                    return -g

            @staticmethod
            def jvp(ctx, t):
                return 2 * t

        return T.func.jvp(lambda x: (Reversal.apply(x), x + 0), (T.zeros(2),), (T.ones(2),))

    compare(program)


def test_numpy_inside_a_function():
    def program(T, device):
        class Sine(T.autograd.Function):
            @staticmethod
            def forward(x):
                return T.from_numpy(np.sin(x.detach().cpu().numpy()))

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
                ctx.save_for_forward(*inputs)

            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0].cos()

            jvp = backward

            @staticmethod
            def vmap(info, in_dims, x):
                return Sine.apply(x), in_dims[0]

        x = noise(T, device, 3)
        return T.vmap(T.func.grad(Sine.apply))(x), T.func.jacfwd(Sine.apply)(x), T.vmap(Sine.apply)(x)

    compare(program)


def test_a_function_with_ctx_in_forward_on_dual_tensors():
    def program(T, device):
        class Exp(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x.exp_())
                ctx.save_for_backward(x)
                ctx.result = x
                return x

            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0]

            @staticmethod
            def jvp(ctx, t):
                return t.mul_(ctx.result)

        ad, w = T.autograd.forward_ad, noise(T, device, 3, grad=True)
        with ad.dual_level():
            x = ad.make_dual(w, T.ones(3)) * 2
            y = Exp.apply(x)
            found = y is x, [*ad.unpack_dual(x)], [*ad.unpack_dual(T.autograd.grad(y.sum(), w)[0])]
        return found, raised(lambda: T.vmap(Exp.apply)(T.ones(2)))

    compare(program)


def test_a_missing_rule_raises():
    def program(T, device):
        class Double(T.autograd.Function):
            @staticmethod
            def forward(x):
                return x * 2

            @staticmethod
            def setup_context(ctx, inputs, output):
                pass

            @staticmethod
            @T.autograd.function.once_differentiable
            def backward(ctx, g):
                return g * 2

        x = T.ones(2)
        errors = raised(lambda: T.func.jvp(Double.apply, (x,), (x,))), raised(lambda: T.vmap(Double.apply)(x))
        return errors, T.func.jacrev(Double.apply)(x)

    compare(program)


@pytest.mark.parametrize("slope", [2, 3])
def test_gradcheck_in_forward_mode(slope):
    def program(T, device):
        class Double(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def jvp(ctx, t):
                return t * slope

        x = noise(T, device, 2, dtype="float64", grad=True)
        off = dict.fromkeys(["check_backward_ad", "check_undefined_grad", "check_batched_grad"], False)
        return T.autograd.gradcheck(Double.apply, x, check_forward_ad=True, raise_exception=False, **off)

    compare(program)


def _reversal(T, view, rule="generated"):
    """It returns a view of its argument, and negates the gradient."""

    class Reversal(T.autograd.Function):
        generate_vmap_rule = rule == "generated"
        forward = staticmethod(view)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.shape = inputs[0].shape

        @staticmethod
        def backward(ctx, g):
            return -g.reshape(ctx.shape)

        @staticmethod
        def jvp(ctx, t):
            return view(t[...])

        if rule == "own":

            @staticmethod
            def vmap(info, in_dims, x):
                return Reversal.apply(x), in_dims[0]

    return Reversal.apply


@pytest.mark.parametrize(
    "view, rule", [(lambda x: x, "generated"), (lambda x: x, "own"), (lambda x: x.view(-1), "generated")]
)
def test_a_result_that_views_an_argument_shares_its_storage(view, rule):
    def program(T, device):
        f, func, found = _reversal(T, view, rule), T.func, []

        def write_to_both(u):
            y = f(a := u * 1)
            y.mul_(2)
            a.add_(u)
            return a * y.view_as(a)

        for transform in (T.vmap, lambda g: lambda x: T.stack(func.jvp(g, (x,), (x.cos(),)))):
            found.append(transform(write_to_both)(noise(T, device, 2, 3)))
        x, w = noise(T, device, 2, 3), noise(T, device, 2, 3, grad=True)
        T.vmap(f)(x).add_(1)
        func.jvp(f, (x,), (x.cos(),))[0].mul_(2)
        each = T.vmap(func.grad(lambda u: f(u).sin().sum()))(x)
        return found, x, each, T.autograd.grad(T.vmap(f)(w).sin().sum(), w)

    compare(program)


@pytest.mark.parametrize("transform", [lambda f: f, lazygrad.vmap])
@pytest.mark.parametrize("written", ["argument", "result"])
def test_a_write_that_would_lose_the_gradient_of_such_a_function_raises(transform, written):
    def function(u):
        y = _reversal(lazygrad, lambda x: x)(a := u * 1)
        (a if written == "argument" else y).mul_(2)
        return (a + y).sum()

    with pytest.raises(RuntimeError, match="Function"):
        transform(lazygrad.func.grad(function))(lazygrad.ones(2, 3))


@pytest.mark.parametrize("rule", ["generated", "written"])
def test_vmap_maps_the_tensors_inside_containers(rule):
    def program(T, device):
        seen = []

        class Scale(T.autograd.Function):
            generate_vmap_rule = rule == "generated"

            @staticmethod
            def forward(x, others, shape):
                return x * others["scales"][0] + others["scales"][1] * len(shape)

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(inputs[1]["scales"][0])

            @staticmethod
            def backward(ctx, g):
                return g * ctx.saved_tensors[0] * 2, None, None

        def batched(info, in_dims, x, others, shape):
            seen.append(in_dims[:2])
            return Scale.apply(x, others, shape), 0

        if rule == "written":
            Scale.vmap = staticmethod(batched)
        xs, ws = noise(T, device, 2, 3, grad=True), noise(T, device, 2, 3, seed=1)

        def function(x, w):
            return Scale.apply(x, {"scales": [w, ws[0]], "name": "a"}, x.shape)

        both, only_inside = T.vmap(function)(xs, ws), T.vmap(function, (None, 0))(ws[1], ws)
        each = T.vmap(T.func.grad(lambda x, w: function(x, w).sum()))(xs.detach(), ws)
        return both, only_inside, each, T.autograd.grad(both.sum(), xs), seen

    compare(program)
