"""Functions of a random variable, with the logarithms of their Jacobians."""

# ruff: noqa: F401, F403
from lazygrad.distributions.transforms.basic import *
from lazygrad.distributions.transforms.basic import _InverseTransform
from lazygrad.distributions.transforms.structured import *
from lazygrad.ops.exports import export_all as _export_all

_export_all(globals())
