"""Random numbers. They are counter-based: a call reserves a key, and each element hashes it with its position."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.random.continuous import *
from lazygrad.ops.random.defaults import *
from lazygrad.ops.random.discrete import *
from lazygrad.ops.random.generator import *
from lazygrad.ops.random.rejection import *

_export_all(globals())


class _Methods(_ContinuousMethods, _DiscreteMethods): ...
