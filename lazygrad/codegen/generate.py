"""From one fused loop to one kernel's source."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lazygrad.cache import BoundedCache
from lazygrad.codegen import ir
from lazygrad.codegen.bundle import write_bundle
from lazygrad.codegen.cpu import attention as cpu_attention
from lazygrad.codegen.cpu import gemm as cpu_gemm
from lazygrad.codegen.cpu import loops as cpu_loops
from lazygrad.codegen.cpu import reduce as cpu_reduce
from lazygrad.codegen.gpu import attention as gpu_attention
from lazygrad.codegen.gpu import loops as gpu_loops
from lazygrad.codegen.gpu import products as gpu_products
from lazygrad.codegen.gpu import reduce as gpu_reduce
from lazygrad.codegen.gpu.chain import write_chain
from lazygrad.codegen.gpu.hopper import attention as hopper_attention
from lazygrad.codegen.gpu.overlap import start_early, starts_early
from lazygrad.codegen.gpu.single_query import write_single_query
from lazygrad.codegen.items import Items
from lazygrad.codegen.render import c
from lazygrad.codegen.reuse import Pattern, pattern
from lazygrad.codegen.routines import ROUTINES, Templates
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.index import Index
from lazygrad.graph.registry import BACKENDS
from lazygrad.graph.target import SCRATCH_BYTES, Target
from lazygrad.schedule.fusion.chains import multiplies_vectors
from lazygrad.schedule.fusion.collectives import is_collective
from lazygrad.schedule.fusion.forwarding import has_single_query
from lazygrad.schedule.kinds import TRAITS, Kind
from lazygrad.schedule.loop import Loop, count, extents
from lazygrad.schedule.terms import Buffer


def _write_attention(b: Writer, loop: Loop) -> None:
    if hopper_attention.applies(loop, b.target):
        return hopper_attention.write_attention(b, loop)
    return gpu_attention.write_attention(b, loop)


def _write_loop(b: Writer, loop: Loop) -> None:
    if has_single_query(loop):  # only on a GPU
        write_single_query(b, loop)
        return
    templates = ROUTINES[type(Items(loop).routine)] if loop.kind is Kind.ROUTINE else TEMPLATES[loop.kind]
    (templates.gpu if b.target.is_gpu else templates.cpu)(b, loop)


def _write_bundle(b: Writer, loop: Loop) -> None:
    write_bundle(b, loop, _write_loop if multiplies_vectors(loop) else _write_beside_maps)


def _write_beside_maps(b: Writer, loop: Loop) -> None:
    if loop.kind is Kind.REDUCE:  # only on a GPU
        return gpu_reduce.reduce_beside_maps(b, loop)
    return (gpu_loops if b.target.is_gpu else cpu_loops).write_map(b, loop)


def _write_chain(b: Writer, loop: Loop) -> None:
    write_chain(b, loop, _write_loop)


TEMPLATES: dict[Kind, Templates] = {
    Kind.MAP: Templates(cpu_loops.write_map, gpu_loops.write_map),
    Kind.BUNDLE: Templates(_write_bundle, _write_bundle),
    Kind.CHAIN: Templates(_write_chain, _write_chain),  # only a GPU gets one
    Kind.REDUCE: Templates(cpu_reduce.write_reduce, gpu_reduce.write_reduce),
    Kind.SCATTER: Templates(cpu_loops.write_scatter, gpu_loops.write_scatter),
    Kind.CONTRACT: Templates(cpu_gemm.write_gemm, gpu_products.write_gemm),
    Kind.ATTENTION: Templates(cpu_attention.write_attention, _write_attention),
}
MAX_REMEMBERED = 1024  # kernels


@dataclass(frozen=True)
class Generated:
    """One kernel's source, with the arguments and the size of its launch."""

    name: str
    source: str
    arguments: tuple[ir.Argument, ...]
    blocks: Index
    threads: int
    shared_bytes: int  # that the launch must ask for
    starts_early: bool
    candidates: int = 1  # how many its template offers for the loop


_written: BoundedCache[Any, tuple[Pattern, Generated]] = BoundedCache(MAX_REMEMBERED)


def generate(loop: Loop, home: Callable[[Buffer], Buffer], target: Target) -> Generated:
    """The kernel for a loop. `home` gives the buffer whose memory each buffer lives in."""
    if is_collective(loop):  # a library runs it, so it has arguments but no source
        return Generated(loop.names[0], "", (home(loop.reads[0]), home(loop.writes[0])), 1, 1, 0, False)
    wanted = pattern(loop, home)
    key = wanted.key, target
    first, kernel = _written.put(key, _written.get(key) or (wanted, _write(loop, home, target)))
    return replace(kernel, arguments=tuple(first.renamed(x, wanted) for x in kernel.arguments))


def _write(loop: Loop, home: Callable[[Buffer], Buffer], target: Target) -> Generated:
    if not target.float64 and any(term.dtype is dtypes.float64 for term in loop.terms):
        raise RuntimeError(f"{', '.join(loop.names)}: this OpenCL device has no float64. Use float32, or the CPU.")
    writer = Writer(target, home, loop.writes)
    _write_loop(writer, loop)
    if target.emulates_threads and any(isinstance(x, ir.For) for x in ir.statements(writer.blocks[0])):
        writer.add_idle_thread()  # PoCL 7.1 puts barriers in a loop that every thread enters, and then miscompiles it
    kernel = writer.finish(_name(loop), _heading(loop, writer))
    kernel = start_early(kernel, loop, target) if starts_early(loop, target) else kernel
    ir.verify(kernel)
    assert kernel.nbytes("scratch") <= SCRATCH_BYTES
    source = pkgutil.resolve_name(BACKENDS[target.backend].printer)(kernel, target)
    candidates = writer.candidates
    writer.close()
    launch = kernel.blocks, kernel.threads, c.dynamic_shared_bytes(kernel), kernel.starts_early
    return Generated(kernel.name, source, tuple(kernel.parameters), *launch, candidates)


def _words(loop: Loop) -> list[str]:
    """The names of its calls. They may come from users' code, so only letters and digits reach the source."""
    return [re.sub("[^A-Za-z0-9]+", "_", name).strip("_") for name in loop.names] or ["copy"]


def _name(loop: Loop) -> str:
    """The kernel's name: its kind and its first few calls, without saying a word such as attention twice."""
    main = loop
    while main.kind is Kind.CHAIN or (main.members and (multiplies_vectors(main) or has_single_query(main))):
        main = main.members[-1]
    kind = Items(main).routine.name if main.kind is Kind.ROUTINE else main.traits.label
    kind = TRAITS[Kind.SCATTER].label if main.bases else kind
    calls = "_".join(_words(loop)[:4])
    return (calls if calls.partition("_")[0] == kind else f"{kind}_{calls}")[:64]


def _heading(loop: Loop, writer: Writer) -> list[str]:
    if loop.kind is Kind.CONTRACT:
        shape = "batch {}, m {}, n {}, k {}".format(*map(count, (*loop.roles, loop.inner)))
    elif loop.members:
        shape = f"{len(loop.members)} loops over {[count((x.members or (x,))[-1].outer) for x in loop.members]}"
    elif loop.kind is Kind.ATTENTION:
        shape = "batch {}, {} rows, {} features, {} keys".format(*map(count, (*loop.roles, loop.inner)))
    else:
        shape = f"over {extents(loop.outer)}" + f", with rows of {extents(loop.inner)}" * bool(loop.inner)
    shape += f", in {loop.parts} parts" * (loop.parts > 1)
    blocks, threads = writer.launch_size
    launch = f"{blocks} blocks of {threads} threads" if writer.target.is_gpu else f"{blocks} tasks"
    arrays = []
    for source, x in writer.parameters.items():
        if isinstance(source, Buffer):
            arrays.append(f"{x.name}: {source.dtype.name}[{source.numel}]")
        elif isinstance(source, ir.TiledView):
            arrays.append(f"{x.name}: {x.dtype.name}{list(source.shape[::-1])}")
    in_fours = [", ".join(arrays[n : n + 4]) for n in range(0, len(arrays), 4)]
    return [", ".join(_words(loop)), f"{shape}; {launch}", *in_fours]
