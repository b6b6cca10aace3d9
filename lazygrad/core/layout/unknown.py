"""Strides that lazygrad cannot vouch for, as some gradients and some results of `vmap` have.

Such a storage keeps its best guess, so every view and every read still has a layout to work with. What the program
could learn from the guess raises instead.
"""

from __future__ import annotations

import functools
from typing import TypeVar

from lazygrad.core.base import TensorBase
from lazygrad.core.layout.geometry import Geometry, Strides, dense, row_major
from lazygrad.core.physical import Batched

Kind = TypeVar("Kind", bound=TensorBase)

any_unknown: set[bool] = set()  # empty until the first guess is made, so that no call has to look for one

REASON = (
    "lazygrad does not know the strides that PyTorch would give this tensor, which comes from a gradient or from vmap"
)


class Unknown(tuple[int, ...]):
    """The strides of a storage, where PyTorch's may be any others."""

    __slots__ = ()


def guessed(steps: Strides) -> Unknown:
    any_unknown.add(True)
    return Unknown(steps)


def is_unknown(x: TensorBase) -> bool:
    return type(x._storage.strides) is Unknown


def forget_strides(x: Kind) -> Kind:
    """`x`, whose storage is new, with its strides marked as a guess. A lone element has none that matter."""
    storage, shape = x._storage, x._storage.spec.shape
    if shape.numel() > 1 or type(storage.value) is Batched:
        storage.strides = guessed(storage.strides or row_major(shape))
    return x


def check_known(x: TensorBase, what: str) -> None:
    if is_unknown(x) and x._spec.shape.numel() > 1:
        raise NotImplementedError(f"{what} is not supported here: {REASON}. Call contiguous() first.")


@functools.lru_cache(maxsize=1024)
def alternatives(shape: tuple[int, ...]) -> tuple[Strides, ...]:
    """A layout of each kind that a rule can tell apart. An outcome that they all share does not depend on strides."""
    axes = [*range(len(shape))]
    orders = (axes, axes[::-1], [*axes[:1], *axes[2:], *axes[1:2]], [*axes[:-2], *axes[-2:][::-1]])
    return (*(dense(shape, order) for order in orders), tuple(2 * step for step in row_major(shape)), (0,) * len(shape))


KINDS_OF_LAYOUT = len(alternatives(()))


def alternative(x: Geometry, kind: int) -> Geometry:
    return Geometry(x.shape, alternatives(x.shape)[kind])


def address_alike(shape: tuple[int, ...], first: Strides | None, second: Strides | None) -> bool:
    """Whether the strides agree along each axis of several elements. None is row-major."""
    pairs = zip(shape, first or row_major(shape), second or row_major(shape), strict=True)
    return all(extent < 2 or one == other for extent, one, other in pairs)
