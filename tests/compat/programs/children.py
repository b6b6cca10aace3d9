"""Starts other Pythons in the ways that programs do."""

import os
import subprocess
import sys
from unittest import TestCase

import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, Dataset


class Versions(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.full((2,), index), str(torch.__version__)


def report(index, queue):
    queue.put((torch.ones(1) + index, torch.__version__))


def fail(index):
    raise KeyError("in the child")


if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        ((values, versions),) = DataLoader(Versions(), batch_size=2, num_workers=1, multiprocessing_context=method)
        assert values.tolist() == [[0, 0], [1, 1]] and all("lazygrad" in version for version in versions)

    queue = mp.get_context("spawn").SimpleQueue()
    mp.spawn(report, (queue,), nprocs=2)
    assert sorted((x.item(), "lazygrad" in version) for x, version in (queue.get(), queue.get())) == [(1, 1), (2, 1)]
    with TestCase().assertRaisesRegex(mp.ProcessRaisedException, "KeyError: 'in the child'"):
        mp.spawn(fail)

    code = """if True:
        import importlib.metadata, os, sys
        assert os.environ["CUSTOMIZED"] == str(os.getpid()) and "lazygrad" not in sys.modules
        print(importlib.metadata.version("torch"), __import__("torch").Tensor)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("lazygrad") == 2
    elsewhere = os.environ | {"LAZYGRAD_RUN": "/another/environment"}
    code = "import importlib.util; print(importlib.util.find_spec('torch').loader)"
    assert "lazygrad" not in subprocess.check_output([sys.executable, "-c", code], text=True, env=elsewhere)
    print("checked")
