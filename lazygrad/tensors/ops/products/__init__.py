"""The products family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class ProductsMethods(TensorBase):
    pass
