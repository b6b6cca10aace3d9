"""Operations that read or write elements at given indices, or under a mask."""

from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.ops.indexing import advanced, masks, subscripts
from lazygrad.tensors.ops.indexing.advanced import index_put
from lazygrad.tensors.ops.indexing.masks import argwhere, masked_scatter, masked_select, nonzero
from lazygrad.tensors.views import inplace

__all__ = ["argwhere", "index_put", "masked_scatter", "masked_select", "nonzero"]


class IndexingMethods(TensorBase):
    index_put = advanced.index_put
    index_put_ = inplace(advanced.index_put)
    argwhere = masks.argwhere
    nonzero = masks.nonzero
    masked_select = masks.masked_select
    masked_scatter = masks.masked_scatter
    masked_scatter_ = inplace(masks.masked_scatter)
    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem
