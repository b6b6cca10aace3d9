"""Runs checks on each rank of a job: `main.py BACKEND SECONDS NAME...`. A name is `module` or `module.function`."""

import faulthandler
import importlib
import os
import sys

import lazygrad as torch
import lazygrad.distributed as dist


def checks(name):
    module, _, function = name.partition(".")
    found = vars(importlib.import_module(module))
    return [found[function]] if function else [x for key, x in found.items() if key.startswith("check_")]


def main(backend, seconds, *names):
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds))  # shows where each rank is, if the job hangs
    if backend == "nccl":  # NCCL lets two ranks share a GPU only if it takes them for two hosts
        os.environ |= {"NCCL_HOSTID": f"host{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    if backend == "simulated":
        backend = importlib.import_module("simulated_nccl").install()
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group(backend)
    for check in (check for name in names for check in checks(name)):
        figures = check()
        if dist.get_rank() == 0:
            sys.stdout.write(f"{check.__module__}.{check.__name__} passed {figures or ''}\n")
    dist.destroy_process_group()
    sys.stdout.write("all checks passed\n")


main(*sys.argv[1:])
