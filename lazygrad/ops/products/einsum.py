"""`einsum`. The equation is parsed, and the order of the products chosen, once for each equation and shapes."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lazygrad.core.aliasing.views import View
from lazygrad.core.autocast import narrowed, state
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import allowing_writes
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value
from lazygrad.ops.attention.matcher import Product
from lazygrad.ops.products.contraction import Term, check_dtypes, contract

__all__ = ["einsum"]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_SUBSCRIPTS = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Equation(NamedTuple):
    """A parsed equation. A label is a letter, or for an axis under the ellipsis its negative position there."""

    operands: list[list[Hashable]]
    result: list[Hashable]

    @property
    def summed(self) -> set[Hashable]:
        return set().union(*self.operands).difference(self.result)


def _parts(subscripts: str) -> tuple[str, ...]:
    """The letters before the ellipsis, the ellipsis if there is one, and the letters after it."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise RuntimeError(f"subscripts must be letters and at most one '...', but got {subscripts!r}")
    return match.groups("")


def _operand_labels(subscripts: str, ndim: int) -> list[Hashable]:
    before, ellipsis, after = _parts(subscripts)
    spare = ndim - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise RuntimeError(f"subscripts {subscripts!r} do not fit an operand of {ndim} dimensions")
    return [*before, *range(-spare, 0), *after]


@functools.lru_cache(maxsize=1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> _Equation:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise RuntimeError(f"equation {equation!r} is for {left.count(',') + 1} operands, but got {len(ranks)}")
    operands = list(map(_operand_labels, left.split(","), ranks))
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if left.count(letter) == 1)
    before, ellipsis, after = _parts(right)
    if any(letter not in left or right.count(letter) > 1 for letter in before + after):
        raise RuntimeError(f"in {equation!r}, each letter of the result must stand there once, and in an operand")
    spare = sorted({label for labels in operands for label in labels if isinstance(label, int)})
    return _Equation(operands, [*before, *(spare if ellipsis else ()), *after])


def _term(x: Value, labels: Sequence[Hashable]) -> Term:
    """An operand as a `Term`. A label that is repeated selects a diagonal."""
    for first, second in itertools.combinations(range(x.ndim), 2):
        if labels[first] == labels[second]:
            if x.shape[first] != x.shape[second]:
                raise RuntimeError(f"subscript {labels[first]} is repeated for unequal sizes of shape {x.shape}")
            rest = [at for at in range(x.ndim) if at not in (first, second)]
            x = build.diagonal(build.permute(x, [*rest, first, second]))
            return _term(x, [labels[at] for at in (*rest, first)])
    return Term(x, labels)


def _extents(terms: Sequence[Term]) -> dict[Hashable, int]:
    extents: dict[Hashable, int] = {}
    for label, extent in (pair for term in terms for pair in term.extents.items()):
        if extents.get(label, 1) == 1:
            extents[label] = extent
        elif extent not in (1, extents[label]):
            name, shapes = label if isinstance(label, str) else "...", [term.value.shape for term in terms]
            raise RuntimeError(f"shapes {shapes} do not fit at subscript {name}: {extents[label]} != {extent}")
    return extents


def _multiply_cheapest(terms: list[Term], result: Sequence[Hashable]) -> list[Term]:
    """Replace the two terms whose product takes the fewest multiplications by that product."""
    extents = _extents(terms)

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(terms[at].labels) for at in pair)
        return a.isdisjoint(b), math.prod(extents[label] for label in a | b)

    pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
    (a, b), rest = (terms[at] for at in pair), [term for at, term in enumerate(terms) if at not in pair]
    wanted = set(result).union(*(term.labels for term in rest))
    labels = [label for label in a.extents | b.extents if label in wanted] if rest else result
    return [Term(contract(a, b, labels).to(a.value.dtype), labels), *rest]


def _result_dtype(terms: Sequence[Term], summed: set[Hashable]) -> DType:
    """The result's dtype. As in PyTorch, dtypes must match only if a summed axis is longer than 1 in two operands."""
    lengths = [[term.extents[label] for term in terms if term.extents.get(label, 1) != 1] for label in summed]
    if any(len(found) > 1 and 0 not in found for found in lengths):
        check_dtypes(*(term.value for term in terms))
    dtype = functools.reduce(dtypes.promote_types, (term.value.dtype for term in terms))
    sums_one_operand = len(terms) == 1 or any(len(found) == 1 for found in lengths)
    return dtypes.int64 if sums_one_operand and not dtype.is_inexact else dtype  # it widens, as `sum` does


@allowing_writes
@Product
def _einsum(*operands: Value, equation: str) -> Value:
    parsed = _parse(equation, tuple(x.ndim for x in operands))
    terms = list(map(_term, operands, parsed.operands))
    if len(terms) == 1 and not parsed.summed:
        return terms[0].arranged(parsed.result)
    dtype = _result_dtype(terms, parsed.summed)
    terms = [Term(x.to(dtypes.uint8 if dtype is dtypes.bool else dtype), labels) for x, labels in terms]
    if len(terms) == 1:
        return terms[0].summed_to(parsed.result).arranged(parsed.result)
    while len(terms) > 1:
        terms = _multiply_cheapest(terms, parsed.result)
    return terms[0].value.to(dtype)


_einsum_view = View(_einsum.formula)


def _spelled(sublist: Sequence[Any]) -> str:
    if any(label is not ... and not 0 <= label < len(_LETTERS) for label in sublist):
        raise ValueError(f"einsum: subscripts {sublist} must be from 0 to {len(_LETTERS) - 1}")
    return "".join("..." if label is ... else _LETTERS[label] for label in sublist)


def _multiplies_matrices(equation: str, operands: Sequence[Tensor]) -> bool:
    """Whether it sums over a label of several operands. On the CPU, autocast leaves other equations alone."""
    parsed = _parse(equation, tuple(x.ndim for x in operands))
    return any(sum(label in labels for labels in parsed.operands) > 1 for label in parsed.summed)


def einsum(*args: Any) -> Tensor:
    """A sum of products. It takes an equation and operands, or each operand followed by a list of its subscripts."""
    if len(args) < 2:
        raise ValueError("einsum: expected an equation and operands, or operands and their lists of subscripts")
    equation, operands = args[0], args[1:]
    if isinstance(equation, TensorBase):
        equation = ",".join(map(_spelled, args[1::2])) + (f"->{_spelled(args[-1])}" if len(args) % 2 else "")
        operands = args[:-1:2]
    elif isinstance(operands[0], list | tuple):
        (operands,) = operands
    if state.dtypes:
        operands = narrowed(*operands, on=None if _multiplies_matrices(equation, operands) else "gpu")
    if len(operands) == 1:
        is_view = not _parse(equation, (operands[0].ndim,)).summed
        return (_einsum_view if is_view else _einsum)(*operands, equation=equation)
    return _einsum(*operands, equation=equation)
