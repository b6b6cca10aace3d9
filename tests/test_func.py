"""Transforms of functions, and the trees that they take."""

import collections
import importlib

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

import lazygrad

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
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


@slow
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


@slow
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
