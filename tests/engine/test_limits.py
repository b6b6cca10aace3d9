"""A tensor that is too large to exist is refused quickly, in little memory, and harms no other."""

import pytest
from capped import capped

import lazygrad as lg
import lazygrad.nn.functional as F

OVERFLOWING = {
    "zeros": lambda x: lg.zeros(2**40, 2**40),
    "one extent": lambda x: lg.randn(2**64),
    "no elements": lambda x: lg.zeros(2**63, 0),
    "expand": lambda x: x[:1].expand(2**40, 2**40),
    "repeat": lambda x: x.repeat(2**62),
    "broadcast": lambda x: lg.ones(2**33, 1) * lg.ones(2**33),
    "pad": lambda x: F.pad(x, (2**62, 2**62)),
    "arange": lambda x: lg.arange(0, 1, 1e-300),
    "eye": lambda x: lg.eye(2**40),
    "cat": lambda x: lg.cat([x[:1].expand(2**62)] * 4),
}
TOO_LARGE = {
    "zeros": lambda x: lg.zeros(2**40),
    "bytes that overflow": lambda x: lg.zeros(2**62),
    "expand": lambda x: x[:1].expand(2**50) + 1,
    "repeat": lambda x: x.repeat(2**45),
    "pad": lambda x: F.pad(x, (0, 2**45)),
    "arange": lambda x: lg.arange(2**50),
    "product": lambda x: x[:1].expand(2**22, 1) @ x[:1].expand(1, 2**22),
    "a size in the data": lambda x: F.one_hot((x * 2**45).long()),
    "a long sum": lambda x: x[:1].expand(2**50).sum(),
    "a sum that never ends": lambda x: (lg.arange(2**25)[:, None] * lg.arange(2**25)).sum(),
}


@pytest.mark.parametrize("make", OVERFLOWING.values(), ids=OVERFLOWING)
def test_a_size_that_overflows_is_refused_by_the_call(make):
    with capped(), pytest.raises(RuntimeError, match="too large: its size overflows"):
        make(lg.ones(4))


@pytest.mark.parametrize("make", TOO_LARGE.values(), ids=TOO_LARGE)
def test_what_no_device_could_hold_is_refused_by_the_read(make, device):
    x = lg.tensor([1.0, 2.0], device=device)
    pending = x + 1
    with lg.device(device), capped(memory=device == "cpu"), pytest.raises(lg.OutOfMemoryError):
        make(x).tolist()
    assert pending.tolist() == [2, 3]


@pytest.mark.parametrize("cut", [iter, lambda x: x.split(1), lambda x: x.tensor_split(2**40)])
def test_too_many_pieces_are_refused(cut):
    with capped(), pytest.raises(RuntimeError, match="too many"):
        cut(lg.zeros(2**45))


@pytest.mark.parametrize("order", [lg.sort, lg.argsort, lg.median, lg.mode, lg.unique, lambda x: x.topk(1)])
def test_a_row_that_is_too_long_to_sort_is_refused_by_the_call(order):
    with capped(), pytest.raises(lg.OutOfMemoryError, match="too large to sort"):
        order(lg.ones(1).expand(2**45))


def test_a_part_of_such_a_tensor_can_be_read(device):
    assert (lg.ones(1, device=device).expand(2**50) + 1)[-2:].tolist() == [2, 2]
