"""Operations that read or write elements at given indices, or under a mask."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.indexing.advanced import *
from lazygrad.ops.indexing.derived import *
from lazygrad.ops.indexing.gathering import *
from lazygrad.ops.indexing.masks import *
from lazygrad.ops.indexing.scattering import *
from lazygrad.ops.indexing.sets import *
from lazygrad.ops.indexing.subscripts import *

_export_all(globals())


class _Methods(
    _AdvancedMethods, _GatheringMethods, _MasksMethods, _ScatteringMethods, _SetsMethods, _SubscriptsMethods,
    _DerivedIndexingMethods,
): ...  # fmt: skip
