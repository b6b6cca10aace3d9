"""The step of a program that runs a few of its lines as a function, under `vmap`, `jvp` or `vjp`."""

import math
import re

from differential.derivatives import is_curved
from differential.functions import as_function, write_body, writes, written_outside
from differential.inputs import MAX_ELEMENTS
from differential.trials import Unfit, overlaps_itself

# The outermost first. Dual tensors do not nest.
_NESTS = ("vmap",) * 5 + ("jvp",) * 3 + ("dual", "dual", "vjp", "vmap vmap", "vmap jvp", "jvp vmap", "dual vmap")
_NESTS += ("vmap vjp", "vmap vjp", "vjp vmap")
_SECOND_ORDER = ("jvp jvp", "jvp vjp", "vjp jvp", "vmap jvp vjp")


def add_transform(writer, x):
    random = writer.random
    # With NaNs and infinities, a second derivative depends on how the first is written.
    nest = random.choice(_NESTS + _SECOND_ORDER * (not writer.is_odd)).split()
    derives = any(name != "vmap" for name in nest)
    if derives and not all(value.is_floating_point() for value in writer.values(x)):
        (x,) = writer.define(f"{x}.float()")
    if {"jvp", "dual"} & set(nest) and any(map(overlaps_itself, writer.values(x))):
        (x,) = writer.define(f"{x}.clone()")  # PyTorch would write the tangent into such strides, which is undefined
    if derives and writer.is_odd:
        (x,) = writer.define(f"{x}.detach()")
    arguments = [x] + [writer.fresh(f"*{x}.shape", writer.dtype(x)) for _ in range(random.random() < 0.4)]
    axes, item = _axes(writer, nest, x)
    start, defined, unread = len(writer.draft), list(writer.defined), list(writer.unread)
    parameters = [writer.define(item.format(name))[0] for name in arguments]
    result = write_body(writer, parameters, max(1, *_batches(writer, x, axes)))
    rank = min(value.ndim for value in writer.values(result))
    if derives and not all(value.is_floating_point() for value in writer.values(result)):
        result += ".float()"
    function, text, body, captured = as_function(writer, start, defined, parameters, result)
    largest = max((value.numel() for name in captured for value in writer.values(name)), default=0)
    if largest * max(_batches(writer, x, axes)) > 4 * MAX_ELEMENTS:
        raise Unfit  # a line may combine each item with all of that before it sums, and the bounds would take minutes
    written = written_outside(writer, body, dict(zip(parameters, arguments, strict=True)), captured)
    if derives and writer.is_odd and any(map(writer.is_tracked, captured)):
        raise Unfit  # a gradient of the result would be a second derivative

    if 0 in _batches(writer, x, axes) and ("embedding" in text or any("convolution" in line.features for line in body)):
        raise Unfit  # over no items, PyTorch gives these a wrong shape

    has_history = any(map(writer.is_tracked, arguments + captured))
    if derives and sum(name != "vmap" for name in nest) + has_history > 1:
        # PyTorch's `.data` leaves the outer derivatives on, where its `detach` does not. lazygrad raises.
        text = re.sub(r"\.data\b", ".detach()", text)
    del writer.draft[start:]
    writer.defined, writer.unread, writer.has_written = defined, unread, bool(written)
    if not set(written).isdisjoint(captured):
        writer.restart()  # the example has written to it too
    function = _wrapped(writer, function, list(zip(nest, axes, strict=True)), x, rank)
    features = {*nest, *["nested transforms"] * (len(nest) > 1), *["write under a transform"] * writes(body)}
    if has_history:
        features.add("derivative with a history" if derives else "vmap with a history")
    call, count = f"{function}({', '.join(arguments)})", None
    if nest[0] in ("jvp", "dual"):
        call, count = f"{function[:-1]}, apart=True)({', '.join(arguments)})", 2
    names = writer.define(call, *sorted(features), "transform", count=count, after=text)
    for name in names if "vmap" in nest else ():
        writer.emit(f"{name} = copied_if_thin({name})")
    for name in names if "derivative with a history" in features else ():
        is_curved(writer, name)
    writer.unread = [y for y in writer.unread if y != x] + [*names, *written]


def _axes(writer, nest, x):
    """The axis that each `vmap` takes away, and an expression for an example of what the function then gets."""
    axes, item, rank = [], "{0}.detach()", writer.values(x)[0].ndim
    if rank < nest.count("vmap"):
        raise Unfit
    for name in nest:
        axes.append(writer.random.randrange(rank) if name == "vmap" else None)
        if name == "vmap":
            item, rank = item + f".sum({axes[-1]}, dtype={{0}}.dtype)", rank - 1
    return axes, item + ".clone()"


def _wrapped(writer, function, levels, x, rank):
    """The function inside its transforms. `rank` is the least that its result has."""
    given = min(value.ndim for value in writer.values(x)) - sum(name == "vmap" for name, _ in levels)
    for name, axis in reversed(levels):
        if name == "vmap":
            is_chunked = writer.random.random() < 0.1 and all(value.numel() < 600 for value in writer.values(x))
            place = writer.random.choice((0, -1, writer.random.randint(0, max(rank, 0))))
            function, given = f"vmap({function}, {axis}, {place}{', chunk_size=3' * is_chunked})", given + 1
        else:
            function = f"{name}({writer.seed()}, {function})"
        rank = given if name == "vjp" else rank + 1
    return function


def _batches(writer, x, axes):
    """How many items the function runs for, in each run."""
    shapes = [list(value.shape) for value in writer.values(x)]
    return [math.prod(shape.pop(axis) for axis in axes if axis is not None) for shape in shapes]
