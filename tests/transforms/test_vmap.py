"""`vmap`, against PyTorch's."""

import functools
import itertools

import numpy as np
import pytest
from oracle import compare, noise, raised

import lazygrad


def test_dims_chunks_and_trees(device):
    def program(T, device):
        x, y = noise(T, device, 3, 5, 2), noise(T, device, 5, 3, seed=1)

        def f(pair, scale, *, shift):
            return {"sum": pair["x"].sum(1) * pair["y"] * scale + shift, "same": y[0]}

        dims = {"in_dims": ({"x": -2, "y": 0}, None), "out_dims": {"sum": -1, "same": 0}}
        return [T.vmap(f, **dims, chunk_size=size)({"x": x, "y": y}, 2, shift=y[1]) for size in (None, 2, 9)]

    compare(program, device)


def test_nested_batches(device):
    def program(T, device):
        a, b = noise(T, device, 4, 3), noise(T, device, 2, 3, seed=1)
        outer = T.vmap(lambda x: T.vmap(lambda y: (x @ y, x.sum(), y.cumsum(0)))(b))(a)
        return outer, T.vmap(T.vmap(T.sin, out_dims=0), in_dims=1)(a), T.vmap(T.sum)(a[:0])

    compare(program, device)


def test_writes_and_views_inside(device):
    def program(T, device):
        x, w = noise(T, device, 3, 2, 4), noise(T, device, 4, seed=1, grad=True)

        def f(x):
            y = x.new_zeros(3, 4) * w
            row = y[1]
            y[:2] = x
            y[2] = w
            row.mul_(w).t().add_(1)
            z = x + w
            z.copy_(w)
            z[0, 1] = 5
            x[0].neg_()
            return y, row, z, x[1]

        y, row, z, part = T.vmap(f)(x)
        (y.square().sum() + z.square().sum()).backward()
        before = [t.detach().clone() for t in (y, row, z, part, x)]
        part.zero_()
        row.detach().fill_(7)
        return before, w.grad, x, y

    compare(program, device)


def test_a_write_to_an_outer_tensor_happens_once():
    def program(T, device):
        count = T.zeros(1)
        return T.vmap(lambda x: x * count.add_(1))(T.ones(3, 1)), count

    compare(program)


def test_a_copy_of_a_strided_item_is_a_copy():
    def program(T, device):
        x = noise(T, device, 3, 2)
        return T.vmap(lambda item: item.contiguous().add_(1), in_dims=1)(x), x

    compare(program)


def test_items_with_gaps_keep_their_history_and_strides():
    def program(T, device):
        def f(x):
            return x.exp().sum() * x.sum()

        x = noise(T, device, 2, 3, 2, grad=True)
        results = [T.vmap(g, in_dims=1)(x) for g in (lambda x: x.sin(), T.func.grad(f))]
        results += [T.func.jvp(T.sin, (x[:, 1],), (x[:, 2],))[1]]
        written = T.vmap(T.func.grad(lambda x: x.flatten().mul_(3).sum()), in_dims=1)(x)
        return results, [T.autograd.grad(y.sum(), x) for y in results], written, x

    compare(program)


def test_inputs_that_share_memory_with_numpy():
    def program(T, device):
        array = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
        x, shared = T.from_numpy(array), T.from_numpy(array[0, 0])
        slopes = T.vmap(T.func.grad(lambda x: (x[0] * x[1] * shared[:]).sum()), in_dims=1)(x)
        return slopes, T.vmap(lambda x: x[1].mul_(2) + x[1], in_dims=1)(x), array

    compare(program)


def test_a_batched_index(device):
    def program(T, device):
        def f(x, i):
            y = x.clone()
            y[i] = 5
            return x[i], x[:, i], y

        return T.vmap(f)(noise(T, device, 2, 3, 4), T.tensor([2, 0]))

    compare(program, device)


def test_what_pytorch_refuses():
    def program(T, device):
        x, outer, kept = T.ones(2, 3), T.zeros(3), []
        functions = [
            lambda x: x[0].item(),
            lambda x: x if x[0] > 0 else -x,
            lambda x: x[x > 0],
            lambda x: x.nonzero(),
            lambda x: x.tolist(),
            lambda x: outer.add_(x),
            lambda x: outer.__setitem__(0, x[0]),
            lambda x: x.requires_grad_(),
            lambda x: x + T.rand(3),
            lambda x: T.nn.BatchNorm1d(1)(x[:, None]),
            lambda x: (x, 1),
        ]
        errors = [raised(lambda f=f: T.vmap(f)(x)) for f in functions]
        options = [{"in_dims": 2}, {"in_dims": (0, 0)}, {"in_dims": None}, {"out_dims": None}, {"out_dims": 2}]
        errors += [raised(lambda given=given: T.vmap(T.sin, **given)(x)) for given in (*options, {"chunk_size": 0})]
        T.vmap(lambda x: kept.append(x) or x)(x)
        return errors, raised(lambda: (kept[0] + 1).tolist()), outer

    compare(program)


def test_a_bad_index_raises():
    def program(T, device):
        table, index = noise(T, device, 3, 2), T.tensor([[0], [3]]) * 1
        return raised(lambda: T.vmap(lambda i: T.nn.functional.embedding(i, table))(index).tolist())

    compare(program)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_the_gradient_of_dropout_has_the_same_mask(device, randomness):
    def f(x):
        y = lazygrad.nn.functional.dropout(x, 0.5)
        return y.sum(), y

    x = lazygrad.ones(3, 64, device=device, requires_grad=True)
    inner, y = lazygrad.vmap(lazygrad.func.grad(f, has_aux=True), randomness=randomness)(x)
    assert lazygrad.equal(inner, y) and lazygrad.equal(lazygrad.autograd.grad(y.sum(), x)[0], y)
    assert lazygrad.equal(y[0], y[1]) == (randomness == "same")
    jacobian, y = lazygrad.func.jacrev(lambda x: (f(x)[1],) * 2, has_aux=True)(x[0])
    assert lazygrad.equal(jacobian, y.diag())


def test_randomness_governs_every_generator():
    def program(T, device):
        def draws(randomness, **options):
            def f(x):
                return x + T.rand((), generator=generator)

            return len(set(T.vmap(f, randomness=randomness, **options)(T.zeros(4)).tolist()))

        generator = T.Generator().manual_seed(0)
        return draws("same"), draws("different"), draws("different", chunk_size=3), raised(lambda: draws("error"))

    compare(program)


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_convolutions_with_any_operand_batched(device, transposed):
    def program(T, device):
        convolve = T.nn.functional.conv_transpose1d if transposed else T.nn.functional.conv1d
        x, w = noise(T, device, 3, 2, 4, 5), noise(T, device, 3, 4, 2, 2, seed=1)

        def loss(x, w):
            return convolve(x, w, stride=2, groups=2).square().sum()

        found = []
        for dims in [*itertools.product((0, None), repeat=2)][:3]:
            operands = [t if dim == 0 else t[0] for t, dim in zip((x, w), dims, strict=True)]
            found.append(T.vmap(T.func.grad_and_value(loss, (0, 1)), dims)(*operands))
        return found, T.func.jacrev(lambda w: convolve(x[0], w, groups=2).sum((0, 2)))(w[0])

    compare(program, device, atol=1e-4)


def _model(T):
    nn = T.nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(7, 4, padding_idx=0), nn.Conv1d(4, 4, 3, padding=1)
            self.groups, self.norm, self.head = nn.GroupNorm(2, 4), nn.LayerNorm(4), nn.Linear(4, 7)

        def forward(self, tokens):
            x = self.norm(self.groups(self.conv(self.embed(tokens).mT)).mT.relu())
            x = x + nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) + (x @ x.mT).softmax(-1) @ x
            return nn.functional.cross_entropy(self.head(x).mT, tokens)

    return Model()


def _per_sample_gradients(T, device, count):
    model = _model(T)
    weights = {name: noise(T, device, *x.shape, seed=i) for i, (name, x) in enumerate(model.named_parameters())}
    tokens = (T.arange(count * 5).view(count, 1, 5) * 3) % 7
    return T.vmap(T.func.grad(lambda weights, x: T.func.functional_call(model, weights, x)), (None, 0))(weights, tokens)


def test_gradients_for_each_sample(device):
    compare(lambda T, device: _per_sample_gradients(T, device, 3), device, atol=1e-4)


def test_kernels_do_not_grow_with_the_batch():
    with lazygrad.device("cpu"):
        counts = [len(lazygrad.kernels(*_per_sample_gradients(lazygrad, "cpu", n).values())) for n in (8, 64)]
    assert counts[1] <= counts[0] + 2


def test_an_ensemble_trains_and_keeps_statistics(device):
    def program(T, device):
        models = [T.nn.Sequential(T.nn.Linear(3, 4), T.nn.BatchNorm1d(4), T.nn.ReLU(inplace=True)) for _ in range(2)]
        with T.no_grad():
            for i, x in enumerate(x for model in models for x in model.parameters()):
                x.copy_(noise(T, device, *x.shape, seed=i))
        weights, buffers = T.func.stack_module_state(models)
        x = noise(T, device, 5, 3)
        y = T.vmap(lambda *state: T.func.functional_call(models[0], state, x))(weights, buffers)
        y.square().sum().backward()
        return y, [x.grad for x in weights.values()], buffers, [x.requires_grad for x in buffers.values()]

    compare(program, device, atol=1e-4)


def test_outer_gradients_respect_detach_and_no_grad(device):
    def program(T, device):
        x = noise(T, device, 2, 3, grad=True)

        def f(x):
            y, z = x * 2, x * 3
            with T.no_grad():
                constant, copy = x.exp(), x.clone()
                y[:2].clamp_(-0.5, 0.5)
            z.detach()[0].zero_()
            return (y * z * constant + x.detach() * x + copy).sum()

        total = T.vmap(f)(x)
        return total, T.autograd.grad(total.sum(), x), T.vmap(T.func.grad(f))(x), T.vmap(T.detach)(x).requires_grad

    compare(program, device)


def test_a_view_that_nested_batches_return_keeps_its_history(device):
    def program(T, device):
        x = noise(T, device, 3, 2, 4, 5, grad=True)
        y = T.vmap(T.vmap(lambda item: item.T[1:], out_dims=1))(x)
        return y, T.autograd.grad((y * y).sum(), x)

    compare(program, device)


@pytest.mark.parametrize(
    "function",
    [
        lambda T, x: (x * 2).sin() + x,
        lambda T, x: x.t().double().clone(),
        lambda T, x: T.ones(2, *x.shape) * x + x[0],
        lambda T, x: (x * 2).contiguous(),
        lambda T, x: (x * 2).reshape(-1),
        lambda T, x: (x * 2)[1:].add_(1).flip(0),
        lambda T, x: (x * 2).softmax(0) + x.sum(0),
        lambda T, x: (y := x * 2, y.reshape(-1).add_(1), y.contiguous().mul_(3))[0],
    ],
)
@pytest.mark.parametrize("in_dim", [1, 2])
def test_strides_and_sharing_where_the_batch_is_not_outermost(function, in_dim):
    def program(T, device):
        x = noise(T, device, 2, 3, 4, grad=True)
        y = T.func.vmap(lambda x: function(T, x), in_dims=in_dim, out_dims=1)(x)
        return y, y.stride(), T.autograd.grad((y * y).sum(), x)

    compare(program)


def test_derivatives_where_the_batch_is_not_outermost(device):
    def program(T, device):
        x, w, func = noise(T, device, 2, 3, 4), noise(T, device, 2, 4, seed=1), T.func

        def loss(w, x):
            return (x.cos() * w).sin().reshape(-1).sum()

        def push(x):
            return func.jvp(lambda w: (x * w).sin_(), (w,), (w,))

        twice = func.vmap(func.vmap(lambda x: x.sin() * 2, 1), 2)
        outside = func.jvp(func.vmap(lambda x: x.sin() * w, 1), (x,), (x,))
        return func.vmap(func.grad(loss), (None, 1))(w, x), func.vmap(push, 1)(x), twice(x), outside

    compare(program, device)


@pytest.mark.parametrize(
    "call",
    """
    F.normalize(a); F.glu(a); a ** b; a ** 2; F.mse_loss(a, b, reduction="none"); F.prelu(a, b[0, 0, 0]); a.diff()
    a.rot90(1, (1, 2)); a[0] @ b[0, 0, 0]; a[0, 0] @ b[0, 0]; F.conv2d(a, b[..., :3, :3]); F.conv1d(a[0], b[0])
    F.batch_norm(a, None, None, training=True); F.embedding(T.tensor([1, 0]), a[0, 0]); a.sum(1); a.softmax(1)
    """.strip()
    .replace("\n    ", "; ")
    .split("; "),
)
def test_the_batch_of_a_result_lies_where_pytorchs_does(call):
    def program(T, device):
        def strides(*dims):
            operands = [T.ones([2, 4, 4, 4] if d is None else [*(2, 4, 4, 4)[:d], 3, *(2, 4, 4, 4)[d:]]) for d in dims]
            y = T.vmap(lambda a, b: eval(call, {"a": a, "b": b, "T": T, "F": T.nn.functional}), dims)(*operands)
            return [step for step, extent in zip(y.stride(), y.shape, strict=True) if extent > 1]

        return [strides(*dims) for dims in [(0, 0), (0, None), (None, 0), (1, None), (4, 4), (2, 0)]]

    compare(program)


def _mapped_or_looped(T, function, *batches):
    """PyTorch's loop over the items, where its own batch gives another answer."""
    if T is lazygrad:
        return T.vmap(function)(*batches)
    return T.stack([function(*items) for items in zip(*batches, strict=True)])


def test_autocast_gives_a_batch_the_dtypes_of_its_items():
    def program(T, device):
        xs, w = T.ones(2, 3), T.ones(3, 3)
        functions = [lambda x: T.nn.functional.linear(x, w, w[0]), w.mv, w[0].dot]
        with T.autocast("cpu"):
            return [_mapped_or_looped(T, function, xs) for function in functions]

    compare(program)


@pytest.mark.parametrize("option", [{"padding_idx": 1}, {"scale_grad_by_freq": True}], ids=str)
def test_the_options_of_embedding_apply_to_each_item(option):
    def program(T, device):
        weights, indices = T.ones(2, 4, 1, requires_grad=True), T.tensor([[0, 1, 1], [1, 1, 2]])
        embed = functools.partial(T.nn.functional.embedding, **option)
        own = _mapped_or_looped(T, embed, indices, weights)
        shared = _mapped_or_looped(T, lambda i: embed(i, weights[0]), indices)
        return [T.autograd.grad(y.sum(), weights) for y in (own, shared)]

    compare(program)
