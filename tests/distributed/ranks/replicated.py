"""What DistributedDataParallel does beside averaging one backward pass."""

import copy
import functools

import numpy as np
from common import Model, arrays, assert_close, assert_equal_on_all_ranks, batch, loss_of, raises, sgd, trained_alone

import lazygrad as torch
import lazygrad.distributed as dist
from lazygrad import nn
from lazygrad.distributed.nn import all_gather
from lazygrad.nn.parallel import DistributedDataParallel
from lazygrad.utils.data import DataLoader, DistributedSampler, TensorDataset

RANK, SIZE = dist.get_rank(), dist.get_world_size()
MEAN_RANK = (SIZE - 1) / 2


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.ones(2)) for _ in range(3))
        self.register_buffer("calls", torch.tensor(10 * RANK))

    def forward(self, x, names="abc"):
        self.calls += 1 + RANK
        return sum((getattr(self, name) * x).sum() for name in names)


def check_no_sync_accumulates_locally():
    model = DistributedDataParallel(Branches())
    with model.no_sync():
        model(float(RANK)).backward()
    assert model.module.a.grad.tolist() == [RANK] * 2
    model(1.0).backward()
    assert model.module.a.grad.tolist() == [MEAN_RANK + 1] * 2
    model(float(RANK)).backward()
    assert model.module.a.grad.tolist() == [2 * MEAN_RANK + 1] * 2
    assert list(model.state_dict()) == ["module.a", "module.b", "module.c", "module.calls"]


def check_a_forward_pass_asks_for_one_average():
    model = DistributedDataParallel(Branches())
    first, second = model(float(RANK)), model(float(RANK))
    with model.no_sync():
        model(1.0)  # which does not take back what the others asked for
    first.backward()
    assert model.module.a.grad.tolist() == [MEAN_RANK] * 2
    second.backward()
    assert model.module.a.grad.tolist() == [MEAN_RANK + RANK] * 2


def check_buffers_follow_the_first_rank():
    for broadcast, want in ((True, 2 + 1 + RANK), (False, 10 * RANK + 3 * (1 + RANK))):
        model = DistributedDataParallel(Branches(), broadcast_buffers=broadcast)
        for _ in range(3):
            model(1.0).backward()
        assert model.module.calls.item() == want
    model = DistributedDataParallel(Branches())
    with torch.no_grad():
        for _ in range(1 if RANK else 3):  # after the first pass without history, a rank may go on alone
            model(1.0).item()


def check_unused_parameters():
    model = DistributedDataParallel(Branches(), find_unused_parameters=True)
    model(float(SIZE), "a" if RANK else "ab").backward()
    assert [p.grad if p.grad is None else p.grad.tolist() for p in model.parameters()] == [[SIZE] * 2, [1, 1], None]
    model = DistributedDataParallel(Branches())
    with raises(RuntimeError, "no gradient to b, c.*find_unused_parameters=True"):
        model(1.0, "a").backward()


def check_copies_and_nested_passes_are_averaged_too():
    class Reentrant(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                (model.module.b + model.module.c).sum().mul(RANK).backward()
            return gradient

    model = copy.deepcopy(DistributedDataParallel(Branches()))
    Reentrant.apply(model(float(RANK), "a")).backward()
    assert [p.grad.tolist() for p in model.parameters()] == [[MEAN_RANK] * 2] * 3


def check_an_overflow_on_one_rank_skips_the_step_on_all():
    for wrap in (DistributedDataParallel, dist.FullyShardedDataParallel):
        layer = nn.Linear(SIZE, 1, bias=False)
        nn.init.ones_(layer.weight)
        model = wrap(layer)
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.GradScaler("cpu", 4)
        for first in (1e5 if RANK else 1.0, 1.0):  # in float16 the gradient of the first weight overflows
            optimizer.zero_grad()
            with torch.autocast(layer.weight.device.type, torch.float16):
                loss = model(torch.tensor([[first] + [1.0] * (SIZE - 1)])).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        assert_close(arrays(model.state_dict()), {"weight": np.zeros((1, SIZE))})


def check_a_jitted_step():
    for wrap in (functools.partial(DistributedDataParallel, bucket_cap_mb=0.0005), dist.FullyShardedDataParallel):
        model, traces = wrap(Model()), []
        optimizer = sgd(model)

        @torch.jit
        def step(tokens, targets, model=model, optimizer=optimizer, traces=traces):
            traces.append(None)
            optimizer.zero_grad()
            loss_of(model, tokens, targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        for n in range(6):
            step(*batch(n))
        assert len(traces) <= 3, traces
        assert_close(arrays(model.state_dict()), trained_alone(6))


def check_a_loader_with_workers():
    values = torch.arange(7.0, device="cpu") * (RANK == 0)
    dist.broadcast(values, 0)  # which is still pending when the worker is forked
    dataset = TensorDataset(values)
    loader = DataLoader(dataset, batch_size=9, sampler=DistributedSampler(dataset), num_workers=1)
    ((own,),), everyone = loader, [None] * SIZE
    dist.all_gather_object(everyone, own.tolist())
    assert set(sum(everyone, [])) == set(range(7))
    assert_equal_on_all_ranks(len(own))


def check_bad_arguments():
    for kind, pattern, module, options in [
        (NotImplementedError, "mixed_precision", Branches(), {"mixed_precision": object()}),
        (ValueError, "more than one device", Branches(), {"device_ids": [0, 1]}),
        (ValueError, "bucket_cap_mb cannot be -1", Branches(), {"bucket_cap_mb": -1}),
        (RuntimeError, "no parameter that requires", nn.ReLU(), {}),
        (TypeError, "takes a Module", len, {}),
    ]:
        with raises(kind, pattern):
            DistributedDataParallel(module, **options)


def check_sync_batch_norm_sees_the_whole_batch():
    sizes = [rank + 1 for rank in range(SIZE)]
    whole = torch.tensor(np.random.default_rng(0).standard_normal((sum(sizes), 3, 2), np.float32), requires_grad=True)
    part = whole.detach().split(sizes)[RANK].requires_grad_()
    plain, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm1d(3))
    plain(whole).exp().sum().backward()
    synced(part).exp().sum().backward()
    assert_close(arrays(synced.state_dict()), arrays(plain.state_dict()))
    assert_close({"x": part.grad.numpy()}, {"x": whole.grad.split(sizes)[RANK].numpy()})

    x = torch.ones(1, requires_grad=True)
    sum(each * (rank + 1) for rank, each in enumerate(all_gather(x))).backward()
    assert x.grad.item() == SIZE * (RANK + 1)
