"""Solving and decomposing matrices. `lazygrad.linalg` has them all; these are the older names at the top level."""

# ruff: noqa: F403, F405
from lazygrad.ops.exports import export_all as _export_all
from lazygrad.ops.matrices.definite import *
from lazygrad.ops.matrices.factors import *
from lazygrad.ops.matrices.householder import *
from lazygrad.ops.matrices.low_rank import *
from lazygrad.ops.matrices.older import *
from lazygrad.ops.matrices.powers import *
from lazygrad.ops.matrices.solve import *

_export_all(globals())


class _Methods(_CholeskyMethods, _HouseholderMethods, _OlderMethods, _PowersMethods, _SolveMethods): ...
