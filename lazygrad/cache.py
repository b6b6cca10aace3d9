"""The dictionary of bounded size that every cache in memory uses."""

from __future__ import annotations

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(OrderedDict[K, V]):
    """A dictionary that evicts its oldest entry when `put` takes it past its limit.

    Lookups are the dictionary's own, so a hit runs no Python and does not renew the entry. For least-recently-used
    eviction, `put` a hit again, or call `move_to_end`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def put(self, key: K, value: V) -> V:
        """Make this the newest entry, and return the value."""
        self[key] = value
        try:
            self.move_to_end(key)
            while len(self) > self.limit:
                self.popitem(last=False)
        except KeyError:  # another thread has emptied the cache meanwhile
            pass
        return value
