"""A test on some dicts is skipped only while none of them has changed."""

import collections

import pytest

from lazygrad import cpython
from lazygrad.cpython import DictMemo


class Thing:
    def __init__(self):
        self.a, self.b = 0, 0


def assign(x, value):
    x.a = value


CHANGES = {
    "attribute": assign,
    "setattr": lambda x, value: object.__setattr__(x, "b", value),
    "item": lambda x, value: vars(x).__setitem__("a", value),
    "update": lambda x, value: vars(x).update(b=value),
    "new": lambda x, value: vars(x).setdefault(f"c{value}"),
    "delete": lambda x, value: delattr(x, "a") if hasattr(x, "a") else assign(x, value),
    "reorder": lambda x, value: vars(x).update({(name := next(iter(vars(x)))): vars(x).pop(name)}),
    "clear": lambda x, value: vars(x).clear() if vars(x) else assign(x, value),
}


@pytest.mark.parametrize("has_versions", sorted({False, cpython.HAS_DICT_VERSIONS}))
@pytest.mark.parametrize("change", CHANGES)
def test_a_test_runs_again_after_each_change(change, has_versions, monkeypatch):
    monkeypatch.setattr(cpython, "HAS_DICT_VERSIONS", has_versions)
    things, runs = [Thing() for _ in range(3)], []
    memo = DictMemo(map(vars, things))
    for step in range(1, 201):  # so many that the interpreter specializes the store
        CHANGES[change](things[step % 3], step)
        assert all(memo.passes(lambda: runs.append(None) is None) for _ in range(2))
        assert len(runs) == step * (1 if has_versions else 2)


def test_a_failure_is_not_remembered():
    table = {"on": False}
    memo = DictMemo([table])
    assert [memo.passes(table.get, "on") for _ in range(2)] == [False, False]


def test_a_change_during_the_test_is_noticed():
    table = {"on": True}
    memo = DictMemo([table])
    assert [memo.passes(table.pop, "on", False) for _ in range(2)] == [True, False]


def test_the_order_of_an_ordered_dict_is_noticed():
    table = collections.OrderedDict(a=True, b=False)
    memo, answers = DictMemo([table]), []
    for _ in range(2):
        answers.append(memo.passes(lambda: next(iter(table.values()))))
        table.move_to_end("a")
    assert answers == [True, False]
