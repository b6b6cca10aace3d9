"""The walkers that find tensors in a program's own containers."""

import collections
import dataclasses

import lazygrad
from lazygrad.tensors.state import tensors_in
from lazygrad.trees import map_leaves

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    field: object


def test_mapping_gives_each_leaf_its_path_and_leaves_the_tree_as_it_was():
    tree = [Pair(1, {"key": 2}), Record((3,))]
    mapped = map_leaves(lambda path, x: (*path, x), tree)
    assert mapped == [Pair((0, "left", 1), {"key": (0, "right", "key", 2)}), Record(((1, "field", 0, 3),))]
    assert type(mapped[0]) is Pair and tree == [Pair(1, {"key": 2}), Record((3,))]


def test_each_tensor_is_found_once_even_in_a_container_that_holds_itself():
    x, y = lazygrad.ones(1), lazygrad.ones(2)
    tree = [x, Record(Pair(y, {"again": x})), Record]
    tree.append(tree)
    assert sorted(map(len, tensors_in(tree))) == [1, 2]
