"""The index simplifier never changes a value, its bounds hold, and it sees through reshapes."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazygrad.graph import index
from lazygrad.graph.hashes import threefry

N = index.size("n", 1, 9, 4)
VARIABLES = [N, index.loop("i", N), index.loop("j", 6), index.loop("k", 4 * N), index.loop("l", N + 2)]
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, N, 2 * N, 6 * N, N + 2, N * N])


def grow(trees):
    both = st.sampled_from([operator.add, operator.sub, index.minimum, index.maximum])
    scaled = st.sampled_from([operator.mul, operator.floordiv, operator.mod])
    return st.tuples(both, trees, trees) | st.tuples(scaled, trees, DIVISORS)


def fold(tree, leaf):
    return tree[0](fold(tree[1], leaf), fold(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(
    st.recursive(st.sampled_from(VARIABLES) | st.integers(-7, 7), grow, max_leaves=8), st.randoms(use_true_random=True)
)
def test_simplifying_keeps_the_value(tree, random):
    simplified = fold(tree, lambda x: x)
    for _ in range(12):
        values = {N: random.randint(1, 9)}
        values |= {x: random.randrange(index.evaluate(x.extent, values)) for x in VARIABLES[1:]}
        exact = fold(tree, lambda x: index.evaluate(x, values))  # noqa: B023
        assert index.evaluate(simplified, values) == exact
        assert index.low(simplified) <= exact <= index.high(simplified)
        assert exact >= 0 or not index.nonnegative(simplified)


@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 7, 2), (N, 6), (3, N, 4), (2, N + 2), (N, N, 2)], ids=str)
def test_flattening_and_unflattening_cancel(shape):
    flat = index.loop("flat", index.product(shape))
    assert index.flatten(index.unflatten(flat, shape), shape) == flat
    point = tuple(0 if extent == 1 else index.loop(f"i{axis}", extent) for axis, extent in enumerate(shape))
    assert index.unflatten(index.flatten(point, shape), shape) == point


def test_lanes_stay_contiguous_through_a_reshape():
    i, lane = index.loop("i", 100), index.loop("lane", 8)
    assert index.stride((i * 8 + lane) // 32 * 1000 + (i * 8 + lane) % 32, lane) == 1
    assert index.stride((i * 8 + lane) // 12 * 1000 + (i * 8 + lane) % 12, lane) is None


def test_threefry_gives_the_published_answer():
    zero = np.zeros(1, np.uint32)
    assert [int(word[0]) for word in threefry((zero, zero), (zero, zero), rounds=20)] == [0x6B200159, 0x99BA4EFE]
