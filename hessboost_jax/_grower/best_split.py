"""From the histograms of a wave's new nodes to each one's best split."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower import random_cuts, sparse_histograms
from hessboost_jax._grower.by_feature import (
    feature_histogram,
    narrow_features,
    side_by_side,
    winning_subset,
    with_other_features,
)
from hessboost_jax._grower.categories import best_subset, node_gains
from hessboost_jax._grower.feature_sampling import SAMPLER
from hessboost_jax._grower.gain import SplitConstraints
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._numerics import floats
from pallas_kernels import ragged
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import as_sums, best_cuts, last_left_bin, missing_goes_left


def _draws(plan: Plan, binned: BinnedRows, params: TreeParams, node: Nodes) -> tuple[Array, Array]:
    """For an extra tree, each feature's draw in this node, and the cut that it picks."""
    draws = random_cuts.feature_draws(params.features.seed, node.path, plan.layout.num_features)
    return draws, random_cuts.random_cut(draws, binned.value_bins)


def _by_feature(
    plan: Plan,
    binned: BinnedRows,
    histograms: Array,
    params: TreeParams,
    node: Nodes,
    constraints: SplitConstraints,
    narrow: tuple[Array, Array],
) -> tuple[Array, Array, list[Array]]:
    """`with_other_features` for one node."""
    layout, split_gain = plan.layout, plan.split_gain
    draws, only = _draws(plan, binned, params, node) if plan.config.extra_trees else (None, None)

    def cuts(features: np.ndarray, size: int) -> tuple[Array, Array]:
        cells = as_sums(side_by_side(layout, histograms, node.slot, features, size), plan.outputs)
        signs, own = jnp.asarray(plan.signs[None, features]), None if only is None else only[features]
        return best_cuts(cells, constraints, signs, split_gain, own, lazy=False)

    def subset(feature: Array, size: int, levels: Array) -> tuple[Array, Array, Array]:
        assert params.categories is not None
        cells = as_sums(feature_histogram(layout, histograms, node.slot, feature, size), plan.outputs)
        rules = params.categories, split_gain, plan.config.max_cat_threshold
        draw, gains = None if draws is None else draws[feature], node_gains(cells, constraints, split_gain)
        return best_subset(cells, constraints, node.global_count, levels, *rules, draw, gains)

    return with_other_features(layout, binned.level_counts, narrow, cuts, subset)


def _cells(plan: Plan, rows: Any, histograms: Array, node: Nodes, feature: Array | int, size: int) -> Array:
    """`feature_histogram` in either form of histograms."""
    if plan.ragged:
        return ragged.feature_histogram(rows, histograms, node.slot, feature, size)
    return feature_histogram(plan.layout, histograms, node.slot, feature, size)


def _value(
    plan: Plan, rows: Any, histograms: Array, _: TreeParams, node: Nodes, constraints: SplitConstraints
) -> Array:
    """The node's smoothed value. The bins of any feature add up to its total."""
    cells = _cells(plan, rows, histograms, node, 0, int(plan.layout.sizes[0]))
    return floats.to_bits(
        floats.flush(plan.split_gain.smoothed_value(as_sums(cells.sum(1, jnp.int32), 1), constraints))
    )


def _middle(
    plan: Plan, rows: Any, histograms: Array, _: TreeParams, node: Nodes, constraints: SplitConstraints, best: SplitInfo
) -> Array:
    """The mean of the split's two leaf values, which bounds each side's later leaves in a monotone feature."""
    cells = _cells(plan, rows, histograms, node, best.feature, plan.layout.largest(categorical=False))
    bins = jnp.arange(cells.shape[1], dtype=jnp.int32)
    goes_left = jnp.where(bins == 0, missing_goes_left(best.cut) == 1, bins <= last_left_bin(best.cut))
    left, total = (as_sums(x.sum(1, jnp.int32), 1) for x in (jnp.where(goes_left[None, :, None], cells, 0), cells))
    left_value, right_value = plan.split_gain.values(left, total, constraints)
    middle = jnp.clip(floats.mul(left_value + right_value, 0.5), constraints.low, constraints.high)
    return floats.to_bits(floats.flush(middle))


def _searched_features(plan: Plan) -> np.ndarray:
    """The feature in each column that the backend searches."""
    return np.arange(plan.layout.num_features) if plan.ragged else narrow_features(plan.layout)


def searched_bins(plan: Plan, binned: BinnedRows, params: TreeParams) -> Array:
    """int32[members, columns]: the bins in use in each column that the backend searches. A tree needs it once."""
    layout = plan.layout
    bins = jnp.where(layout.is_categorical, np.array(layout.sizes, np.int32), 1 + binned.value_bins)
    return lax.broadcast(bins[_searched_features(plan)], params.max_leaves.shape)


def best_splits(
    plan: Plan,
    backend: Backend,
    binned: BinnedRows,
    histograms: Array,
    params: TreeParams,
    children: Children,
    allowed: Array | None,
    bins: Array,
) -> tuple[Array, SplitInfo, Array | None]:
    """Searches the new nodes of all members, once the smaller siblings' histograms are built.

    `allowed` is bool[members, search_width, 2, features], from interaction constraints; or None. `bins` is from
    `searched_bins`.

    Returns:
        The histograms, with the larger siblings' too; each node's best split; and with categorical features, the bit
        set of the levels that it sends left.
    """
    layout = plan.layout

    def per_node(function: Callable[..., Any], *by_node: Any) -> Any:
        def member(histograms: Array, params: TreeParams, nodes: Array, numbers: Array, *rest: Any) -> Any:
            own = Nodes.of(nodes[: plan.search_width]), SplitConstraints(*jnp.moveaxis(numbers, -1, 0))
            return jax.vmap(jax.vmap(functools.partial(function, histograms, params)))(*own, *rest)

        return over_members(member)(histograms, params, children.nodes, children.constraints, *by_node)

    only, narrow = None, _searched_features(plan)
    if plan.config.extra_trees:
        only = per_node(lambda _, params, node, __: _draws(plan, binned, params, node)[1][narrow])
    search, signs = backend.search, jnp.asarray(plan.signs[narrow])
    if plan.ragged:
        search = sparse_histograms.ragged_search(backend, binned.words)
    histograms, gains, cuts = search(
        histograms, children.pairs, children.constraints, signs, plan.split_gain, plan.outputs, only, bins
    )
    subsets: list[Array] = []
    if layout.categorical or len(narrow) < layout.num_features:
        gains, cuts, subsets = per_node(functools.partial(_by_feature, plan, binned), (gains, cuts))
    best = backend.best_feature(SAMPLER, params.features, children.nodes, gains, cuts, allowed)
    if plan.split_gain.monotone:
        best = best._replace(middle=per_node(functools.partial(_middle, plan, binned.words), best))
    if params.constraints.smoothing is not None:
        best = best._replace(value=per_node(functools.partial(_value, plan, binned.words)))
    return histograms, best, winning_subset(plan, subsets, best.feature) if subsets else None
