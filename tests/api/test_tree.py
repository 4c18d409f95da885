"""`nf.tree`, outside compiled code and inside it."""

import collections
import dataclasses
import operator

import numpy as np
import pytest
from harness import assert_same, check

import numfuse as nf

X = np.array([0.5, -1.0])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    activation: object = np.tanh
    stride: tuple = (1, 2)
    rate: float = dataclasses.field(default=0.5, metadata={"static": True})


class Plain:
    def __init__(self, layer, gain):
        self.layer, self.gain, self.name = layer, gain, "plain"


TREE = {"z": Pair(X, None), "a": [Plain(Layer(2 * X), 3.0), 4]}


def test_leaves_are_the_data_in_sorted_order():
    leaves, structure = nf.tree.flatten(TREE)
    assert_same(leaves, [2 * X, 3.0, 4, X])
    assert_same(nf.tree.unflatten(structure, leaves), TREE)
    assert [path for path, _ in nf.tree.leaves_with_path(TREE)] == [
        ("a", 0, "layer", "weight"),
        ("a", 0, "gain"),
        ("a", 1),
        ("z", "first"),
    ]
    with pytest.raises(ValueError, match="4 leaves, not 1"):
        structure.unflatten([X])


def test_structures_compare_without_settings_and_dicts_keep_their_order():
    assert nf.tree.structure(Layer(X)) == nf.tree.structure(Layer(X, np.sin))
    assert nf.tree.structure([X]) != nf.tree.structure((X,))
    for keys in ("ab", "ba"):
        assert list(nf.tree.map(abs, dict.fromkeys(keys, 1))) == list(keys)


def test_map_takes_whatever_the_other_trees_have():
    labels = nf.tree.map_with_path(lambda path, _: path[-1], Plain(Layer(X), 1.0))
    found = nf.tree.map(lambda leaf, label: (label, leaf), Plain(Layer(X), 1.0), labels)
    assert_same(found, Plain(Layer(("weight", X)), ("gain", 1.0)))
    with pytest.raises(ValueError, match=r"list\(\*\), not list\(\*, \*\)"):
        nf.tree.map(operator.add, [X], [X, X])


def test_is_leaf_and_transpose():
    assert nf.tree.leaves(Pair([1.0], None), lambda item: item is None) == [1.0, None]
    rows = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert nf.tree.transpose(nf.tree.structure([0, 0]), None, rows) == {"a": [1, 3], "b": [2, 4]}


def test_inside_compiled_loops_and_branches():
    def function(tree, steps):
        state = nf.tree.map(np.zeros_like, tree)
        for step in range(steps):
            if step % 2:
                state = nf.tree.map(
                    lambda old, new: old + new if np.sum(new) > 0 else old, state, tree
                )
        leaves, structure = nf.tree.flatten(state)
        total = nf.tree.reduce(lambda total, leaf: total + np.sum(leaf), state, 0.0)
        return structure.unflatten([2 * leaf for leaf in leaves]), total, nf.tree.all([total > 0])

    check(function, {"b": Layer(X), "a": Pair(-X, None)}, 5, backends=["reference"])


def test_a_structure_crosses_jit_without_recompiling():
    fast = nf.jit(nf.tree.unflatten, backend="reference")
    for _ in range(2):
        assert_same(fast(nf.tree.structure(Layer(X)), [-X]), Layer(-X))
    assert fast.cache_info().compiles == 1
