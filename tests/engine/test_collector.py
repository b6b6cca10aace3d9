"""Python's collector rests while a model is recorded, and is left as the program had it."""

import gc

import pytest

import lazygrad as torch


class Probe(torch.nn.Module):
    def forward(self, x, seen):
        seen.append(gc.isenabled())
        (x + 1).tolist()
        seen.append(gc.isenabled())
        raise KeyError


@pytest.mark.parametrize("enabled", [True, False])
def test_a_read_or_an_error_ends_the_pause(enabled):
    seen = []
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError):
            Probe()(torch.ones(2, device="cpu"), seen)
        with pytest.raises(RuntimeError):
            torch.nn.Linear(3, 3)(torch.ones(2))
        assert [*seen, gc.isenabled()] == [False, enabled, enabled]
    finally:
        gc.enable()
