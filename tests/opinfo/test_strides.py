"""The strides and the sharing of each operation's results, on PyTorch's samples in several layouts."""

import itertools
import random

import pytest
import torch
from opinfo import replay
from opinfo.names import FAMILIES

import lazygrad
from lazygrad.core.layout.strides import root_storage

LAYOUTS = ["row-major", "permuted", "channels-last", "gapped", "expanded"]
# PyTorch's copies keep an operand's gaps in the first three. It picks a kernel for volumes by its number of threads.
LEFT_OUT = {"diagonal_scatter", "select_scatter", "slice_scatter", "nn.functional.conv3d"}


class Arranged(replay.Arguments):
    def __init__(self, T, sample, layout):
        self.layout, self.rng, self.tensors = layout, random.Random(0), []
        super().__init__(T, "cpu", sample)

    def _tensor(self, x):
        x = super()._tensor(x.detach())
        self.tensors.append(self._arranged(x) if x.numel() and x.ndim and self.layout != "row-major" else x)
        return self.tensors[-1]

    def _arranged(self, x):
        if self.layout == "expanded":
            return x.narrow(self.rng.randrange(x.ndim), 0, 1).contiguous().expand(x.shape)
        order = self.rng.sample(range(x.ndim), x.ndim)
        if self.layout == "channels-last" and x.ndim > 2:
            order = [0, *range(2, x.ndim), 1]
        x = x.permute(order).contiguous()
        x = self.T.stack([x, x], -1)[..., 0] if self.layout == "gapped" else x
        return x.permute([order.index(axis) for axis in range(x.ndim)])

    def results(self, name):
        """For each, its strides along the axes where they matter, and the first tensor that has its storage."""
        results = [y for y in replay._flat(self.call(replay.function(self.T, name))) if isinstance(y, self.T.Tensor)]
        is_ours = self.T is lazygrad
        storages = [id(root_storage(x)) if is_ours else x.untyped_storage()._cdata for x in self.tensors + results]
        return [
            ([step for step, extent in zip(y.stride(), y.shape, strict=True) if extent > 1], storages.index(storage))
            for y, storage in zip(results, storages[len(self.tensors) :], strict=True)
            if y.numel()
        ]


def _samples(name, dtype):
    """Seeding each sample, as `replay.samples` does, would take most of the test's time."""
    torch.manual_seed(0)
    variants = [op for op in replay.database()[name] if op.supports_dtype(dtype, "cpu")]
    found = [x for op in variants for x in itertools.islice(op.sample_inputs("cpu", dtype, set_seed=False), 40)]
    return [sample for sample in found if not sample.kwargs.get("dropout_p")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
def test_results_have_pytorchs_strides_and_share_as_they_do(family):
    compared, wrong = 0, {}
    for name in sorted(set(FAMILIES[family]) - LEFT_OUT):
        samples = _samples(name, torch.float32) or _samples(name, torch.int64)
        random.Random(name).shuffle(samples)
        samples.sort(key=lambda sample: min(getattr(sample.input, "ndim", 2), 2), reverse=True)
        for sample in samples[: 1 if family in ("elementwise", "matrices") else 3]:
            for layout in LAYOUTS:
                try:
                    want = Arranged(torch, sample, layout).results(name)
                except RuntimeError:
                    continue  # such as an expanded matrix, which is singular
                try:
                    got = Arranged(lazygrad, sample, layout).results(name)
                except NotImplementedError:
                    continue
                compared += 1
                if got != want:
                    wrong[name] = f"{layout}: {got}, but PyTorch gives {want} for {sample.summary()}"
    assert compared > len(FAMILIES[family])
    assert wrong == {}
