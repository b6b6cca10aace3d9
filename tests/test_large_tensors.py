"""Tensors of more than 2³¹ elements. They hold single bytes or are expanded, so a test takes at most 7 GB."""

import numpy as np
import pytest
from conftest import EVERYWHERE
from numpy.testing import assert_array_equal

import lazygrad as lg
from lazygrad.runtime.backends import open_device

pytestmark = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")

ROWS, COLUMNS = 32_771, 65_537  # both prime
COUNT = ROWS * COLUMNS
LIMIT = 1 << 31
PLACES = [0, 1, LIMIT // 2 + 1, LIMIT - 1, LIMIT, LIMIT + 1, COUNT - 2, COUNT - 1]
SOME_ROWS = [0, 1, ROWS // 2, LIMIT // COLUMNS, ROWS - 2, ROWS - 1]
DOWN, ACROSS = (np.random.default_rng(n).integers(0, 100, n, np.uint8) for n in (ROWS, COLUMNS))


@pytest.fixture(autouse=True)
def on_a_large_device(device):
    opened = open_device(device)
    if opened.target.emulates_threads or opened.pool.capacity < 12 << 30:
        pytest.skip("it needs the CPU or a GPU, with 12 GiB")
    with lg.device(device):
        yield
    opened.empty_pool()


def table():
    """Its rows all differ, so a wrapped offset gives other values."""
    return (lg.tensor(DOWN)[:, None] + lg.tensor(ACROSS)).realize()


def rows(which):
    return DOWN[which, None] + ACROSS


def elements(places):
    row, column = np.divmod(places, COLUMNS)
    return DOWN[row] + ACROSS[column]


def at(x, places):
    """Read from the stored tensor, so that all of it has been computed."""
    return x.realize()[lg.tensor(places)].numpy()


def test_download_and_upload():
    array = table().numpy()
    for start in range(0, ROWS, 1024):
        assert (array[start : start + 1024] == rows(slice(start, start + 1024))).all()
    array[-1, -1] = 255
    assert_array_equal(at(lg.tensor(array).view(-1), PLACES), [*elements(PLACES[:-1]), 255])


def test_elementwise_calls():
    x = table().view(-1)
    assert_array_equal(at(x * 3 + 1, PLACES), elements(PLACES) * 3 + 1)
    assert_array_equal(at(x > 99, PLACES), elements(PLACES) > 99)
    x.add_(7)
    assert_array_equal(at(x, PLACES), elements(PLACES) + 7)


def test_positions():
    assert at((lg.arange(COUNT) >> 24).to(lg.uint8), PLACES).tolist() == [place >> 24 for place in PLACES]
    assert lg.arange(1 << 33)[-2:].tolist() == [(1 << 33) - 2, (1 << 33) - 1]
    assert_array_equal(at(table().triu(5), SOME_ROWS), rows(SOME_ROWS) * (np.arange(COLUMNS) >= np.c_[SOME_ROWS] + 5))


def test_reductions():
    x, down, across = table(), DOWN.astype(np.int64), ACROSS.astype(np.int64)
    assert x.sum().item() == down.sum() * COLUMNS + across.sum() * ROWS
    assert_array_equal(x.sum(1).numpy(), down * COLUMNS + across.sum())
    assert_array_equal(x.amax(0).numpy(), across + down.max())
    assert x.float().mean().item() == pytest.approx(down.mean() + across.mean(), rel=1e-4)


def test_a_count_past_32_bits():
    assert (lg.tensor(ACROSS) < 200).expand(2 * ROWS, COLUMNS).sum().item() == 2 * COUNT


def test_argmax():
    x = table().view(-1)
    x[LIMIT + 9] = x[COUNT - 1] = 255
    assert x.argmax().item() == LIMIT + 9


def test_slices():
    x = table().view(-1)
    for start, stop, step in (LIMIT - 5, LIMIT + 5, 1), (COUNT - 70, COUNT, 1), (3, COUNT, 1 << 20):
        assert_array_equal(x[start:stop:step].numpy(), elements(np.arange(start, stop, step)))
    assert [x[place].item() for place in PLACES] == elements(PLACES).tolist()
    assert_array_equal(x.view(ROWS, COLUMNS)[:, -1].numpy(), DOWN + ACROSS[-1])
    x[LIMIT - 2 : LIMIT + 2] = 255
    assert x[LIMIT - 3 : LIMIT + 3].tolist() == [elements(LIMIT - 3), *[255] * 4, elements(LIMIT + 2)]


def test_views_that_move_everything():
    x = table()
    assert_array_equal(at(x.T.contiguous(), [0, COLUMNS - 1]), DOWN + ACROSS[[0, -1], None])
    assert_array_equal(at(x.view(-1).flip(0), PLACES), elements(COUNT - 1 - np.array(PLACES)))


def test_gather():
    x = table()
    assert_array_equal(x.view(-1).gather(0, lg.tensor(PLACES)).numpy(), elements(PLACES))
    assert_array_equal(x[lg.tensor(SOME_ROWS, dtype=lg.int32)].numpy(), rows(SOME_ROWS))
    assert_array_equal(x.view(-1)[lg.tensor([-1, -COUNT])].numpy(), elements([COUNT - 1, 0]))
    assert_array_equal(at(x.index_select(0, lg.arange(ROWS).flip(0)), [0, ROWS - 1]), rows([ROWS - 1, 0]))
    with pytest.raises(IndexError):
        x.view(-1)[lg.tensor([(1 << 32) + 1])].tolist()


def test_scatter():
    x = lg.zeros(COUNT, dtype=lg.uint8).realize()
    x.scatter_(0, lg.tensor(PLACES), lg.arange(1, 9, dtype=lg.uint8))
    x.view(ROWS, COLUMNS).index_add_(0, lg.tensor([ROWS - 1] * 2), lg.ones(2, COLUMNS, dtype=lg.uint8))
    assert at(x, PLACES).tolist() == [1, 2, 3, 4, 5, 6, 9, 10]
    assert x.sum().item() == 36 + 2 * COLUMNS


def test_cat_and_pad():
    x, tail = table().view(-1), lg.tensor([201, 202], dtype=lg.uint8)
    assert at(lg.cat([x, tail]), [*PLACES, COUNT, COUNT + 1]).tolist() == [*elements(PLACES), 201, 202]
    padded = lg.nn.functional.pad(x, (1, 1), value=203)
    assert at(padded, [0, LIMIT + 1, COUNT, COUNT + 1]).tolist() == [203, *elements([LIMIT, COUNT - 1]), 203]


@pytest.mark.parametrize(
    "draw", [lambda n: lg.rand(n) < 0.5, lambda n: lg.dropout(lg.ones(n), 0.5, True) > 0], ids=["rand", "dropout"]
)
def test_random_numbers_do_not_repeat(draw):
    first, *others = draw(1 << 33).view(4, LIMIT)[:, :4096].clone().numpy()  # the rest is never computed
    for other in others:
        assert 0.45 < other.mean() < 0.55 and 0.45 < (other == first).mean() < 0.55


def test_stored_random_numbers():
    x = (lg.rand(COUNT) < 0.25).realize()
    for part in x[:100_000], x[-100_000:]:
        assert part.float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_product_of_a_large_operand():
    picks = np.random.default_rng(0).integers(0, 2, (COLUMNS, 16)).astype(np.float32)
    expected = DOWN[:, None] * picks.sum(0) + ACROSS @ picks  # float32 holds these integers exactly
    assert_array_equal((table().float() @ lg.tensor(picks)).numpy(), expected)


def test_a_product_with_a_large_result():
    left, right = np.c_[DOWN, np.ones(ROWS)], np.r_[[np.ones(COLUMNS)], [ACROSS]]
    product = lg.tensor(left, dtype=lg.bfloat16) @ lg.tensor(right, dtype=lg.bfloat16)
    assert_array_equal(at(product.to(lg.uint8), SOME_ROWS), rows(SOME_ROWS))


def test_a_size_that_grows_past_the_limit():
    """By then the plan takes the size as an argument."""
    for count in 3, 5, 7, ROWS:
        x = lg.tensor(DOWN[:count])[:, None] + lg.tensor(ACROSS)
        assert_array_equal(at(x, [count - 1]), rows([count - 1]))
