"""A test for a missing feature reads its caller's source once, since libraries repeat it in every forward pass."""

import sys

from lazygrad.compat import probes


def test_each_place_is_looked_up_in_its_source_once(monkeypatch):
    walks, path = [], probes._path
    monkeypatch.setattr(probes, "_path", lambda *place: (walks.append(place), path(*place))[1])

    def ask():
        try:
            return probes.is_optional_import(), probes.decorator(), probes.recovers(sys._getframe(), KeyError)
        except ImportError:
            return None

    assert [ask() for _ in range(3)] == [(True, None, False)] * 3
    assert len(walks) == 3
