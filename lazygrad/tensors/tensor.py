"""The public tensor: its state, joined with the methods of each family of operations."""

from __future__ import annotations

from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.ops.creation import CreationMethods
from lazygrad.tensors.ops.indexing import IndexingMethods
from lazygrad.tensors.ops.neural import NeuralMethods
from lazygrad.tensors.ops.pointwise import PointwiseMethods
from lazygrad.tensors.ops.products import ProductsMethods
from lazygrad.tensors.ops.random import RandomMethods
from lazygrad.tensors.ops.reductions import ReductionsMethods
from lazygrad.tensors.ops.shapes import ShapesMethods
from lazygrad.tensors.views import Aliasing


class Tensor(
    CreationMethods,
    IndexingMethods,
    NeuralMethods,
    PointwiseMethods,
    ProductsMethods,
    RandomMethods,
    ReductionsMethods,
    ShapesMethods,
    Aliasing,
):
    def __hash__(self) -> int:
        return id(self)


TensorBase.tensor_type = Tensor
