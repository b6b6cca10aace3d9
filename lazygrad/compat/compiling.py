"""`torch.compiler` and `torch._dynamo`. They steer a tracer that never runs here, so they leave code as it is."""

from __future__ import annotations

from typing import Any

from lazygrad.compat.inert import hint, no, unchanged
from lazygrad.compiling import OptimizedModule as OptimizedModule
from lazygrad.compiling import compile as compile


class _Options:
    """A config that only keeps what is set. A group of options, such as `config.triton`, appears when first read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, 8 if name.endswith("_limit") else _Options())

    def __bool__(self) -> bool:
        return False


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """As in PyTorch, a module is wrapped as `compile` wraps it."""
    return compile(fn)


allow_in_graph = disallow_in_graph = assume_constant_result = nested_compile_region = unchanged
is_compiling = is_dynamo_compiling = is_exporting = no
reset = graph_break = cudagraph_mark_step_begin = hint
mark_dynamic = maybe_mark_dynamic = mark_static = mark_static_address = hint
config = _Options()
