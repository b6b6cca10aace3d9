"""Whisper's features, FNet and complex rotary embeddings run unmodified under `lazygrad run`."""

import json
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "programs" / "fourier.py"


def test_results_are_pytorchs(python, run):
    want, got = (json.loads(x.stdout) for x in (python(PROGRAM), run(PROGRAM, LAZYGRAD_BACKEND="cpu")))
    for ours, theirs in zip(got, want, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
