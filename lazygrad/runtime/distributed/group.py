"""A process group: the world, with the choice of a backend, from `init_process_group` on."""

from __future__ import annotations

from lazygrad.graph.collective import Collective
from lazygrad.runtime.device import Device
from lazygrad.runtime.distributed.nccl import Communicator, supports
from lazygrad.runtime.distributed.world import DistError, World


class ProcessGroup:
    """All ranks of the job."""

    # Programs get hold of one as `group.WORLD`, so what only the runtime may call has an underscore.

    def __init__(self, world: World, backend: str, timeout: float, serial: int) -> None:
        self._world, self._backend, self._timeout, self._serial = world, backend, timeout, serial
        self._failure: str | None = None
        self._models = 0

    def rank(self) -> int:
        return self._world.rank

    def size(self) -> int:
        return self._world.size

    def _count_model(self) -> int:
        """A number for a wrapped model that is the same on all ranks."""
        self._models += 1
        return self._models

    def _agree(self, intent: str) -> None:
        self._check()
        try:
            self._world.agree(intent, self._timeout)
        except DistError as error:
            self._fail(error)
            raise

    def _check(self) -> None:
        if self._failure is not None:
            raise DistError(f"the process group cannot be used after this error: {self._failure}")

    def _fail(self, error: BaseException) -> None:
        """Mark the group as unusable. A retried plan would repeat collectives that the other ranks have finished."""
        self._failure = self._failure or f"{type(error).__name__}: {error}"

    def _uses_nccl(self, what: Collective, device: Device) -> bool:
        return self._backend == "nccl" and device.target.backend == "cuda" and supports(what)


class Job:
    """What this process knows of its job. MPI and NCCL start once, and outlast the groups."""

    def __init__(self) -> None:
        self.world: World | None = None
        self.groups: list[ProcessGroup] = []  # by serial, since recorded calls name theirs by it
        self.current: ProcessGroup | None = None
        self.nccl: Communicator | None = None

    def group(self, given: object = None) -> ProcessGroup:
        if self.current is None:
            raise ValueError("there is no process group: call lazygrad.distributed.init_process_group() first")
        if given is not None and given is not self.current:
            raise NotImplementedError(f"group={given!r} is not supported: the only one is the current group.WORLD")
        return self.current

    def note_failure(self, error: BaseException) -> None:
        """Fail the newest group, because a plan with collectives has been given up."""
        self.groups[-1]._fail(error)

    def communicator(self, device: Device) -> Communicator:
        """NCCL's communicator, made on first use. The ranks have just agreed on a collective, so all get here."""
        assert self.world is not None
        self.nccl = self.nccl or Communicator(self.world, device)
        if self.nccl.device is not device:
            raise DistError(f"NCCL takes one GPU in each process, and has {self.nccl.device.name}, not {device.name}")
        return self.nccl


job = Job()
