"""Each collective against NumPy, and the order that they keep."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from common import raises, start_afresh

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad.distributed import ReduceOp
from lazygrad.runtime.distributed import mpi
from lazygrad.runtime.distributed.group import job

RANK, SIZE = dist.get_rank(), dist.get_world_size()
ORACLES = {
    ReduceOp.SUM: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def everyones(dtype, *shape):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    low = 0 if dtype in (torch.bool, torch.uint8) else -3
    values = np.random.default_rng(0).integers(low, 2 if dtype is torch.bool else 4, (SIZE, *shape))
    return values, torch.tensor(values[RANK].tolist(), dtype=dtype).reshape(shape)


def check_every_reduction_of_every_dtype():
    for dtype in FLOATS + OTHERS:
        for op, oracle in list(ORACLES.items())[: 4 if dtype in FLOATS else None]:
            values, x = everyones(dtype, 9)
            dist.all_reduce(x, op)
            want = oracle.reduce(values)
            assert x.tolist() == (want != 0 if dtype is torch.bool else want).tolist(), (dtype, op, x)


def check_averages():
    x, large = torch.tensor([RANK, 1.0]), torch.tensor([60000.0], dtype=torch.float16)
    dist.all_reduce(x, ReduceOp.AVG)
    dist.all_reduce(large, ReduceOp.AVG)
    assert x.tolist() == [(SIZE - 1) / 2, 1]
    assert abs(large.item() - 60000) <= 64


def check_the_other_collectives():
    for dtype in (torch.float32, torch.bfloat16):
        values, x = everyones(dtype, SIZE, 5)
        sent, summed, part, listed = x.clone(), x.clone(), x.new_empty(5), x.new_empty(5)
        whole, each = x.new_empty(SIZE * SIZE, 5), [torch.empty_like(x) for _ in range(SIZE)]
        dist.broadcast(sent, SIZE - 1)
        dist.reduce(summed, SIZE - 1)
        dist.reduce_scatter_tensor(part, x)
        dist.reduce_scatter(listed, list(x), ReduceOp.MAX)
        dist.all_gather_into_tensor(whole, x)
        dist.all_gather(each, x)
        torch.realize(sent, summed, part, listed, whole, *each)
        assert sent.tolist() == values[-1].tolist()
        assert summed.tolist() == (values.sum(0) if RANK == SIZE - 1 else values[RANK]).tolist()
        assert part.tolist() == values.sum(0)[RANK].tolist()
        assert listed.tolist() == values.max(0)[RANK].tolist()
        assert whole.tolist() == values.reshape(-1, 5).tolist()
        assert [y.tolist() for y in each] == values.tolist()
        assert x.tolist() == values[RANK].tolist()


def check_messages_beyond_the_largest_count_go_in_parts():
    with mock.patch.object(mpi, "MAX_BYTES", 13):
        check_the_other_collectives()
        check_views_parameters_and_empty_tensors()


def check_a_library_without_threads_is_not_called_from_one():
    with mock.patch.object(job.world, "takes_any_thread", False), ThreadPoolExecutor() as threads:
        dist.barrier()
        with raises(dist.DistError, "only from the thread that started it"):
            threads.submit(dist.barrier).result()
    start_afresh()


def check_views_parameters_and_empty_tensors():
    values, x = everyones(torch.float32, 3, 4)
    before, scalar, nothing = x.clone(), torch.tensor(1.0, requires_grad=True), torch.zeros(0, 3)
    dist.all_reduce(x.T[1:3])
    dist.all_reduce(nothing)
    assert dist.all_reduce(scalar, async_op=True).wait()
    want = values[RANK].copy()
    want[:, 1:3] = values.sum(0)[:, 1:3]
    assert (x.tolist(), before.tolist()) == (want.tolist(), values[RANK].tolist())
    assert (scalar.item(), scalar.is_leaf, nothing.shape) == (SIZE, True, (0, 3))


def check_none_is_merged_dropped_or_reordered():
    """Rank 0 runs each at once, so any that another rank's plan lost or moved would meet the wrong partner."""
    x = torch.tensor([1.0, 2.0])
    results = []
    for tensor in (x.clone(), x.clone(), torch.ones(3), x * 2, torch.ones(5)):
        dist.all_reduce(tensor)
        results.append(tensor if RANK == 0 or len(tensor) == 2 else None)
        if RANK == 0:
            torch.realize(tensor)
    del tensor
    assert RANK == 0 or len(torch.kernels(results[3])) > 0  # which runs nothing
    assert results[3].tolist() == [2 * SIZE, 4 * SIZE]
    assert results[1].tolist() == results[0].tolist() == [SIZE, 2 * SIZE]


def check_changing_sizes_settle_on_one_plan():
    for length in range(2, 9):
        plans, whole = torch.stats().plans_built, torch.empty(SIZE * length)
        dist.all_gather_into_tensor(whole, torch.arange(length) + 10.0 * RANK)
        assert whole.tolist() == [n + 10 * rank for rank in range(SIZE) for n in range(length)]
    assert torch.stats().plans_built == plans


def check_jit_repeats_them():
    calls = []

    def step(x):
        calls.append(None)
        dist.all_reduce(torch.ones(3))  # whose result is not used
        y = x * 2
        dist.all_reduce(y, async_op=True).wait()
        return y + 1

    step = torch.jit(step) if RANK else step
    for n in range(5):
        pending = torch.tensor([float(n)] * 4)
        dist.all_reduce(pending)
        assert step(torch.tensor([float(n + RANK)])).item() == 2 * sum(range(n, n + SIZE)) + 1
        assert pending.tolist() == [n * SIZE] * 4
    assert len(calls) < 5 or not RANK
    with raises(RuntimeError, "jit: barrier blocks"):
        torch.jit(dist.barrier)()


def check_a_checkpoint_does_not_repeat_them():
    def layer(x):
        scale = torch.tensor([2.0]) * 1
        dist.all_reduce(scale)
        return (x * scale).square()

    x = torch.tensor([1.0], requires_grad=True)
    (torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False) if RANK else layer(x)).backward()
    assert x.grad.item() == 8 * SIZE**2


def check_threads_and_devices_keep_one_order():
    a, b, c = torch.ones(2), torch.ones(3, device="cpu"), torch.ones(4)
    dist.all_reduce(a)
    thread = threading.Thread(target=dist.all_reduce, args=(b,))
    thread.start() or thread.join() if RANK else thread.run()
    dist.all_reduce(c)
    assert [x.tolist()[0] for x in (c, b, a)] == [SIZE] * 3


def check_objects():
    everyone, at_root, sent = [None] * SIZE, [None] * SIZE, [{"from": RANK}, torch.tensor([RANK])]
    dist.all_gather_object(everyone, "x" * RANK)
    dist.gather_object(RANK, at_root if RANK == 1 else None, dst=1)
    dist.broadcast_object_list(sent, src=1)
    dist.barrier()
    assert everyone == ["x" * rank for rank in range(SIZE)]
    assert at_root == (list(range(SIZE)) if RANK == 1 else [None] * SIZE)
    assert sent[0] == {"from": 1} and sent[1].tolist() == [1]
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(RANK), str(RANK), str(SIZE)]


def check_bad_arguments():
    x = torch.ones(4)
    for kind, pattern, call in [
        (ValueError, "src is 9, but the ranks are 0 to", lambda: dist.broadcast(x, 9)),
        (ValueError, "either dst or group_dst", lambda: dist.reduce(x)),
        (TypeError, "takes tensors, not float", lambda: dist.all_reduce(1.0)),
        (TypeError, "must be a ReduceOp", lambda: dist.all_reduce(x, "sum")),
        (RuntimeError, "AVG does not take int64", lambda: dist.all_reduce(x.long(), ReduceOp.AVG)),
        (RuntimeError, "BOR does not take float32", lambda: dist.all_reduce(x, ReduceOp.BOR)),
        (RuntimeError, "expanded", lambda: dist.all_reduce(x.expand(2, 4))),
        (ValueError, "tensor_list has 1 tensors", lambda: dist.all_gather([x], x)),
        (ValueError, f"needs one of {4 * SIZE} elements", lambda: dist.all_gather_into_tensor(x, x)),
        (TypeError, "one dtype", lambda: dist.reduce_scatter_tensor(x.double(), x.repeat(SIZE))),
        (ValueError, "group='other'", lambda: dist.all_reduce(x, group="other")),
        (ValueError, "a place for each", lambda: dist.all_gather_object([], 1)),
        (ValueError, "a process group already", dist.init_process_group),
    ]:
        with raises(kind, pattern):
            call()
    dist.all_reduce(x, group=dist.group.WORLD)
    assert x.tolist() == [SIZE] * 4


def under_a_memory_limit():
    """Of 1 MiB, in which the plan's buffers do not fit together."""
    tensors = [torch.from_numpy(np.full(60_000, n + RANK, np.float32)) for n in range(6)]
    wholes = [torch.empty(SIZE, 60_000) for _ in tensors]
    for whole, x in zip(wholes, tensors, strict=True):
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole, x)
    torch.realize(*wholes)
    assert [np.unique(x.numpy()).tolist() for x in wholes] == [[sum(range(n, n + SIZE))] for n in range(6)]
    assert torch.stats().peak_bytes < 2 << 20


def check_a_profile_has_the_line_and_the_range_of_a_collective():
    x = torch.ones(4)
    with torch.profiler.profile() as recorded, torch.profiler.record_function("sum"):
        dist.all_reduce(x)
    [event] = [x for x in recorded.events() if x.name == "all_reduce"]
    assert event.stack[0].startswith(__file__) and event.details["ranges"] == ["sum"] and x.tolist() == [SIZE] * 4
