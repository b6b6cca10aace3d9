"""Results of `autograd.grad`, and what hooks get, have PyTorch's strides and share memory where PyTorch's do."""

import random

import pytest
import torch
from oracle import compare, noise

import lazygrad
from lazygrad.core.layout.strides import root_storage

FUNCTIONS = {
    "sum": lambda T, a, b: a + b,
    "difference": lambda T, a, b: a - b,
    "scaled": lambda T, a, b: T.add(a, b, alpha=2),
    "computed": lambda T, a, b: (a + b).sin(),
    "transposed": lambda T, a, b: (a.T + b.clone()).sin(),
    "views": lambda T, a, b: a.view(4)[None].squeeze(0) + b.flatten(),
    "joined": lambda T, a, b: T.cat([a, b]),
    "stacked": lambda T, a, b: T.stack([a, b], 1),
    "used twice": lambda T, a, b: a + b + a,
    "product": lambda T, a, b: a * b,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_to_a_gradient_reaches_what_it_does_in_pytorch(name, create_graph):
    def program(T, device):
        a, b = (noise(T, device, 2, 2, grad=True, seed=seed) for seed in (0, 1))
        y = FUNCTIONS[name](T, a, b)
        given = noise(T, device, *y.shape, seed=2)
        first, second = T.autograd.grad(y, (a, b), given, create_graph=create_graph)
        first.detach()[0].mul_(3)
        second.detach().add_(1)
        return first, second, given

    compare(program)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("outer", ["vmap", "jvp"])
def test_so_it_does_inside_another_transform(name, outer):
    def program(T, device):
        def function(a, b):
            y, pull = T.func.vjp(lambda a, b: FUNCTIONS[name](T, a, b), a, b)
            first, second = pull(given := y.detach() * 2)
            first[0].mul_(3)
            second.add_(1)
            return first, second, given

        a, b = (noise(T, device, 3, 2, 2, seed=seed) for seed in (0, 1))
        return T.vmap(function)(a, b) if outer == "vmap" else T.func.jvp(function, (a[0], b[0]), (a[1], b[1]))

    compare(program)


@pytest.mark.parametrize("is_backward", [False, True])
def test_hooks_get_the_gradients_themselves(is_backward):
    def program(T, device):
        x, kept = noise(T, device, 2, 3, grad=True), []
        a, b, given = x * 2, x.T * 3, noise(T, device, 3, 2, seed=1)
        for hooked in x, a, b:
            hooked.register_hook(kept.append)
        y = a.T + b
        found = y.backward(given) if is_backward else T.autograd.grad(y, x, given)
        kept[0][0].add_(1)
        return found, x.grad, given, [(g, g.stride()) for g in kept]

    compare(program)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("write", ["g.mul_(3)", "g.contiguous().mul_(3)", "g.reshape(-1).mul_(3)"])
@pytest.mark.parametrize("head", ["y", "y.sin()", "(y * 2).exp() + y"])
def test_the_backward_of_a_function_gets_the_gradient_itself(name, write, head):
    def program(T, device):
        class Writing(T.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, g):
                seen.append(g.stride())
                return eval(write).view(2, 2)

        (a, b), seen = (noise(T, device, 2, 2, grad=True, seed=seed) for seed in (0, 1)), []
        older = b.cos()
        y = eval(head, {"y": FUNCTIONS[name](T, Writing.apply(a), older)})
        y.backward(given := noise(T, device, *y.shape, seed=2))
        return a.grad, b.grad, given, seen

    compare(program)


def test_the_backward_hook_of_a_module_gets_the_gradient_itself():
    def program(T, device):
        layer, x, seen = T.nn.Tanh(), noise(T, device, 2, 3, grad=True), []
        layer.register_full_backward_hook(lambda _, inputs, outputs: seen.extend(g.stride() for g in inputs + outputs))
        layer(x).sum().backward()
        (layer(x).T * noise(T, device, 3, 2, seed=1)).sum().backward()
        return seen

    compare(program)


UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor frac lgamma
    log log10 log1p log2 logit nan_to_num neg rad2deg reciprocal relu round rsqrt sigmoid sign sin sinc sinh sqrt
    square tan tanh trunc clone contiguous double half flatten tril i0
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus
    softshrink softsign tanhshrink normalize glu
"""
BINARY = """
    add sub mul div pow atan2 copysign fmax fmin fmod hypot logaddexp logaddexp2 maximum minimum remainder xlogy
    matmul dist
"""
REDUCTIONS = "sum mean amax amin nansum nanmean std var norm max min median"
LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits cosine_similarity"

# Calls on `a`, `b` and `c` of shape (2, 4, 4, 4), or on parts of them.
CALLS = {
    "unary": [f"a.{name}()" for name in UNARY.split()] + [f"F.{name}(a)" for name in ACTIVATIONS.split()],
    "binary": [f"a.{name}(b)" for name in BINARY.split()]
    + [f"F.{name}(a, b{', reduction=' + repr('none') if 'loss' in name else ''})" for name in LOSSES.split()]
    + """
        a + 1; 1 - a; a * 2; a / 2; 2 / a; a ** 2; 2 ** a; a + b[0]; a[:1] + b[0]; a * b[:, :1]; a * a; a + a.sin()
        a.add(b, alpha=1); a.add(b, alpha=2); a.addcmul(b, c); a.addcdiv(b, c); a.lerp(b, 0.3); a.lerp(b, c)
        T.where(c > 0, a, b); a.clamp(0, 1); a.clamp(min=0); a.clamp(b, c); a.masked_fill(b > 0, 0); F.dropout(a)
        F.mse_loss(a, b); F.threshold(a, 0, 0); F.prelu(a, b[0, 0, 0])
    """.replace("\n", ";").split(";"),
    "reductions": [f"a.{name}({axis})" for name in REDUCTIONS.split() for axis in ("", "dim=1", "dim=2, keepdim=True")]
    + """
        a.logsumexp(1); a.logsumexp(2, True)
        a.softmax(1); a.log_softmax(-1); a.cumsum(1); a.cumprod(2); a.sort(1); a.topk(2); a[:1].mean(0); a[:1].sum(0)
    """.replace("\n", ";").split(";"),
    "shapes": """
        a.mT; a.permute(2, 0, 3, 1); a.movedim(0, 2); a.reshape(8, 16); a.unflatten(1, (2, 2)); a[None]; a[...]; a[:]
        a[:, :]; a[:, 0:]; a[0:, None, :9]; a[0:]; a[0:,]; a[:,]; a.flatten()[..., :999]
        a.flatten()[:,]; a[0]; a[:1][0]; a[1:]
        a[:, None, ::2]; a.unsqueeze(2); a[:1].squeeze(); a.narrow(0, 0, 2)
        a.expand(2, 4, 4, 4); a.expand(1, 2, 4, 4, 4); a[:1].expand(3, 4, 4, 4); a.diagonal(0, 1, 2); a.unfold(1, 2, 2)
        a.chunk(2, 1); a.unbind(); T.cat([a, b], 1); T.stack([a, b], 2); T.cat([a]); T.stack([a, b] * 5, 1)
        a.flip(1); a.roll(1, 1); a.rot90(1, (1, 2)); a.repeat(1, 2, 1, 1); a[[0, 1]]; a.index_select(1, i)
        a.gather(1, i.expand(2, 4, 4, 4)); a.index_add(1, i, b); a.index_copy(1, i, b); a.index_fill(1, i[:2], 0)
        a.scatter(1, i.expand(2, 4, 4, 4), b); a.scatter_add(1, i.expand(2, 4, 4, 4), b); a.take(i); a.diff()
        a.index_put((i[:2],), b[0]); a.index_put((i[:2],), b[0], True); a.flatten()[...]
        a.contiguous(memory_format=T.channels_last)
        a.clone().mul_(b); a.clone().relu_(); a.clone().add_(b); a.clone().copy_(b); a.clone().zero_()
    """.replace("\n", ";").split(";"),
    "rarer": """
        T.block_diag(a[0, 0], b[0, 0]); T.rsub(a, b); a.repeat(1, 1, 1, 1)
        T.complex(a, b); T.complex(a, b).conj(); T.view_as_real(T.complex(a, b)); a.diff(0); T.hstack([a, b])
        T.einsum("ijkl->lij", a); T.einsum("ijkl->ljki", a)
        T.meshgrid(a.flatten(), b.flatten(), indexing="ij"); a.sum_to_size(2, 1, 4, 4)
        T.atleast_3d(a); +a
        a.clone()[0].mul_(2); (y := a * 1, y[0].mul_(b[0]))[0]; (y := a * 1, y.mT.add_(b))[0]
        (y := a * 1, y[:, 1].copy_(b[:, 0]))[0]; a.clone().mT.relu_()
    """.replace("\n", ";").split(";"),
    "products": """
        a[0, 0].mm(b[0, 0]); a[0, 0] @ b[0, 0].T; a @ b[0, 0]; a[0] @ b[0, 0].T; a[0, 0] @ b; a[0, 0, 0] @ b[0]
        a[0] @ b[0, 0, 0]; a[0, 0, 0] @ b[0, 0]; a[0, 0] @ b[0, 0, 0]; a[0] @ b[0, :1]; a[0].bmm(b[0])
        a[0, 0].addmm(b[0, 0], c[0, 0]); a[0].baddbmm(b[0], c[0]); F.linear(a, b[0, 0]); F.linear(a[0, 0], b[0, 0])
        F.linear(a[0], b[0, 0], c[0, 0, 0]); F.linear(a[0, 0], b[0, 0], c[0, 0, 0]); T.tensordot(a, b, ([1, 3], [2, 1]))
        T.einsum("bhqd,bhkd->bhqk", a, b); T.einsum("bqhd,bkhd->bhqk", a, b); T.einsum("bijk,lj->lbki", a, b[0, 0])
        F.scaled_dot_product_attention(a, b, c); F.scaled_dot_product_attention(a[0], b[0], c[0])
        (a @ b.mT).softmax(-1) @ c
    """.replace("\n", ";").split(";"),
    "layers": """
        F.conv2d(a, b[..., :3, :3]); F.conv2d(a, b); F.conv1d(a[0], b[0]); F.conv_transpose2d(a[:, :2], b)
        F.max_pool2d(a, 2); F.avg_pool2d(a, 2); F.adaptive_avg_pool2d(a, 2); F.adaptive_avg_pool2d(a, 1)
        F.adaptive_max_pool2d(a, 2); F.max_pool1d(a[0], 2); F.avg_pool1d(a[0], 2); F.pixel_shuffle(a, 2)
        F.pixel_unshuffle(a, 2); F.interpolate(a, scale_factor=2); F.interpolate(a, scale_factor=2, mode="bilinear")
        F.pad(a, (1, 1)); F.pad(a, (0, 0)); F.pad(a, (1, -1)); F.pad(a, (1, 1, 1, 1), "reflect")
        F.batch_norm(a, None, None, training=True); F.batch_norm(a, i * 1.0, i + 1.0); F.group_norm(a, 2)
        F.instance_norm(a); F.layer_norm(a, (4,)); F.rms_norm(a, (4,)); F.embedding(i, a[0, 0]); F.unfold(a, 2)
        F.cross_entropy(a[0, 0], i); F.nll_loss(a[0, 0], i); F.cross_entropy(a[0], i.expand(4, 4))
    """.replace("\n", ";").split(";"),
}
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (3, 1, 0, 2)]


def _layouts(T, call, seed):
    """For each gradient, its strides along the axes where they matter, and the first tensor that has its storage."""
    rng = random.Random(seed)

    def arranged(shape, order):
        x = T.ones([shape[axis] for axis in order])
        return x.permute([order.index(axis) for axis in range(len(shape))])

    leaves = [arranged((2, 4, 4, 4), ORDERS[0] if seed < 3 else rng.choice(ORDERS)).requires_grad_() for _ in "abc"]
    names = dict(zip("abc", leaves, strict=True), T=T, F=T.nn.functional, i=T.tensor([1, 0, 3, 2]))
    y = eval(call, names)
    y = y if isinstance(y, T.Tensor) else y[0]
    order = [*range(y.ndim)] if seed % 3 == 0 else rng.sample(range(y.ndim), y.ndim)
    given = T.ones((), dtype=y.dtype).expand(y.shape) if seed % 3 == 1 else arranged(y.shape, order).to(y.dtype)
    found = [g for g in T.autograd.grad(y, leaves, given, allow_unused=True) if g is not None]
    storages = [id(root_storage(x)) if T is lazygrad else x.untyped_storage()._cdata for x in (given, *found)]
    return [(g.stride(), storages.index(storage)) for g, storage in zip(found, storages[1:], strict=True)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", CALLS)
def test_strides_and_sharing(family):
    wrong = {}
    for call in filter(None, map(str.strip, CALLS[family])):
        for seed in range(18):
            with lazygrad.device("cpu"):
                got, want = _layouts(lazygrad, call, seed), _layouts(torch, call, seed)
            if got != want:
                wrong.setdefault(call, []).append(f"{seed}: {got}, but PyTorch gives {want}")
    assert wrong == {}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "formula", ["a + b", "a - b", "a + b.float()", "(a + b).float()", "(a + 1).mT + b.mT", "a + b[None]"]
)
def test_half_precision_gradients_share_as_in_pytorch(formula, dtype):
    def after_a_write(T):
        a, b = (T.ones(3, 4, dtype=getattr(T, dtype), device="cpu", requires_grad=True) for _ in range(2))
        y = eval(formula, {"a": a, "b": b})
        seed = T.ones(*y.shape, dtype=y.dtype, device="cpu")
        gradients = T.autograd.grad(y, [a, b], seed)
        gradients[0].add_(2)
        return [(x.dtype.itemsize, x.float().tolist()) for x in (*gradients, seed)]

    assert after_a_write(lazygrad) == after_a_write(torch)


def test_each_scalar_that_vmap_sorts_has_a_gradient_of_its_own():
    def program(T, device):
        def gradient(x):
            return T.func.vjp(lambda x: x.sort(0).values, x)[1](T.ones((), device=device))[0] * 2

        found = T.vmap(gradient)(noise(T, device, 3))
        found[0].zero_()
        return found

    compare(program)


def test_a_weight_for_each_channel_does_not_broadcast_from_the_last_axis():
    def strides(T):
        x, slopes = (T.ones(*shape, device="cpu", requires_grad=True) for shape in ((2, 3, 5), (3,)))
        return [g.stride() for g in T.autograd.grad(T.nn.functional.prelu(x, slopes).sum(), [x, slopes])]

    assert strides(lazygrad) == strides(torch)
