"""Fourier transforms. `lazygrad.fft` publishes all but the short-time ones."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.fourier.short_time import *

_export_all(globals())


class _Methods(_ShortTimeMethods): ...
