from lazygrad.weak import Interned, WeakKeys


class Thing:
    pass


def test_an_interned_object_outlasts_its_rivals_and_not_its_users():
    table, first = Interned(), Thing()
    assert [table.setdefault("key", x) is first for x in (first, first)] == [True, True]
    assert table.setdefault("key", Thing()) is first and table.get("key") is first
    del first
    assert (len(table), table.get("key")) == (0, None)


def test_an_entry_ends_with_its_key():
    table, keys = WeakKeys(), [Thing(), Thing()]
    for value, key in enumerate(keys * 2):
        table[key] = value
    del key
    assert list(table.values()) == [2, 3]
    del keys[0]
    assert dict(table) == {keys[0]: 3}
