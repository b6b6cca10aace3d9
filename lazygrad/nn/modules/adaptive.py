"""The adaptive softmax, for very many classes of which few are frequent."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core import deferred_checks
from lazygrad.nn import functional as F
from lazygrad.nn.modules.container import ModuleList, Sequential
from lazygrad.nn.modules.linear import Linear
from lazygrad.nn.modules.module import Module
from lazygrad.ops.shapes import cat
from lazygrad.tensors.tensor import Tensor

__all__ = ["AdaptiveLogSoftmaxWithLoss"]


class _Likelihoods(NamedTuple):
    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """A softmax over the frequent classes and over clusters of rare ones, each with a narrower softmax of its own."""

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.cutoffs = [*cutoffs, n_classes]
        if len(self.cutoffs) < 2 or any(a >= b for a, b in itertools.pairwise([0, *self.cutoffs])):
            raise ValueError(f"cutoffs must rise from above 0 to below n_classes, but are {list(cutoffs)}")
        self.in_features, self.n_classes, self.div_value, self.head_bias = in_features, n_classes, div_value, head_bias
        self.shortlist_size, self.n_clusters = self.cutoffs[0], len(self.cutoffs) - 1
        self.head_size = self.shortlist_size + self.n_clusters
        self.head, self.tail = Linear(in_features, self.head_size, head_bias, device, dtype), ModuleList()
        for depth, (start, end) in enumerate(itertools.pairwise(self.cutoffs), 1):
            widths = [in_features, int(in_features // div_value**depth), end - start]
            self.tail.append(Sequential(*(Linear(a, b, False, device, dtype) for a, b in itertools.pairwise(widths))))

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _Likelihoods:
        """Each cluster sees only the rows whose targets it has, and their number is read."""
        if target_.ndim > 1 or input_.shape[:-1] != target_.shape:
            raise RuntimeError(
                f"an input of shape {tuple(input_.shape)} does not fit targets of {tuple(target_.shape)}"
            )
        x, target = input_.reshape(-1, self.in_features), target_.flatten()
        doubt = deferred_checks.check_range(target, 0, self.n_classes, "a target is out of range", RuntimeError)
        within, choice = x.new_zeros(len(x)), deferred_checks.depend(target, doubt)
        for number, (start, end) in enumerate(itertools.pairwise(self.cutoffs)):
            if len(rows := ((target >= start) & (target < end)).nonzero()[:, 0]):
                logs = -F.cross_entropy(self.tail[number](x[rows]), target[rows] - start, reduction="none")
                within, choice = (
                    within.index_copy(0, rows, logs),
                    choice.index_fill(0, rows, self.shortlist_size + number),
                )
        output = within - F.cross_entropy(self.head(x), choice, reduction="none")
        return _Likelihoods(output.view(target_.shape), -output.mean())

    def _get_full_log_prob(self, input: Tensor, head_output: Tensor) -> Tensor:
        frequent, *clusters = head_output.log_softmax(1).split([self.shortlist_size] + [1] * self.n_clusters, 1)
        return cat(
            [frequent, *(tail(input).log_softmax(1) + x for tail, x in zip(self.tail, clusters, strict=True))], 1
        )

    def log_prob(self, input: Tensor) -> Tensor:
        return self._get_full_log_prob(input, self.head(input))

    def predict(self, input: Tensor) -> Tensor:
        best = (scores := self.head(input)).argmax(1)
        return best.where(best < self.shortlist_size, self._get_full_log_prob(input, scores).argmax(1))
