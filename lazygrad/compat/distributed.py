"""What libraries take from the private parts of `torch.distributed`, and their look at MPI before a job starts."""

from __future__ import annotations

import sys
from collections.abc import Collection
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any

from lazygrad.compat import probes
from lazygrad.engine.record import effects
from lazygrad.nn.modules.module import Module
from lazygrad.ops.replicas import copy_from_rank
from lazygrad.runtime.distributed import joining
from lazygrad.runtime.distributed.group import ProcessGroup, job


def _get_default_group() -> ProcessGroup:
    return job.group()


def _sync_module_states(
    module: Module,
    process_group: ProcessGroup,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Collection[str],
    broadcast_buffers: bool = True,
) -> None:
    members = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
    tensors = [x for name, x in members if name not in params_and_buffers_to_ignore]
    copy_from_rank(tensors, "the state of a module", broadcast_bucket_size, process_group, src)
    effects.launch_pending()


class _JoinableLoader(ExtensionFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with joining.own_job_name():
            super().exec_module(module)


def find_mpi(asking: object, path: Any) -> ModuleSpec | None:
    """The spec of `mpi4py.MPI` for code that only tries whether it is there, or None to import it as ever.

    Libraries do so to learn whether mpiexec started the process, and then start ranks themselves. The import starts
    MPI, which must leave the process able to join those.
    """
    if joining.is_managed() or not probes.is_optional_import():
        return None
    specs = (x.find_spec(joining.MODULE, path) for x in sys.meta_path if x is not asking and hasattr(x, "find_spec"))
    spec = next(filter(None, specs), None)
    if spec is not None and isinstance(spec.loader, ExtensionFileLoader):
        spec.loader = _JoinableLoader(spec.loader.name, spec.loader.path)
    return spec
