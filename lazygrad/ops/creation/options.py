"""The keyword arguments that every function that makes a tensor takes."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

from lazygrad.core.arguments import as_dtype, check_tensors, integers
from lazygrad.core.base import Tensor, mode
from lazygrad.core.conversion import pinned
from lazygrad.core.device import DeviceLike, device_name
from lazygrad.core.layout import layouts
from lazygrad.core.layout.geometry import Strides
from lazygrad.core.layout.strides import laid_out, preserved_strides
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.ops.keywords import write_out


class Options(TypedDict, total=False):
    dtype: DType | None
    device: DeviceLike
    requires_grad: bool
    layout: Any
    pin_memory: bool
    memory_format: Any
    out: Tensor | None


_KNOWN = frozenset(Options.__annotations__)


class Target(NamedTuple):
    """The parsed options: the dtype, device and layout of a new tensor, which `finish` completes."""

    dtype: DType
    device: str
    requires_grad: bool = False
    out: Tensor | None = None
    memory_format: layouts.memory_format | None = None
    pin_memory: bool = False
    strides: Strides | None = None  # for `zeros_like` and the like, those of the input
    model: Tensor | None = None  # under `vmap`, the input whose batch dimensions the new tensor gets too
    keeps_order: bool = False  # whether those dimensions also get the model's order in memory

    def finish(self, x: Tensor) -> Tensor:
        if self.model is not None:
            x = laid_out(mode.levels[-1].batched_like(self.model, x), preserved_strides(x))
        if self.strides or self.memory_format:
            laid_out(x, layouts.strides_in(self.memory_format, x.shape) if self.memory_format else self.strides)
        if self.model is not None and self.keeps_order:
            mode.levels[-1].lay_out_like(self.model, x)
        x = x if self.out is None else write_out(self.out, x)
        if self.pin_memory:
            pinned(x)
        return x.requires_grad_() if self.requires_grad else x


def target(name: str, options: Options, dtype: DType | None = None, device: str | None = None) -> Target:
    """Read the options. `dtype` and `device` stand in for those left out, and then the defaults do."""
    if not _KNOWN.issuperset(options):
        raise TypeError(f"{name}() got an unexpected keyword argument {min(options.keys() - _KNOWN)!r}")
    if (out := options.get("out")) is not None:
        dtype, device = out.dtype, out._spec.device
    if options.get("layout") not in (None, layouts.strided):
        raise NotImplementedError(f"{name}: the only `layout` is strided")
    chosen = as_dtype(options.get("dtype") or dtype or dtypes.Defaults.floating)
    place = options.get("device")
    place = device if device and place is None else device_name(place)
    if (wanted := options.get("memory_format")) is not None:
        layouts.checked_format(wanted, layouts.contiguous_format)
    return Target(chosen, place, options.get("requires_grad", False), out, wanted, options.get("pin_memory", False))


def like(name: str, x: Tensor, options: Options, keeps_order: bool = True) -> Target:
    """Read the options, with the dtype and device of `x` as the defaults, and its strides too if it `keeps_order`."""
    check_tensors(name, x)
    to = target(name, options, x.dtype, x._spec.device)
    keeps_order = keeps_order and to.memory_format in (None, layouts.preserve_format)
    if mode.levels:
        to = to._replace(model=x, keeps_order=keeps_order)
    may_differ = x._chain or x._storage.strides or to.memory_format
    if may_differ and keeps_order:
        return to._replace(memory_format=None, strides=preserved_strides(x))
    return to


def shape_of(name: str, sizes: tuple[Any, ...], size: Any = None) -> tuple[int, ...]:
    """A shape that was given number by number, as one sequence, or by the keyword `size`."""
    if bool(sizes) == (size is not None):
        raise TypeError(f"{name}() takes one size")
    shape = integers(*sizes) if sizes else integers(size)
    if shape and min(shape) < 0:
        raise RuntimeError(f"{name}: Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    return shape
