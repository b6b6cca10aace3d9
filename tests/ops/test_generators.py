"""Each device has a default generator of its own, and states pass between releases and between frameworks."""

import copy
import multiprocessing
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import compare

import lazygrad as lg
from lazygrad.ops.random import defaults
from lazygrad.ops.random.defaults import next_key

GPU = "cuda:0"  # keys need no device
# What format 1 drew after seed 7 and two calls
FORMAT_1_KEYS = [-1088427420777695408, -2154039811576856741, -6203870116991129099, 6356872459430266104]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(defaults, "default_device_name", lambda: "cpu")
    monkeypatch.setattr(defaults, "backend_device_name", lambda: "cpu")
    lg.manual_seed(7)
    yield
    lg.manual_seed(7)


def keys(*devices):
    return [next_key(None, device) for device in devices]


def short_state(seed, offset):
    return lg.tensor(list(struct.pack("<QQ", seed, offset)), dtype=lg.uint8, device="cpu")


@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
def test_seeding_the_gpu_leaves_the_cpu_alone(name):
    def program(T, device):
        draws = []
        for seed, gpu_seed in (1, 0), (2, 0), (1, 5):
            T.manual_seed(seed)
            getattr(T.cuda, name)(gpu_seed)
            draws.append(T.rand(3).tolist())
        return draws[0] == draws[1], draws[0] == draws[2], T.initial_seed()

    compare(program)


DRAWS = {
    "rand": lambda x: lg.rand_like(x),
    "normal": lambda x: lg.normal(x, 1.0),
    "in place": lambda x: x.clone().exponential_(),
    "bernoulli": lambda x: x.bernoulli(),
    "multinomial": lambda x: x.multinomial(4),
    "poisson": lambda x: lg.poisson(x * 9),
    "gamma": lambda x: lg.distributions.Gamma(x, x).sample(),
    "dropout": lambda x: lg.nn.functional.dropout(x),
    "attention": lambda x: lg.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_moves_only_the_generator_of_its_device(name, device):
    x = lg.full((4, 16), 0.5, device=device)
    own = defaults.generator_of(x._spec.device)
    generators = {own, lg.default_generator, defaults.generator_of("cuda:7")}
    before = {generator: generator.get_state().tolist() for generator in generators}
    DRAWS[name](x), DRAWS[name](x.to("meta"))
    assert [generator for generator in generators if generator.get_state().tolist() != before[generator]] == [own]


def test_the_streams_of_one_seed_are_apart():
    cpu, gpu = keys("cpu", "cpu"), keys(GPU, GPU)
    lg.manual_seed(7)
    assert keys(GPU, "cpu", GPU, "cpu") == [gpu[0], cpu[0], gpu[1], cpu[1]] and not set(cpu) & set(gpu)
    assert next_key(lg.Generator("cuda").manual_seed(7)) == gpu[0] == keys("cuda:11")[0]


def test_each_gpu_is_seeded_and_restored_by_itself():
    lg.cuda.manual_seed(1)
    assert (lg.initial_seed(), lg.cuda.initial_seed(), defaults.generator_of("cuda:1").initial_seed()) == (7, 1, 7)
    cpu, second, want = lg.get_rng_state(), lg.cuda.get_rng_state(1), keys("cpu", GPU, "cuda:1")
    lg.cuda.set_rng_state(second, "cuda:1")
    lg.set_rng_state(cpu)
    assert [a == b for a, b in zip(keys("cpu", GPU, "cuda:1"), want, strict=True)] == [True, False, True]
    lg.cuda.manual_seed_all(2)
    assert defaults.generator_of("cuda:12").initial_seed() == 2 and lg.seed() == lg.cuda.initial_seed() != 2


def test_the_cpus_state_covers_a_gpu_that_is_the_default_device(monkeypatch):
    from_pytorch = lg.tensor(torch.Generator().get_state().numpy())
    monkeypatch.setattr(defaults, "default_device_name", lambda: GPU)
    for state in lg.get_rng_state(), from_pytorch:
        first, again = [(lg.set_rng_state(state), keys(GPU, "cpu", GPU))[1] for _ in range(2)]
        assert first == again and len(set(first)) == 3


@pytest.mark.parametrize(
    "options, restored",
    [({}, [1, 1, 1]), ({"devices": []}, [1, 0, 0]), ({"devices": [0]}, [1, 1, 0]), ({"enabled": False}, [0, 0, 0])],
)
def test_fork_rng(options, restored):
    devices = "cpu", GPU, f"cuda:{len(lg.default_generator.others) + 100}"  # the last one is new
    with lg.random.fork_rng(**options):
        inside = keys(*devices)
        lg.manual_seed(3)
    assert [a == b for a, b in zip(keys(*devices), inside, strict=True)] == restored


def test_a_state_of_format_1_goes_on_as_one_stream_for_all_devices():
    lg.set_rng_state(short_state(7, 2))
    lg.cuda.set_rng_state(short_state(7, 2))
    first = keys(GPU, "cpu")
    saved = lg.get_rng_state(), lg.cuda.get_rng_state()
    lg.manual_seed(0)
    lg.set_rng_state(saved[0]), lg.cuda.set_rng_state(saved[1])
    with lg.random.fork_rng():
        keys(GPU, "cpu")
    assert first + keys(GPU, GPU) == FORMAT_1_KEYS
    lg.manual_seed(7)
    assert keys(GPU, "cpu", "cpu", "cpu")[-1] == FORMAT_1_KEYS[0]
    for device in "cpu", "cuda":
        assert next_key(lg.Generator(device).set_state(short_state(7, 2))) == FORMAT_1_KEYS[0]


@pytest.mark.parametrize("source, target", [(torch, lg), (lg, torch)])
def test_a_state_of_the_other_framework_acts_as_a_seed(source, target):
    def draws(state):
        target.set_rng_state(target.tensor(state, dtype=target.uint8))
        return target.initial_seed(), tuple(target.randn(2000).tolist())

    source.manual_seed(5)
    states = [(source.rand(1), source.get_rng_state().tolist())[1] for _ in range(2)]
    (seed, first), (_, second) = map(draws, states)
    assert draws(states[0]) == (seed, first) and seed == 5 and len(set(first) & set(second)) < 5
    assert torch.tensor(first).std().item() == pytest.approx(1, abs=0.1)


def test_a_state_that_pytorch_has_drawn_from_does_not_repeat_our_numbers():
    ours, generator = lg.get_rng_state().tolist(), torch.Generator()
    before = keys("cpu")
    torch.rand(1, generator=generator.set_state(torch.tensor(ours, dtype=torch.uint8)))
    lg.set_rng_state(lg.tensor(generator.get_state().numpy()))
    assert keys("cpu") != before


def test_a_gpus_state_is_a_seed_and_an_offset_that_four_divides():
    keys(GPU)
    seed, offset = struct.unpack("<Qq", bytes(lg.cuda.get_rng_state().tolist()))
    assert seed == 7 and offset > 0 and offset % 4 == 0
    cpu = lg.get_rng_state().tolist()
    lg.cuda.set_rng_state(short_state(3, 40))  # as PyTorch saves it
    assert lg.cuda.initial_seed() == 3 and lg.get_rng_state().tolist() == cpu


def test_bytes_that_are_no_state_are_refused():
    before = lg.get_rng_state().tolist()
    with pytest.raises(RuntimeError, match="invalid mt19937 state"):
        lg.set_rng_state(lg.ones(5056, dtype=lg.uint8))
    with pytest.raises(RuntimeError, match="expected a GPU"):
        lg.cuda.get_rng_state("cpu")
    assert lg.get_rng_state().tolist() == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.clone_state()])
def test_a_copy_of_a_generator_goes_on_alone(clone):
    keys("cpu")
    twin = clone(lg.default_generator)
    assert [next_key(twin), next_key(twin)] == keys("cpu", "cpu")


def test_threads_get_each_key_once():
    want = keys(*["cpu", GPU] * 4000)
    lg.manual_seed(7)
    with ThreadPoolExecutor(4) as pool:
        got = [key for part in pool.map(lambda _: keys(*["cpu", GPU] * 1000), range(4)) for key in part]
    assert sorted(got) == sorted(want)


def test_a_forked_child_goes_on_from_its_parents_state():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(keys, ("cpu", GPU)) == keys("cpu", GPU)


def test_a_call_with_nothing_to_draw_leaves_the_generator_alone():
    def program(T, device):
        F, empty, rows = T.nn.functional, T.ones(0), T.ones(1, 0, 2)
        calls = [
            lambda: (T.rand(0), T.randn(2, 0), T.randint(3, (0,)), T.randperm(0), T.randperm(1), T.nn.Linear(0, 0)),
            lambda: (T.bernoulli(empty), T.poisson(empty), T.normal(empty, 1.0), empty.exponential_()),
            lambda: (T.multinomial(rows[0], 1), T.distributions.Gamma(empty, 1.0).sample()),
            lambda: (F.dropout(empty), F.dropout(T.ones(2), 1.0), F.rrelu(empty, training=True)),
            lambda: F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.5),
            lambda: T.randperm(2),
        ]
        states = [T.get_rng_state()] + [(call(), T.get_rng_state())[1] for call in calls]
        return [T.equal(states[0], state) for state in states]

    compare(program)
