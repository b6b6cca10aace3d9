"""The header of an exported model. Of the user's text, only identifiers that have been checked reach it."""

from __future__ import annotations

import string
from importlib import resources

from lazygrad.exporting import codes, weights
from lazygrad.exporting.capture import Model
from lazygrad.exporting.cpus import Machine
from lazygrad.exporting.layout import Layout
from lazygrad.exporting.ports import Port
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.runtime.memory import format_bytes

_C_TYPES = {dtypes.bool: "bool", dtypes.float32: "float", dtypes.float64: "double"}


def render(name: str, model: Model, program: Layout, machine: Machine) -> str:
    prefix, threads = name.upper(), program.threads
    parameters = [f"const {_c_type(x.spec.dtype)} *{x.name}" for x in model.inputs]
    parameters += [f"{_c_type(x.spec.dtype)} *{x.name}" for x in model.outputs]
    last = len(codes.MESSAGES) - 1  # C++98 allows no comma after it
    return string.Template(resources.files(__package__).joinpath("header.h.in").read_text()).substitute(
        name=name,
        cpu=machine.description,
        libraries="-lm" + " -pthread" * (threads > 1),
        threads="the calling thread alone" if threads == 1 else f"{threads} threads",
        workspace=format_bytes(program.workspace_bytes),
        tensors="\n".join(_macros(prefix, x) for x in (*model.inputs, *model.outputs)),
        codes="\n".join(
            f"    {prefix}_{code} = {number}{',' * (number < last)} /* {codes.MESSAGES[code]} */"
            for code, number in codes.NUMBERS.items()
        ),
        file_bytes=weights.offsets(model)[-1],
        parameters=",\n".join(f"    {x}" for x in parameters),
    )


def _c_type(dtype: DType) -> str:
    if dtype.is_complex:
        raise NotImplementedError("export: an input or an output cannot be complex. Pass its `view_as_real`")
    return _C_TYPES.get(dtype, "uint16_t" if dtype.is_half else f"{dtype.name}_t")


def _macros(prefix: str, port: Port) -> str:
    shape, dtype, stem = port.spec.shape, port.spec.dtype, f"#define {prefix}_{port.name.upper()}"
    lines = ["", f"/* {port.name}: {dtype.name}{list(shape)}{', as its bits' * dtype.is_half} */"]
    lines += [f"{stem}_SIZE {shape.numel()}", f"{stem}_RANK {len(shape)}"]
    return "\n".join([*lines, *(f"{stem}_DIM{axis} {extent}" for axis, extent in enumerate(shape))])
