"""The shapes family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class ShapesMethods(TensorBase):
    pass
