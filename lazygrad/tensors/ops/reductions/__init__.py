"""The reductions family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class ReductionsMethods(TensorBase):
    pass
