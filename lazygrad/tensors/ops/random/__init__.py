"""Random numbers. They are counter-based: a call reserves a key, and each element hashes it with its position."""

from lazygrad.tensors.ops.random import continuous, discrete
from lazygrad.tensors.ops.random.continuous import normal, rand, rand_like, randn, randn_like
from lazygrad.tensors.ops.random.defaults import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from lazygrad.tensors.ops.random.defaults import next_key as next_key
from lazygrad.tensors.ops.random.discrete import bernoulli, multinomial, randint, randint_like, randperm
from lazygrad.tensors.ops.random.generator import Generator
from lazygrad.tensors.ops.random.rejection import poisson

__all__ = [
    "Generator",
    "bernoulli",
    "default_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "multinomial",
    "normal",
    "poisson",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "seed",
    "set_rng_state",
]


class RandomMethods:
    exponential_ = continuous.exponential_
    log_normal_ = continuous.log_normal_
    normal_ = continuous.normal_
    uniform_ = continuous.uniform_
    bernoulli = discrete.bernoulli
    bernoulli_ = discrete.bernoulli_
    multinomial = discrete.multinomial
    random_ = discrete.random_
