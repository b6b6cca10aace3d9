"""Datasets, samplers and the loader, with and without workers."""

import collections
import multiprocessing
import os
import threading
import types

import numpy as np
import pytest
from oracle import compare, noise, raised

import lazygrad
from lazygrad.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
Pair = collections.namedtuple("Pair", "left right")


class Calling(data.Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("settings", [{"batch_size": 3}, {"batch_size": 3, "drop_last": True}, {"batch_size": None}])
def test_collation(workers, settings):
    def program(T, device):
        samples = [
            {"x": noise(T, device, 2, seed=i), "pair": Pair(i, i / 2), "rest": (np.full(2, i, np.uint8), str(i), i > 2)}
            for i in range(7)
        ]
        loader = T.utils.data.DataLoader(samples, num_workers=workers, **settings)
        return len(loader), list(loader)

    compare(program)


def test_tensor_datasets_and_their_subsets(device):
    def program(T, device):
        D = T.utils.data
        whole = D.TensorDataset(noise(T, device, 6, 2), T.arange(6, device=device))
        part = D.Subset(whole, [5, -2, 0, 1])
        return [list(D.DataLoader(x, 2, num_workers=n)) for x, n in ((part, 2), (part + whole, 0), (part + whole, 1))]

    compare(program, device)


def test_workers_deliver_to_the_default_device(device):
    with lazygrad.device(device):
        batch = next(iter(data.DataLoader(range(4), 2, num_workers=1)))
    assert (batch.device.type, batch.tolist()) == (device, [0, 1])


def test_workers_use_tensors_wherever_the_program_keeps_them(device):
    def program(T, device):
        layer, weights = T.nn.Linear(2, 2).requires_grad_(False), T.tensor([1.0, 2.0])
        layer.load_state_dict({"weight": T.eye(2) * 3, "bias": T.ones(2)})
        scope = {"SHIFT": T.tensor([5.0, 6.0])}

        class Rows:  # no Dataset
            scale = T.tensor(2.0)

            def __init__(self):
                self.rows, self.itself = T.arange(8.0).view(4, 2), self
                self.steps = types.SimpleNamespace(layer=layer, shift=eval("lambda x: x + SHIFT", scope))

            def __len__(self):
                return 4

            def __getitem__(self, n):
                return self.steps.shift(self.steps.layer(self.rows[n])) * self.scale

        loader = T.utils.data.DataLoader(Rows(), 2, num_workers=1, collate_fn=lambda rows: T.stack(rows) * weights)
        return [batch + weights for batch in loader]

    compare(program, device)


def test_a_spawned_worker_gets_the_datasets_tensors(device):
    dataset = data.Subset(data.TensorDataset(lazygrad.arange(4, device=device)), [3, 1])
    ((batch,),) = data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    assert (batch.device.type, batch.tolist()) == (device, [3, 1])


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_datasets(workers):
    def program(T, device):
        class Stream(T.utils.data.IterableDataset):
            def __iter__(self):
                info = T.utils.data.get_worker_info()
                return iter(range(10 * info.id, 3 + 14 * info.id) if info else range(5))

        loader = T.utils.data.DataLoader(Stream(), 2, num_workers=workers, persistent_workers=bool(workers))
        return next(iter(loader)), list(loader), list(loader)

    compare(program)


def test_shuffling_follows_the_seed_and_not_the_workers():
    def epochs(seed, workers):
        lazygrad.manual_seed(seed)
        loader = data.DataLoader(range(20), 20, shuffle=True, num_workers=workers)
        return [next(iter(loader)).tolist() for _ in range(2)]

    first, second = epochs(0, 0)
    assert first != second and sorted(first) == list(range(20))
    assert epochs(0, 2) == [first, second] != epochs(1, 0)


def test_workers_and_epochs_draw_different_numbers():
    loader = data.DataLoader(Calling(lambda _: (np.random.rand(), lazygrad.rand(()).item()), 2), None, num_workers=2)
    assert len({x for _ in range(2) for pair in loader for x in pair}) == 8


def test_samplers_and_splits():
    parts = data.random_split(range(11), [0.5, 0.3, 0.2], lazygrad.Generator().manual_seed(1))
    assert list(map(len, parts)) == [6, 3, 2] and sorted(x for part in parts for x in part) == list(range(11))
    assert sorted(data.RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert sorted(data.SubsetRandomSampler([7, 3, 5])) == [3, 5, 7]
    assert set(data.WeightedRandomSampler([0, 1, 0, 1], 99)) == {1, 3}
    assert sorted(data.WeightedRandomSampler([9, 1, 0], 2, replacement=False)) == [0, 1]


def test_an_error_in_a_worker_spoils_one_batch():
    batches = iter(data.DataLoader(Calling(lambda i: 6 // i, 4), None, num_workers=1))
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(batches)
    assert list(batches) == [6, 3, 2]


@pytest.mark.parametrize(
    "sample, timeout, message",
    [(lambda _: os._exit(3), 0, "exited unexpectedly"), (lambda _: threading.Event().wait(), 0.2, "timed out")],
)
def test_a_dead_or_stuck_worker_is_an_error(sample, timeout, message):
    with pytest.raises(RuntimeError, match=message):
        list(data.DataLoader(Calling(sample), num_workers=1, timeout=timeout))


def test_workers_end_with_an_abandoned_epoch():
    before = set(multiprocessing.active_children())
    batches = iter(data.DataLoader(range(99), num_workers=2))
    next(batches)
    workers = set(multiprocessing.active_children()) - before
    del batches
    assert len(workers) == 2 and not any(x.is_alive() for x in workers)


def test_spawned_workers():
    loader = data.DataLoader(range(4), 2, num_workers=1, multiprocessing_context="spawn")
    assert [x.tolist() for x in loader] == [[0, 1], [2, 3]]


def test_bad_arguments():
    def program(T, device):
        D = T.utils.data
        settings = [
            {"batch_size": 0},
            {"shuffle": True, "sampler": [0]},
            {"batch_sampler": [[0]], "batch_size": 2},
            {"num_workers": -1},
            {"prefetch_factor": 2},
        ]
        batches = [[T.ones(1), T.ones(2)], [np.ones(1), np.ones(2)], [[1], [1, 2]], [None]]
        return (
            [raised(lambda x=x: D.DataLoader(range(3), **x)) for x in settings],
            [raised(lambda x=x: D.default_collate(x)) for x in batches],
            raised(lambda: D.random_split(range(3), [1, 1])),
            raised(lambda: D.TensorDataset(T.ones(1), T.ones(2))),
        )

    compare(program)


class Tagged(list):
    tag = None


def test_collating_keeps_containers_and_promotes_as_pytorch_does():
    (tagged := Tagged([1, 2])).tag = "kept"
    containers = [tagged, collections.deque([1]), collections.UserDict(a=1), types.MappingProxyType({"a": 1}), range(2)]
    mixed = [[1, 2.5], [1.0, 2], [np.float32(1), 2.0], [np.ones(2, np.float32), np.ones(2, np.int64)]]

    def program(T, device):
        collate, convert = T.utils.data.default_collate, T.utils.data.default_convert
        kinds = [(type(collate([x, x])), type(convert(x))) for x in containers]
        return kinds, collate([tagged]).tag, [*map(collate, mixed)]

    compare(program)


def test_a_batch_of_channels_last_samples_has_their_format():
    def program(T, device):
        frames = np.arange(48.0).reshape(2, 2, 4, 3).transpose(0, 3, 1, 2)
        batches = [T.utils.data.default_collate([x, x]) for x in (frames, T.from_numpy(frames), frames[0])]
        return batches, [x.stride() for x in batches]

    compare(program)


def test_a_stream_starts_with_its_epoch_outlives_an_error_and_ends_once():
    def program(T, device):
        class Stream(T.utils.data.IterableDataset):
            start = 0

            def __iter__(self):
                self.count = self.start
                return self

            def __next__(self):
                self.count += 1
                if self.count in (3, 7):
                    raise OSError if self.count == 3 else StopIteration
                return self.count

        batches = iter(T.utils.data.DataLoader(stream := Stream(), 2))
        stream.start = 4
        return [next(batches), raised(batches.__next__), next(batches), next(batches), raised(batches.__next__)]

    compare(program)


def test_a_tensor_dataset_takes_lists_of_rows_and_a_worker_init_fn():
    def program(T, device):
        def replace(number):
            T.utils.data.get_worker_info().dataset.tensors = (T.ones(4),)

        rows, Loader = T.utils.data.TensorDataset(T.arange(4)), T.utils.data.DataLoader
        nested = [list(Loader(rows, 2, sampler=sampler)) for sampler in ([[0, 1], [3, 2]], T.tensor([[1], [2]]))]
        return nested, list(Loader(rows, 2, num_workers=1, worker_init_fn=replace))

    compare(program)


def test_a_weighted_sampler_follows_its_weights():
    def program(T, device):
        sampler = T.utils.data.WeightedRandomSampler(weights := np.array([1.0, 0.0]), 3)
        first, weights[:] = list(sampler), [0, 1]
        return first, list(sampler), sampler.weights

    compare(program)
