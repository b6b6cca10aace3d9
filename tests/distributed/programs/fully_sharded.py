"""A PyTorch program that trains with `fully_shard`, and prints what each step of the usual script gives on rank 0."""

import json
import os
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
rank, mesh, found = dist.get_rank(), init_device_mesh("cpu", (dist.get_world_size(),)), {}


def numbers(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape) / 2, dtype=torch.float32)


def note(name, x):
    if isinstance(x, torch.Tensor):
        whole = x.full_tensor() if isinstance(x, DTensor) else x
        values = whole.detach().float().flatten().tolist()
        x = {"class": type(x).__name__, "dtype": str(x.dtype), "shape": list(x.shape), "values": values}
    found[name] = x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(3, 5), nn.Linear(5, 3), nn.Linear(3, 1)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def network(**options):
    with torch.device("meta"):
        model = nn.Sequential(Block(), Block(), nn.Linear(3, 1))
    whole = {name: numbers(n, *x.shape) for n, (name, x) in enumerate(model.state_dict().items())}
    fully_shard(model[0], mesh=mesh, **options)
    fully_shard(model[1], mesh=mesh, reshard_after_forward=False, **options)
    fully_shard(model, mesh=mesh, **options)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else whole, options=options)
    return model


def train(name, model, optimizer, steps):
    for step in steps:
        for syncs in (False, True):
            model.set_requires_gradient_sync(syncs)
            loss = model(numbers(100 * step + 10 * rank + syncs, 4, 3)).square().mean()
            loss.backward()
            note(f"{name} {step} {syncs}", [p.grad is None for p in model.parameters()])
        note(f"{name} {step} norm", nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
        note(f"{name} {step} loss", loss)


model = network()
note("classes", [type(model).__name__, isinstance(model[0], FSDPModule), isinstance(model[2].bias, nn.Parameter)])
shapes = [None] * mesh.size()
dist.all_gather_object(shapes, [[*p.shape, *p.to_local().shape, p.placements[0].dim] for p in model.parameters()])
note("shapes", shapes)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
train("first", model, optimizer, range(2))
full = StateDictOptions(full_state_dict=True)
weights, state = get_model_state_dict(model, options=full), get_optimizer_state_dict(model, optimizer, options=full)
note("names", [list(weights), list(state["state"]), state["param_groups"][0]["params"]])
for slot, x in state["state"]["0.up.weight"].items():
    note(f"whole {slot}", x)
    note(f"sharded {slot}", optimizer.state[model[0].up.weight][slot])

resumed = network()
sharded = {name: nn.Parameter(distribute_tensor(x, mesh, [Shard(0)])) for name, x in weights.items()}
resumed.load_state_dict(sharded, assign=True)
optimizer = torch.optim.AdamW(resumed.parameters())
set_optimizer_state_dict(resumed, optimizer, state, options=StateDictOptions(full_state_dict=True, strict=False))
train("resumed", resumed, optimizer, range(2, 4))
model.load_state_dict(resumed.state_dict())
for name, x in model.state_dict().items():
    note(name, x)

mixed = network(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
train("mixed", mixed, torch.optim.SGD(mixed.parameters(), lr=0.1, momentum=0.9), range(1))
note("mixed weight", mixed[2].weight)

x = distribute_tensor(numbers(rank, 5, 3).requires_grad_(), mesh, [Shard(0)])
row = distribute_tensor(numbers(7 + rank, 3).requires_grad_(), mesh, [Replicate()])
y = (x * row + 1).tanh()
for name, result in {"y": y, "sum": y.sum(0), "norm": y.norm(), "largest": y.max(), "less": 1 - y < row}.items():
    note(name, result)
y.full_tensor().square().sum().backward()
note("x.grad", x.grad)
note("row.grad", row.grad)
note("joined", DTensor.from_local(numbers(rank, 2, 3), mesh, [Shard(0)]))
note("local", x.redistribute(mesh, [Replicate()]).to_local())
if rank == 0:
    print("found:", json.dumps(found), flush=True)
dist.destroy_process_group()
if "lazygrad" not in sys.modules:
    os._exit(0)  # PyTorch can abort at exit, while a thread of Gloo is still running
