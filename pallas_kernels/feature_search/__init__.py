"""The best split of the features that `split_search` leaves: categories, and numeric ones of over 256 bins.

    search_features(features, rules, histograms, children, narrow, columns, level_counts, settings, chance=None)
        -> (gain, cut, subsets)

histograms: As `split_search` returns them, with the larger children's too. The cells of a column that it skipped may
    hold anything, and so may that feature's results.
children: The frontier's `Children`.
narrow: The gains and cuts of `split_search`.
columns: float32[features], a number for the score about each feature.
level_counts: int32[categorical features]; or None without any.
settings: `CategoryParams` with a leading axis of members; or None without categories.
chance: For extra trees, a `Chance` of [members, width, 2, features].
gain, cut: float32 and int32[members, width, 2, features], of every feature; anything in skipped pairs.
subsets: `Subsets` of [members, width, 2], or None without categories. Where a categorical feature has no gain, its cut
    and its bit set mean nothing.

Categories follow LightGBM's rules, and missing values count as one more level. With few levels, each is tried against
the rest (one-hot). With more, they are sorted by a key, and a prefix of that order or of its reverse goes left.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.packing import WINDOW
from pallas_kernels.split_search import Sums

UNSORTED = np.int32(2**31 - 1)
"""The key of a level that takes no part in a sorted split."""


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Static tables by feature: its room for bins, its first window in a histogram, and its kind."""

    sizes: np.ndarray
    first_windows: np.ndarray
    is_categorical: np.ndarray

    @property
    def narrow(self) -> np.ndarray:
        """The feature in each of the columns of `split_search`."""
        return np.flatnonzero(self.sizes <= WINDOW).astype(np.int32)

    @property
    def others(self) -> np.ndarray:
        """The features that `search_features` searches."""
        return np.flatnonzero(self.is_categorical | (self.sizes > WINDOW)).astype(np.int32)

    @property
    def places(self) -> np.ndarray:
        """Each feature's place among the categorical ones, or -1 if it is numeric."""
        return np.where(self.is_categorical, np.cumsum(self.is_categorical) - 1, -1).astype(np.int32)

    def groups(self, categorical: bool) -> dict[int, np.ndarray]:
        """The categorical or the numeric features as a narrow and a wide group, each under its largest size."""
        chosen, narrow = self.is_categorical == categorical, self.sizes <= WINDOW
        groups = (np.flatnonzero(chosen & part).astype(np.int32) for part in (narrow, ~narrow))
        return {int(self.sizes[group].max()): group for group in groups if len(group)}

    def word_ranges(self) -> np.ndarray:
        """`Subsets.ranges`. The bit sets lie group by group, and those of a group are equally long."""
        ranges, first = np.zeros((len(self.sizes), 2), np.int32), 0
        for size, group in self.groups(categorical=True).items():
            ranges[group, 0], ranges[group, 1] = first + size // 32 * np.arange(len(group)), size // 32
            first += size // 32 * len(group)
        return ranges


class CategoryParams(NamedTuple):
    """The settings of categorical splits. `smoothing` and `extra_lambda` are in the units of the tree's Hessians."""

    smoothing: Array
    extra_lambda: Array
    min_level_rows: Array
    min_group_rows: Array
    max_one_hot: Array


class Chance(NamedTuple):
    """What an extra tree tries in a feature: a uint32 that picks a category's candidate, and a last left bin."""

    draw: Array
    only: Array


class SearchRules(NamedTuple):
    """The caller's formulas. They work element by element, and with one output must be able to run inside a kernel.

    Attributes:
        outputs: Values in a leaf.
        longest: The most levels that a sorted split sends left.
        score: A `Score` that also takes `extra_lambda`, the added penalty of a sorted split, as a sixth argument.
        is_filled: `is_filled(cell)`, whether a level has any weight.
        rows: `rows(sums, total, node_rows)`, the rows that these sums stand for.
        key: `key(cell, smoothing)`, the int32 that levels are sorted by. It is below `UNSORTED`.
        suffices: `suffices(left, total, limits)`, whether a left side is large enough for a child.
        one_of: `one_of(draw, count)`, a number from 0 to below `count`; or 0.
    """

    outputs: int
    longest: int
    score: Callable[..., tuple[Array, Array]]
    is_filled: Callable[[Sums], Array]
    rows: Callable[[Sums, Sums, Array], Array]
    key: Callable[[Sums, Array], Array]
    suffices: Callable[[Sums, Sums, Sequence[Any]], Array]
    one_of: Callable[[Array, Array], Array]


def sort_key(rules: SearchRules, settings: CategoryParams, cell: Sums, total: Sums, node_rows: Array) -> Array:
    """A level's key, or `UNSORTED` if it has too few rows. Of equal keys, the lower bin comes first."""
    enough = rules.rows(cell, total, node_rows).astype(jnp.float32) >= settings.min_level_rows
    return jnp.where(rules.is_filled(cell) & enough, rules.key(cell, settings.smoothing), UNSORTED)


def longest_prefix(rules: SearchRules, used: Array) -> Array:
    """Of `used` sorted levels, at most half go left: the prefixes of the reverse order cover the other splits."""
    return jnp.minimum((used + 1) >> 1, rules.longest)
