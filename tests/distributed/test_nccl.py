"""NCCL: two ranks that share one GPU, and a simulation of its stream for machines without one."""

import pytest

import lazygrad as torch
from lazygrad.runtime.distributed import nccl

ON_CUDA = {"LAZYGRAD_BACKEND": "cuda", "NCCL_DEBUG": "WARN"}


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    try:
        nccl.library()
    except RuntimeError as error:
        pytest.skip(str(error))


def test_two_ranks_follow_one_process(gpu, run_checks):
    checks = ["training", "disagreements.check_collectives", "training.on_tensor_cores"]
    run_checks(2, *checks, backend="nccl", timeout=120, **ON_CUDA)


def test_collectives(gpu, run_checks):
    run_checks(2, "collectives", backend="nccl", timeout=90, **ON_CUDA)


def test_mpi_takes_cuda_tensors(gpu, run_checks):
    run_checks(2, "collectives.check_the_other_collectives", "training.check_replicated", timeout=90, **ON_CUDA)


def test_kernels_overlap_with_collectives_and_leave_their_memory_alone(run_checks):
    collectives = ["collectives.check_every_reduction_of_every_dtype", "collectives.check_the_other_collectives"]
    run_checks(2, *collectives, "training", "simulated_nccl", backend="simulated")
