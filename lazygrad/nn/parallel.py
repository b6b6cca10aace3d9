"""Data parallelism with a whole copy of the model on each rank."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from lazygrad.core.aliasing.writes import store
from lazygrad.core.base import mode, wrap
from lazygrad.core.device import DeviceLike, device_name
from lazygrad.core.gradients.after_backward import identities, watch
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.record import effects
from lazygrad.graph import dtypes
from lazygrad.nn.modules.data_parallel import DataParallel, moved
from lazygrad.nn.modules.module import Module
from lazygrad.ops.collectives import exchange, messages, refuse_arguments, share_faults
from lazygrad.ops.creation import zeros_like
from lazygrad.ops.replicas import check_same_model, copy_from_rank
from lazygrad.runtime.distributed.group import ProcessGroup, job
from lazygrad.tensors.tensor import Tensor

__all__ = ["DataParallel", "DistributedDataParallel"]

MEBIBYTE = 1 << 20


class DistributedDataParallel(Module):
    """Starts every rank from rank 0's parameters and buffers, and averages gradients once for each forward pass."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
    ) -> None:
        super().__init__()
        refuse_arguments(
            "DistributedDataParallel",
            delay_all_reduce_named_params=delay_all_reduce_named_params,
            param_to_hook_all_reduce=param_to_hook_all_reduce,
            mixed_precision=mixed_precision,
            device_mesh=device_mesh,
        )
        group = job.group(process_group)
        _check_placement(module, device_ids, output_device)
        if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
            raise ValueError(f"DistributedDataParallel: bucket_cap_mb cannot be {bucket_cap_mb}")
        self.module, self.dim, self.broadcast_buffers = module, dim, broadcast_buffers
        self.device_ids, self.output_device = list(device_ids) if device_ids else None, output_device
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.bucket_bytes_cap = int((25 if bucket_cap_mb is None else bucket_cap_mb) * MEBIBYTE)
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._subgroup = None if group is job.current else group
        self._averages = False  # whether a forward pass is waiting for a backward pass to average
        self._label = f"DistributedDataParallel {group._count_model()}"
        if init_sync:
            members = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
            check_same_model("DistributedDataParallel", members, group)
            copy_from_rank([x for _, x in members], f"the start of {self._label}", 0, group)
            effects.launch_pending()

    @property
    def process_group(self) -> ProcessGroup:
        return job.group(self._subgroup)

    @property
    def reducer(self) -> _Reducer:
        return _Reducer(self)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """The settings, which training libraries read to suggest better ones."""
        return {
            "rank": self.process_group.rank(),
            "world_size": self.process_group.size(),
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "find_unused_parameters": self.find_unused_parameters,
            "static_graph": self.static_graph,
        }

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        refuse_overrides(self, "_pre_forward", "_post_forward", "_sync_buffers")
        if self.broadcast_buffers and self.require_forward_param_sync:
            buffers = list(self.module.buffers())
            copy_from_rank(buffers, f"the buffers of {self._label}", self.bucket_bytes_cap, self._subgroup)
        self.require_forward_param_sync = mode.grad and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self.reducer.prepare_for_backward()
        if self.device_ids:
            inputs, kwargs = moved((inputs, kwargs), self.device_ids[0])
        return self._run_ddp_forward(*inputs, **kwargs)

    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of forward passes in here stay on their rank, until a later pass averages the totals."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _after_backward(self, reached: Collection[int]) -> None:
        """Average the gradients in buckets, last layer first. The scheduler starts each as soon as it is ready."""
        trained = {name: x for name, x in self.module.named_parameters() if x._wants_gradient} if self._averages else {}
        if not any(identity in reached for identity in identities(trained.values())):
            return
        self._averages, parameters = False, list(trained.values())[::-1]
        missing = [x for x in parameters if x._grad is None]
        if missing and not (self.find_unused_parameters or self.static_graph):
            raise RuntimeError(_unused_message([name for name, x in trained.items() if x._grad is None]))
        has_gradient = [x._grad is not None for x in parameters]
        for x in missing:
            x._grad = zeros_like(x)
        self._average([x._grad for x in parameters if x._grad is not None])
        for device in dict.fromkeys(x._spec.device for x in parameters):
            share_faults(device, [x._grad for x in parameters if x._grad is not None], self._subgroup)
        if self.find_unused_parameters or self.static_graph:
            self._drop_unused(parameters, has_gradient)

    def _average(self, gradients: list[Tensor]) -> None:
        for number, positions in enumerate(messages(gradients, self.bucket_bytes_cap)):
            bucket = [gradients[n] for n in positions]
            purpose = f"bucket {number} of {self._label}"
            averages = exchange("all_reduce", bucket, group=self._subgroup, combine="AVG", purpose=purpose)
            store(bucket, [x._value() for x in averages])

    def _drop_unused(self, parameters: Sequence[Tensor], has_gradient: list[bool]) -> None:
        """Reset to None the gradients of parameters that no rank used. A rank that used them all reads nothing."""
        own = wrap(recorder.upload(np.array(has_gradient), dtypes.uint8, parameters[0]._spec.device))
        purpose = f"the unused parameters of {self._label}"
        (anywhere,) = exchange("all_reduce", [own], group=self._subgroup, combine="MAX", purpose=purpose)
        if all(has_gradient):
            return
        if is_tracing():
            raise RuntimeError("jit: DistributedDataParallel cannot find unused parameters inside it. Freeze them.")
        for x, is_used in zip(parameters, recorder.download(anywhere._value()), strict=True):
            if not is_used:
                x._grad = None


class _Reducer:
    """Asks for the next backward pass to be averaged. Libraries do so when they run one inside the forward pass."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model

    def prepare_for_backward(self, outputs: Sequence[Tensor] = ()) -> None:
        self._model._averages = True
        watch(self._model)

    def _rebuild_buckets(self) -> bool:
        """Nothing is rebuilt, since each backward pass fills its buckets anew."""
        return False


def _check_placement(module: Module, device_ids: Sequence[DeviceLike] | None, output_device: DeviceLike) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"DistributedDataParallel takes a Module, not {type(module).__name__}")
    if not any(x.requires_grad for x in module.parameters()):
        raise RuntimeError("DistributedDataParallel: the module has no parameter that requires a gradient")
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(f"DistributedDataParallel: device_ids={list(device_ids)} names more than one device")
    devices = sorted({x._spec.device for x in module.parameters()})
    for name, given in (("device_ids", device_ids[0] if device_ids else None), ("output_device", output_device)):
        if given is not None and devices != [device_name(given)]:
            raise ValueError(f"DistributedDataParallel: {name} names {given}, but the parameters are on {devices}")


def _unused_message(names: list[str]) -> str:
    shown = ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
    return (
        f"DistributedDataParallel: the backward pass on rank {job.group().rank()} gave no gradient to {shown}. "
        "Freeze what is never used, or pass find_unused_parameters=True."
    )
