"""The enumerations and settings that `FullyShardedDataParallel` takes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class ShardingStrategy(Enum):
    """Only `FULL_SHARD` is supported."""

    FULL_SHARD = auto()
    SHARD_GRAD_OP = auto()
    NO_SHARD = auto()
    HYBRID_SHARD = auto()


class BackwardPrefetch(Enum):
    """A hint that changes nothing."""

    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()


class StateDictType(Enum):
    """Only `FULL_STATE_DICT` is supported."""

    FULL_STATE_DICT = auto()
    LOCAL_STATE_DICT = auto()
    SHARDED_STATE_DICT = auto()


@dataclass
class FullStateDictConfig:
    """With `offload_to_cpu` the device holds one whole tensor at a time. With `rank0_only` the others get nothing."""

    offload_to_cpu: bool = False
    rank0_only: bool = False


@dataclass
class FullOptimStateDictConfig:
    """As `FullStateDictConfig`, for an optimizer."""

    offload_to_cpu: bool = True
    rank0_only: bool = False
