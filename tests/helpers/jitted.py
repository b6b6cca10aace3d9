"""Jitted functions that count how often their Python runs."""

import lazygrad


class Counted:
    def __init__(self, function, most=float("inf")):
        def counting(*args, **kwargs):
            self.runs += 1
            assert self.runs <= most, "it was traced too often"
            return function(*args, **kwargs)

        self.runs, self.jitted = 0, lazygrad.jit(counting)

    def __call__(self, *args, **kwargs):
        return self.jitted(*args, **kwargs)


def jitted(T, function, most=float("inf")):
    """For `oracle.compare`: in PyTorch, the function itself."""
    return Counted(function, most) if T is lazygrad else function
