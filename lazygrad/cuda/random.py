"""The random state of GPUs. As in PyTorch, seeding one opens no device, and is harmless where there is none."""

from __future__ import annotations

from collections.abc import Iterable

from lazygrad.core.device import DeviceLike, cuda_count
from lazygrad.ops.random.defaults import gpu_generator, seed_current_gpu, seed_gpus
from lazygrad.ops.random.generator import Generator, system_seed
from lazygrad.tensors.tensor import Tensor


class _DefaultGenerators:
    """The default generator of each GPU, by index."""

    def __len__(self) -> int:
        return cuda_count()

    def __getitem__(self, index: int) -> Generator:
        return gpu_generator(range(cuda_count())[index])


default_generators = _DefaultGenerators()


def manual_seed(seed: int) -> None:
    """Seed the current GPU's generator."""
    seed_current_gpu(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed the generators of all GPUs."""
    seed_gpus(int(seed))


def seed() -> None:
    manual_seed(system_seed())


def seed_all() -> None:
    manual_seed_all(system_seed())


def initial_seed() -> int:
    return gpu_generator("cuda").initial_seed()


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    return gpu_generator(device).get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    gpu_generator(device).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(cuda_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
