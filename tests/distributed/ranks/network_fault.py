"""The network fails under a collective, in the way that the argument names. Both ranks have agreed on it."""

import datetime
import sys
import time

import simulated_nccl

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad.runtime.distributed import mpi

how, state = sys.argv[1], simulated_nccl.state
backend = "gloo" if how == "MPI hangs" else simulated_nccl.install()
dist.init_process_group(backend, timeout=datetime.timedelta(seconds=1000 if how == "NCCL reports it" else 3))
x = torch.ones(2)
dist.all_reduce(x)
x.realize()
state.is_stuck = True
if how == "NCCL reports it":
    state.async_error, state.error = 6, b"the connection was closed"
if how == "MPI hangs" and dist.get_rank() == 1:
    mpi.run = lambda *arguments: time.sleep(1000)
dist.all_reduce(x)
print("the result is", x.tolist())
