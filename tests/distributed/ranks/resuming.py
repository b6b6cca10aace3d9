"""Trains from the checkpoint in the working folder, and leaves a newer one."""

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed import FullyShardedDataParallel as FSDP

PATH = "checkpoint.safetensors"


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 5))


def adam(model):
    """A parameter's dimensions decide its weight decay."""
    groups = [{"params": [p for p in model.parameters() if (p.ndim >= 2) == decays]} for decays in (True, False)]
    return torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], lr=0.1, weight_decay=0.1)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.tensor([[0.5, 1, -2, 3, 1, 2, -1]])).square().sum().backward()
        optimizer.step()


def check_original_parameters_have_one_dimension():
    plain, model = network(seed=0), FSDP(network(seed=0), use_orig_params=True)
    assert [p.ndim for p in model.parameters()] == [1, 1]
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        train(model, optimizer, 1)
        model.load_state_dict(model.state_dict())
        FSDP.optim_state_dict_to_load(model, optimizer, FSDP.optim_state_dict(model, optimizer), load_directly=True)
    train(plain, torch.optim.AdamW(plain.parameters()), 2)
    with FSDP.summon_full_params(model):
        assert torch.allclose(model.module[0].weight, plain[0].weight, atol=1e-6)


def check_resuming():
    saved, model = torch.load(PATH), FSDP(network(seed=1))
    optimizer = adam(model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved["optimizer"]))
    train(model, optimizer, 2)
    state = {"model": model.state_dict(), "optimizer": FSDP.optim_state_dict(model, optimizer)}
    if dist.get_rank() == 0:
        torch.save(state, PATH)
