"""Samples each new node's features, by its depth and then for itself, and picks the one with the highest gain.

    best_feature(sampler, sample, nodes, gains, cuts, allowed=None, subsets=None) -> SplitInfo of [members, width, 2]

sample: A `FeatureSample` with a leading axis of members.
nodes: int32[members, width or more, 2, fields of Nodes].
gains, cuts: float32 and int32[members, width, 2, features], each feature's best split.
allowed: bool, of the same shape. It narrows the sample by depth before the node's own is drawn.
subsets: With categories, `Subsets` of the same nodes. The winner's bit set is padded with zeros to the longest.

Of equal gains, the lowest feature wins. Where no sampled feature has a gain, the feature and the cut mean nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array


class Sampler(NamedTuple):
    """How features are drawn. A sample is the features with the lowest draws. Each function can run inside a kernel.

    Attributes:
        seeds: `seeds(tree_seed, depth, path)`, the seeds of a node's two samples.
        draw: `draw(seed, feature)`, a uint32 that differs between features.
        size: `size(candidates, share, features)`, how many of the candidates a sample takes.
    """

    seeds: Callable[[Array, Array, Array], tuple[Array, Array]]
    draw: Callable[[Array, Array], Array]
    size: Callable[[Array, Array, int], Array]


class FeatureSample(NamedTuple):
    """One tree's sample, bool[features], and what its nodes need to draw their own from it."""

    in_tree: Array
    depth_share: Array
    node_share: Array
    seed: Array


class Subsets(NamedTuple):
    """For each categorical feature, the bit set of the bins that its best split sends left.

    Attributes:
        words: int32[..., words], all of a node's bit sets.
        ranges: int32[features, 2], each feature's first word and its number of words, which is 0 for a numeric one.
    """

    words: Array
    ranges: np.ndarray

    @property
    def longest(self) -> int:
        return int(self.ranges[:, 1].max())
