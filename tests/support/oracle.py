"""A plain NumPy grower: one leaf at a time, in float64, with the textbook gain."""

import dataclasses

import numpy as np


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


def worth(grad, hess, limits):
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.maximum(np.abs(grad) - limits.reg_alpha, 0) ** 2 / (hess + limits.reg_lambda)


def best_split(bins, grad, hess, limits):
    """(gain, feature, last left bin, missing goes left), or None. The lowest feature and cut win a tie."""
    best, total = None, np.array([grad.sum(), hess.sum()])
    share = (limits.min_child_samples - 0.5) / len(grad) if limits.min_child_samples > 1 else 0
    for feature, column in enumerate(bins.T):
        cells = np.stack([np.bincount(column, values, 2) for values in (grad, hess)], 1)
        present = np.cumsum(cells[1:], 0)
        left = np.stack([present, present + cells[0]], 1)
        right = total - left
        gain = worth(*left.T, limits).T + worth(*right.T, limits).T - worth(*total, limits)
        lighter = np.minimum(left[..., 1], right[..., 1])
        allowed = (lighter > 0) & (lighter >= max(limits.min_child_weight, share * total[1])) & (present[:, 1:] > 0)
        gain = np.where(allowed, gain, -np.inf)
        last, missing_left = np.unravel_index(np.argmax(gain), gain.shape)
        if gain.max() > (limits.min_split_gain if best is None else best[0]):
            heavier = left[last, 0, 1] >= right[last, 0, 1]
            best = gain.max(), feature, last + 1, bool(missing_left if cells[0].any() else heavier)
    return best


def grow(bins, grad, hess, active, limits):
    """The splits in order, and each row's leaf. Split i keeps its leaf's number on the left and makes leaf i + 1."""
    leaf, splits, waiting = np.zeros(len(bins), int), [], []

    def consider(number, depth):
        rows = active & (leaf == number)
        if depth < limits.max_depth and (split := best_split(bins[rows], grad[rows], hess[rows], limits)):
            waiting.append((split, number, depth))

    consider(0, 0)
    while waiting and len(splits) + 1 < limits.max_leaves:
        split, number, depth = waiting.pop(0 if limits.depthwise else np.argmax([each[0][0] for each in waiting]))
        splits.append(split)
        column = bins[:, split[1]]
        leaf[(leaf == number) & np.where(column == 0, not split[3], column > split[2])] = len(splits)
        consider(number, depth + 1)
        consider(len(splits), depth + 1)
    return splits, leaf
