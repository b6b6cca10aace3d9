"""Data parallelism with the parameters, gradients and optimizer state shared out among the ranks."""

from lazygrad.distributed.fsdp import wrap as wrap
from lazygrad.distributed.fsdp.module import FullyShardedDataParallel
from lazygrad.distributed.fsdp.options import (
    BackwardPrefetch,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    ShardingStrategy,
    StateDictType,
)

__all__ = [
    "BackwardPrefetch", "FullOptimStateDictConfig", "FullStateDictConfig", "FullyShardedDataParallel",
    "ShardingStrategy", "StateDictType",
]  # fmt: skip
