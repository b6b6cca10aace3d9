"""Templates for Hopper's tensor cores. One warpgroup loads tiles into shared memory, and two multiply them."""
