"""The object file: a model's kernels, the tables that describe its launches, and `runtime.ll`, as one LLVM module."""

from __future__ import annotations

import string
from collections.abc import Iterable, Mapping
from importlib import resources
from itertools import accumulate

from lazygrad.exporting import codes, cpus, weights
from lazygrad.exporting.capture import Model
from lazygrad.exporting.layout import FIRST_TENSOR, Layout
from lazygrad.graph.target import SCRATCH_BYTES
from lazygrad.runtime.launch import Source
from lazygrad.runtime.llvm.jit import LLVMCompiler


def compile_object(name: str, model: Model, program: Layout, machine: cpus.Machine) -> bytes:
    sources = dict.fromkeys(x.kernel for x in program.launches if x.kernel is not None)
    symbols = {source: f"@{source.name}.{number}" for number, source in enumerate(sources)}
    text = _joined([_runtime(name, model, program, machine, symbols), *(_private(*x) for x in symbols.items())])
    return LLVMCompiler(machine.target).compile(Source(name, text))


def _private(kernel: Source, symbol: str) -> str:
    """The kernel's text under an internal symbol, since kernels of this or another model may share its name."""
    return kernel.text.replace(f"define void @{kernel.name}(", f"define internal void {symbol}(")


def _joined(modules: Iterable[str]) -> str:
    lines = [line for text in modules for line in text.splitlines()]
    shared = dict.fromkeys(line for line in lines if line.startswith(("declare ", "attributes ")))
    return "\n".join([*(line for line in lines if line not in shared), *shared, ""])


def _runtime(name: str, model: Model, program: Layout, machine: cpus.Machine, symbols: Mapping[Source, str]) -> str:
    launches, ports = program.launches, [*model.inputs, *model.outputs]
    arguments = [x for launch in launches for x in launch.arguments]
    starts = accumulate((len(x.arguments) for x in launches), initial=0)
    firsts = list(accumulate((x.blocks for x in launches), initial=0))
    rows = (
        f"{{ ptr {symbols[x.kernel] if x.kernel else '@copy'}, i64 {start}, i64 {first}, i64 {first + x.blocks} }}"
        for x, start, first in zip(launches, starts, firsts, strict=False)
    )
    scratch_at = program.workspace_bytes + weights.aligned(8 * len(arguments))
    texts = [*codes.MESSAGES.values(), "there is no such code"]
    template = string.Template(resources.files(__package__).joinpath("runtime.ll").read_text())
    return template.substitute(
        codes.NUMBERS,
        name=name,
        baseline=machine.baseline,
        cpu_check="\n  ".join(cpus.check(machine)),
        magic=int.from_bytes(weights.MAGIC, "little"),
        version=weights.VERSION,
        fingerprint=model.fingerprint,
        head_bytes=weights.HEAD.size,
        file_bytes=weights.offsets(model)[-1],
        launches=_array("%Launch", rows),
        blocks=firsts[-1],
        arguments=_array("%Argument", (f"{{ i64 {x.base}, i64 {x.offset} }}" for x in arguments)),
        argument_count=len(arguments),
        arguments_at=program.workspace_bytes,
        scratch_at=scratch_at,
        scratch_bytes=SCRATCH_BYTES,
        workspace_bytes=scratch_at + program.threads * SCRATCH_BYTES,
        threads=program.threads,
        is_alone=str(program.threads == 1).lower(),
        sizes=_array("i64", (str(x.spec.nbytes) for x in ports)),
        first_tensor=FIRST_TENSOR,
        input_count=len(model.inputs),
        tensor_count=len(ports),
        base_count=FIRST_TENSOR + len(ports),
        parameters=", ".join(f"ptr %tensor{n}" for n in range(len(ports))),
        store_parameters="\n  ".join(
            f"%at{n} = getelementptr ptr, ptr %tensors, i64 {n}\n  store ptr %tensor{n}, ptr %at{n}"
            for n in range(len(ports))
        ),
        texts="\n".join(f'@text{n} = private constant [{len(x) + 1} x i8] c"{x}\\00"' for n, x in enumerate(texts)),
        messages=_array("ptr", (f"@text{n}" for n in range(len(texts)))),
        code_count=len(codes.MESSAGES),
    )


def _array(kind: str, items: Iterable[str]) -> str:
    rows = [f"\n  {kind} {item}" for item in items]
    return f"[{len(rows)} x {kind}] [{','.join(rows)}\n]"
