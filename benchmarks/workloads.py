"""Benchmark workloads, written once against the PyTorch API.

Each builder takes the framework module `T` and a device name, and
returns a Work: a function to time, and the FLOPs and bytes it cannot avoid.
"""

import itertools
import math
import random
from collections import namedtuple

import numpy as np

Work = namedtuple("Work", "fn args flops bytes grads", defaults=(0, 0, ()))
Train = namedtuple("Train", "loss optimizer flops", defaults=(0,))
WORKLOADS = {}
SOURCE = random.Random()


def workload(builder):
    WORKLOADS[builder.__name__] = builder
    return builder


def noise(shape):
    """Normal values from `SOURCE`, which the runner reseeds so that every framework gets the same."""
    return np.resize(np.random.default_rng(SOURCE.getrandbits(32)).standard_normal(1_000_003, np.float32), shape)


def rand(T, dev, *shape, dtype=None, grad=False):
    x = T.tensor(noise(shape), device=dev).to(dtype or half(T, dev))
    x.sum().item()  # a lazy framework must not defer the upload into the timed region
    return x.detach().requires_grad_(grad)


def half(T, dev):
    return T.float32 if dev == "cpu" else T.bfloat16


def rows(dev):
    return (2048, 4096) if dev == "cpu" else (16384, 4096)


def size(dev):
    return 4 if dev == "cpu" else 2


@workload
def bias_gelu(T, dev):
    m, n = rows(dev)
    return Work(
        lambda x, b: T.nn.functional.gelu(x + b), (rand(T, dev, m, n), rand(T, dev, n)), bytes=2 * m * n * size(dev)
    )


@workload
def softmax(T, dev):
    m, n = rows(dev)
    return Work(lambda x: x.softmax(-1), (rand(T, dev, m, n),), bytes=2 * m * n * size(dev))


@workload
def layer_norm_fwd_bwd(T, dev):
    m, n = rows(dev)
    x, w, b = (rand(T, dev, *s, grad=True) for s in ((m, n), (n,), (n,)))
    return Work(
        lambda x, w, b: T.nn.functional.layer_norm(x, (n,), w, b),
        (x, w, b),
        bytes=5 * m * n * size(dev),
        grads=(rand(T, dev, m, n),),
    )


@workload
def cross_entropy_fwd_bwd(T, dev):
    m, n = (256, 50304) if dev == "cpu" else (8192, 50304)
    y = T.tensor(np.random.default_rng(0).integers(0, n, m), device=dev)
    return Work(
        lambda x: T.nn.functional.cross_entropy(x, y),
        (rand(T, dev, m, n, grad=True),),
        bytes=2 * m * n * size(dev),
        grads=(None,),
    )


@workload
def batch_norm_relu(T, dev):
    shape = (32 if dev == "cpu" else 256, 64, 56, 56)
    w, b = rand(T, dev, 64, dtype=T.float32), rand(T, dev, 64, dtype=T.float32)
    F = T.nn.functional
    return Work(
        lambda x: F.batch_norm(x, None, None, w, b, training=True).relu(),
        (rand(T, dev, *shape),),
        bytes=3 * math.prod(shape) * size(dev),
    )


@workload
def max_pool_fwd_bwd(T, dev):
    x = rand(T, dev, 8, 64, 128, 128, dtype=T.float32, grad=True)
    g = rand(T, dev, 8, 64, 64, 64, dtype=T.float32)
    return Work(lambda x: T.nn.functional.max_pool2d(x, 2), (x,), bytes=10 * x.numel(), grads=(g,))


@workload
def matmul(T, dev):
    n = 1024 if dev == "cpu" else 4096
    return Work(lambda a, b: a @ b, (rand(T, dev, n, n), rand(T, dev, n, n)), flops=2 * n**3)


@workload
def matmul_fp32(T, dev):
    n = 2048 if dev == "cpu" else 4096
    a, b = (rand(T, dev, n, n, dtype=T.float32) for _ in range(2))
    return Work(lambda a, b: a @ b, (a, b), flops=2 * n**3)


@workload
def linear_gelu(T, dev):
    m, k, n = (512 if dev == "cpu" else 8192), 768, 3072
    F = T.nn.functional
    return Work(
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        (rand(T, dev, m, k), rand(T, dev, n, k), rand(T, dev, n)),
        flops=2 * m * k * n,
    )


def attention(T, dev, grad):
    b, h, s, d = (1, 12, 1024, 64) if dev == "cpu" else (4, 16, 4096, 128)
    qkv = tuple(rand(T, dev, b, h, s, d, grad=grad) for _ in range(3))
    return Work(
        lambda *t: T.nn.functional.scaled_dot_product_attention(*t, is_causal=True),
        qkv,
        flops=2 * b * h * s * s * d * (3.5 if grad else 1),
        grads=(rand(T, dev, b, h, s, d),) if grad else (),
    )


@workload
def attention_fwd(T, dev):
    return attention(T, dev, False)


@workload
def attention_fwd_bwd(T, dev):
    return attention(T, dev, True)


@workload
def attention_written_out(T, dev):
    """Soft-capped causal attention in plain ops: no library kernel matches it."""
    b, h, s, d = (1, 12, 1024, 64) if dev == "cpu" else (4, 16, 4096, 128)

    def fn(q, k, v):
        i = T.arange(s, device=dev)
        scores = 30 * T.tanh(q @ k.transpose(-1, -2) / (30 * math.sqrt(d)))
        return scores.masked_fill(i[:, None] < i[None, :], -math.inf).softmax(-1) @ v

    return Work(fn, tuple(rand(T, dev, b, h, s, d) for _ in range(3)), flops=2 * b * h * s * s * d)


@workload
def conv3x3(T, dev):
    n = 8 if dev == "cpu" else 256
    return Work(
        lambda x, w: T.nn.functional.conv2d(x, w, padding=1).relu(),
        (rand(T, dev, n, 128, 28, 28), rand(T, dev, 128, 128, 3, 3)),
        flops=2 * n * 128 * 128 * 9 * 28 * 28,
    )


def trainer(T, dev, model, x, y, amp, flops=0):
    with T.no_grad():
        for name, p in model.named_parameters():
            if p.ndim > 1:
                p.copy_(T.tensor(noise(tuple(p.shape)) / math.sqrt(2 * p.numel() / p.shape[0])))
            elif name.endswith("bias"):
                p.zero_()
    model = model.to(dev)
    x, y = T.tensor(x, device=dev), T.tensor(y, device=dev)

    def loss():
        with T.autocast(dev, dtype=T.bfloat16, enabled=amp and dev != "cpu"):
            logits = model(x)
            return T.nn.functional.cross_entropy(logits.view(-1, logits.shape[-1]), y.view(-1))

    return Train(loss, T.optim.AdamW(model.parameters(), lr=1e-4, fused=True), flops)


def images(n, *shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal((n, *shape), dtype=np.float32), rng.integers(0, 10, n)


@workload
def train_mlp(T, dev):
    nn = T.nn
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    return trainer(T, dev, model, *images(128, 784), amp=False)


@workload
def train_cnn(T, dev):
    nn = T.nn
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(3136, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    return trainer(T, dev, model, *images(128, 1, 28, 28), amp=False)


@workload
def train_resnet18(T, dev):
    nn = T.nn

    def conv(i, o, k, s):
        return nn.Sequential(nn.Conv2d(i, o, k, s, k // 2, bias=False), nn.BatchNorm2d(o))

    class Block(nn.Module):
        def __init__(self, i, o, s):
            super().__init__()
            self.a, self.b = conv(i, o, 3, s), conv(o, o, 3, 1)
            self.skip = conv(i, o, 1, s) if s > 1 else nn.Identity()

        def forward(self, x):
            return (self.b(self.a(x).relu()) + self.skip(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Block(i, o, o // i) for i, o in itertools.pairwise(widths)]
    model = nn.Sequential(
        conv(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    n = 8 if dev == "cpu" else 128
    return trainer(T, dev, model, *images(n, 3, 224, 224), amp=True, flops=3 * 3.64e9 * n)


@workload
def train_gpt(T, dev):
    nn, F = T.nn, T.nn.functional
    cpu = dev == "cpu"
    batch, seq, width, heads, depth, vocab = (4, 256, 384, 6, 6, 8192) if cpu else (16, 1024, 768, 12, 12, 50304)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.n1, self.n2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            q, k, v = (t.view(batch, seq, heads, -1).transpose(1, 2) for t in self.qkv(self.n1(x)).split(width, dim=2))
            a = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(a.transpose(1, 2).reshape(batch, seq, width))
            return x + self.down(F.gelu(self.up(self.n2(x)), approximate="tanh"))

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(vocab, width), nn.Embedding(seq, width)
            self.blocks = nn.Sequential(*[Block() for _ in range(depth)], nn.LayerNorm(width))

        def forward(self, x):
            return F.linear(self.blocks(self.tokens(x) + self.places.weight), self.tokens.weight)

    x, y = np.random.default_rng(0).integers(0, vocab, (2, batch, seq))
    flops = batch * seq * (6 * (12 * depth * width**2 + vocab * width) + 6 * depth * seq * width)
    return trainer(T, dev, GPT(), x, y, amp=True, flops=flops)
