"""Training with several processes: process groups, collectives, and the wrappers that replicate or shard a model."""

from lazygrad.distributed import fsdp as fsdp
from lazygrad.distributed.collectives import (
    ReduceOp,
    Work,
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    broadcast,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
)
from lazygrad.distributed.ending import guard_the_start
from lazygrad.distributed.fsdp import FullyShardedDataParallel
from lazygrad.distributed.groups import (
    Backend,
    destroy_process_group,
    get_backend,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_available,
    is_initialized,
)
from lazygrad.distributed.objects import all_gather_object, barrier, broadcast_object_list, gather_object
from lazygrad.nn.parallel import DistributedDataParallel
from lazygrad.runtime.distributed.group import ProcessGroup
from lazygrad.runtime.distributed.world import DistError
from lazygrad.utils.data.distributed import DistributedSampler

__all__ = [
    "Backend", "DistError", "DistributedDataParallel", "DistributedSampler", "FullyShardedDataParallel", "ProcessGroup",
    "ReduceOp", "Work", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "barrier",
    "broadcast", "broadcast_object_list", "destroy_process_group", "gather_object", "get_backend", "get_rank",
    "get_world_size", "group", "init_process_group", "is_available", "is_initialized", "reduce", "reduce_scatter",
    "reduce_scatter_tensor",
]  # fmt: skip

guard_the_start()
