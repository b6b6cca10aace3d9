"""The random family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class RandomMethods(TensorBase):
    pass
