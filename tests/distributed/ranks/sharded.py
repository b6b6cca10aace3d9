"""What FullyShardedDataParallel does beside following one process."""

import copy
import functools

from common import Model, arrays, assert_close, raises

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed.fsdp import FullStateDictConfig, ShardingStrategy, StateDictType
from lazygrad.distributed.fsdp import FullyShardedDataParallel as FSDP
from lazygrad.distributed.fsdp.wrap import ModuleWrapPolicy, size_based_auto_wrap_policy
from lazygrad.engine import recorder
from lazygrad.utils.checkpoint import checkpoint

RANK, SIZE = dist.get_rank(), dist.get_world_size()


def whole_gradients(model):
    with FSDP.summon_full_params(model, with_grads=True):
        return arrays({str(n): p.grad for n, p in enumerate(model.parameters()) if p.grad is not None})


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1.0, 6.0))

    def forward(self, x):
        return x * self.weight


def scales(wrap=lambda layer: layer):
    """The first and the last share their weight."""
    first, last = Scale(), Scale()
    last.weight = first.weight
    return nn.Sequential(wrap(first), nn.Sequential(Scale(), Scale()), last)


def check_every_way_to_divide_a_model_gives_its_gradients_and_keys():
    alone, x = scales(), torch.tensor([0.1] * 5)
    (alone(x) * (SIZE + 1) / 2).sum().backward()
    by_size = functools.partial(size_based_auto_wrap_policy, min_num_params=10)
    for model, sizes in [
        (FSDP(scales()), [0, 1, 1, 1]),
        (FSDP(scales(), auto_wrap_policy=ModuleWrapPolicy({nn.Sequential})), [1, 2]),
        (FSDP(scales(), auto_wrap_policy=by_size), [1, 2]),
        (FSDP(scales(wrap=FSDP)), [1, 0, 1, 1]),
    ]:
        assert [len(unit.shards) for unit in model._sharding.units] == sizes
        with model.no_sync():
            (model(x) * RANK).sum().backward()
        model(x).sum().backward()
        assert_close(whole_gradients(model), whole_gradients(alone))
        assert_close(arrays(model.state_dict()), arrays(alone.state_dict()), 0)
        model.load_state_dict(alone.state_dict())
    for order in (1, "inf"):
        got, want = model.clip_grad_norm_(9, order), nn.utils.clip_grad_norm_(alone.parameters(), 9, order)
        assert abs(got.item() / want.item() - 1) < 1e-5


class Prying(nn.Module):
    """It reads a layer's weights without calling it, calls another twice, and leaves one out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.twice, self.never = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return {"y": self.twice(self.twice(x @ self.read.weight.T + self.read.bias).tanh())}


def check_weights_that_are_used_in_unusual_ways():
    x, found = torch.arange(6.0).reshape(2, 3).requires_grad_(), []
    for model in (Prying(), FSDP(Prying())):
        loss = model(x)["y"].square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        found.append(whole_gradients(model))
    assert len(found[0]) == 4
    assert_close(*found, 1e-4)


def check_checkpointed_layers():
    alone, x = scales(), torch.tensor([0.1] * 5)
    around, inside = FSDP(copy.deepcopy(alone)), copy.deepcopy(alone)
    for block in inside:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    inside = FSDP(inside)
    for y in (alone(x), checkpoint(around, x, use_reentrant=False), inside(x)):
        y.sum().backward()
    assert_close(whole_gradients(around), whole_gradients(alone))
    assert_close(whole_gradients(inside), whole_gradients(alone))


def check_a_rank_may_compute_its_work_in_the_middle_of_a_layer():
    """Under autocast the layer saves a cast of its weight, which only that rank then stores."""
    found = []
    for wrap in (lambda model: model), FSDP:
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if RANK == 0:
            layers[1].register_forward_hook(lambda *_: recorder.flush_held())
        model, x = wrap(layers), torch.ones(3, 4)
        with torch.autocast(x.device.type, torch.bfloat16):
            model(x).float().sum().backward()
        found.append(whole_gradients(model))
    assert_close(*found, 0.02)


class Peeking(nn.Linear):
    def forward(self, x):
        turned = self.weight.T
        if RANK == 0:
            turned.tolist()
        return checkpoint(lambda x: (x @ turned).tanh(), x, use_reentrant=False)


def check_a_rank_may_read_a_view_of_a_weight_that_a_checkpoint_takes():
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(4, 4), Peeking(4, 4, bias=False))
    model = FSDP(copy.deepcopy(alone))
    for x in alone, model:
        x(torch.ones(3, 4)).sum().backward()
    assert_close(whole_gradients(model), whole_gradients(alone))


def check_an_interrupted_pass_leaves_no_weights_behind():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model, x = FSDP(Scale()), torch.ones(5)
    shard, hook = model.weight, model.module.register_forward_pre_hook(interrupt)
    with raises(KeyboardInterrupt, ""):
        model(x)
    hook.remove()
    assert model.weight is shard
    model.load_state_dict({"weight": x * 7})
    assert model(x).tolist() == [7] * 5


def check_whole_parameters_on_request():
    model = FSDP(Model())
    assert model.embedding.weight.shape == (1, -(-77 // SIZE)) and model.head.weight is model.embedding.weight
    model.apply(lambda m: nn.init.eye_(m.weight) if isinstance(m, nn.Embedding) else None)
    with FSDP.summon_full_params(model, writeback=False), torch.no_grad():
        model.head.weight.zero_()
        with raises(RuntimeError, "cannot run inside summon_full_params"):
            model(torch.tensor([1]))
    with FSDP.summon_full_params(model.blocks[1]):
        assert model.blocks[1].up.weight.shape == (17, 7)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(True, rank0_only=True)):
        state = model.state_dict()
    assert state == {} if RANK else state["head.weight"].tolist() == torch.eye(11, 7).tolist()
    assert RANK or state["head.weight"] is state["embedding.weight"]


def check_errors():
    model, tokens = FSDP(Model()), torch.tensor([1])
    loss = model(tokens).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.add_(1)
    with raises(RuntimeError, "blocks.1 in .* modified by an inplace operation"):
        loss.backward()
    with raises(TypeError, "positional"):
        model(tokens, tokens)
    assert model.gain.shape == (1,)  # the shards are back
    with raises(RuntimeError, r"size mismatch for gain: \(2,\) in the checkpoint, \(\) in the model"):
        model.load_state_dict(model.state_dict() | {"gain": torch.ones(2)})
    with raises(RuntimeError, "take its state_dict"):
        copy.deepcopy(model)
    with raises(NotImplementedError, "wrote to a parameter"):
        FSDP(nn.Embedding(3, 2, max_norm=0.1))(tokens)
    with raises(NotImplementedError, "sharding_strategy is not supported as ShardingStrategy.NO_SHARD"):
        FSDP(Model(), sharding_strategy=ShardingStrategy.NO_SHARD)
    with raises(NotImplementedError, "LBFGS needs whole parameters"):
        torch.optim.LBFGS(model.parameters())
    layer = FSDP(nn.Linear(4, 4, bias=False))
    layer(torch.ones(4)).sum().backward()
    for kind in (torch.optim.Adafactor, torch.optim.Muon):
        with raises(NotImplementedError, f"{kind.__name__} needs whole parameters"):
            kind(layer.parameters()).step()
    with raises(NotImplementedError, "cpu_offload"):
        FSDP(Model(), cpu_offload=True)
    with raises(ValueError, "another model has sharded gain"):
        FSDP(model.module)
    model.head.weight = nn.Parameter(torch.ones(11, 7))
    for _ in range(2):
        with raises(RuntimeError, "weight of a Linear in embedding .* replaced"):
            model(tokens)
