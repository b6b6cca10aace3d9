"""In a sharded model, Python state that a checkpointed function reads changes before the backward pass."""

import functools
import itertools

from common import arrays, assert_close, raises, start_afresh

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed.fsdp import FullyShardedDataParallel as FSDP
from lazygrad.distributed.fsdp import fully_shard
from lazygrad.utils.checkpoint import checkpoint


class Layer(nn.Linear):
    step, scale = 0, 1.0

    def forward(self, x):
        self.log.append(self.step)
        return (super().forward(x) * self.scale).tanh()


class Model(nn.Module):
    """The first layer's unit starts inside its checkpoint, and the second's outside."""

    def __init__(self, is_reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.is_reentrant = Layer(3, 3), Layer(3, 3), is_reentrant
        self.first.log = self.second.log = []
        self.second.forward = functools.partial(checkpoint, self.second.forward, use_reentrant=is_reentrant)

    def forward(self, x):
        return self.second(checkpoint(self.first, x, use_reentrant=self.is_reentrant))


def flat(model):
    model.first = FSDP(model.first)
    return FSDP(model)


def by_rows(model):
    fully_shard(model.first)
    return fully_shard(model)


def trained(wrap, model, **change):
    """The gradient of the input, and the result after an update."""
    layers, x = [model.first, model.second], torch.ones(2, 3, requires_grad=True)
    model = wrap(model)
    loss = model(x).sum()
    for layer in layers:
        vars(layer).update(change)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    log = [*layers[0].log]
    with torch.no_grad():
        return arrays({"gradient": x.grad, "result": model(x)}), log


def check_a_harmless_change_passes():
    want, _ = trained(lambda model: model, Model())
    for wrap, is_reentrant in itertools.product((flat, by_rows), (False, True)):
        got, log = trained(wrap, Model(is_reentrant), step=1)
        assert_close(got, want)
        assert log == [0, 0, 1, 1], log
        assert trained(wrap, Model(is_reentrant))[1] == [0, 0]


def check_a_change_of_the_work_raises():
    for wrap in flat, by_rows:
        with raises(RuntimeError, "`scale`, which a checkpointed function reads"):
            trained(wrap, Model(), scale=2.0)


def check_a_change_on_one_rank_raises():
    with raises(dist.DistError, "the forward pass of"):
        trained(flat, Model(), **{"step": 1} if dist.get_rank() else {})
    start_afresh()
