"""Random numbers. They are counter-based: a call reserves a key, and each element hashes it with its position."""

from lazygrad.ops.random import continuous, discrete
from lazygrad.ops.random.continuous import normal, rand, rand_like, randn, randn_like
from lazygrad.ops.random.defaults import (
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from lazygrad.ops.random.defaults import next_key as next_key
from lazygrad.ops.random.discrete import bernoulli, multinomial, randint, randint_like, randperm
from lazygrad.ops.random.generator import Generator
from lazygrad.ops.random.rejection import poisson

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
