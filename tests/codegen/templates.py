"""Small programs for a simulated GPU. This imports no PyTorch, so a process of its own starts quickly."""

import numpy as np

import lazygrad

F = lazygrad.nn.functional


def with_gradients(output, *operands):
    return output, *lazygrad.autograd.grad(output, operands, output.detach())


def templates(device, dtype):
    """Pending results that take each of a GPU's templates, on sizes that do not fill their tiles."""

    def make(*shape):
        return lazygrad.tensor(
            np.random.default_rng(0).standard_normal(shape), dtype=dtype, device=device
        ).requires_grad_()

    def quantized(x, integers):
        layer = lazygrad.nn.Linear(x.shape[-1], 9, bias=False)
        layer.weight = lazygrad.nn.Parameter(make(9, x.shape[-1]))
        return lazygrad.quantize(layer, integers)(x)

    q, x, w, rows, weight = make(70, 6), make(2, 8, 5, 6), make(9, 8, 3, 2), make(1100, 64), make(64)
    filters, planes, few = make(8, 1, 3, 3), make(1, 2, 5, 9), make(2, 1, 3, 2)
    tokens, experts = make(41, 24), make(3, 16, 24)
    ends = lazygrad.tensor([5, 5, 39], dtype=lazygrad.int32, device=device)
    return {
        "grouped": with_gradients(F.grouped_mm(tokens, experts.mT, offs=ends), tokens, experts),
        "product": ((make(37, 21) @ make(45, 21).T).relu(), make(2100, 5).T @ make(2100, 7)),
        "attention": with_gradients(F.scaled_dot_product_attention(q, q[:21], q[:21], is_causal=True), q),
        "convolution": with_gradients(F.conv2d(x, w, stride=(2, 1), padding=1), x, w),
        "depthwise": (
            *with_gradients(F.conv2d(x, filters, stride=(1, 2), padding=1, groups=8), x, filters),
            *with_gradients(F.conv2d(planes, few, stride=(2, 1), padding=1, groups=2), planes, few),
        ),
        "rows": (make(3, 700).softmax(1), make(600, 9).amax(0), make(44, 52).T.contiguous()),
        "scan": (make(3, 1100).cumsum(1), make(20, 130).cumsum(0)),
        "fft": (lazygrad.fft.irfft2(lazygrad.fft.rfft2(make(3, 6, 150).float())),),
        "packed": (quantized(make(3, 70), "int4"), quantized(make(600), "int8")),
        "norm": with_gradients(F.layer_norm(rows, (64,), weight), rows, weight),
        "decoder": (decoder_layer(lazygrad, device, dtype=dtype), *cached_step(lazygrad, device, dtype=dtype)),
    }


def decoder_layer(T, device, batch=1, dtype=None):
    """One token through a layer of a language model, in sizes that fill no block."""
    F, width, heads, head, keys = T.nn.functional, 120, 6, 20, 75
    shapes = [(batch, 1, width), (width, width), (40, width), (40, width), (width, width), (170, width), (170, width)]
    shapes += [(width, 170), (batch, 2, keys, head), (batch, 2, keys, head)]
    random = np.random.default_rng(0)
    tensors = [T.tensor(random.standard_normal(x) / 8, dtype=dtype or T.float32, device=device) for x in shapes]
    x, to_q, to_k, to_v, out, gate, up, down, k, v = T.realize(*tensors) if T is lazygrad else tensors
    normed = F.layer_norm(x, (width,))
    q, a, b = (F.linear(normed, w) for w in (to_q, to_k, to_v))
    q = q.view(batch, heads, 1, head)
    mixed = F.scaled_dot_product_attention(q + q.flip(-1), k, v, enable_gqa=True).view(batch, 1, width)
    x = x + F.linear(mixed, out) + a.repeat(1, 1, 3) * b.flip(-1).repeat(1, 1, 3)
    normed = F.rms_norm(x, (width,))
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def cached_step(T, device, shape=(1, 6, 2, 300, 20), position=270, dtype=None):
    """Attention for one token, and the caches that it has been written to. `shape` has the batch, the heads of queries
    and of keys, the keys and their features."""
    (batch, heads, shared, keys, head), random = shape, np.random.default_rng(0)
    shapes = [(batch, heads, 1, head), *[(batch, shared, n, head) for n in (1, 1, keys, keys)]]
    tensors = [T.tensor(random.integers(-32, 32, x) / 16, dtype=dtype or T.float32, device=device) for x in shapes]
    tensors.append(T.tensor([position], device=device))
    q, new_k, new_v, k, v, slot = T.realize(*tensors) if T is lazygrad else tensors
    k.index_copy_(2, slot, new_k - new_k.flip(-1))
    v.index_copy_(2, slot, new_v)
    mask = T.arange(keys, device=device) <= slot[:, None]
    return T.nn.functional.scaled_dot_product_attention(q - q.flip(-1), k, v, mask, enable_gqa=True), k, v
