"""A quick, seeded share of the generated programs; and the search finds faults that are planted for it."""

import pytest
from conftest import BACKENDS, EVERYWHERE

import lazygrad
from differential.search import DeviceLost, Search
from lazygrad.engine import census, outline, work
from lazygrad.schedule import align


@pytest.mark.parametrize("device", [name for name in BACKENDS if name != "opencl"], indirect=True)  # PoCL is slow
@pytest.mark.parametrize("seed", range(2))
def test_programs_agree_with_pytorch(device, seed):
    search = Search(device)
    assert search.run([seed]) is None, search.script()
    assert len(search.tried) > 5


def test_a_program_that_breaks_the_device_is_the_last_to_run(monkeypatch):
    def fault(*args, **kwargs):
        raise RuntimeError("an earlier kernel has faulted")

    search, started = Search(), []
    search.starting = started.append
    monkeypatch.setattr(lazygrad, "tensor", fault)
    with pytest.raises(DeviceLost):
        search.run([0])
    assert len(started) == 1


def fuse_whatever_the_order_of_reading(monkeypatch):
    joined = align._joined

    def careless(first, second, host):
        offsets = {store.buffer: store.offset for store in first.stores}
        moved = second.rewritten({}, lambda x, offset, mask: align.terms.load(x, offsets.get(x, offset), mask))
        return joined(first, moved, host)

    monkeypatch.setattr(align, "_joined", careless)


def leave_donations_out_of_the_plan_key(monkeypatch):
    structure = outline.Outline.structure
    monkeypatch.setattr(outline.Outline, "structure", lambda self: structure(self)[:-1])


def overwrite_buffers_that_values_share(monkeypatch):
    monkeypatch.setattr(work, "_decisions", {})
    monkeypatch.setattr(census, "sharing_buffers", lambda found, values: set())


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize(
    "plant",
    [fuse_whatever_the_order_of_reading, leave_donations_out_of_the_plan_key, overwrite_buffers_that_values_share],
)
def test_a_planted_fault_is_found_and_shrunk(plant):
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch)
        script = Search(shrink_seconds=5).run(range(100))
        assert script is not None
        with pytest.raises(AssertionError, match="elements differ"):
            exec(script, {})
    exec(script, {})
