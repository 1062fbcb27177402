"""A plain NumPy grower: one leaf at a time, in float64, with the textbook gain."""

import dataclasses
from collections.abc import Callable

import numpy as np

BINS = 1024


@dataclasses.dataclass
class Limits:
    max_leaves: int
    max_depth: int = 99
    depthwise: bool = False
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    min_child_weight: float = 0.0
    min_child_samples: int = 1
    min_split_gain: float = 0.0
    count_rows: bool = False
    random_cuts: Callable | None = None
    """For extra trees: from the turns to a node, 0 for left and 1 for right, each feature's last left bin."""


def worth(grad, hess, limits):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.maximum(np.abs(grad) - limits.reg_alpha, 0) ** 2 / (hess + limits.reg_lambda)


def sides(column, size, *values):
    """The sums left and right of each cut, [last left bin - 1, missing goes left, values]."""
    cells = np.stack([np.bincount(column, each, size) for each in values], 1)
    present = np.cumsum(cells[1:], 0)
    left = np.stack([present, present + cells[0]], 1)
    return left, cells.sum(0) - left


def gains(left, right, limits):
    left_worth, right_worth, whole = (worth(x[..., 0], x[..., 1], limits) for x in (left, right, left + right))
    with np.errstate(invalid="ignore"):
        return left_worth + right_worth - whole


def choose(bins, hess, gain_of, turns, limits):
    """(gain, feature, last left bin, missing goes left), or None. The lowest feature and cut win a tie."""
    best = None
    for feature, column in enumerate(bins.T):
        gain = gain_of(feature)
        if limits.random_cuts:
            gain[np.arange(len(gain)) + 1 != limits.random_cuts(turns)[feature]] = -np.inf
        last, missing_left = np.unravel_index(np.argmax(gain), gain.shape)
        if gain.max() > (limits.min_split_gain if best is None else best[0]):
            heavier = 2 * hess[column <= last + 1].sum() >= hess.sum()
            best = gain.max(), feature, last + 1, bool(missing_left if hess[column == 0].any() else heavier)
    return best


def best_split(bins, grad, hess, turns, limits):
    size = np.ones(len(grad)) if limits.count_rows else hess
    share = (limits.min_child_samples - 0.5) / len(grad) if limits.min_child_samples > 1 else 0

    def gain_of(feature):
        left, right = sides(bins[:, feature], BINS, grad, hess, size)
        _, lighter, smaller = np.moveaxis(np.minimum(left, right), -1, 0)
        allowed = (lighter > 0) & (lighter >= limits.min_child_weight) & (smaller >= share * size.sum())
        return np.where(allowed & (left[:, :1, 1] > 0), gains(left, right, limits), -np.inf)

    return choose(bins, hess, gain_of, turns, limits)


def goes_right(bins, split):
    column = bins[:, split[1]]
    return np.where(column == 0, not split[3], column > split[2])


def grow_symmetric(bins, grad, hess, active, limits):
    """As `grow`, for a tree in which all nodes of a level take the split with the highest sum of gains."""
    leaf, splits, level = np.zeros(len(bins), int), [], [0]

    def gain_of(feature):
        total = 0
        for rows in (active & (leaf == number) for number in level):
            left, right = sides(bins[rows, feature], BINS, grad[rows], hess[rows])
            total += np.where(np.minimum(left, right)[..., 1] > 0, gains(left, right, limits), 0)
        return total

    for depth in range(min(limits.max_depth, int(np.log2(limits.max_leaves)))):
        if not (split := choose(bins[active], hess[active], gain_of, (0,) * depth, limits)):
            break
        parents, level = level, []
        for number in parents:
            splits.append(split)
            leaf[(leaf == number) & goes_right(bins, split)] = len(splits)
            level += [number, len(splits)]
    return splits, leaf


def grow(bins, grad, hess, active, limits):
    """The splits in order, and each row's leaf. Split i keeps its leaf's number on the left and makes leaf i + 1."""
    leaf, splits, waiting = np.zeros(len(bins), int), [], []

    def consider(number, turns):
        rows = active & (leaf == number)
        if len(turns) < limits.max_depth and (split := best_split(bins[rows], grad[rows], hess[rows], turns, limits)):
            waiting.append((split, number, turns))

    consider(0, ())
    while waiting and len(splits) + 1 < limits.max_leaves:
        split, number, turns = waiting.pop(0 if limits.depthwise else np.argmax([each[0][0] for each in waiting]))
        splits.append(split)
        leaf[(leaf == number) & goes_right(bins, split)] = len(splits)
        consider(number, (*turns, 0))
        consider(len(splits), (*turns, 1))
    return splits, leaf
