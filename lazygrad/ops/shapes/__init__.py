"""Operations that view, join or rearrange elements, and do no arithmetic on them."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.shapes.broadcasting import *
from lazygrad.ops.shapes.copies import *
from lazygrad.ops.shapes.joining import *
from lazygrad.ops.shapes.matrices import *
from lazygrad.ops.shapes.permuting import *
from lazygrad.ops.shapes.rearranging import *
from lazygrad.ops.shapes.replacing import *
from lazygrad.ops.shapes.reshaping import *
from lazygrad.ops.shapes.slicing import *
from lazygrad.ops.shapes.strided import *

_export_all(globals())


class _Methods(
    _BroadcastingMethods, _MatricesMethods, _PermutingMethods, _RearrangingMethods, _ReplacingMethods,
    _ReshapingMethods, _SlicingMethods, _StridedMethods, _CopiesMethods,
): ...  # fmt: skip
