"""The sampler, against PyTorch's."""

import pytest
from torch.utils.data import DistributedSampler as Oracle

from lazygrad.utils.data.distributed import DistributedSampler


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("length", "ranks"), [(10, 3), (9, 3), (2, 5), (0, 2), (4, 1)])
def test_it_deals_as_pytorch_does(length, ranks, drop_last):
    for rank in range(ranks):
        got, want = (kind(range(length), ranks, rank, False, 0, drop_last) for kind in (DistributedSampler, Oracle))
        assert (list(got), len(got)) == (list(want), len(want))


def test_the_ranks_share_one_order_that_follows_the_epoch():
    samplers, orders = [DistributedSampler(range(30), 3, rank, seed=5) for rank in range(3)], []
    for epoch in (0, 1, 0):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        orders.append([index for sampler in samplers for index in sampler])
        assert sorted(orders[-1]) == list(range(30))
    assert orders[0] == orders[2] != orders[1]


def test_bad_arguments():
    with pytest.raises(ValueError, match="rank 2 is not one of 2"):
        DistributedSampler(range(4), 2, 2)
    with pytest.raises(ValueError, match="init_process_group"):
        DistributedSampler(range(4))
