"""The neural family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class NeuralMethods(TensorBase):
    pass
