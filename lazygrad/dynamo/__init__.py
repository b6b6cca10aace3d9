"""The backend of `torch.compile(model, backend="lazygrad")`, which runs inside real PyTorch.

    Dynamo's graph -> AOTAutograd -> ATen graphs -> regions and fallbacks -> recorded calls -> plans
    attention.py      compiler.py                   program.py               tracing.py        region.py

It is the only package that imports PyTorch, and nothing else in lazygrad imports it.
"""

from lazygrad.dynamo.compiler import backend

__all__ = ["backend"]
