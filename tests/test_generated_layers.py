"""Random products, convolutions and attention in half precision, at sizes that reach a GPU's templates.

Each layer runs forward and backward with several sizes, so it also meets plans that were made general.
LAZYGRAD_TEST_PROGRAMS=1000:2000 runs those seeds in place of the usual few. A failure prints its settings.
"""

import os
import random

import pytest
import torch
from conftest import BACKENDS
from oracle import assert_same, noise

import lazygrad

CAMPAIGN = os.environ.get("LAZYGRAD_TEST_PROGRAMS")
SEEDS = range(*map(int, CAMPAIGN.split(":"))) if CAMPAIGN else range(3)
DEVICES = [name for name in BACKENDS if CAMPAIGN or name != "opencl"]
LENGTHS = (1, 7, 64, 65, 128, 130, 200, 256, 300)
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}  # as shares of the largest element


def product(rng):
    """Settings, a function of the batch and two lengths that gives the operands' shapes, and the layer."""
    inner, outer, turned = (
        rng.choice((8, 24, 64, 100, 264, 1024)),
        rng.choice((1, 10, 64, 136, 256)),
        rng.random() < 0.5,
    )

    def shapes(batch, m, n):
        return (batch, inner, m) if turned else (batch, m, inner), (outer, inner), (outer,), (batch, m, outer)

    def layer(T, x, weight, bias, residual):
        return T.nn.functional.gelu(T.nn.functional.linear(x.mT if turned else x, weight / 8, bias)) + residual

    return (inner, outer, turned), shapes, layer


def convolution(rng):
    groups, transposed = rng.choice((1, 1, 1, 2)), rng.random() < 0.2
    inputs, outputs, size = rng.choice((3, 8, 32, 64, 72)), rng.choice((5, 16, 64, 136)), rng.choice((1, 2, 3, 3, 5))
    options = {"stride": rng.randint(1, 2), "padding": rng.randint(0, size // 2), "dilation": rng.choice((1, 1, 2))}

    def shapes(batch, m, n):
        channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        return (batch, groups * inputs, 9 + m % 13, 9 + n % 17), (*channels, size, size), (groups * outputs,)

    def layer(T, x, weight, bias):
        return (T.conv_transpose2d if transposed else T.conv2d)(x, weight / 8, bias, groups=groups, **options).tanh()

    return (inputs, outputs, size, groups, transposed, options), shapes, layer


def attention(rng):
    width, heads, packed = rng.choice((16, 32, 40, 64, 64, 128)), rng.choice((1, 2, 4)), rng.random() < 0.5
    shared, mask = rng.choice((heads, 1)), rng.choice(("none", "causal", "window", "bias", "padding", "written out"))

    def shapes(batch, m, n):
        operands = [(heads, m), (shared, n), (shared, n)]
        return *((batch, *(sizes[::-1] if packed else sizes), width) for sizes in operands), (heads, m, n)

    def layer(T, q, k, v, bias):
        q, k, v = (x.transpose(1, 2) if packed else x for x in (q, k, v))
        row, column = T.arange(q.shape[2])[:, None], T.arange(k.shape[2])
        if mask == "written out":
            return (q @ k.mT * width**-0.5).masked_fill(row < column, -T.inf).softmax(-1) @ v
        masks = {
            "window": lambda: (row - column).abs() < 70,
            "bias": lambda: bias,
            "padding": lambda: (bias[0, :1] > -0.5) | (column == 0),
        }
        given = masks[mask]() if mask in masks else None
        return T.nn.functional.scaled_dot_product_attention(q, k, v, given, is_causal=mask == "causal", enable_gqa=True)

    return (width, heads, shared, packed, mask), shapes, layer


def results(T, device, layer, shapes, dtype):
    """PyTorch computes in float32, from the same rounded operands."""

    def operand(shape, seed):
        x = noise(T, device, *shape, dtype=dtype, seed=seed)
        return x.float() if T is torch else x.realize()

    operands = [operand(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
    y = layer(T, *operands)
    return y, *T.autograd.grad(y, operands, operand(y.shape, 9), materialize_grads=True)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("seed", SEEDS)
def test_layer_agrees_with_pytorch(device, seed):
    rng, kind = random.Random(seed), (attention, convolution, product)[seed % 3]
    dtype, (settings, shapes, layer) = rng.choice(list(TOLERANCES)), kind(rng)
    sizes = [rng.randint(1, 4), rng.choice(LENGTHS), rng.choice(LENGTHS)]
    for _ in range(3):
        print(kind.__name__, dtype, settings, shapes(*sizes))
        want = results(torch, "cpu", layer, shapes(*sizes), dtype)
        with lazygrad.device(device):
            got = lazygrad.realize(*results(lazygrad, device, layer, shapes(*sizes), dtype))
        for position, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a.float(), b, 0, TOLERANCES[dtype] * max(b.abs().max().item(), 1), f"result {position}")
        changed = rng.randrange(3)
        sizes[changed] = rng.choice(LENGTHS) if changed else rng.randint(1, 4)
