"""Gradients and results of `vmap` have the strides and the sharing that they have in PyTorch, or none known."""

import itertools
import random

import pytest
import torch
from opinfo import layouts, names, replay
from opinfo.transforms import Case

import lazygrad

GROUPS = {**names.FAMILIES, "others": names.OTHERS, "unrepeatable": names.UNREPEATABLE}
LEFT_OUT = {"sparse.mm", "sparse.sampled_addmm", "to_sparse"}  # which have no strides
# How many layouts each kind tries on a sample. Each operation gets other ones.
TRIES = {"gradient": 4, "vmap": 3}


def _long_axes(sample):
    x = sample.input[0] if isinstance(sample.input, list | tuple) and sample.input else sample.input
    return min(sum(n > 1 for n in x.shape), 3) if isinstance(x, torch.Tensor) and 0 < x.numel() < 20000 else -1


def _sample(name):
    """One with many axes of several elements, which have many orders."""
    torch.manual_seed(0)
    variants = [op for op in replay.database()[name] if op.supports_dtype(torch.float32, "cpu")]
    found = [
        x
        for op in variants
        for x in itertools.islice(op.sample_inputs("cpu", torch.float32, op.supports_autograd, set_seed=False), 12)
    ]
    random.Random(name).shuffle(found)
    return max((x for x in found if _long_axes(x) >= 0), key=_long_axes, default=None)


def _ours(kind, name, sample, arrangement):
    """No kernel runs on the meta device, so the CPU takes only the operations that read values."""
    for device in ("meta", "cpu"):
        try:
            with lazygrad.device(device):
                return layouts.run(kind, Case(lazygrad, device, name, sample), arrangement, 0)
        except RuntimeError as error:
            if "meta" not in str(error):
                return None  # the tests of values see to what may be refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("group", GROUPS)
def test_no_layout_differs_in_silence(group):
    known, unknown, wrong = 0, 0, {}
    for name in sorted(set(GROUPS[group]) - LEFT_OUT):
        if (sample := _sample(name)) is None:
            continue
        for kind, (_, arrangements) in layouts.KINDS.items():
            for arrangement in random.Random(name + kind).sample(arrangements, TRIES.get(kind, 1)):
                try:
                    want = layouts.run(kind, Case(torch, "cpu", name, sample), arrangement, 0)
                except (RuntimeError, ValueError, IndexError, TypeError):
                    continue  # such as an operation that has no gradient
                for ours, theirs in zip(_ours(kind, name, sample, arrangement) or (), want, strict=False):
                    if ours and theirs and not ours.agrees_with(theirs):
                        wrong[name, kind] = f"{arrangement}: {ours}, but PyTorch gives {theirs} for {sample.summary()}"
                    if ours and kind in TRIES:
                        known, unknown = known + (ours.strides is not None), unknown + (ours.strides is None)
    assert wrong == {}
    assert known > unknown / 2
