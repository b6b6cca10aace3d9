"""NVIDIA GPUs as devices, and the choice of binding for them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lazygrad.runtime.cuda import versions
from lazygrad.runtime.cuda.compiler import CudaCompiler, Toolkit, find_toolkit
from lazygrad.runtime.cuda.driver import Driver
from lazygrad.runtime.cuda.executable import CudaExecutable
from lazygrad.runtime.cuda.libcuda import CudaError, guard, list_cards
from lazygrad.runtime.cuda.staging import StagingRing
from lazygrad.runtime.cuda.timing import Stopwatch
from lazygrad.runtime.device import DOWNLOAD_SLOTS, MAX_DOWNLOAD_BYTES, Device, Executable, Mark, UnavailableError
from lazygrad.runtime.extras import install_command
from lazygrad.runtime.launch import Launch, Source
from lazygrad.runtime.memory import Buffer, Pool
from lazygrad.runtime.process import keep_forever
from lazygrad.settings import settings

# In order of preference: the module and class of each binding's driver.
_BINDINGS = {"cuda-bindings": ("bindings_driver", "BindingsDriver"), "pycuda": ("pycuda_driver", "PyCudaDriver")}


class CudaDevice(Device):
    alignment = 256

    def __init__(self, index: int, driver: Driver, toolkit: Toolkit) -> None:
        card = list_cards()[index]
        self.name = f"cuda:{index}"
        self.description = card.name
        self.target = card.target
        self.driver = driver
        self.pool = Pool(self.name, self._reserve, self._free, card.memory, idle_limit=card.memory // 4)
        driver.make_room = self.empty_pool
        self.compiler = CudaCompiler(driver, toolkit, card.target.capability)
        self._staging = StagingRing(driver)
        self._stopwatch = Stopwatch(driver, self.compiler)
        keep_forever(self)  # at shutdown, or in a forked child, the driver can no longer be asked to free anything

    def allocate_zeros(self, nbytes: int) -> Buffer:
        buffer = self.pool.allocate(nbytes)
        if nbytes:
            with self.driver:
                self.driver.clear(buffer.handle, nbytes)
        return buffer

    def read_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        with self.driver:
            if data.nbytes:
                self.driver.copy_out(data, buffer.handle + offset)
            self.driver.synchronize()

    def queue_download(self, slot: int, buffer: Buffer, nbytes: int) -> Callable[[], np.ndarray]:
        with self.driver:
            pinned, event = self._download_slots[slot]
            self.driver.copy_out(pinned[:nbytes], buffer.handle)
            self.driver.record(event)

        def finish() -> np.ndarray:
            with self.driver:
                self.driver.wait(event)
            return pinned[:nbytes].copy()

        return finish

    @functools.cached_property
    def _download_slots(self) -> list[tuple[np.ndarray, Any]]:
        """Pinned memory and an event for each."""
        pinned = self.driver.allocate_pinned(DOWNLOAD_SLOTS * MAX_DOWNLOAD_BYTES)
        return [(part, self.driver.new_event()) for part in pinned.reshape(DOWNLOAD_SLOTS, -1)]

    def set_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        with self.driver:
            self._staging.upload(buffer.handle + offset, data)

    def release_dropped(self) -> None:
        if self.driver.dropped:
            with self.driver:
                self.driver.release_dropped()

    def empty_pool(self) -> None:
        self.release_dropped()
        super().empty_pool()

    def build(self, sources: Iterable[Source]) -> list[Any]:
        self.release_dropped()
        return super().build(sources)

    def prepare(self, launches: Sequence[Launch]) -> Executable:
        return CudaExecutable(self._stopwatch, launches)

    def mark(self) -> Mark:
        with self.driver:
            return self._stopwatch.mark()

    def synchronize(self) -> None:
        with self.driver:
            self.driver.synchronize()

    def _reserve(self, size: int) -> int | None:
        with self.driver:
            address = self.driver.allocate(size)
            if address is None:
                self.driver.release_dropped()  # buffers that were lent go back to the pool, which then tries again
            return address

    def _free(self, address: int) -> None:
        with self.driver:
            self.driver.synchronize()  # a queued launch may still use it
            self.driver.free(address)


def device_count() -> int:
    bindings = _wanted_bindings()
    cards = list_cards()
    _checked(bindings, max(card.target.capability for card in cards))
    return len(cards)


def open_device(index: int) -> Device:
    guard.check()
    binding, toolkit = _checked(_wanted_bindings(), list_cards()[index].target.capability)
    try:
        return CudaDevice(index, binding(index), toolkit)
    except CudaError as error:
        raise UnavailableError(f"the driver could not open it ({error})", "Check nvidia-smi.") from error


def find_binding(names: Sequence[str]) -> type[Driver]:
    """The driver of the first of these bindings that is installed."""
    problems = []
    for name in names:
        module, driver = _BINDINGS[name]
        try:
            return getattr(importlib.import_module(f"{__package__}.{module}"), driver)
        except ImportError as error:
            problems.append(f"{name} cannot be imported ({error})")
    remedy = f"Install it with: {install_command('pycuda')}." if names[0] == "pycuda" else versions.remedy()
    raise UnavailableError(" and ".join(problems), remedy, gpu_found=True)


def _wanted_bindings() -> list[str]:
    wanted = settings.cuda_binding
    if wanted is not None and wanted.lower() not in _BINDINGS:
        raise RuntimeError(f"LAZYGRAD_CUDA_BINDING={wanted}, but it must be {' or '.join(_BINDINGS)}.")
    return list(_BINDINGS) if wanted is None else [wanted.lower()]


def _checked(bindings: Sequence[str], capability: int) -> tuple[type[Driver], Toolkit]:
    """The binding and the compiler, if they suit the driver and such a card."""
    binding = find_binding(bindings)
    versions.check(*binding.release)
    toolkit = find_toolkit()
    versions.check(toolkit.name, toolkit.version[0], capability)
    return binding, toolkit
