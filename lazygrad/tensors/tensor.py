"""The public tensor: its state, joined with the methods of each family of operations."""

from __future__ import annotations

from multiprocessing import reduction
from typing import Any, Self

from lazygrad.graph.dtypes import Defaults
from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.conversion import Converting
from lazygrad.tensors.describing import Describing
from lazygrad.tensors.device import DeviceLike
from lazygrad.tensors.dlpack import Exchanging
from lazygrad.tensors.gradients import Differentiating
from lazygrad.tensors.ops.creation import CreationMethods
from lazygrad.tensors.ops.creation.legacy import construct
from lazygrad.tensors.ops.indexing import IndexingMethods
from lazygrad.tensors.ops.matrices import MatricesMethods
from lazygrad.tensors.ops.neural import NeuralMethods
from lazygrad.tensors.ops.pointwise import PointwiseMethods
from lazygrad.tensors.ops.products import ProductsMethods
from lazygrad.tensors.ops.random import RandomMethods
from lazygrad.tensors.ops.reductions import ReductionsMethods
from lazygrad.tensors.ops.shapes import ShapesMethods
from lazygrad.tensors.overriding.entries import publish_members
from lazygrad.tensors.overriding.members import wrap_overrides
from lazygrad.tensors.overriding.protocol import default_handler, note_class
from lazygrad.tensors.reading import Reading
from lazygrad.tensors.sharing.storages import Addressing, reduce_for_process
from lazygrad.tensors.storage import Storing
from lazygrad.tensors.views import Aliasing


class Tensor(
    Addressing,
    CreationMethods,
    IndexingMethods,
    MatricesMethods,
    NeuralMethods,
    PointwiseMethods,
    ProductsMethods,
    RandomMethods,
    ReductionsMethods,
    ShapesMethods,
    Describing,
    Reading,
    Exchanging,
    Converting,
    Storing,
    Differentiating,
    Aliasing,
):
    """An array whose values are computed when they are needed. `Tensor(2, 3)` takes sizes, `Tensor([2, 3])` data."""

    def __new__(cls, *arguments: Any, device: DeviceLike = None) -> Self:
        given = arguments[0] if len(arguments) == 1 else None
        dtype = given.dtype if isinstance(given, TensorBase) else Defaults.floating
        made: Any = construct(arguments, dtype, device)
        made.__class__ = cls
        return made

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls)
        note_class(cls)
        reduction.register(cls, reduce_for_process)

    __torch_function__: Any = classmethod(default_handler)

    def __hash__(self) -> int:
        return id(self)


TensorBase.tensor_type = Tensor
reduction.register(Tensor, reduce_for_process)
publish_members(Tensor)
