"""Reads that start now and are waited for later, so that a GPU can be given more work in between."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.base import Tensor
from lazygrad.engine import recorder
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.device import MAX_DOWNLOAD_BYTES, Download


def read_later(x: Tensor) -> Callable[[], np.ndarray]:
    """A function that gives the tensor's present values, or raises their error. It waits for no later work."""
    recorder.check_readable()
    value = x._value()
    found, shape, dtype = value.checks, value.spec.shape, value.spec.dtype.numpy
    flags = [check.flag for check in checks.oldest_first(found) if check.flag is not None]
    if pending := [y for y in (value, *flags) if y.buffer is None]:
        recorder.compute(pending, extra_outputs=True)
    with recorder.lock:  # or another thread could offload them meanwhile
        for flag in flags:
            flag.host = _start(flag) if flag.host is None else flag.host
        source = _start(value) or recorder.fetch(value)

    def finish() -> np.ndarray:
        if found is not None:
            deferred_checks.verify(found)
        if not isinstance(source, Download):
            return source
        with recorder.lock:  # or another thread could take its slot meanwhile
            return source.wait().view(dtype).reshape(shape)

    return finish


def _start(value: Lazy) -> Download | None:
    """The download of a stored value, if it is small and on a GPU."""
    spec, buffer = value.spec, value.buffer
    if spec.device == "cpu" or buffer is None or buffer.saved is not None or not 0 < spec.nbytes <= MAX_DOWNLOAD_BYTES:
        return None
    return open_device(spec.device).start_download(buffer, spec.nbytes)
