"""Replays the samples of every public OpInfo name that `FAMILIES` leaves out.

Each name of a seeded third takes one sample. With LAZYGRAD_OPINFO=all, all names take all their samples.
"""

import functools
import os
import random

import pytest
import torch
from opinfo import replay
from opinfo.names import DERIVED, FAMILIES, MATRICES, OTHERS, UNREPEATABLE, UNSUPPORTED

import lazygrad

EVERYTHING = os.environ.get("LAZYGRAD_OPINFO") == "all"
pytestmark = pytest.mark.filterwarnings("ignore")


def share(names):
    return [name for name in names if EVERYTHING or random.Random(name).random() < 1 / 3]


def samples_of(name):
    found = ((replay.samples(name, dtype), dtype) for dtype in (torch.float32, torch.int64, torch.complex64))
    samples, dtype = next(pair for pair in found if pair[0])
    return samples if EVERYTHING else [random.Random(name).choice(samples)], dtype


@pytest.mark.parametrize("name", share(OTHERS))
def test_samples(name):
    samples, dtype = samples_of(name)
    for number, sample in enumerate(samples):
        try:
            replay.check(name, sample, dtype, "cpu", elementwise=False)
        except Exception as error:
            error.add_note(f"in sample {number} of {len(samples)}: {sample.summary()}")
            raise


@pytest.mark.parametrize("name", share(UNREPEATABLE))
def test_shapes_and_dtypes_where_values_are_random_or_free(name):
    def described(T, sample):
        results = replay._flat(replay.Arguments(T, "cpu", sample).call(replay.function(T, name)))
        return [None if x is None else (tuple(x.shape), str(x.dtype).split(".")[1]) for x in results]

    for sample in samples_of(name)[0]:
        assert described(lazygrad, sample) == described(torch, sample), sample.summary()


def test_every_public_name_is_listed():
    def is_public(name):
        for path in (name, f"Tensor.{name}", f"Tensor.{name}_"):
            if functools.reduce(lambda x, part: getattr(x, part, None), path.split("."), torch) is not None:
                return not name.startswith(("_", "torch."))

    listed = {name for family in FAMILIES.values() for name in family} | {*DERIVED.split(), *MATRICES.split()}
    assert sorted(set(filter(is_public, replay.database())) - listed - {*OTHERS, *UNREPEATABLE, *UNSUPPORTED}) == []
