"""A description of the CPU that this process runs on."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import llvmlite.binding as llvm

from lazygrad.graph.target import Target
from lazygrad.runtime.process import usable_cores
from lazygrad.settings import settings


@functools.cache
def host_target() -> Target:
    triple = llvm.get_process_triple()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    caches = _data_caches()
    return Target(
        "llvm",
        cores=settings.threads or usable_cores(),
        triple=triple,
        cpu=llvm.get_host_cpu_name(),
        features=features,
        vector_bytes=64 if "avx512f" in features else 32 if "avx" in features else 16,
        vector_registers=32 if "avx512f" in features or triple.startswith(("aarch64", "arm64")) else 16,
        l1_bytes=caches.get(1) or Target.l1_bytes,
        l2_bytes=caches.get(2) or Target.l2_bytes,
    )


def _data_caches() -> dict[int, int]:
    """Bytes by level, where Linux tells them."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes
