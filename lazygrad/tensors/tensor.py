"""The public tensor: its state, joined with the methods of each family of operations."""

from __future__ import annotations

from multiprocessing import reduction
from types import GetSetDescriptorType
from typing import Any, Self

from lazygrad.core.aliasing.renewal import Aliasing
from lazygrad.core.base import TensorBase
from lazygrad.core.conversion import Converting
from lazygrad.core.device import DeviceLike
from lazygrad.core.overriding.entries import publish_members
from lazygrad.core.overriding.members import wrap_overrides
from lazygrad.core.overriding.protocol import default_handler, note_class
from lazygrad.core.sharing.dlpack import Exchanging
from lazygrad.cpython import define_dict
from lazygrad.graph.dtypes import Defaults
from lazygrad.ops import creation, fourier, indexing, matrices, neural, pointwise, products, random, reductions, shapes
from lazygrad.ops.creation.legacy import DefaultType, construct
from lazygrad.tensors.attributes import Attributes, protect_reserved_names, replace_attributes
from lazygrad.tensors.describing import Describing
from lazygrad.tensors.gradients import Differentiating
from lazygrad.tensors.reading import Reading
from lazygrad.tensors.sparse_methods import Sparsifying
from lazygrad.tensors.storage import Storing
from lazygrad.tensors.untyped_storage import Addressing, reduce_for_process


class Tensor(
    Addressing,
    Describing,
    Reading,
    Exchanging,
    Converting,
    Sparsifying,
    Storing,
    Differentiating,
    Aliasing,
    # These come after `TensorBase` in the MRO, so that `isinstance` finds it quickly.
    creation._Methods,
    fourier._Methods,
    indexing._Methods,
    matrices._Methods,
    neural._Methods,
    pointwise._Methods,
    products._Methods,
    random._Methods,
    reductions._Methods,
    shapes._Methods,
):
    """An array whose values are computed when they are needed. `Tensor(2, 3)` takes sizes, `Tensor([2, 3])` data."""

    def __new__(cls, *arguments: Any, device: DeviceLike = None) -> Self:
        given = arguments[0] if len(arguments) == 1 else None
        dtype = given.dtype if isinstance(given, TensorBase) else Defaults.floating
        made: Any = construct(arguments, dtype, DefaultType.device if device is None else device)
        made.__class__ = cls
        return made

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(next(vars(x)["__dict__"] for x in cls.__mro__ if "__dict__" in vars(x)), GetSetDescriptorType):
            define_dict(cls, vars(Tensor)["__dict__"])  # that of a mixin would show lazygrad's fields
        wrap_overrides(cls)
        protect_reserved_names(cls)
        note_class(cls)
        reduction.register(cls, reduce_for_process)

    __dict__ = property(Attributes, replace_attributes)
    __torch_function__: Any = classmethod(default_handler)

    def __hash__(self) -> int:
        return id(self)


TensorBase.tensor_type = Tensor
reduction.register(Tensor, reduce_for_process)
publish_members(Tensor)
