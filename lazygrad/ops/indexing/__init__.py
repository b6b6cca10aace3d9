"""Operations that read or write elements at given indices, or under a mask."""

from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.autocast import promoting
from lazygrad.core.base import TensorBase
from lazygrad.ops.indexing import advanced, gathering, masks, scattering, sets, subscripts
from lazygrad.ops.indexing.gathering import gather, index_select, take, take_along_dim
from lazygrad.ops.indexing.masks import argwhere, masked_scatter, masked_select, nonzero
from lazygrad.ops.indexing.scattering import index_add, index_fill, scatter, scatter_reduce
from lazygrad.ops.indexing.sets import isin, unique, unique_consecutive

__all__ = [
    "argwhere",
    "gather",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "isin",
    "masked_scatter",
    "masked_select",
    "nonzero",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "take",
    "take_along_dim",
    "unique",
    "unique_consecutive",
]

index_copy = promoting(scattering.index_copy, on_cpu=True)
index_put = promoting(advanced.index_put)
scatter_add = promoting(scattering.scatter_add)


class IndexingMethods(TensorBase):
    index_put = index_put
    index_put_ = inplace(advanced.index_put)
    argwhere = masks.argwhere
    nonzero = masks.nonzero
    masked_select = masks.masked_select
    masked_scatter = masks.masked_scatter
    masked_scatter_ = inplace(masks.masked_scatter)
    gather = gathering.gather
    index_select = gathering.index_select
    take = gathering.take
    take_along_dim = gathering.take_along_dim
    scatter = scattering.scatter
    scatter_ = inplace(scattering.scatter)
    scatter_add = scatter_add
    scatter_add_ = inplace(scattering.scatter_add)
    scatter_reduce = scattering.scatter_reduce
    scatter_reduce_ = inplace(scattering.scatter_reduce)
    index_add = scattering.index_add
    index_add_ = inplace(scattering.index_add)
    index_copy = index_copy
    index_copy_ = inplace(scattering.index_copy)
    index_fill = scattering.index_fill
    index_fill_ = inplace(scattering.index_fill)
    unique = sets.unique
    unique_consecutive = sets.unique_consecutive
    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem
