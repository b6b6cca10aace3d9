"""The launcher of one host. It meets those of the other hosts, and all stop their ranks when any rank fails."""

from __future__ import annotations

import contextlib
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lazygrad.distributed.run.options import JobSpec, job_spec
from lazygrad.distributed.run.workers import ChildFailedError, SignalException, Workers
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.rendezvous import Hello, Meeting, meet
from lazygrad.runtime.process import usable_cores
from lazygrad.settings import settings

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run(args: Any) -> None:
    """Run the job that parsed options describe. Raises `ChildFailedError` if it fails with no restart left."""
    spec = job_spec(args)
    logs = _log_folder(spec)
    with _handling_signals(_raise_signal):
        for attempt in range(spec.restarts + 1):
            with contextlib.closing(_meet(spec)) as meeting:
                try:
                    return _attempt(spec, meeting, attempt, Workers(spec, logs / f"attempt_{attempt}"))
                except ChildFailedError as error:
                    if attempt == spec.restarts:
                        raise
                    print(f"lazygrad: {error}, so all ranks start again.", file=sys.stderr, flush=True)


def rank_variables(spec: JobSpec, counts: Sequence[int], node: int, local_rank: int, attempt: int) -> dict[str, str]:
    """What a rank finds in its environment. `counts` has the number of ranks on each node."""
    rank, cores = sum(counts[:node]) + local_rank, usable_cores()
    variables = {
        "RANK": rank,
        "WORLD_SIZE": sum(counts),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": spec.ranks,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(counts),
        "ROLE_NAME": spec.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": sum(counts),
        "MASTER_ADDR": spec.address.host,
        "MASTER_PORT": spec.address.port,
        "TORCHELASTIC_RUN_ID": spec.name,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": spec.restarts,
        "LAZYGRAD_THREADS": settings.threads or max(cores // spec.ranks + (local_rank < cores % spec.ranks), 1),
    }
    return {name: str(value) for name, value in variables.items()}


def _meet(spec: JobSpec) -> Meeting:
    if spec.nodes == 1:
        return Meeting("node", 0, [str(spec.ranks)], {})
    return meet(spec.address, Hello(spec.name, "node", spec.nodes, spec.node, str(spec.ranks)), spec.join_seconds)


def _attempt(spec: JobSpec, meeting: Meeting, attempt: int, workers: Workers) -> None:
    counts, how = list(map(int, meeting.notes)), signal.SIGTERM
    try:
        with _signals_postponed():
            for local_rank in range(spec.ranks):
                workers.start(local_rank, rank_variables(spec, counts, meeting.place, local_rank, attempt))
        while not workers.have_finished():
            meeting.poll(0)
            time.sleep(spec.interval)
        _wait_for_other_nodes(meeting)
    except DistError as error:
        raise ChildFailedError(f"the job has failed on another host ({error})") from None
    except SignalException as error:
        how = error.sigval
        raise
    finally:
        meeting.close()  # first, so that the other hosts stop their ranks meanwhile
        workers.stop(how)


def _wait_for_other_nodes(meeting: Meeting) -> None:
    """Node 0 says goodbye last, so that all nodes learn of a late failure."""
    if meeting.place:
        meeting.say_goodbye()
    while not meeting.poll(None):
        pass
    if not meeting.place:
        meeting.say_goodbye()


def _log_folder(spec: JobSpec) -> Path:
    if not any([*spec.streams.redirected.values(), *spec.streams.teed.values()]):
        return Path()
    if spec.streams.folder is not None:
        Path(spec.streams.folder).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix=f"{Path(spec.name).name}_", dir=spec.streams.folder)
    print(f"lazygrad: the ranks' output goes to {folder}", file=sys.stderr, flush=True)
    return Path(folder)


def _raise_signal(number: int, frame: Any = None) -> NoReturn:
    raise SignalException(f"the launcher got signal {number}", signal.Signals(number))


@contextlib.contextmanager
def _signals_postponed() -> Iterator[None]:
    """An exception between a process's start and its registration would leave it running."""
    arrived: list[int] = []
    with _handling_signals(lambda number, frame: arrived.append(number)):
        yield
    if arrived:
        _raise_signal(arrived[0])


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    handled = [x for x in SIGNALS if is_main and signal.getsignal(x) is not signal.SIG_IGN]  # as under nohup
    before = {x: signal.signal(x, handler) for x in handled}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
