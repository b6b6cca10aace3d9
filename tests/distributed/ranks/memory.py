"""A sharded model's memory. The peak counts for the whole process, so this is the only check of its job."""

import functools

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed import FullyShardedDataParallel
from lazygrad.utils.checkpoint import checkpoint


class Stack(nn.Module):
    """Every third layer is checkpointed from outside, and every third from inside."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(127, 127, bias=False) for _ in range(9))
        for layer in self.layers[1::3]:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = checkpoint(layer, x, use_reentrant=False) if number % 3 == 2 else layer(x)
        return x


def check_memory():
    model = Stack()
    alone = 4 * sum(4 * p.numel() for p in model.parameters())  # with the gradients and Adam's two averages
    model, x = FullyShardedDataParallel(model), torch.ones(2, 127).cumsum(1)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        if dist.get_rank() == 0:
            loss.item()  # so that what the backward pass needs is stored
        loss.backward()
        optimizer.step()
    held, peak = torch.stats().bytes_in_use / alone, torch.stats().peak_bytes / alone
    assert 0.25 <= held <= 0.26 and peak <= 0.35, (held, peak)
    return f"holds {held:.1%}, and {peak:.1%} at the peak"
