"""NVIDIA GPUs as devices, and the choice of binding for them."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lazygrad.runtime.cuda import versions
from lazygrad.runtime.cuda.compiler import CudaCompiler, load_nvrtc
from lazygrad.runtime.cuda.driver import Driver
from lazygrad.runtime.cuda.executable import CudaExecutable, CudaLaunches
from lazygrad.runtime.cuda.libcuda import CudaError, guard, list_cards
from lazygrad.runtime.cuda.staging import StagingRing
from lazygrad.runtime.cuda.timing import Stopwatch
from lazygrad.runtime.device import DOWNLOAD_SLOTS, MAX_DOWNLOAD_BYTES, Device, Executable, Mark, UnavailableError
from lazygrad.runtime.extras import install_command
from lazygrad.runtime.launch import Launch, Source
from lazygrad.runtime.memory import Buffer, Pool
from lazygrad.runtime.process import keep_forever
from lazygrad.settings import settings

_BINDINGS = {"cuda-bindings": "bindings_driver:BindingsDriver", "pycuda": "pycuda_driver:PyCudaDriver"}


class CudaDevice(Device):
    alignment = 256

    def __init__(self, index: int, driver: Driver) -> None:
        card = list_cards()[index]
        self.name = f"cuda:{index}"
        self.description = card.name
        self.target, self.attributes = card.target, card.attributes
        self.driver = driver
        self.pool = Pool(self.name, self._reserve, self._free, card.memory, idle_limit=card.memory // 4)
        driver.make_room = self.empty_pool
        self.compiler = CudaCompiler(driver, card.target.capability)
        self._staging = StagingRing(driver)
        self._stopwatch = Stopwatch(driver, self.compiler)
        keep_forever(self)  # at shutdown, or in a forked child, the driver can no longer be asked to free anything

    def _processors(self) -> str:
        return f"sm_{self.target.capability}, {self.target.cores} multiprocessors"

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
        """The pinned memory and the event of each slot."""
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
        self.release_dropped()  # such as the graphs of the launches that these replace
        return CudaExecutable(CudaLaunches(self._stopwatch, launches))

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
    binding, cards = _wanted_binding(), list_cards()
    _checked(binding, max(card.target.capability for card in cards))
    return len(cards)


def open_device(index: int) -> Device:
    guard.check()
    binding = _checked(_wanted_binding(), list_cards()[index].target.capability)
    try:
        return CudaDevice(index, binding(index))
    except CudaError as error:
        raise UnavailableError(f"the driver could not open it ({error})", "Check nvidia-smi.") from error


def find_binding(name: str) -> type[Driver]:
    try:
        return pkgutil.resolve_name(f"{__package__}.{_BINDINGS[name]}")
    except ImportError as error:
        remedy = f"Install it with: {install_command(name)}." if name == "pycuda" else versions.remedy()
        raise UnavailableError(f"{name} cannot be imported ({error})", remedy, gpu_found=True) from None


def _wanted_binding() -> str:
    wanted = settings.cuda_binding or "cuda-bindings"
    if wanted.lower() not in _BINDINGS:
        raise RuntimeError(f"LAZYGRAD_CUDA_BINDING={wanted}, but it must be {' or '.join(_BINDINGS)}.")
    return wanted.lower()


def _checked(name: str, capability: int) -> type[Driver]:
    """The binding of that name, if it and NVRTC suit the driver and such a card."""
    binding = find_binding(name)
    versions.check(binding.name, binding.cuda_major)
    versions.check("nvrtc", load_nvrtc().version()[0], capability)
    return binding
