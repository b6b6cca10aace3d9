"""Dense integer expressions over extreme values. They find faults in the peepholes of the compilers below."""

import random

import numpy as np
import pytest
import torch

import lazygrad
from lazygrad.runtime.backends import open_device

DTYPES = ("uint8", "int8", "int16", "int16", "int32", "int32", "int64")
# a, b and c are smaller expressions, and `other` is one of any dtype.
FORMS = (
    *("(-{a})", "(~{a})", "{a}.abs()", "{a}.sign()", "{a}.relu()", "({k} - {a})"),
    *("({a} {operator} {b})", "({a} {operator} {b})", "({a} {operator} {k})"),
    *("T.maximum({a}, {b})", "T.minimum({a}, {b})", "{a}.clamp(min={k})", "{a}.clamp(max={k})"),
    *("T.where({a} {order} {b}, {c}, {k})", "T.where({a} {order} {k}, {b}, {c})", "T.where({a} {order} {b}, {b}, {a})"),
    *("({a} << {bits})", "({a} >> {bits})", "({a} // {divisor})", "({a} % {divisor})"),
    *("({a} {order} {b}).to(T.{dtype})", "{other}.to(T.{dtype})", "{other}.to(T.{dtype})"),
)
ENDINGS = ("", "", "", ".amax(1)", ".amin(1)", ".argmax(1)", ".argmin(1)", ".sum(1)", ".amax(0)")


def expression(dice, depth, dtype):
    if depth == 0 or dice.random() < 0.12:
        return f"{dtype}[{dice.randrange(3)}]"
    form, negatives = dice.choice(FORMS), () if dtype == "uint8" else (-1, -2, -128)
    dtypes = {"a": dtype, "b": dtype, "c": dtype, "other": dice.choice(DTYPES)}
    return form.format(
        **{name: expression(dice, depth - 1, kind) for name, kind in dtypes.items() if f"{{{name}}}" in form},
        dtype=dtype,
        k=dice.choice((0, 1, 2, 3, 7, 100, 127, *negatives)),
        divisor=dice.choice((1, 2, 3, 8, 127, *negatives[1:])),
        bits=dice.randrange(8),
        operator=dice.choice("+-+-*&|^"),
        order=dice.choice(("<", "<=", "==", "!=", ">", ">=")),
    )


def extreme_values(numbers, dtype, shape):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max, -2, -1, 0, 1, 2, 3]).astype(dtype)
    anything = numbers.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(numbers.random(shape) < 0.5, numbers.choice(edges, shape), anything)


def variables(T, arrays, device):
    return {"T": T} | {dtype: [T.tensor(x, device=device) for x in three] for dtype, three in arrays.items()}


def compare_expressions(device, seed, rounds):
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [(256, 8), (301, 3), (64, 40)][seed % 3]
    arrays = {dtype: extreme_values(numbers, dtype, (3, *shape)) for dtype in DTYPES}
    ours, theirs = variables(lazygrad, arrays, device), variables(torch, arrays, "cpu")
    for _ in range(rounds):
        dtype, ending = dice.choice(DTYPES), dice.choice(ENDINGS)
        texts = [expression(dice, dice.choice((2, 3, 3, 4)), dtype) + ending for _ in range(dice.choice((1, 3, 6)))]
        results = [eval(text, ours) for text in texts]
        lazygrad.realize(*results)
        for text, result in zip(texts, results, strict=True):
            np.testing.assert_array_equal(result.cpu().numpy(), eval(text, theirs).numpy(), text, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_expressions_agree_with_pytorch(device, seed):
    # Only a run on an NVIDIA card can see its assembler's faults, and such runs are few.
    compare_expressions(device, seed, 100 if open_device(device).target.capability else 2)
