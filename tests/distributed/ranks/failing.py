"""Rank 1 fails in the way that the argument names, while rank 0 waits for it or is busy."""

import datetime
import os
import signal
import sys
import time

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad.distributed import messages

how = sys.argv[1]
is_odd = "1" in (os.environ.get(name) for name in ("PMI_RANK", "OMPI_COMM_WORLD_RANK"))
if is_odd and how == "raises before it joins":
    raise ValueError("the odd rank's own error")
if is_odd and how == "exits before it joins":
    sys.exit()
dist.init_process_group(timeout=datetime.timedelta(seconds=1) if how == "is late" else None)
if how in ("leaves a subgroup", "never sends", "sends too much"):
    group, messages.LATE_SECONDS = dist.new_group(), 0.1 if how == "never sends" else 20
    if is_odd:
        sys.exit(dist.send(torch.ones(2), 0) if how == "sends too much" else None)
    dist.barrier(group) if how == "leaves a subgroup" else dist.recv(torch.ones(1), 1)
try:
    dist.all_reduce(torch.tensor([1.0, 2.0]))  # which no rank reads
    if is_odd and how == "raises":
        raise ValueError("the odd rank's own error")
    if is_odd and how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if is_odd and how == "exits":
        sys.exit()
    if how in ("raises", "is killed") or (is_odd and how == "is late"):
        time.sleep(100)
    dist.all_reduce(torch.tensor([1.0, 2.0, 3.0]))
finally:
    dist.destroy_process_group()
