"""A second stream, for work that runs beside a device's kernels. It calls the driver directly, for both bindings."""

from __future__ import annotations

from ctypes import byref, c_int, c_void_p

from lazygrad.runtime.cuda import libcuda

_STREAM_NON_BLOCKING, _EVENT_WITHOUT_TIMING = 1, 2  # from cuda.h

Event = c_void_p


class SideStream:
    """A stream that lasts as long as the process. The device's context must be current to make or use it."""

    def __init__(self, main: int) -> None:
        self._main, self.handle, self._event = c_void_p(main), c_void_p(), c_void_p()
        self._context, self._idle_events = c_void_p(), list[Event]()
        libcuda.call("cuCtxGetCurrent", byref(self._context))
        lowest, highest = c_int(), c_int()
        libcuda.call("cuCtxGetStreamPriorityRange", byref(lowest), byref(highest))
        # Other GPUs wait for its work, so that should not queue behind the blocks of a large kernel.
        libcuda.call("cuStreamCreateWithPriority", byref(self.handle), _STREAM_NON_BLOCKING, highest)
        libcuda.call("cuEventCreate", byref(self._event), _EVENT_WITHOUT_TIMING)

    def follow(self) -> None:
        """Make this stream wait for what the main one has been given so far."""
        self._order(self._main, self.handle)

    def join(self) -> None:
        """Make the main stream wait for what this one has been given so far."""
        self._order(self.handle, self._main)

    def mark(self) -> Event:
        """An event at the end of this stream's work so far."""
        event = self._idle_events.pop() if self._idle_events else Event()
        if not event:
            libcuda.call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
        libcuda.call("cuEventRecord", event, self.handle)
        return event

    def adopt_thread(self) -> None:
        """Let the calling thread use `has_reached` from now on, without the driver's lock."""
        libcuda.call("cuCtxSetCurrent", self._context)

    def has_reached(self, event: Event) -> bool:
        """Whether the stream has passed the event, which is then taken for another mark."""
        try:
            libcuda.call("cuEventQuery", event)
        except libcuda.CudaError as error:
            if str(error).endswith("NOT_READY"):
                return False
            raise
        self._idle_events.append(event)
        return True

    def _order(self, first: c_void_p, second: c_void_p) -> None:
        """Make `second` wait for `first`. One event is enough: a wait is for the record that came before it."""
        libcuda.call("cuEventRecord", self._event, first)
        libcuda.call("cuStreamWaitEvent", second, self._event, 0)
