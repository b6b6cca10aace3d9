"""Seeding for tests that compare a GPU's random results with the CPU's."""

import lazygrad


def seed_as_the_cpu(device, seed):
    """Make the device draw the numbers that the CPU draws after `manual_seed(seed)`."""
    lazygrad.manual_seed(seed)
    if device != "cpu":
        lazygrad.cuda.set_rng_state(lazygrad.Generator().manual_seed(seed).get_state(), device)
