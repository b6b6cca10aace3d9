"""How to install what an optional feature needs.

Messages name the packages themselves. An extra's name would send pip to an index for lazygrad, where it is not.
"""

from __future__ import annotations

import shlex

from lazygrad.graph.registry import BACKENDS

# As in pyproject.toml, which a test compares them with. Each backend's own extra is in the table of backends.
EXTRAS = {
    "cuda12": ["cuda-bindings>=12.9,<13", "nvidia-cuda-nvrtc-cu12>=12.9,<13"],
    "pycuda": ["pycuda>=2025.1", "cuda-bindings>=12.9,<14", "nvidia-cuda-nvrtc>=13,<13.1"],
    "distributed": ["mpi4py>=4.1", "mpich>=4.2"],
    "llm": ["huggingface_hub", "tokenizers>=0.20", "jinja2>=3.1.6"],
    "tensorboard": ["tensorboard>=2.18", "pillow"],
}


def install_command(extra: str) -> str:
    return f"pip install {shlex.join(BACKENDS[extra].packages if extra in BACKENDS else EXTRAS[extra])}"
