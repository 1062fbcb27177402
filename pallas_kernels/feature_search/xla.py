"""The search of categories and wide columns in XLA. A symmetric tree's levels are searched with the same parts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.best_feature import Subsets
from pallas_kernels.feature_search import CategoryParams, Chance, Features, SearchRules
from pallas_kernels.feature_search.xla_subsets import best_subset, node_gains
from pallas_kernels.frontier import Children
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import as_sums, best_cuts, make_cut


def feature_histogram(features: Features, histograms: Array, slot: Array | int, feature: Array, size: int) -> Array:
    """int32[limbs * outputs, size, 2]: one feature's histogram in one node, padded with empty bins."""
    first, own = (jnp.asarray(table, jnp.int32)[feature] for table in (features.first_windows, features.sizes))
    bins = jnp.arange(size, dtype=jnp.int32)
    cells = histograms.at[slot, :, bins & (WINDOW - 1), first + (bins >> 8)].get(mode="clip")
    return jnp.where((bins < own)[None, :, None], cells.swapaxes(0, 1), 0)


def side_by_side(features: Features, histograms: Array, slot: Array | int, group: np.ndarray, size: int) -> Array:
    """int32[limbs * outputs, size, features of the group, 2]."""
    return jax.vmap(lambda each: feature_histogram(features, histograms, slot, each, size), out_axes=2)(group)


def with_other_features(
    features: Features,
    level_counts: Array | None,
    narrow: tuple[Array, Array],
    best_cuts: Callable[[np.ndarray, int], tuple[Array, Array]],
    best_subset: Callable[[Array, int, Array], tuple[Array, Array, Array]],
) -> tuple[Array, Array, Array | None]:
    """Every feature's best gain and cut in one node or level, and `Subsets.words`.

    Args:
        features: The features.
        level_counts: As in the package.
        narrow: The gains and cuts of the narrow columns.
        best_cuts: `best_cuts(group, size)` gives those of wide numeric features.
        best_subset: `best_subset(feature, size, levels)` gives the results of that function of `xla_subsets`.
    """
    numeric = np.flatnonzero(~features.is_categorical[features.narrow])
    found, words = [(features.narrow[numeric], narrow[0][numeric], narrow[1][numeric])], []
    for size, group in features.groups(categorical=False).items():
        if size > WINDOW:
            found.append((group, *best_cuts(group, size)))
    for size, group in features.groups(categorical=True).items():
        assert level_counts is not None
        levels = level_counts[features.places[group]]
        gain, is_sorted, bits = jax.vmap(best_subset, (0, None, 0))(jnp.asarray(group), size, levels)
        found.append((group, gain, make_cut(is_sorted.astype(jnp.int32), bits[:, 0] & 1)))
        words.append(bits.ravel())
    groups, gains, cuts = zip(*found, strict=True)
    in_order = np.argsort(np.concatenate(groups))
    return jnp.concatenate(gains)[in_order], jnp.concatenate(cuts)[in_order], jnp.concatenate(words) if words else None


def search_features(
    features: Features,
    rules: SearchRules,
    histograms: Array,
    children: Children,
    narrow: tuple[Array, Array],
    columns: Array,
    level_counts: Array | None,
    settings: CategoryParams | None,
    chance: Chance | None = None,
) -> tuple[Array, Array, Subsets | None]:
    """See the package."""

    def in_node(
        histograms: Array, settings: CategoryParams, node: Nodes, limits: Array, narrow: Any, chance: Chance | None
    ) -> tuple[Array, Array, Array | None]:
        def cuts(group: np.ndarray, size: int) -> tuple[Array, Array]:
            cells = as_sums(side_by_side(features, histograms, node.slot, group, size), rules.outputs)
            only = None if chance is None else chance.only[group]
            return best_cuts(cells, list(limits), columns[None, group], rules.score, only, lazy=False)

        def subset(feature: Array, size: int, levels: Array) -> tuple[Array, Array, Array]:
            cells = as_sums(feature_histogram(features, histograms, node.slot, feature, size), rules.outputs)
            draw, gains = None if chance is None else chance.draw[feature], node_gains(rules, cells, list(limits))
            return best_subset(rules, settings, cells, list(limits), node.global_count, levels, draw, gains)

        return with_other_features(features, level_counts, narrow, cuts, subset)

    def member(histograms: Array, settings: CategoryParams, nodes: Array, *by_node: Any) -> Any:
        return jax.vmap(jax.vmap(functools.partial(in_node, histograms, settings)))(Nodes.of(nodes), *by_node)

    nodes = children.nodes[:, : children.pairs.shape[1]]
    gains, cuts, words = over_members(member)(histograms, settings, nodes, children.constraints, narrow, chance)
    return gains, cuts, None if words is None else Subsets(words, features.word_ranges())
