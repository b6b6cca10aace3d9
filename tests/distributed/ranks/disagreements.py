"""Ranks that do not do the same get an error that names what each does."""

from common import Model, arrays, assert_close, batch, loss_of, raises, sgd, start_afresh

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed import DistError, DistributedDataParallel, FullyShardedDataParallel, ReduceOp

IS_ODD = dist.get_rank() == 1


def check_collectives():
    usual = r"rank 0 .*at all_reduce \(SUM\) of 4 float32 elements"
    for pattern, odd in [
        (r"all_reduce \(SUM\) of 5 float32", lambda: dist.all_reduce(torch.ones(5))),
        (r"all_reduce \(SUM\) of 0 float32", lambda: dist.all_reduce(torch.ones(0))),
        (r"all_reduce \(SUM\) of 4 int32", lambda: dist.all_reduce(torch.ones(4, dtype=torch.int32))),
        (r"all_reduce \(AVG\) of 4 float32", lambda: dist.all_reduce(torch.ones(4), ReduceOp.AVG)),
        (r"broadcast \(root 0\) of 4 float32", lambda: dist.broadcast(torch.ones(4), 0)),
        ("barrier", dist.barrier),
    ]:
        with raises(DistError, f"{usual}.*rank 1 is at {pattern}"):
            odd() if IS_ODD else dist.all_reduce(torch.ones(4))
            torch.synchronize()
        with raises(DistError, "cannot be used after this error"):
            dist.all_reduce(torch.ones(4))
        start_afresh()


def check_models():
    for wrap in (DistributedDataParallel, FullyShardedDataParallel):
        with raises(DistError, r"on rank 1 weight is float32\[2, 3\], trained, where rank 0 has float32\[3, 2\]"):
            wrap(nn.Linear(3, 2, bias=False) if IS_ODD else nn.Linear(2, 3, bias=False))


def check_an_index_out_of_range_stops_every_rank():
    for wrap in (DistributedDataParallel, FullyShardedDataParallel):
        model = wrap(Model())
        optimizer, before = sgd(model), arrays(model.state_dict())
        tokens, targets = batch(0)
        shift = (torch.ones(1, 1) @ torch.full((1, 1), 99.0 * IS_ODD)).long()[0]  # which only the device knows
        loss = loss_of(model, tokens + shift, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        with raises(IndexError, "common.py" if IS_ODD else "on rank 1"):
            (loss if IS_ODD else next(model.parameters()).grad).tolist()
        assert_close(arrays(model.state_dict()), before, 0)
