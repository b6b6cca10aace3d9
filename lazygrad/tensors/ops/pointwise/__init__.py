"""The pointwise family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class PointwiseMethods(TensorBase):
    pass
