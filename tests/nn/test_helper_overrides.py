"""A subclass's version of one of PyTorch's helper methods is called as PyTorch calls it, or refused."""

import functools

import pytest
from oracle import compare, noise
from weights import seeded

import lazygrad


def subclass(T, path, **methods):
    return type("Own", (functools.reduce(getattr, path.split("."), T),), methods)


def noting(T, path, names, calls):
    base = subclass(T, path)

    def noted(name):
        def method(self, *args):
            calls.append(name)
            return getattr(super(kind, self), name)(*args)

        return method

    kind = type("Noting", (base,), {name: noted(name) for name in names})
    return kind


def optimizer(T, kind=None):
    p = T.ones(2, requires_grad=True)
    p.grad = T.ones(2)
    return (kind or T.optim.SGD)([p], lr=1.0)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_recurrent_layers(name):
    def program(T, device):
        calls, x = [], noise(T, device, 3, 2, 2)
        names = ["check_forward_args", "check_input", "check_hidden_size", "get_expected_hidden_size"]
        kind = noting(T, f"nn.{name}", names, calls)
        base = kind.permute_hidden

        def halved(self, hx, order):
            hx = base(self, hx, order)
            return hx / 2 if name == "GRU" else (hx[0] / 2, hx[1])

        kind.permute_hidden = halved
        layer = seeded(T, kind(2, 2))
        first = layer(x)[1]
        results = [first, layer(x, first), layer(x[:, 0])]
        dense = list(calls)
        packed = T.nn.utils.rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False)
        return results, layer(packed, first)[1], dense

    compare(program)


def test_other_layers():
    def program(T, device):
        x = noise(T, device, 4, 8)
        norm = subclass(T, "nn.InstanceNorm1d", _apply_instance_norm=lambda self, x: x * x.ndim)(4)
        table = subclass(T, "nn.Embedding", _fill_padding_idx_with_zero=lambda self: self.weight.data.fill_(3))(2, 2)
        softmax = subclass(T, "nn.AdaptiveLogSoftmaxWithLoss", _get_full_log_prob=lambda self, x, head: -x)(8, 8, [2])
        return norm(x), norm(x[None]), table.weight, softmax.log_prob(x)

    compare(program)


def test_data_parallel_scatters_to_its_one_device():
    kind = subclass(lazygrad, "nn.DataParallel")
    kind.scatter = lambda self, inputs, kwargs, ids: super(kind, self).scatter([inputs[0] + 1], kwargs, ids)
    wrapper = kind(lazygrad.nn.Identity())
    wrapper.device_ids = ["cpu"]
    assert wrapper(lazygrad.ones(1)).tolist() == [2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments", "methods"),
    [
        ("ReduceLROnPlateau", ("min", 0.5, 0), {"_is_better": lambda self, a, best: a == 2}),
        ("ReduceLROnPlateau", ("min", 0.5, 0), {"in_cooldown": property(lambda self: self.last_epoch < 3)}),
        ("ReduceLROnPlateau", ("min", 0.5, 0), {"_reduce_lr": lambda s, n: s.optimizer.param_groups[0].update(lr=n)}),
        ("OneCycleLR", (1.0, 10), {"_annealing_cos": staticmethod(lambda start, end, pct: start + pct)}),
        ("StepLR", (1,), {"_update_lr": lambda self, epoch=None: self.optimizer.param_groups[0].update(lr=0.25)}),
    ],
)
def test_schedulers(name, arguments, methods):
    def program(T, device):
        schedule, rates = subclass(T, f"optim.lr_scheduler.{name}", **methods)(optimizer(T), *arguments), []
        for step in range(4):
            schedule.step(*[step] * ("Plateau" in name))
            rates.append(float(schedule.optimizer.param_groups[0]["lr"]))
        return T.tensor(rates)

    compare(program)


def test_data_sets_and_loaders():
    def program(T, device):
        joined = subclass(T, "utils.data.ConcatDataset", cumsum=staticmethod(lambda parts: [1, 3]))([[1, 2], [3, 4]])
        picking = subclass(T, "utils.data.DataLoader", _index_sampler=property(lambda self: [[2, 0]]))([5, 6, 7])
        own = subclass(T, "utils.data.DataLoader", _get_iterator=lambda self: iter([9]))([5])
        return [joined[i] for i in range(len(joined))], list(picking), list(own)

    compare(program)


def test_distributions():
    def program(T, device):
        methods = {"stddev": property(lambda self: self.scale * 2), "_validate_sample": lambda self, value: None}
        normal = subclass(T, "distributions.Normal", **methods)(0.0, 3.0)
        return normal.variance, normal.log_prob(T.ones(2))

    compare(program)


def attend(kind):
    x = lazygrad.ones(1, 2, 2)
    with lazygrad.no_grad():
        kind(2, 2, batch_first=True).eval()(x, x, x)


@pytest.mark.parametrize(
    ("path", "name", "use"),
    [
        ("optim.Adam", "_init_group", lambda kind: optimizer(lazygrad, kind).step()),
        ("optim.LBFGS", "_gather_flat_grad", lambda kind: optimizer(lazygrad, kind).step(lambda: 0.0)),
        ("amp.GradScaler", "_maybe_opt_step", lambda kind: kind("cpu").step(optimizer(lazygrad))),
        ("nn.GRU", "_update_flat_weights", lambda kind: kind(2, 2)(lazygrad.ones(1, 2))),
        ("nn.LazyLinear", "_infer_parameters", lambda kind: kind(2)),
        ("nn.MultiheadAttention", "merge_masks", attend),
        ("distributions.ContinuousBernoulli", "_cut_probs", lambda kind: kind(0.3)),
    ],
)
def test_one_that_would_not_be_called_is_refused(path, name, use):
    with pytest.raises(NotImplementedError, match=f"Own overrides {name}"):
        use(subclass(lazygrad, path, **{name: lambda self, *args: None}))


def test_an_optimizer_with_its_own_step_may_use_the_name():
    kind = subclass(lazygrad, "optim.Adam", _init_group=lambda self: 3, step=lambda self: self._init_group())
    assert optimizer(lazygrad, kind).step() == 3
