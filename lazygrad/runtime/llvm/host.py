"""A description of the CPU that this process runs on."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import llvmlite.binding as llvm

from lazygrad.graph.target import Target
from lazygrad.runtime.process import usable_cores
from lazygrad.settings import settings

_SSE2 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"}
NEON = frozenset({"neon", "fp-armv8"})
# What every CPU of an architecture has. On Apple Silicon, LLVM reports no extensions at all.
_BASELINES = {"x86_64": _SSE2, "aarch64": NEON, "arm64": NEON}
# What LAZYGRAD_TEST_CPU can name: LLVM's name for such a CPU, and its extensions.
OLDER_CPUS = {"sse2": ("x86-64", _SSE2), "avx2": ("x86-64-v3", _AVX2)}


@functools.cache
def host_target() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    features |= _BASELINES.get(triple.partition("-")[0], frozenset())
    if settings.test_cpu:
        cpu, features = _older_cpu(settings.test_cpu, features)
    return cpu_target(triple, cpu, features)


def cpu_target(triple: str, cpu: str, features: frozenset[str]) -> Target:
    """A CPU with these instructions, and with the cores and caches of this one."""
    return Target(
        "llvm",
        cores=settings.threads or usable_cores(),
        triple=triple,
        cpu=cpu,
        features=features,
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        vector_registers=32 if "avx512f" in features or triple.startswith(("aarch64", "arm64")) else 16,
        l2_bytes=_data_caches().get(2) or Target.l2_bytes,
    )


def _older_cpu(name: str, present: frozenset[str]) -> tuple[str, frozenset[str]]:
    if name.lower() not in OLDER_CPUS:
        raise RuntimeError(f"LAZYGRAD_TEST_CPU={name}, but it must be {' or '.join(OLDER_CPUS)}.")
    cpu, features = OLDER_CPUS[name.lower()]
    if missing := features - present:
        raise RuntimeError(f"LAZYGRAD_TEST_CPU={name}, but this CPU lacks {', '.join(sorted(missing))}.")
    return cpu, features


def _data_caches() -> dict[int, int]:
    """The bytes of each level of data cache, where Linux tells them."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes
