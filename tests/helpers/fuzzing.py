"""Damage for the tests of readers: to a file's bytes, and to the values of its JSON."""

import json
import os

from conftest import EVERYWHERE
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EXAMPLES = int(os.environ.get("LAZYGRAD_TEST_FILES", 300 if EVERYWHERE else 15))
fuzzing = settings(
    max_examples=_EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

_PIECES = st.binary(max_size=4) | st.sampled_from([b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0" * 4, b"9" * 12, b"[" * 2000])
_ODD_VALUES = [None, True, 0, -1, 3, 0.5, 10**9, 2**63, 10**400, float("nan"), "", "x", "\ud800", [], {}, [[]], [None]]
_ODD_VALUES += [[2**62] * 3, [0, 2**62, 2**62], [1] * 100, {"x": None}, [{}], json.loads("[" * 300 + "]" * 300)]


@st.composite
def damaged(draw, content):
    """With a few stretches overwritten, inserted or dropped."""
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start, piece = draw(st.integers(0, len(content))), draw(_PIECES)
        content[start : start + draw(st.sampled_from([len(piece)] * 5 + [0, 1, len(content)]))] = piece
    return bytes(content)


@st.composite
def with_an_odd_value(draw, tree):
    """A copy in which one value, at any depth, is of another kind or size."""
    if not (isinstance(tree, dict | list) and tree) or draw(st.integers(0, 7)) == 7:
        return draw(st.sampled_from(_ODD_VALUES))
    key, copy = draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree)))), tree.copy()
    copy[key] = draw(with_an_odd_value(tree[key]))
    return copy
