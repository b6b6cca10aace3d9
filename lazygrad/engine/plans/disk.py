"""Plans on disk, beside the kernels and with the same guarantees.

An entry is named by everything that its build depends on, so it is exactly what that build would give.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pickle
import zlib
from pathlib import Path

from lazygrad.engine.plans.key import PlanKey
from lazygrad.engine.plans.record import PlanRecord
from lazygrad.graph.target import Target
from lazygrad.runtime.cache import DiskCache, cache_key

_COMPILER = ("graph", "schedule", "codegen", "engine", "runtime")  # the packages that shape a record


def entry_name(key: PlanKey, target: Target, *particulars: str) -> str:
    steps = [(action if isinstance(action, int) else action.digest, operands) for action, operands in key.steps]
    machine = dataclasses.asdict(target) | {"features": sorted(target.features)}
    return cache_key("plan", _compiler_version(), repr((machine, steps, key.outputs, key.donated)), *particulars)


def read(cache: DiskCache, name: str) -> PlanRecord | None:
    """The cache gives only what this user wrote, undamaged, so a pickle is as safe as the machine code beside it."""
    entry = cache.read(name)
    return None if entry is None else pickle.loads(zlib.decompress(entry))


def write(cache: DiskCache, name: str, record: PlanRecord) -> None:
    cache.write(name, zlib.compress(pickle.dumps(record), 1))


@functools.cache
def _compiler_version() -> str:
    """A digest of its source, since an edited checkout keeps its version number."""
    digest, package = hashlib.sha256(), Path(__file__).parents[2]
    for path in sorted(path for folder in _COMPILER for path in (package / folder).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
