"""Transforms of functions, and the trees that they take."""

import collections
import functools
import importlib

from oracle import compare, noise, raised

import lazygrad
from lazygrad.utils.checkpoint import checkpoint


def test_gradients_for_each_example():
    def program(T, device):
        model, weights = T.nn.Linear(3, 1), {"weight": noise(T, device, 1, 3), "bias": T.ones(1)}
        own = model.weight

        def loss(weights, x):
            y = T.func.functional_call(model, weights, (x,))
            return y.square().sum(), y

        found = T.vmap(T.func.grad_and_value(loss, has_aux=True), in_dims=(None, 1))(weights, noise(T, device, 3, 2))
        return found, found[0]["bias"].requires_grad, model.weight is own

    compare(program)


def test_transforms_nest_and_reach_outer_parameters():
    def program(T, device):
        w, x, func = noise(T, device, 2, 3, grad=True), noise(T, device, 3, seed=1), T.func

        def f(x, scale=2):
            return (w @ x).tanh() * scale

        both = func.jacrev(lambda x, y: (f(x) * y, y), argnums=(0, 1))(x, x[:2])
        curvature, pushed = func.hessian(lambda x: f(x).sum())(x), func.jvp(f, (x,), (x + 1,))
        (curvature.square().sum() + pushed[1].sum()).backward()
        with T.no_grad():
            inner = func.grad(lambda x: f(x).sum())(x)
        return both, curvature, pushed, w.grad, inner, inner.requires_grad, func.vjp(f, x)[1](x[:2])

    compare(program)


def test_autograd_functional():
    def program(T, device):
        F, x = T.autograd.functional, noise(T, device, 3, grad=True)
        pair = (x, x.detach()[:2])

        def scalar(a, b):
            return (a.sum() * b).sin().sum()

        jacobian = F.jacobian(T.sin, x)
        batched = T.autograd.grad(x.exp(), x, T.eye(3), is_grads_batched=True)
        products = [f(scalar, pair, pair) for f in (F.jvp, F.vhp, F.hvp)]
        return jacobian, jacobian.requires_grad, F.hessian(scalar, pair), F.vjp(scalar, pair), products, batched

    compare(program)


def test_vmap_and_random_numbers():
    def program(T, device):
        def draw(**options):
            return T.vmap(lambda x: x + T.rand(()), **options)(T.zeros(2))

        equal = [draw(randomness=kind).diff().item() == 0 for kind in ("same", "different")]
        return equal, raised(draw), raised(lambda: T.vmap(T.add)(T.ones(2), T.ones(3)))

    compare(program)


def test_vmap_draws_the_same_numbers_in_each_replay():
    draw = lazygrad.jit(lazygrad.vmap(lambda x: x + lazygrad.rand(()), randomness="same"))
    pairs = [draw(lazygrad.zeros(2)).tolist() for _ in range(4)]
    assert all(a == b for a, b in pairs) and len({a for a, _ in pairs}) == 4


def test_an_argument_that_is_named_twice():
    compare(lambda T, device: raised(lambda: T.func.grad(T.square, argnums=(0, -1))(T.ones(()))))


def test_trees():
    Pair = collections.namedtuple("Pair", "a b")
    tree = {"z": [1, (2, None)], "a": Pair(3, collections.OrderedDict(k="text")), "d": collections.deque([4], 2)}

    def program(T, device):
        trees = importlib.import_module(f"{T.__name__}.utils._pytree")
        leaves, spec = trees.tree_flatten(tree)
        paired = trees.tree_map(lambda x, y: (x, y), {"a": 1, "b": 2}, {"b": [3], "a": 4})
        misfits = raised(lambda: trees.tree_unflatten([1], spec)), raised(lambda: trees.tree_map(max, [1], [1, 2]))
        doubled = repr(trees.tree_map_only(int, lambda x: 2 * x, tree))
        return leaves, trees.tree_unflatten(leaves, spec) == tree, doubled, paired, misfits

    compare(program)


def test_learning_to_learn(device):
    def program(T, device):
        w, tasks = noise(T, device, 3, 3, grad=True), noise(T, device, 2, 4, 3, seed=1)

        def loss(w, x):
            return (x @ w).tanh().square().mean()

        def adapted(w, x):
            return loss(w - T.func.grad(loss)(w, x), x.flip(1))

        T.vmap(adapted, (None, 0))(w, tasks).sum().backward()
        meta = T.func.grad(lambda w: T.vmap(adapted, (None, 0))(w, tasks).sum())(w.detach())
        captured = T.vmap(T.func.grad(lambda x: loss(w, x)))(tasks)
        return w.grad, meta, meta.requires_grad, T.autograd.grad(captured.square().sum(), w)

    compare(program, device)


def test_jacobians_of_trees():
    def program(T, device):
        x, pair = noise(T, device, 2), {"a": noise(T, device, 2, 1, seed=1), "b": T.tensor(2.0)}

        def f(x, pair):
            return (x * pair["a"], {"b": pair["b"] ** 2}), x + 1

        kinds = T.func.jacfwd, T.func.jacrev, lambda *given, **named: T.func.jacrev(*given, **named, chunk_size=2)
        found = [kind(f, argnums, has_aux=True)(x, pair) for kind in kinds for argnums in (1, (0, 1))]
        return found, [y.requires_grad for y in T.utils._pytree.tree_leaves(found)]

    compare(program)


def test_strategies_of_autograd_functional():
    def program(T, device):
        F, pair = T.autograd.functional, (noise(T, device, 2), noise(T, device, 2, 1, seed=1))

        def f(a, b):
            return a * b.exp(), a.sum()

        def scalar(a, b):
            return f(a, b)[0].square().sum()

        ways = [(False, "reverse-mode"), (True, "reverse-mode"), (True, "forward-mode")]
        found = [(F.jacobian(f, pair, False, False, *way), F.hessian(scalar, pair, False, False, *way)) for way in ways]
        errors = raised(lambda: F.jacobian(f, pair, strict=True)), raised(lambda: F.vjp(f, pair, pair))
        return found, errors, raised(lambda: F.jacobian(f, pair, strategy="forward-mode"))

    compare(program)


def test_linearize():
    x = lazygrad.ones(16)
    y, push = lazygrad.func.linearize(lambda x: lazygrad.nn.functional.dropout(x * x), x)
    assert lazygrad.equal(push(x), 2 * y) and lazygrad.equal(push(3 * x), 6 * y)


def test_linearize_keeps_the_point_and_runs_no_python_again():
    def program(T, device):
        w, x, scales = noise(T, device, 3, 3, grad=True), noise(T, device, 2, 3, seed=1), [2.0]

        def function(x, named):
            scales.append(scales[-1])
            y = (x @ w.t()).relu() * scales[-1] + named["b"]
            return y.softmax(1), {"view": x[1], "max": y.max(1).values}

        y, push = T.func.linearize(function, x, {"b": x[0] * 2})
        first = push(x * 3, {"b": x[1]})
        scales.append(3.0)
        with T.no_grad():
            w.mul_(2), x.add_(1)
        push(x, {"b": x[0]})[0].square().sum().backward()
        batch = T.vmap(lambda t: push(t, {"b": t[0]}))(T.stack([x, x * x]))
        return y, first, push(x, {"b": x[0]}), batch, scales, w.grad, raised(lambda: push(x[0], {"b": x[0]}))

    compare(program)


def test_linearize_agrees_with_jvp_through_writes_and_decompositions():
    def function(x):
        y = (x @ x.mT).relu_()
        y[0] += x[1]
        with lazygrad.no_grad():
            z = y.exp()
        return lazygrad.linalg.inv(y), y.diagonal(), z.split(2), x * lazygrad.from_numpy(x.detach().numpy())

    x, tangent = noise(lazygrad, None, 3, 3), noise(lazygrad, None, 3, 3, seed=1)
    found, wanted = lazygrad.func.linearize(function, x)[1](tangent), lazygrad.func.jvp(function, (x,), (tangent,))[1]
    lazygrad.testing.assert_close(found, wanted)


def test_jit_outside_and_inside():
    func, w = lazygrad.func, lazygrad.nn.Parameter(noise(lazygrad, None, 3, 3))

    def f(x):
        return (x @ w).relu_().sin().sum()

    def transformed(f):
        return lambda xs: (func.vmap(func.grad(f))(xs), func.jacfwd(f)(xs[0]), func.jvp(f, (xs[0],), (xs[1],))[1])

    outside, inside = lazygrad.jit(transformed(f)), transformed(lazygrad.jit(f))
    for seed in range(4):
        xs = noise(lazygrad, None, 2, 3, seed=seed)
        for found in (outside(xs), inside(xs)):
            lazygrad.testing.assert_close(found, transformed(f)(xs))


def test_checkpoints_outside_and_inside():
    func, w = lazygrad.func, noise(lazygrad, None, 3, 3, grad=True)

    def f(x):
        return (x @ w).tanh().square()

    def results(kept):
        g, xs = kept(f), noise(lazygrad, None, 2, 3, seed=1)
        inside = [func.vmap(g)(xs), func.vmap(func.grad(lambda x: g(x).sum()))(xs), func.jacrev(g)(xs[0])]
        inside += [func.jacfwd(g)(xs[0]), func.hessian(g)(xs[0])]
        outside = [kept(func.vmap(f))(xs), kept(func.jacfwd(f))(xs[0]), kept(func.jacrev(f))(xs[0])]
        return [(y, *lazygrad.autograd.grad(y.square().sum(), w)) for y in inside + outside]

    checkpointed = results(lambda f: functools.partial(checkpoint, f, use_reentrant=False))
    lazygrad.testing.assert_close(checkpointed, results(lambda f: f))


def test_a_requested_gradient_and_its_hooks():
    def program(T, device):
        x = T.ones(2, requires_grad=True)
        a = x * 2
        b = a * 3
        for y, factor in ((x, 7), (a, 10), (b, 100)):
            y.register_hook(lambda g, factor=factor: g * factor)
        found = [T.autograd.grad(b.sum(), inputs, retain_graph=True) for inputs in ([a, b], [a], [x, a])]
        a.retain_grad()
        b.sum().backward(inputs=[x, a, b])
        return found, x.grad, a.grad, b.grad

    compare(program)


def test_the_gradient_of_a_singular_determinant(device):
    def program(T, device):
        a, det = T.tensor([[1.0, 2], [2, 4]]), T.linalg.det
        with T.no_grad():
            unrecorded = T.func.grad(det)(a), T.func.vjp(det, a)[1](T.tensor(1.0))
        return T.func.grad(det)(a), T.func.jacrev(det)(a), unrecorded

    compare(program, device)
