"""The index simplifier never changes a value, its bounds hold, and it sees through reshapes."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazygrad.graph import index
from lazygrad.graph.hashes import threefry

N, M = index.size("n", 1, 9, 4), index.size("m", 1, 5, 2)
LOOPS = [index.loop("i", N), index.loop("j", 6), index.loop("k", 4 * N), index.loop("l", N + 2), index.loop("p", N * M)]
LOOPS += [index.loop("q", M), index.loop("r", (N + 1) // 2), index.data("source", 3 * M)]
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24, N, M, 2 * N, 6 * N, N + 2, N * N, N * M, N * M + M, (N + 1) // 2])
RANDOMS = st.randoms(use_true_random=True)


def grow(trees):
    both = st.sampled_from([operator.add, operator.add, operator.sub, index.minimum, index.maximum])
    scaled = st.sampled_from([operator.mul, operator.floordiv, operator.mod, index.ceildiv])
    return st.tuples(both, trees, trees) | st.tuples(scaled, trees, DIVISORS)


TREES = st.recursive(st.sampled_from([N, M, *LOOPS]) | st.integers(-7, 7), grow, max_leaves=8)


def fold(tree, leaf):
    return tree[0](fold(tree[1], leaf), fold(tree[2], leaf)) if isinstance(tree, tuple) else leaf(tree)


def exact(tree, values):
    """Plain arithmetic on integers, with no simplifying."""
    return fold(tree, lambda x: index.evaluate(x, values))


def points(random):
    """Bounds are most often wrong at the ends of a range."""

    def among(low, high):
        return random.choice([low, high, random.randint(low, high)])

    for _ in range(12):
        sizes = {x: among(x.low, x.high) for x in (N, M)}
        yield sizes | {x: among(0, index.evaluate(x.extent, sizes) - 1) for x in LOOPS}


@settings(max_examples=600, deadline=None, derandomize=True)
@given(TREES, DIVISORS, st.sampled_from(LOOPS), RANDOMS)
def test_simplifying_keeps_the_value_and_what_it_proves_is_true(tree, extent, variable, random):
    simplified = fold(tree, lambda x: x)
    stride = index.stride(simplified, variable)
    for values in points(random):
        value, size = exact(tree, values), index.evaluate(extent, values)
        assert index.evaluate(simplified, values) == value
        assert index.low(simplified) <= value <= index.high(simplified)
        assert value >= 0 or not index.nonnegative(simplified)
        assert 0 <= value < size or not index.within(simplified, extent)
        assert value % size == 0 or not index.divides(extent, simplified)
        if stride is not None:
            assert value - exact(tree, values | {variable: 0}) == values[variable] * index.evaluate(stride, values)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(TREES, st.sampled_from(LOOPS), TREES, RANDOMS)
def test_substituting_keeps_the_value(tree, variable, other, random):
    other = (operator.mod, other, variable.extent)
    substituted = index.substitute(fold(tree, lambda x: x), {variable: fold(other, lambda x: x)})
    for values in points(random):
        assert index.evaluate(substituted, values) == exact(tree, values | {variable: exact(other, values)})


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(DIVISORS, min_size=1, max_size=4), RANDOMS)
def test_a_transpose_between_reshapes_finds_numpys_element(shape, random):
    order, flat = random.sample(range(len(shape)), len(shape)), index.loop("flat", index.product(shape))
    at = index.unflatten(flat, shape)
    moved = index.flatten([at[axis] for axis in order], [shape[axis] for axis in order])
    for values in points(random):
        sizes = np.array([index.evaluate(x, values) for x in shape])
        position = random.randrange(sizes.prod())
        want = np.ravel_multi_index(np.array(np.unravel_index(position, sizes))[order], sizes[order])
        assert index.evaluate(moved, values | {flat: position}) == want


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
