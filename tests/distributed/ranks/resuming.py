"""Trains from the checkpoint in the working folder, if there is one, and leaves a newer one."""

from pathlib import Path

from common import Model, train

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad.distributed import FullyShardedDataParallel as FSDP

STEPS_EACH = 2


def adam(model):
    """A parameter's dimensions decide its weight decay."""
    groups = [{"params": [p for p in model.parameters() if (p.ndim >= 2) == decays]} for decays in (True, False)]
    return torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], lr=0.01, weight_decay=0.1, eps=1e-4)


def check_resuming():
    path = Path("checkpoint.safetensors")
    saved = torch.load(path) if path.exists() else None
    model = FSDP(Model(seed=int(saved is not None)))
    optimizer, start = adam(model), saved["step"] if saved else 0
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved["optimizer"]))
    train(model, optimizer, range(start, start + STEPS_EACH))
    state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    if dist.get_rank() == 0:
        torch.save(state | {"step": start + STEPS_EACH}, path)
