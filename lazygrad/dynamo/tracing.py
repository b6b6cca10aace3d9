"""Records the nodes of an ATen graph as lazygrad's calls, on values that have no memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from lazygrad.autograd.grad_mode import enable_grad
from lazygrad.core import deferred_checks
from lazygrad.core.base import wrap
from lazygrad.core.composite import ChangingInt
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.tracer import Tracer
from lazygrad.dynamo.lowerings import lowering_of
from lazygrad.dynamo.memory import unbacked
from lazygrad.dynamo.nodes import (
    DTYPES,
    UnsupportedError,
    axis_order,
    device_name,
    example,
    hint,
    is_arithmetic,
    is_view,
    site_of,
    stand_in_spec,
)  # fmt: skip
from lazygrad.engine.record.checks import Complaint
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import line_of
from lazygrad.engine.record.tape import Tape, thread
from lazygrad.graph.dtypes import Defaults
from lazygrad.tensors.tensor import Tensor

_ABOUT_MEMORY = {"layout", "memory_format", "non_blocking", "pin_memory", "implicit"}  # keywords that change no value


class RegionTracer(Tracer):
    """Collects the random keys and the deferred checks of the calls, which each run must renew."""

    is_listening = True
    why_unreadable = "it reads a tensor's values"

    def __init__(self) -> None:
        self.keys: list[ChangingInt] = []
        self.checks: list[tuple[Lazy, Complaint]] = []  # each with its flag

    def draw(self, action: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        self.keys.append(ChangingInt(0))
        return self.keys[-1:]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Record on a tape of its own, so that the program's own lazygrad tensors are left alone."""
        before, thread.tape = thread.tape, Tape()
        thread.tape.trace = self
        try:
            with enable_grad(), _disable_current_modes():
                yield
        finally:
            self._take_checks()
            thread.tape = before

    def call(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """Record one node, given the values of its operands."""
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem or is_arithmetic(node):
            return node.target(*args, **kwargs)
        lowering = lowering_of(node.target)
        if lowering is None:
            raise UnsupportedError("it has no lowering")
        if kwargs.get("pin_memory"):
            raise UnsupportedError("it pins memory")
        if node.target is torch.ops.aten.as_strided.default:
            args = (_in_memory_order(args[0], example(node.args[0])), *args[1:])
        kwargs = {name: _translated(x) for name, x in kwargs.items() if x is not None and name not in _ABOUT_MEMORY}
        thread.tape.site = site = site_of(node)
        try:
            return lowering(*map(_translated, args), **kwargs)
        finally:
            self._take_checks(site and line_of(site))

    def _take_checks(self, line: tuple[str, int] | None = None) -> None:
        for check in deferred_checks.made_by(self):
            if check.flag is not None:
                complaint = check.complaint._replace(file=line[0], line=line[1]) if line else check.complaint
                self.checks.append((check.flag, complaint))
            check.decide(0)


def _in_memory_order(x: Tensor, traced: Any) -> Tensor:
    """The elements in the order that PyTorch would store them in, as a vector with a storage of its own."""
    if not Geometry(tuple(map(hint, traced.shape)), tuple(map(hint, traced.stride()))).is_dense:
        raise UnsupportedError("its operand has gaps in memory")
    return wrap(x.permute(axis_order(traced)).reshape(-1)._value())


def _translated(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_translated, argument))
    if isinstance(argument, torch.device):
        return device_name(argument)
    if isinstance(argument, torch.dtype) and argument in DTYPES:
        return DTYPES[argument]
    if argument is None or isinstance(argument, Tensor | int | float | str):
        return argument
    raise UnsupportedError(f"it has the argument {argument!r}")


def refusal(node: fx.Node) -> str | None:
    """Why lazygrad cannot run a call, or None if it can. It records the call once, and compares with the example."""
    if lowering_of(node.target) is None:
        return "it has no lowering"
    tracer = RegionTracer()
    try:
        with tracer.running():
            operands = {x: tree_map(_stand_in, example(x)) for x in node.all_input_nodes}
            wanted = tree_leaves(tree_map(_stand_in, example(node)))
            if len({x._spec.device for x in tree_leaves([operands, wanted]) if isinstance(x, Tensor)}) > 1:
                return "it has tensors on two devices"
            result = tracer.call(node, operands)
    except Exception as error:  # the call is valid, since PyTorch has traced it, so this is something that we lack
        return str(error)
    found = list(result) if isinstance(result, tuple | list) else [result]
    if [getattr(x, "_spec", x) for x in found] != [getattr(x, "_spec", x) for x in wanted]:
        return "its lowering gives another shape or dtype"
    if _takes_another_default_dtype(node):
        return "integers meet a float in PyTorch's default dtype, which is not lazygrad's"
    if not is_view(node) and _is_read_by_strides(node) and not all(map(_fills_storage, tree_leaves(example(node)))):
        return "as_strided reads the storage around its result"
    return None


def _takes_another_default_dtype(node: fx.Node) -> bool:
    """Whether lazygrad would promote its integers to another float than PyTorch. A comparison's dtype hides that."""
    if DTYPES.get(torch.get_default_dtype()) is Defaults.floating:
        return False
    operands = tree_leaves(fx.node.map_arg((node.args, node.kwargs), example))
    kinds = {x.is_floating_point() for x in operands if isinstance(x, torch.Tensor)}
    return kinds == {False} and any(isinstance(x, float | torch.SymFloat) for x in operands)


def _stand_in(value: Any) -> Any:
    return wrap(unbacked(stand_in_spec(value))) if isinstance(value, torch.Tensor) else hint(value)


def _is_read_by_strides(node: fx.Node) -> bool:
    aliases = (x for x in node.users if is_view(x) or x.target is operator.getitem)
    return any("as_strided" in str(x.target) for x in node.users) or any(map(_is_read_by_strides, aliases))


def _fills_storage(x: Any) -> bool:
    """Whether an example is all of its storage, as a region's results are. That of a write to a slice is not."""
    return not isinstance(x, torch.Tensor) or hint(x.untyped_storage().nbytes()) == stand_in_spec(x).nbytes
