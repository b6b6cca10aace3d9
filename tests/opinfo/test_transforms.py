"""Replays PyTorch's samples under `vmap` and in forward mode: a seeded few, or each name with LAZYGRAD_OPINFO=all."""

import os
import random

import pytest
import torch
from opinfo import replay, transforms
from opinfo.names import FAMILIES, PARTLY_SUPPORTED

NAMES = 12  # for each kind
READING = {"allclose", "argwhere", "bincount", "equal", "linspace", "logspace", "masked_select", "nonzero", "unique"}
# PyTorch's tangent of the first counts the triangle that is not read. Its curvature of the second loses all
# digits in float32's left tail.
LEFT_OUT = {"triangular_solve", "special.log_ndtr"}


def cases():
    names = [name for family in FAMILIES.values() for name in family if name not in READING | LEFT_OUT]
    for kind in transforms.KINDS:
        chosen = names if os.environ.get("LAZYGRAD_OPINFO") == "all" else random.Random(kind).sample(names, NAMES)
        yield from ((kind, name) for name in chosen)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_a_sample(device, kind, name):
    samples = [x for x in replay.samples(name, torch.float32) if not torch.is_tensor(x.input) or x.input.numel() > 1]
    try:
        if not (samples and transforms.check(kind, name, random.Random(name).choice(samples), device)):
            pytest.skip(f"PyTorch has no {kind} of this sample")
    except NotImplementedError:
        if name not in PARTLY_SUPPORTED:
            raise
        pytest.skip(f"{PARTLY_SUPPORTED[name]} are not supported")
