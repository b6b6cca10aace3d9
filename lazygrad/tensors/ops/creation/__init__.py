"""The creation family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class CreationMethods(TensorBase):
    pass
