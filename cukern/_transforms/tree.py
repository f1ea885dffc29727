"""ck.tree.map and ck.tree.leaves."""

from collections.abc import Callable
from typing import Any

from cukern._base import Tree
from cukern._base import trees as _trees
from cukern._dispatch import checks


def map(f: Callable[..., Any], *trees: Tree) -> Tree:
    """A new tree like the first, with `f` of the leaves that lie at the same place in all the trees.

    The trees must have the same structure, though their dicts may be in different orders. None has no leaves.

    >>> ck.tree.map(lambda w, g: w - 0.5 * g, {"w": np.ones(2), "b": [1.0]}, {"b": [2.0], "w": np.ones(2)})
    {'w': array([0.5, 0.5]), 'b': [0.0]}
    """
    checks.function("f", f)
    if not trees:
        raise TypeError("ck.tree.map needs at least one tree after f")
    first, outline = _trees.flatten(trees[0])
    columns = [first]
    for i, tree in enumerate(trees[1:], 1):
        column, own = _trees.flatten(tree)
        if own != outline:
            column = list(_trees.leaves_like(f"trees[{i}]", tree, "trees[0]", _trees.paths(trees[0])).values())
        columns.append(column)
    results = iter([f(*row) for row in zip(*columns, strict=True)])
    return _trees.map_values(lambda _: next(results), trees[0], always_copy=True)


def leaves(tree: Tree) -> list[Any]:
    """The leaves, in the order of each list's items, dict's keys and dataclass's fields. None has none.

    >>> ck.tree.leaves({"w": [1, 2], "b": None, "a": (3,)})
    [1, 2, 3]
    """
    return _trees.values(tree)
