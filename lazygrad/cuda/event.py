"""Marks in a program, for timing it."""

from __future__ import annotations

from lazygrad.core.device import device_name
from lazygrad.engine import recorder
from lazygrad.engine.record import effects
from lazygrad.runtime import backends
from lazygrad.runtime.device import Device, Mark


class Event:
    """A point in the GPU's work. `record` launches the held pending work, and waits for every other device."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported")
        self._timed = enable_timing
        self._device: Device | None = None
        self._mark: Mark | None = None

    def record(self, stream: object = None) -> None:
        self.wait(stream)
        recorder.flush_held()
        effects.launch_pending()
        self._device = backends.open_device(device_name("cuda" if backends.device_count("cuda") else None))
        for other in backends.open_devices():
            if other is not self._device:
                other.synchronize()
        self._mark = self._device.mark()

    def wait(self, stream: object = None) -> None:
        """Make a stream wait for the event. A device runs all work in the order of the calls, so it does already."""
        if stream is not None and not hasattr(stream, "wait_event"):
            raise NotImplementedError("Event: `stream` is not supported")

    def synchronize(self) -> None:
        if self._mark is not None:
            self._mark.wait()

    def query(self) -> bool:
        return self._mark is None or self._mark.is_reached()

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to another. It waits for both."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with enable_timing=True")
        if self._mark is None or end_event._mark is None:
            raise ValueError("Both events must be recorded before their elapsed time is known")
        if self._device is not end_event._device:
            raise RuntimeError("Both events must be recorded on the same device")
        return self._mark.seconds_until(end_event._mark) * 1000
