"""The bounded cache, and the memo of what is derived from a traced operation."""

import lazygrad as torch
from lazygrad.cache import BoundedCache
from lazygrad.engine.record.traced_op import derived


def test_a_full_cache_evicts_what_was_put_longest_ago():
    cache = BoundedCache(2)
    assert [cache.put(key, key.upper()) for key in "abac"] == list("ABAC")
    assert cache == {"a": "A", "c": "C"}


def test_a_derived_result_is_computed_once_for_each_operation_and_argument():
    calls = []
    nothing = derived(lambda traced_op, n: calls.append((traced_op.name, n)))
    x = torch.ones(2, device="cpu")
    for y, n in (x.sin(), 0), (x.sin(), 0), (x.sin(), 1), (x.cos(), 0):
        assert nothing(y._value().action, n) is None
    assert calls == [("sin", 0), ("sin", 1), ("cos", 0)]
