"""Collectives and both wrappers, with real processes on MPI."""

import pytest
from common import Model, arrays, assert_close, train
from resuming import STEPS_EACH, adam

import lazygrad as torch
from lazygrad.runtime.backends import device_count


def train_alone(steps, saved=None):
    model = Model()
    optimizer = adam(model)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, steps, whole=True)
    return model, optimizer


def test_two_and_three_ranks_follow_one_process_and_take_over_its_checkpoint(run_checks, tmp_path):
    """The checkpoint goes from one process to two ranks, to three, and back to one."""
    path = tmp_path / "checkpoint.safetensors"
    with torch.device("cpu"):
        model, optimizer = train_alone(range(STEPS_EACH))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": STEPS_EACH}, path)
        run_checks(2, "training", "resuming", cwd=tmp_path)
        run_checks(3, "training", "resuming", cwd=tmp_path)
        resumed, _ = train_alone(range(3 * STEPS_EACH, 4 * STEPS_EACH), torch.load(path))
        train(model, optimizer, range(STEPS_EACH, 4 * STEPS_EACH), whole=True)
    assert_close(arrays(resumed.state_dict()), arrays(model.state_dict()))


def test_collectives_and_disagreements(run_checks):
    run_checks(3, "collectives", "disagreements")


def test_the_sharded_wrapper(run_checks):
    run_checks(2, "sharded")


def test_four_ranks_hold_a_quarter_each(run_checks):
    run_checks(4, "memory")


def test_opencl_goes_through_the_host_even_when_memory_is_short(run_checks):
    if not device_count("opencl"):
        pytest.skip("there is no OpenCL device")
    checks = ["collectives.check_threads_and_devices_keep_one_order", "collectives.under_a_memory_limit"]
    run_checks(2, *checks, LAZYGRAD_BACKEND="opencl", LAZYGRAD_MEMORY_LIMIT="1MiB")
