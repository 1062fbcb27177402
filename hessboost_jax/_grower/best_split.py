"""From the histograms of a wave's new nodes to each one's best split. All arrays are one member's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.layout import Layout
from hessboost_jax._grower import feature_sampling
from hessboost_jax._grower.categories import best_subset
from hessboost_jax._grower.gain import NO_GAIN, SplitConstraints
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._numerics import floats, hashing
from pallas_kernels.packing import WINDOW
from pallas_kernels.split_search import as_sums, best_cuts


class SplitInfo(NamedTuple):
    """The fields of `Nodes` that describe a split, and its bit set if there are categorical features."""

    gain: Array
    feature: Array
    cut: Array
    middle: Array
    categories: Array | None


def _read(layout: Layout, histograms: Array, slot: Array, feature: Array, size: int) -> Array:
    """int32[limbs * outputs, size, 2]: one feature's histogram in one node, padded with empty bins."""
    first, own = (jnp.asarray(table, jnp.int32)[feature] for table in (layout.first_windows, layout.sizes))
    bins = jnp.arange(size, dtype=jnp.int32)
    cells = histograms.at[slot, :, bins & (WINDOW - 1), first + (bins >> 8)].get(mode="clip")
    return jnp.where((bins < own)[None, :, None], cells.swapaxes(0, 1), 0)


def column_seeds(seed: Array, depth: Array, path: Array) -> tuple[Array, Array]:
    """The seeds of a node's two samples of features: its level's and its own."""
    by_level, by_node = (hashing.draw(seed, k) for k in (hashing.Stream.LEVEL_COLUMNS, hashing.Stream.NODE_COLUMNS))
    return hashing.draw(by_level, depth), hashing.draw(by_node, path)


def _allowed(plan: Plan, params: TreeParams, node: Nodes, sets: Array | None) -> Array:
    level_seed, node_seed = column_seeds(params.seed, node.depth, node.path)
    allowed = feature_sampling.sample(params.features, params.level_share, level_seed)
    if sets is not None and plan.sets is not None:
        allowed &= (sets[:, None] & plan.sets).any(0)
    return feature_sampling.sample(allowed, params.node_share, node_seed)


def _middle(
    plan: Plan, histograms: Array, node: Nodes, constraints: SplitConstraints, feature: Array, cut: Array
) -> Array:
    """The mean of the split's two leaf values, which bounds each side's later leaves in a monotone feature."""
    cells = _read(plan.layout, histograms, node.slot, feature, plan.layout.largest(categorical=False))
    bins = jnp.arange(cells.shape[1], dtype=jnp.int32)
    goes_left = jnp.where(bins == 0, cut & 1 == 1, bins <= cut >> 1)
    left, total = (as_sums(x.sum(1, jnp.int32), 1) for x in (jnp.where(goes_left[None, :, None], cells, 0), cells))
    left_value, right_value = plan.scorer.values(left, total, constraints)
    return floats.flush(jnp.clip(floats.mul(left_value + right_value, 0.5), constraints.low, constraints.high))


def choose(
    plan: Plan,
    histograms: Array,
    level_counts: Array | None,
    params: TreeParams,
    node: Nodes,
    sets: Array | None,
    numbers: Array,
    narrow_gain: Array,
    narrow_cut: Array,
) -> SplitInfo:
    """One node's best split, given the best cut of each narrow column. Of equal gains, the lowest feature wins."""
    layout, constraints, count = plan.layout, SplitConstraints(*numbers), plan.layout.num_features
    narrow = layout.features[: layout.packing.narrow]
    numeric = np.flatnonzero(~layout.is_categorical[narrow])
    found = [
        (narrow, narrow_gain, narrow_cut)
        if len(numeric) == len(narrow)
        else (narrow[numeric], narrow_gain[numeric], narrow_cut[numeric])
    ]
    subsets = []

    def histograms(features: np.ndarray, size: int) -> Array:
        return jax.vmap(lambda feature: _read(layout, histograms, node.slot, feature, size))(features)

    for size, features in layout.groups(categorical=False).items():
        if size > WINDOW:
            cells = as_sums(jnp.moveaxis(histograms(features, size), 0, 2), plan.outputs)
            found.append(
                (
                    features,
                    *best_cuts(cells, constraints, jnp.asarray(plan.signs[None, features]), plan.scorer, lazy=False),
                )
            )

    def subset(cells: Array, levels: Array) -> tuple[Array, Array, Array]:
        assert params.categories is not None
        sums, longest = as_sums(cells, plan.outputs), plan.config.max_cat_threshold
        return best_subset(sums, constraints, node.rows, levels, params.categories, plan.scorer, longest)

    for size, features in layout.groups(categorical=True).items():
        assert level_counts is not None
        levels = level_counts[np.searchsorted(layout.categorical, features)]
        gain, is_sorted, bits = jax.vmap(subset)(histograms(features, size), levels)
        found.append((features, gain, 2 * is_sorted.astype(jnp.int32) + (bits[:, 0] & 1)))
        subsets.append((features, jnp.pad(bits, ((0, 0), (0, plan.category_words - bits.shape[1])))))

    features = np.concatenate([part[0] for part in found])
    gains, cuts = (jnp.concatenate([part[k] for part in found]) for k in (1, 2))
    allowed = _allowed(plan, params, node, sets)
    gains = jnp.where(allowed if np.array_equal(features, np.arange(count)) else allowed[features], gains, NO_GAIN)
    gain = gains.max()
    feature = jnp.where(gains == gain, features, count - 1).min()
    cut = jnp.where(features == feature, cuts, 0).max()
    categories = None
    for features, bits in subsets:
        mine = jnp.where((features == feature)[:, None], bits, 0).sum(0, jnp.int32)
        categories = mine if categories is None else categories | mine
    middle = _middle(plan, histograms, node, constraints, feature, cut) if plan.scorer.monotone else jnp.float32(0)
    return SplitInfo(floats.to_bits(gain), feature, cut, floats.to_bits(middle), categories)
