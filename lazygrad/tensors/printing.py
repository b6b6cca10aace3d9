"""A tensor as text, laid out as PyTorch lays it out."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lazygrad.core.base import Tensor
from lazygrad.core.device import device_name
from lazygrad.core.overriding.protocol import has_handler
from lazygrad.graph import dtypes


@dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {"default": _Options(), "short": _Options(precision=2, edgeitems=2), "full": _Options(threshold=math.inf)}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    if profile is not None:
        if profile not in _PROFILES:
            raise ValueError(f"set_printoptions: profile {profile!r} is not one of {', '.join(_PROFILES)}")
        vars(_options).update(asdict(_PROFILES[profile]))
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "linewidth": linewidth}
    vars(_options).update({name: value for name, value in given.items() if value is not None}, sci_mode=sci_mode)


def _float_pattern(sizes: np.ndarray) -> str:
    """One notation for all elements, chosen from the magnitudes of those that are finite and not zero."""
    whole = bool((sizes == np.ceil(sizes)).all())
    least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (1.0, 1.0)
    scientific = most / least > 1000 or most > 1e8 or least < 1e-4
    if scientific if _options.sci_mode is None else _options.sci_mode:
        return f"{{:.{_options.precision}e}}"
    return "{:#.0f}" if whole else f"{{:.{_options.precision}f}}"


class _Table:
    """Writes the elements in columns of one width, leaving out the middle of a large array."""

    def __init__(self, array: np.ndarray) -> None:
        self.shortened = array.size > _options.threshold
        for axis, length in enumerate(array.shape):
            array = array.take([i for i in self.shown(length) if i is not None], axis)
        measured, self.pattern = array.ravel(), "{}"
        if array.dtype.kind == "f":
            measured = measured[np.isfinite(measured) & (measured != 0)]
            self.pattern = _float_pattern(np.abs(measured))
        self.width = max((len(self.pattern.format(x)) for x in measured.tolist()), default=1)

    def shown(self, length: int) -> list[Any]:
        """The positions to print along an axis, with None for the gap."""
        edge = _options.edgeitems
        cut = self.shortened and length > 2 * edge
        return [*range(edge), None, *range(length - edge, length)] if cut else list(range(length))

    def cell(self, element: Any) -> str:
        return self.pattern.format(element.item()).rjust(self.width)

    def block(self, array: np.ndarray, indent: int) -> str:
        if array.ndim == 0:
            return self.cell(array)
        if array.ndim == 1:
            cells = [" ..." if i is None else self.cell(array[i]) for i in self.shown(len(array))]
            count = max(1, (_options.linewidth - indent) // (self.width + 2))
            parts = [", ".join(cells[start : start + count]) for start in range(0, len(cells), count)]
        else:
            parts = ["..." if i is None else self.block(array[i], indent + 1) for i in self.shown(len(array))]
        return "[" + ("," + "\n" * max(array.ndim - 1, 1) + " " * (indent + 1)).join(parts) + "]"


class _ComplexTable(_Table):
    """Each part has its own notation, and the real one has the column's width."""

    def __init__(self, array: np.ndarray) -> None:
        self.real, self.imag = _Table(array.real), _Table(array.imag)
        self.shortened, self.width = self.real.shortened, self.real.width + self.imag.width + 1

    def cell(self, element: Any) -> str:
        imag = self.imag.cell(element.imag).lstrip()
        return f"{self.real.cell(element.real)}{'' if imag.startswith('-') else '+'}{imag}j"


def _notes(x: Tensor) -> list[str]:
    """The notes that follow the values, such as `dtype=...`, for whatever the values do not imply."""
    empty = 0 in x.shape
    implied = [dtypes.Defaults.floating] if empty else [dtypes.Defaults.floating, dtypes.int64, dtypes.bool]
    implied += [] if empty else [dtypes.complex128 if dtypes.Defaults.floating is dtypes.float64 else dtypes.complex64]
    notes = [
        (x._spec.device != device_name(), f"device='{x.device}'"),
        (empty and x.ndim != 1, f"size={tuple(x.shape)}"),
        (x.dtype not in implied, f"dtype={x.dtype}"),
        (x.requires_grad, "requires_grad=True" if x.grad_fn is None else f"grad_fn={x.grad_fn}"),
    ]
    return [note for applies, note in notes if applies]


def describe(x: Tensor, values: np.ndarray) -> str:
    opening = f"{type(x).__name__}(" if has_handler(type(x)) else "tensor("
    table = _ComplexTable if x.dtype.is_complex else _Table
    text = opening + (table(values).block(values, len(opening)) if values.size else "[]")
    used = len(text.rpartition("\n")[2]) + 2
    for note in _notes(x):
        used += len(note) + 2
        if used > _options.linewidth:
            text, used = f"{text},\n{' ' * len(opening)}{note}", len(opening) + len(note)
        else:
            text += f", {note}"
    return text + ")"
