"""One tree without padding, in terms that both other libraries' files translate to."""

import heapq
from typing import NamedTuple

import numpy as np

from hessboost_jax._data.schema import narrow
from hessboost_jax._formats.exchange.limits import require
from hessboost_jax._numerics import keys


class Tree(NamedTuple):
    """S splits and S + 1 leaves. Split 0 is the root, and a child is a split's number or `~leaf`.

    Attributes:
        threshold: A value goes left if it is at most this: a key for `building`, and a float64 from `listing`, where
            NaN sends every value right.
        codes: For each categorical split, the sorted codes of the levels that part from all others.
        others_left: bool[S]. Whether, in a categorical split, those others go left.
        values: [leaves, values].
    """

    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    gain: np.ndarray
    codes: dict[int, np.ndarray]
    others_left: np.ndarray
    values: np.ndarray
    rows: np.ndarray
    hessian: np.ndarray

    @property
    def is_categorical(self) -> np.ndarray:
        """bool[S]."""
        result = np.zeros(len(self.feature), bool)
        result[list(self.codes)] = True
        return result

    def swapped(self, splits: np.ndarray) -> "Tree":
        """With the sides of the marked splits exchanged. A numeric one's threshold is the caller's to change."""
        return self._replace(
            left=np.where(splits, self.right, self.left),
            right=np.where(splits, self.left, self.right),
            missing_left=self.missing_left ^ splits,
            others_left=self.others_left ^ splits,
        )

    def totals(self, per_leaf: np.ndarray) -> np.ndarray:
        """Each split's sum of a quantity [leaves, ...], in a tree whose children are later than their parents."""
        # A child's negative number indexes the reversed leaves from the end.
        nodes = np.concatenate([np.zeros_like(per_leaf[1:]), per_leaf[::-1]])
        for split, left, right in reversed(list(zip(range(len(self.left)), self.left, self.right, strict=True))):
            nodes[split] = nodes[left] + nodes[right]
        return nodes[: len(self.left)]

    def means(self) -> np.ndarray:
        """[S, values]: the mean of the leaves under each split, weighted by their Hessians."""
        weight = np.maximum(self.hessian.astype(np.float64), 1e-30)[:, None]
        return self.totals(self.values * weight) / self.totals(weight)


def renumbered(tree: Tree) -> tuple[Tree, int]:
    """`tree` numbered as `Trees` describes, and its depth. Splits keep their order where parents come first."""
    count = len(tree.feature)
    if not count:
        return tree, 0
    children = np.concatenate([tree.left, tree.right])
    require(np.all((children >= ~count) & (children < count)), "a child is out of range")
    require(children.all() and len(np.unique(children)) == 2 * count, "a node has two parents, or is in a cycle")
    old_children = children.reshape(2, count).T.tolist()
    order: list[int] = []
    leaves, links, depth = [0] * (count + 1), [[0] * (count + 1), [0] * count], 0
    # A waiting split, its leaf number, its depth, and the link that leads to it; the root's is a spare one.
    waiting = [(0, 0, 1, 0, count)]
    while waiting:
        split, leaf, level, side, parent = heapq.heappop(waiting)
        number = links[side][parent] = len(order)
        order.append(split)
        depth = max(depth, level)
        for side, (child, own) in enumerate(zip(old_children[split], (leaf, number + 1), strict=True)):
            if child < 0:
                leaves[own], links[side][number] = ~child, ~own
            else:
                heapq.heappush(waiting, (child, own, level + 1, side, number))
    require(len(order) == count, "some nodes are in a cycle that the root does not reach")
    splits, places = np.array(order), np.array(leaves)
    return Tree(
        **{
            name: getattr(tree, name)[splits]
            for name in ("feature", "threshold", "missing_left", "gain", "others_left")
        },
        **{name: getattr(tree, name)[places] for name in ("values", "rows", "hessian")},
        left=np.array(links[0][:count]),
        right=np.array(links[1]),
        codes={new: tree.codes[old] for new, old in enumerate(order) if old in tree.codes},
    ), depth


def last_doubles(key: np.ndarray) -> np.ndarray:
    """The highest float64 whose key as float32 is at most each key; NaN where there is none."""
    top = keys.to_keys(np.float32(np.inf))
    inside = np.clip(key, -top, top - 1).astype(np.int32)
    low, high = (np.clip(keys.from_keys(k).astype(np.float64), -(2.0**128), 2.0**128) for k in (inside, inside + 1))
    middle = (low + high) / 2
    last = np.where(keys.to_keys(narrow(middle)) > inside, np.nextafter(middle, -np.inf), middle)
    return np.where(key >= top, np.inf, np.where(key < -top, np.nan, last))


def on_boundaries(thresholds: np.ndarray) -> np.ndarray:
    """Which float64 thresholds part every value as they part its nearest float32."""
    return last_doubles(keys.to_keys(narrow(thresholds))) == thresholds
