"""Random numbers follow their distributions, on every device."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
from conftest import EVERYWHERE
from oracle import compare, raised

import lazygrad as lg

N = 40_000
PINNED = [[0.814887, 0.353734], [0.870588, -1.011263], [42, 41, 67], [4, 2, 3, 0, 1]]  # the draws of seed 7


@pytest.fixture(autouse=True)
def seeded():
    lg.manual_seed(0)


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def assert_frequencies(values, expected):
    """Each count lies within five standard deviations, so an outcome that is impossible never occurs."""
    counts = Counter(values)
    assert set(counts) <= set(expected)
    for outcome, p in expected.items():
        assert abs(counts[outcome] - len(values) * p) <= 5 * math.sqrt(len(values) * p * (1 - p)), outcome


@pytest.mark.parametrize(
    "draw, cdf",
    [
        (lambda: lg.rand(N), lambda x: x),
        (lambda: lg.rand(N, dtype=lg.float64, device="cpu"), lambda x: x),
        (lambda: lg.empty(N).uniform_(-3, 5), lambda x: (x + 3) / 8),
        (lambda: lg.randn(N), normal_cdf),
        (lambda: lg.randn(N, dtype=lg.float64, device="cpu"), normal_cdf),
        (lambda: lg.empty(N).normal_(2, 3), lambda x: normal_cdf((x - 2) / 3)),
        (lambda: lg.normal(lg.ones(N), lg.tensor([2.0])), lambda x: normal_cdf((x - 1) / 2)),
        (lambda: lg.empty(N).exponential_(4), lambda x: 1 - np.exp(-4 * x)),
        (lambda: lg.empty(N).log_normal_(0, 1), lambda x: normal_cdf(np.log(x))),
    ],
)
def test_distribution(draw, cdf):
    values = draw().numpy()
    assert np.abs(cdf(np.sort(values)) - np.arange(N) / N).max() < 2.2 / math.sqrt(N)  # Kolmogorov's test
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 5 / math.sqrt(N)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_half_precision_never_reaches_the_open_end(dtype):
    assert lg.rand(N, dtype=dtype).max().item() < 1
    assert lg.empty(N, dtype=dtype).uniform_(1, 2).max().item() < 2


def test_whole_numbers():
    assert_frequencies(lg.randint(-2, 3, (N,)).tolist(), dict.fromkeys(range(-2, 3), 1 / 5))
    assert_frequencies(lg.randint_like(lg.empty(N), 3).tolist(), dict.fromkeys(range(3), 1 / 3))
    assert_frequencies(lg.empty(N, dtype=lg.int8).random_().tolist(), dict.fromkeys(range(128), 1 / 128))
    assert_frequencies(lg.empty(N).random_(4, 6).tolist(), {4: 0.5, 5: 0.5})
    assert_frequencies(lg.empty(N).random_(2).tolist(), {0: 0.5, 1: 0.5})
    assert_frequencies((lg.empty(N, dtype=lg.int64).random_() >> 62).tolist(), {0: 0.5, 1: 0.5})


def test_coins():
    never, seldom, always = lg.bernoulli(lg.tensor([[0.0], [0.2], [1.0]]).expand(3, N)).tolist()
    assert (set(never), set(always)) == ({0}, {1})
    assert_frequencies(seldom, {0: 0.8, 1: 0.2})
    assert_frequencies(lg.empty(N, dtype=lg.bool).bernoulli_(0.7).tolist(), {False: 0.3, True: 0.7})


def test_choices():
    weights = lg.tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])
    single = {1: 1 / 8, 3: 3 / 8, 4: 4 / 8}
    pairs = {(a, b): single[a] * single[b] / (1 - single[a]) for a, b in itertools.permutations(single, 2)}
    assert_frequencies(weights.multinomial(N, replacement=True).tolist(), single)
    assert_frequencies(weights.expand(N, 6).multinomial(1)[:, 0].tolist(), single)
    assert_frequencies(list(map(tuple, weights.expand(N, 6).multinomial(2).tolist())), pairs)


@pytest.mark.parametrize("n", [0, 1, 2, 1000, 1 << 16, (1 << 18) - 1])
def test_a_permutation_has_each_number_once(n):
    assert sorted(lg.randperm(n).tolist()) == list(range(n))


def test_a_long_permutation_shows_no_pattern():
    n, bins = 100_003, 32
    order = lg.randperm(n).numpy()
    coarse, fine, place = order * bins // n, order % bins, np.arange(n)
    pairs = [(x, y) for x in (coarse, fine) for y in (place * bins // n, place % bins)]
    pairs += [(x[gap:], x[:-gap]) for x in (coarse, fine) for gap in (1, 256)]
    for x, y in pairs:
        counts = np.bincount(x * bins + y, minlength=bins**2)
        assert abs(counts.var() / counts.mean() - 1) < 0.3  # as for independent draws, within five deviations
    assert (order == place).sum() < 8


def test_permutations_are_equally_likely():
    drawn = [tuple(lg.randperm(3).tolist()) for _ in range(600)]
    assert_frequencies(drawn, dict.fromkeys(itertools.permutations(range(3)), 1 / 6))
    long = lg.randperm(N).numpy()
    assert abs(np.corrcoef(long, np.arange(N))[0, 1]) < 5 / math.sqrt(N)
    assert abs(np.corrcoef(long[1:], long[:-1])[0, 1]) < 5 / math.sqrt(N)


def test_a_generator_gives_the_same_draws_on_every_device(device):
    options = {"generator": lg.manual_seed(7), "device": device}
    draws = lg.rand(2, **options), lg.randn(2, **options), lg.randint(100, (3,), **options), lg.randperm(5, **options)
    drawn = [x.tolist() for x in draws]
    for got, want in zip(drawn, PINNED, strict=True):
        assert got == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize(
    "mean, std, a, b",
    [(0, 1, 2, 2.5), (0, 1, 4.5, 9), (0, 1, 8, math.inf), (0, 1, -30, -29.9), (5, 0.1, -2, 2), (0, 1, 1, 7)],
)
def test_a_truncated_normal_in_a_tail(mean, std, a, b, device):
    def beyond(x):
        return math.erfc(abs(x - mean) / std / math.sqrt(2))

    drawn = lg.nn.init.trunc_normal_(lg.empty(N, device=device), mean, std, a, b).tolist()
    assert a <= min(drawn) and max(drawn) <= b + 1e-6
    places = np.sort([(beyond(a) - beyond(x)) / (beyond(a) - beyond(b)) for x in drawn])
    assert np.abs(places - np.arange(N) / N).max() < 2 / math.sqrt(N)


def test_state_can_be_restored():
    lg.rand(3)
    state, first = lg.get_rng_state(), lg.randn(5)
    lg.set_rng_state(state)
    assert lg.randn(5).tolist() == first.tolist() != lg.randn(5).tolist()


def test_a_generator_leaves_the_default_one_alone():
    before = lg.get_rng_state().tolist()
    a, b, c = (lg.rand(4, generator=lg.Generator().manual_seed(seed)).tolist() for seed in (-1, 2**64 - 1, 1))
    assert a == b != c
    assert lg.get_rng_state().tolist() == before


@pytest.mark.parametrize(
    "mistake",
    [
        lambda T: T.randint(3, 3, (1,)),
        lambda T: T.randint(300, (1,), dtype=T.int8),
        lambda T: T.rand(1, dtype=T.int64),
        lambda T: T.randperm(-1),
        lambda T: T.empty(1).uniform_(2, 1),
        lambda T: T.empty(1).normal_(0, -1),
        lambda T: T.normal(T.ones(1), -T.ones(1)),
        lambda T: T.bernoulli(T.tensor([1.5])),
        lambda T: T.multinomial(T.ones(2), 3),
        lambda T: T.multinomial(T.zeros(2), 1),
        lambda T: T.multinomial(T.tensor([1.0, math.nan]), 1),
        lambda T: T.ones(1, requires_grad=True).normal_(),
        lambda T: T.Generator().set_state(T.zeros(3, dtype=T.uint8)),
    ],
)
def test_error(mistake):
    compare(lambda T, _: raised(lambda: mistake(T).tolist()))


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize("rate", [0, 0.3, 9.9, 10, 35, 1e5])
def test_poisson_draws(rate, device):
    stats = pytest.importorskip("scipy.stats")
    lg.manual_seed(0)
    draws = lg.poisson(lg.full((20_000,), float(rate), device=device)).numpy()
    marks = stats.poisson.ppf([0.01, 0.2, 0.5, 0.8, 0.99], rate)
    assert [(draws <= mark).mean() for mark in marks] == pytest.approx(stats.poisson.cdf(marks, rate), abs=0.012)
