"""Subgroups, messages between two ranks, and the collectives that redistribute. They need three ranks."""

import copy
import warnings

from common import Model, arrays, assert_close, raises, sgd

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn

RANK, SIZE = dist.get_rank(), dist.get_world_size()
ENDS, UPPER = dist.new_group([2, 0]), dist.new_group([1, 2])


def check_numbering():
    assert (dist.get_rank(ENDS), dist.get_world_size(ENDS)) == [(0, 2), (-1, -1), (1, 2)][RANK]
    if RANK == 1:
        assert ENDS == dist.GroupMember.NON_GROUP_MEMBER
        return
    assert dist.get_process_group_ranks(ENDS) == [0, 2]
    assert (dist.get_global_rank(ENDS, 1), dist.get_group_rank(ENDS, 2)) == (2, 1)
    with raises(ValueError, r"src is 1, but the ranks are \[0, 2\]"):
        dist.broadcast(torch.ones(1), 1, ENDS)
    with raises(NotImplementedError, "other than group.WORLD"):
        dist.FullyShardedDataParallel(nn.Linear(2, 2), ENDS)
    with raises(ValueError, "different numbers from 0 to 2"):
        dist.new_group([0, 3])


def check_overlapping_groups_in_one_plan():
    x = torch.full((3,), 10.0**RANK)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        dist.all_reduce(x, group=ENDS)
        dist.all_reduce(x, dist.ReduceOp.AVG, UPPER)
    y = x * 2
    dist.all_reduce(y)
    assert (x.tolist(), y.tolist()) == ([[101, 55.5, 55.5][RANK]] * 3, [424] * 3)
    assert len(warned) == (RANK != 2)


def check_roots_are_numbered_in_the_job():
    if RANK == 0:
        return
    x, y, parts, objects = torch.tensor([RANK]), torch.tensor([RANK]), torch.zeros(2), [RANK]
    dist.broadcast(x, 1, UPPER)
    dist.reduce(y, group=UPPER, group_dst=1)
    dist.all_gather_into_tensor(parts, torch.tensor([float(RANK)]), UPPER)
    dist.broadcast_object_list(objects, 2, UPPER)
    dist.barrier(UPPER)
    assert (x.item(), y.item(), parts.tolist(), objects) == (1, [1, 3][RANK - 1], [1, 2], [2])


def check_replicas_and_batch_norm_in_a_subgroup():
    if RANK == 0:
        return
    tokens, alone = torch.arange(8), Model(seed=1)
    model = nn.parallel.DistributedDataParallel(Model(seed=RANK), process_group=UPPER)
    for x, part in ((alone, tokens), (model, tokens[RANK - 1 :: 2])):
        x(part).square().mean().backward()
        sgd(x).step()
    assert_close(arrays(model.state_dict()), arrays(alone.state_dict()))
    rows = torch.arange(12.0).view(6, 2).square()
    got = copy.deepcopy(nn.SyncBatchNorm(2, process_group=UPPER))(rows[RANK - 1 :: 2])
    torch.testing.assert_close(got, nn.BatchNorm1d(2)(rows)[RANK - 1 :: 2])


def check_a_ring_of_large_messages():
    before, after = (RANK - 1) % SIZE, (RANK + 1) % SIZE
    sent, received = torch.arange(200_000).view(400, 500) + RANK, torch.zeros(400, 500, dtype=torch.int64)
    calls = [dist.P2POp(dist.isend, sent.T, after), dist.P2POp(dist.irecv, received.T, before)]
    for work in dist.batch_isend_irecv(calls):
        assert work.wait() and work.is_completed()
    assert torch.equal(received, sent - RANK + before)


def check_tags_senders_and_the_order_with_collectives():
    total, x = torch.ones(()), torch.zeros((), dtype=torch.bfloat16)
    dist.all_reduce(total)  # still pending on rank 1 when it waits for the message
    if RANK == 2:
        works = [dist.isend((total + tag).bfloat16(), 1, UPPER, tag) for tag in (0, 7)]
        assert all(work.wait() for work in works)
        dist.send(torch.empty(0), 0)
    elif RANK == 1:
        assert (dist.recv(x, group=UPPER, tag=7), x.item()) == (2, 10)
        assert (dist.recv(x, 2, UPPER), x.item()) == (2, 3)
    else:
        assert dist.recv(torch.empty(0)) == 2
    with raises(ValueError, "cannot wait for itself"):
        dist.send(x, RANK)
    with raises(RuntimeError, "jit: recv blocks"):
        torch.jit(lambda x: dist.recv(x, 0))(x)


def check_scatter_and_gather():
    x, parts = torch.zeros(2), [torch.zeros(2) for _ in range(SIZE)]
    dist.scatter(x, [torch.tensor([n, -n]).float() for n in range(SIZE)] if RANK == 1 else None, src=1)
    dist.gather(x * 2, parts if RANK == 0 else None, async_op=True).wait()
    assert x.tolist() == [RANK, -RANK]
    assert [part.tolist() for part in parts] == [[2 * n * (RANK == 0), -2 * n * (RANK == 0)] for n in range(SIZE)]
    with raises(ValueError, "must be given on rank 0, and only there"):
        dist.gather(x, None if RANK == 0 else parts)


def check_all_to_all():
    x = torch.arange(6) + 10 * RANK
    dist.all_to_all_single(x, x)
    assert x.tolist() == [10 * n + 2 * RANK + k for n in range(SIZE) for k in range(2)]
    ragged = torch.zeros(3 * RANK, 2)  # every rank sends n rows to rank n
    dist.all_to_all_single(ragged, torch.full((3, 2), float(RANK)), [RANK] * 3, [0, 1, 2])
    assert ragged.tolist() == [[n, n] for n in range(SIZE) for _ in range(RANK)]
    outputs = [torch.zeros(n + 1, dtype=torch.bool) for n in range(SIZE)]
    dist.all_to_all(outputs, [torch.full((RANK + 1,), n == RANK) for n in range(SIZE)])
    assert [x.tolist() for x in outputs] == [[n == RANK] * (n + 1) for n in range(SIZE)]
    with raises(dist.DistError, "rank 1 sends 2 elements to rank 0, which expects 1"):
        dist.all_to_all_single(torch.zeros(3), torch.zeros(6 if RANK == 1 else 3))


def check_a_destroyed_subgroup():
    group = dist.new_group()
    dist.destroy_process_group(group)
    with raises(ValueError, "has been destroyed"):
        dist.barrier(group)
    dist.barrier()
