"""Operations that make a tensor: from data, from a fill value, or from positions."""

# ruff: noqa: F403, F405
from lazygrad.ops.creation.filled import *
from lazygrad.ops.creation.host import *
from lazygrad.ops.creation.legacy import *
from lazygrad.ops.creation.ranges import *
from lazygrad.ops.creation.windows import *
from lazygrad.ops.exports import export_all as _export_all

_export_all(globals())


class _Methods(_FilledMethods, _HostMethods, _LegacyMethods): ...
