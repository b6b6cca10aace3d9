"""Collectives and both wrappers, with real processes on MPI."""

import pytest
from common import arrays, assert_close
from resuming import PATH, adam, network, train

import lazygrad as torch
from lazygrad.runtime.backends import device_count


def test_two_and_three_ranks_follow_one_process_and_take_over_its_checkpoint(run_checks, tmp_path):
    """The checkpoint goes from one process to two ranks, to three, and back to one, with two steps at each."""
    with torch.device("cpu"):
        alone, resumed = network(seed=0), network(seed=2)
        optimizer, other = adam(alone), adam(resumed)
        train(alone, optimizer, 2)
        torch.save({"model": alone.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / PATH)
        for ranks in (2, 3):
            run_checks(ranks, "following", "resuming", "collectives.check_the_other_collectives", cwd=tmp_path)
        saved = torch.load(tmp_path / PATH)
        resumed.load_state_dict(saved["model"])
        other.load_state_dict(saved["optimizer"])
        train(resumed, other, 2)
        train(alone, optimizer, 6)
    assert_close(arrays(resumed.state_dict()), arrays(alone.state_dict()))


def test_collectives_disagreements_and_the_sharded_wrapper(run_checks):
    run_checks(2, "collectives", "disagreements", "sharded", "second_runs")


def test_dtensors_and_fully_shard(run_checks):
    run_checks(2, "dtensors", "sharded_by_rows")


@pytest.mark.parametrize("backend", ["gloo", "simulated"])
def test_subgroups_and_messages(run_checks, backend):
    run_checks(3, "subgroups", backend=backend)


def test_four_ranks_hold_a_quarter_each(run_checks):
    run_checks(4, "memory")


def test_opencl_goes_through_the_host_even_when_memory_is_short(run_checks):
    if not device_count("opencl"):
        pytest.skip("there is no OpenCL device")
    checks = ["collectives.check_threads_and_devices_keep_one_order", "collectives.under_a_memory_limit"]
    run_checks(2, *checks, LAZYGRAD_BACKEND="opencl", LAZYGRAD_MEMORY_LIMIT="1MiB")
