"""The default generator's functions, under the second name that PyTorch gives them."""

from lazygrad.tensors.ops.random import get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]
