"""Processes that load batches ahead. They work on the CPU, as a GPU's driver does not survive a fork."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import random
import signal
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.device import device, device_name
from lazygrad.engine import recorder
from lazygrad.ops.random import manual_seed
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.data.cargo import Cargo, reachable_from, samples_in
from lazygrad.utils.data.fetch import Fetcher


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str


class _NewEpoch:
    """A sentinel, used as the class itself: the request to start an iterable dataset again."""


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a worker: its number, seed and copy of the dataset. None in the main process."""
    return _info


class _Packer(pickle.Pickler):
    """Pickles tensors so that they arrive on a given device."""

    destination: str

    def reducer_override(self, x: Any) -> Any:
        return (_moved, (pickle.dumps(x), self.destination)) if isinstance(x, Tensor) else NotImplemented


def _moved(pickled: bytes, destination: str) -> Tensor:
    return pickle.loads(pickled).to(destination)


def _packed(batch: Any, destination: str) -> bytes:
    if destination == "cpu":
        return pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
    packer = _Packer(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    packer.destination = destination
    packer.dump(batch)
    return file.getvalue()


def _describe(error: Exception, worker: int) -> bytes:
    text = f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n{traceback.format_exc()}"
    try:
        return pickle.dumps(_Failure(type(error), text))
    except (pickle.PicklingError, AttributeError):  # a class that is local to a function
        return pickle.dumps(_Failure(RuntimeError, text))


def _serve(ends: Any, info: WorkerInfo, cargo: Cargo, destination: str) -> None:
    global _info
    (fetcher, prepare), (parent_end, pipe) = cargo.unload(), ends
    _info = info._replace(dataset=fetcher.dataset)
    parent_end.close()  # or this process would not notice when the parent is gone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent is interrupted too, and ends its workers
    random.seed(info.seed)
    np.random.seed(info.seed % (1 << 32))
    manual_seed(info.seed)
    with device("cpu"), contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = pipe.recv()
            try:
                if request is _NewEpoch:
                    fetcher.stream, reply = None, b""
                else:
                    if prepare is not None:
                        prepare(info.id)
                        prepare = None
                    reply = _packed(fetcher.fetch(request), destination)
                    deferred_checks.raise_unseen()  # a worker is killed, and so reports nothing at its exit
            except Exception as error:
                reply = _describe(error, info.id)
            pipe.send_bytes(reply)


def _stop(owner: int, process: Any, courier: ThreadPoolExecutor) -> None:
    if os.getpid() == owner:  # a forked worker inherits the objects of other workers
        courier.shutdown(wait=False, cancel_futures=True)
        process.kill()
        process.join()


class Worker:
    """A process, and a thread that takes requests to it and brings back its replies, in order."""

    def __init__(self, context: Any, info: WorkerInfo, *arguments: Any) -> None:
        self.id, ends = info.id, context.Pipe()
        self.process = context.Process(target=_serve, args=(ends, info, *arguments), daemon=True)
        self.process.start()
        ends[1].close()
        self._pipe, self._courier = ends[0], ThreadPoolExecutor(1)
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.process, self._courier)

    def request(self, index: Any) -> Future[bytes]:
        pipe, message = self._pipe, _packed(index, "cpu")

        def exchange() -> bytes:  # holds no reference to the worker, which may be dropped meanwhile
            pipe.send_bytes(message)
            return pipe.recv_bytes()

        return self._courier.submit(exchange)

    def begin_epoch(self) -> None:
        self.request(_NewEpoch)

    def receive(self, reply: Future[bytes], timeout: float) -> Any:
        try:
            batch = pickle.loads(reply.result(timeout or None))
        except TimeoutError:
            self.stop()
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
        except (EOFError, OSError):
            self.stop()
            raise RuntimeError(
                f"DataLoader worker {self.id} exited unexpectedly, with code {self.process.exitcode}"
            ) from None
        if isinstance(batch, _Failure):
            raise _exception(batch)
        return batch


def _exception(failure: _Failure) -> Exception:
    try:
        return failure.kind(failure.text)
    except TypeError:  # its constructor wants other arguments
        return RuntimeError(failure.text)


def start_workers(
    context: Any, count: int, seed: int, fetcher: Fetcher, prepare: Callable[[int], None] | None
) -> list[Worker]:
    """Start the workers. Their batches arrive on the device of the dataset's tensors, or else on the default one."""
    recorder.flush_held()  # or each worker would inherit the pending work, and do it again
    samples, default = list(samples_in(fetcher.dataset)), device_name()
    # If the default device is a GPU, any tensor that a worker can reach may be on it.
    cargo = Cargo((fetcher, prepare), samples if default == "cpu" else reachable_from((fetcher, prepare)))
    destination = samples[0]._spec.device if samples else default
    return [Worker(context, WorkerInfo(i, count, seed + i, None), cargo, destination) for i in range(count)]
