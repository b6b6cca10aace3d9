"""Products of vectors, matrices and tensors."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.products.distances import *
from lazygrad.ops.products.einsum import *
from lazygrad.ops.products.general import *
from lazygrad.ops.products.matrices import *

_export_all(globals())


class _Methods(_GeneralMethods, _MatricesMethods): ...
