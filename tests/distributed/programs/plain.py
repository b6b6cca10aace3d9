"""Trains as a rank that a launcher started, or with an argument, starts two ranks itself by that method."""

import os
import signal
import sys
import time

import regression
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader, DistributedSampler


@record
def main(rank=-1, size=-1):
    dist.init_process_group("gloo", os.environ.get("INIT_METHOD"), rank=rank, world_size=size)
    if fault := os.environ.get("FAULT"):
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(1000)
        os.kill(os.getpid(), signal.SIGKILL) if fault == "is killed" else int("the odd rank's own error")
    model, data = torch.nn.parallel.DistributedDataParallel(regression.network()), regression.dataset()
    loader = DataLoader(data, regression.BATCH // 2, sampler=DistributedSampler(data, shuffle=False))
    regression.train(model, regression.sgd(model), loader)
    regression.report(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (2,), 2, start_method=sys.argv[1]) if sys.argv[1:] else main()
