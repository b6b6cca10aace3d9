"""The indexing family."""

from lazygrad.tensors.base import TensorBase

__all__: list[str] = []


class IndexingMethods(TensorBase):
    pass
