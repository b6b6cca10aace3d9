"""The problem that each launcher's program trains on. The ranks' batches together make those of one process."""

import json
import sys

import torch
from torch.utils.data import TensorDataset

ROWS, BATCH = 16, 8


def dataset():
    x = torch.linspace(-1, 2, ROWS * 3).view(ROWS, 3).sin()
    return TensorDataset(x, x.sum(1, keepdim=True).square())


def network():
    model = torch.nn.Linear(3, 1)
    model.load_state_dict({"weight": torch.tensor([[0.1, -0.2, 0.3]]), "bias": torch.tensor([0.5])})
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, loader, backward=lambda loss: loss.backward()):
    for x, y in loader:
        optimizer.zero_grad()
        backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()


def weights(model):
    return [value for x in model.parameters() for value in x.flatten().tolist()]


def report(model):
    assert "lazygrad" in torch.__version__
    found = [torch.distributed.get_rank(), torch.distributed.get_world_size(), weights(model)]
    sys.stdout.write(f"\nresult {json.dumps(found)}\n")
