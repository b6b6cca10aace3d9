"""Whether a second gradient that is zero comes as zeros, as None or as an error, against PyTorch."""

import pytest
from oracle import compare, noise

FUNCTIONS = {
    "reflection": lambda F, x, y: F.pad(x, (1, 1), "reflect"),
    "constant": lambda F, x, y: F.pad(x, (1, 1), value=2),
    "circular": lambda F, x, y: F.pad(x, (1, 1), "circular"),
    "nearest": lambda F, x, y: F.interpolate(x, 3),
    "area": lambda F, x, y: F.interpolate(x, 3, mode="area"),
    "global pool": lambda F, x, y: F.adaptive_avg_pool1d(x, 1),
    "scatter_reduce": lambda F, x, y: x.scatter_reduce(2, y.argsort(), y, "sum"),
    "pool": lambda F, x, y: F.max_pool1d(x, 2),
    "nll_loss": lambda F, x, y: F.nll_loss(x[0], y[0].argmax(1)),
    "prelu": lambda F, x, y: F.prelu(x, y[0, 0, :1]),
    "relu": lambda F, x, y: x.relu(),
    "maximum": lambda F, x, y: x.maximum(y),
    "weighted maximum": lambda F, x, y: x.maximum(y.detach()) * y,
    "clamp": lambda F, x, y: x.clamp(0, 1),
    "product": lambda F, x, y: x * y,
    "matmul": lambda F, x, y: x @ y.mT,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_history_of_a_gradient(name):
    def program(T, device):
        x, y = (noise(T, device, 1, 2, 4, grad=True, seed=seed) for seed in range(2))
        (g,) = T.autograd.grad(FUNCTIONS[name](T.nn.functional, x, y).sum(), x, create_graph=True)
        return g, g.requires_grad and T.autograd.grad(g.sum(), (x, y), allow_unused=True)

    compare(program)


LAYERS = {
    "layer_norm": lambda F, x, w, b: F.layer_norm(x, (4,), w, b),
    "group_norm": lambda F, x, w, b: F.group_norm(x, 2, w, b),
    "linear": lambda F, x, w, b: F.linear(x, w.expand(4, 4), b),
    "addcmul": lambda F, x, w, b: b.addcmul(x, w, value=2),
    "sub": lambda F, x, w, b: x.sub(b, alpha=2),
    "scaled": lambda F, x, w, b: (x + b) * 2,
    "dropout": lambda F, x, w, b: F.dropout(x + b),
    "maximum": lambda F, x, w, b: x.maximum(b),
    "max": lambda F, x, w, b: (x + b).max(1).values,
    "sort": lambda F, x, w, b: (x + b).sort().values,
    "max_pool1d": lambda F, x, w, b: F.max_pool1d(x + b, 2),
    "abs": lambda F, x, w, b: (x + b).abs(),
    "leaky_relu": lambda F, x, w, b: F.leaky_relu(x + b),
    "hardtanh": lambda F, x, w, b: F.hardtanh(x + b),
}
DERIVATIVES = {
    "gradient": lambda T, f, x, v: T.autograd.grad(y := f(x), x, v.sum().expand(y.shape), create_graph=True)[0],
    "vjp": lambda T, f, x, v: T.func.vjp(lambda x: f(x).sum(), x)[1](v.sum())[0],
    "tangent": lambda T, f, x, v: T.func.jvp(f, (x,), (v,))[1],
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_which_parameters_a_derivative_reaches(derivative):
    def program(T, device):
        x, v, w, b = (T.ones(shape, requires_grad=True) for shape in [(2, 4), (2, 4), 4, 4])
        reached = {}
        for name, layer in LAYERS.items():
            found = DERIVATIVES[derivative](T, lambda x, layer=layer: layer(T.nn.functional, x, w, b), x, v)
            reached[name] = [g is None for g in T.autograd.grad(found.sum(), (x, w, b), allow_unused=True)]
        return reached

    compare(program)


@pytest.mark.parametrize("pool", ["avg_pool2d", "adaptive_avg_pool2d", "interpolate"])
def test_the_tangent_of_a_constant_gradient_is_a_constant(pool):
    def program(T, device):
        x, t = noise(T, device, 1, 1, 4, 4), noise(T, device, 1, 1, 4, 4, grad=True)
        return T.func.jvp(T.func.grad(lambda x: getattr(T.nn.functional, pool)(x, 2).sum()), (x,), (t,))[
            1
        ].requires_grad

    compare(program)


def test_the_gradient_of_a_recurrent_relu_reaches_its_biases():
    def program(T, device):
        layer, x = T.nn.RNN(2, 2, nonlinearity="relu"), T.ones(2, 1, 2, requires_grad=True)
        (g,) = T.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return T.autograd.grad(g.sum(), (x, layer.bias_ih_l0), allow_unused=True)

    compare(program)


def test_an_operand_that_is_only_compared_gets_no_first_gradient():
    def program(T, device):
        F, x, y = T.nn.functional, noise(T, device, 2, 2, grad=True), T.ones(2, requires_grad=True)
        results = [F.hinge_embedding_loss(x[0], y), F.cosine_embedding_loss(x, x.t(), y), y.norm(0)]
        results += [f(x, y, interpolation=way) for f in (T.quantile, T.nanquantile) for way in ("lower", "midpoint")]
        return [T.autograd.grad(result.sum(), y, allow_unused=True) for result in results]

    compare(program)
