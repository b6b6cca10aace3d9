"""The default generators, one for each device, which draw where a call names no generator.

Two rules tie them together:

- Where the default device is a GPU, the CPU's generator seeds, saves and restores that GPU's too. A program that names
  no device expects `get_rng_state` to cover its draws.
- File format 1 saved one stream for all devices. Once such a state is loaded they share it again, until one is seeded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lazygrad.core import device as devices
from lazygrad.core.base import Tensor, mode
from lazygrad.core.composite import ChangingInt
from lazygrad.core.device import DeviceLike
from lazygrad.core.tracer import current_tracer
from lazygrad.graph.registry import GPU_TYPES
from lazygrad.ops.random.generator import Generator, lock, seed_bits, system_seed
from lazygrad.ops.random.state import GPU_START, Position, State
from lazygrad.runtime.backends import backend_device_name, chosen, default_device_name
from lazygrad.settings import settings

__all__ = ["default_generator", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


class _CPUDefault(Generator):
    """The CPU's default generator. It also holds those of the other devices, each made at its first use."""

    def __init__(self) -> None:
        super().__init__()
        self._seed = system_seed()
        self.is_shared = False
        self.others: dict[str, _DeviceDefault] = {}
        self.unused = dict.fromkeys((*GPU_TYPES, "meta"), Position(self._seed, GPU_START))  # where new ones start

    def move_all(self, kinds: Iterable[str], position: Position) -> None:
        """Move the generators of every device of these types."""
        for kind in kinds:
            self.unused[kind] = position
            for other in self.others.values():
                if other.device.type == kind:
                    Generator._move(other, position)

    def unshare(self) -> None:
        if self.is_shared:
            self.is_shared = False
            self.move_all(self.unused, _on_gpu(self._position()))

    def _save(self) -> State:
        name = default_device_name()
        return State(self._position(), None if name == "cpu" else generator_of(name)._position(), self.is_shared)

    def _load(self, state: State) -> None:
        self.unshare()
        self._move(state.position)
        self.is_shared = state.is_shared
        if not state.is_shared and (name := default_device_name()) != "cpu":
            generator_of(name)._move(state.gpu or _on_gpu(state.position))


class _DeviceDefault(Generator):
    def _position(self) -> Position:
        return default_generator._position() if default_generator.is_shared else super()._position()

    def _move(self, position: Position) -> None:
        Generator._move(default_generator if default_generator.is_shared else self, position)

    def _load(self, state: State) -> None:
        if state.position.seed != default_generator._seed or state.position.calls >= GPU_START:
            default_generator.unshare()  # the state did not come from the shared stream
        self._move(state.position)

    def _reserve(self) -> list[ChangingInt]:
        return Generator._reserve(default_generator if default_generator.is_shared else self)


def _on_gpu(position: Position) -> Position:
    return Position(position.seed, GPU_START + position.calls % GPU_START)


default_generator = _CPUDefault()


def generator_of(device: str) -> Generator:
    """The default generator of a device, by the runtime's name for it. The device need not exist."""
    if device == "cpu":
        return default_generator
    return default_generator.others.get(device) or _first_use(device)


def _cuda_types() -> tuple[str, ...]:
    """The types of device that the functions of `cuda` reach."""
    return GPU_TYPES if settings.as_torch else ("cuda",)


def gpu_generator(given: DeviceLike) -> Generator:
    """The default generator of a GPU. Under `lazygrad run`, "cuda" stands for the chosen backend's."""
    place, backend = devices.device("cuda" if given is None else given), devices.named(backend_device_name())
    if place.type not in GPU_TYPES:
        raise RuntimeError(f"expected a GPU, but got the device {place}")
    kind = backend.type if place.type == "cuda" and backend.type in _cuda_types() else place.type
    if place.index is not None:
        return generator_of(f"{kind}:{place.index}")
    return generator_of(str(backend) if kind == backend.type else chosen.get(kind, f"{kind}:0"))


def _first_use(device: str) -> Generator:
    with lock, current_tracer().suspended():
        new = _DeviceDefault(device)
        Generator._move(new, default_generator.unused[new.device.type])
        return default_generator.others.setdefault(device, new)


draw_listeners: list[Callable[[Generator], None]] = []  # of all threads. Each is told of a generator before a draw.


def next_key(generator: Generator | None = None, device: str = "cpu", is_unused: bool = False) -> ChangingInt:
    """Reserve the random numbers of one call on a device.

    A call on "meta", or one that `is_unused` because it has nothing to draw, leaves the real devices' streams alone.
    """
    if is_unused:
        device = "meta"
    source = generator_of(device) if generator is None or device == "meta" else generator
    for listener in tuple(draw_listeners):
        listener(source)
    key: ChangingInt = current_tracer().draw(source._reserve)[0]
    for level in mode.levels:  # `vmap` decides whether its items share the draw
        level.drew(key)
    return key


def _repeated(action: Callable[..., None], *arguments: Any) -> None:
    """Call it now, and under `jit` at each replay too."""
    current_tracer().repeat(action, *arguments)


def _seed(seed: int, with_cpu: bool) -> None:
    """Seed the GPUs' generators, and the CPU's if asked. It opens no device, since the program may yet fork."""
    bits = seed_bits(seed)
    with lock:
        default_generator.unshare()
        default_generator.move_all(GPU_TYPES if with_cpu else _cuda_types(), Position(bits, GPU_START))
        if with_cpu:
            default_generator._move(Position(bits, 0))


def seed_gpus(seed: int) -> None:
    _repeated(_seed, seed, False)


def seed_current_gpu(seed: int) -> None:
    """Seed the current GPU. If no backend was named it seeds that of each type, so as to start no driver."""
    if settings.backend is not None:
        gpu_generator("cuda").manual_seed(seed)
        return
    for kind in _cuda_types():
        generator_of(chosen.get(kind, f"{kind}:0")).manual_seed(seed)


def rewinder(generators: list[Generator] | None = None) -> Callable[[], None]:
    """A function that takes generators back to where they are now: these, or else every default one.

    Under `jit`, each replay does the same.
    """
    states: dict[Generator, State] = {}
    unused: dict[str, Position] = {}

    def note() -> None:
        with lock:
            states.update((x, x._save()) for x in generators or [default_generator, *default_generator.others.values()])
            unused.update({} if generators else default_generator.unused)

    def rewind() -> None:
        with lock:
            if unused:
                default_generator.unshare()
            for kind, position in unused.items():  # for the devices that have had their first use since
                default_generator.move_all([kind], position)
            for generator, state in states.items():
                generator._load(state)

    _repeated(note)
    return partial(_repeated, rewind)


def manual_seed(seed: Any) -> Generator:
    """Seed the generators of all devices, and return the CPU's."""
    _repeated(_seed, int(seed), True)
    return default_generator


def seed() -> int:
    """Seed the generators of all devices from the operating system, and return the seed."""
    manual_seed(drawn := system_seed())
    return drawn


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """The state of the CPU's generator, and of the default device's."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
