"""How a program learns that lazygrad lacks something of PyTorch's."""

from __future__ import annotations

from typing import Any, NoReturn

from lazygrad.tensors.tensor import Tensor

_METHODS = """
    angle as_strided_ as_strided_scatter ccol_indices cdouble cfloat chalf cholesky_inverse coalesce col_indices
    crow_indices dense_dim dequantize dim_order frexp gcd gcd_ geqrf histogram i0 i0_ igamma igamma_ igammac igammac_
    imag index_reduce index_reduce_ indices int_repr is_coalesced istft lcm lcm_ lu lu_solve map_ map2_ nanmedian
    nanquantile new_empty_strided nonzero_static orgqr ormqr polygamma polygamma_ q_scale q_zero_point qscheme
    row_indices sparse_dim sparse_mask stft storage storage_type to_mkldnn to_padded_tensor to_sparse to_sparse_bsc
    to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr untyped_storage values
"""


def lacks(name: str) -> str:
    return f"lazygrad lacks {name}"


class _MissingMethod:
    """Only these names get the message, since a `__getattr__` on `Tensor` would slow every other."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(lacks(f"Tensor.{self.name}"))


def name_missing_methods() -> None:
    for name in _METHODS.split():
        if not hasattr(Tensor, name):
            setattr(Tensor, name, _MissingMethod(name))


class Unusable(type):
    """A name that packages import, annotate with or compare against, on paths that most programs never take."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls.refuse()

    def refuse(cls) -> NoReturn:
        raise NotImplementedError(lacks(next(repr(x) for x in cls.__mro__ if "_full_name" in vars(x))))

    def __getitem__(cls, _: Any) -> Unusable:
        return cls

    def __repr__(cls) -> str:
        return vars(cls).get("_full_name") or super().__repr__()


def unusable(module: str, names: str) -> dict[str, Any]:
    return {
        name: Unusable(name, (), {"_full_name": f"{module}.{name}", "__module__": module}) for name in names.split()
    }
