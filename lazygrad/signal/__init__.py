"""Signal processing, as in SciPy."""

from lazygrad.signal import windows

__all__ = ["windows"]
