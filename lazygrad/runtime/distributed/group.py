"""A process group: the world, with the choice of a backend, from `init_process_group` on."""

from __future__ import annotations

from lazygrad.graph.collective import Collective
from lazygrad.runtime.device import Device
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.nccl import Communicator, supports
from lazygrad.runtime.distributed.world import Team, World


class ProcessGroup:
    """Ranks that make collective calls together: all of the job, or a subgroup."""

    # Programs get hold of one as `group.WORLD`, so what only the runtime may call has an underscore.

    def __init__(self, team: Team, backend: str, timeout: float, parent: ProcessGroup | None = None) -> None:
        self._team, self._world, self._backend, self._timeout = team, team.world, backend, timeout
        self._root = parent or self  # the group of all ranks. Its failure or end is that of its subgroups too.
        self._serial = len(job.groups)
        self._failure: str | None = None
        self._is_destroyed = False
        self._models = 0
        job.groups.append(self)

    def rank(self) -> int:
        return self._team.rank

    def size(self) -> int:
        return self._team.size

    def __deepcopy__(self, memo: dict[int, object]) -> ProcessGroup:
        """A copy of a module that holds a group talks to the same ranks."""
        return self

    def _count_model(self) -> int:
        """A number for a wrapped model that is the same on all ranks."""
        self._models += 1
        return self._models

    def _agree(self, intent: str) -> None:
        self._check()
        try:
            self._team.agree(intent, self._timeout)
        except DistError as error:
            self._fail(error)
            raise

    def _check(self) -> None:
        if self._root._failure is not None:
            raise DistError(f"the process group cannot be used after this error: {self._root._failure}")

    def _fail(self, error: BaseException) -> None:
        """Mark the group as unusable. A retried plan would repeat collectives that the other ranks have finished."""
        self._root._failure = self._root._failure or f"{type(error).__name__}: {error}"

    def _uses_nccl(self, what: Collective, device: Device) -> bool:
        """NCCL has one communicator, of all ranks. Subgroups go through MPI."""
        return self._backend == "nccl" and self._root is self and _is_cuda(device) and supports(what)


def _is_cuda(device: Device) -> bool:
    return device.target.backend == "cuda"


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
        if given is None:
            return self.current
        if not isinstance(given, ProcessGroup):
            raise ValueError(f"group={given!r} is no process group that this rank belongs to")
        if given._root is not self.current or given._is_destroyed:
            raise ValueError("that process group has been destroyed")
        return given

    def whole(self, name: str, given: object = None) -> ProcessGroup:
        """The group of all ranks, for what cannot work in a subgroup."""
        if (group := self.group(given)) is not self.current:
            raise NotImplementedError(f"{name}: a group other than group.WORLD is not supported")
        return group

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
