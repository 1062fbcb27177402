"""From the histograms of a wave's new nodes to each one's best split.

The backend's split search covers numeric features of up to 256 bins. Wider ones and categories are searched here.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.layout import Layout
from hessboost_jax._grower.categories import best_subset
from hessboost_jax._grower.feature_sampling import SAMPLER
from hessboost_jax._grower.gain import SplitConstraints
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._numerics import floats
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import as_sums, best_cuts, last_left_bin, make_cut, missing_goes_left


def _histogram(layout: Layout, histograms: Array, slot: Array, feature: Array, size: int) -> Array:
    """int32[limbs * outputs, size, 2]: one feature's histogram in one node, padded with empty bins."""
    first, own = (jnp.asarray(table, jnp.int32)[feature] for table in (layout.first_windows, layout.sizes))
    bins = jnp.arange(size, dtype=jnp.int32)
    cells = histograms.at[slot, :, bins & (WINDOW - 1), first + (bins >> 8)].get(mode="clip")
    return jnp.where((bins < own)[None, :, None], cells.swapaxes(0, 1), 0)


def _by_feature(
    plan: Plan,
    level_counts: Array | None,
    histograms: Array,
    params: TreeParams,
    node: Nodes,
    constraints: SplitConstraints,
    narrow_gain: Array,
    narrow_cut: Array,
) -> tuple[Array, Array, list[Array]]:
    """One node's best gain and cut for every feature, and the bit sets of each of `layout.groups(categorical=True)`."""
    layout = plan.layout
    narrow = layout.features[: layout.packing.narrow]
    numeric = np.flatnonzero(~layout.is_categorical[narrow])
    found, subsets = [(narrow[numeric], narrow_gain[numeric], narrow_cut[numeric])], []

    def read(features: np.ndarray, size: int) -> Array:
        return jax.vmap(lambda feature: _histogram(layout, histograms, node.slot, feature, size))(features)

    for size, features in layout.groups(categorical=False).items():
        if size > WINDOW:
            cells = as_sums(jnp.moveaxis(read(features, size), 0, 2), plan.outputs)
            signs = jnp.asarray(plan.signs[None, features])
            found.append((features, *best_cuts(cells, constraints, signs, plan.split_gain, lazy=False)))

    def subset(cells: Array, levels: Array) -> tuple[Array, Array, Array]:
        assert params.categories is not None
        sums, longest = as_sums(cells, plan.outputs), plan.config.max_cat_threshold
        return best_subset(sums, constraints, node.global_count, levels, params.categories, plan.split_gain, longest)

    for size, features in layout.groups(categorical=True).items():
        assert level_counts is not None
        levels = level_counts[np.searchsorted(layout.categorical, features)]
        gain, is_sorted, bits = jax.vmap(subset)(read(features, size), levels)
        found.append((features, gain, make_cut(is_sorted.astype(jnp.int32), bits[:, 0] & 1)))
        subsets.append(bits)

    features, gains, cuts = zip(*found, strict=True)
    in_order = np.argsort(np.concatenate(features))
    return jnp.concatenate(gains)[in_order], jnp.concatenate(cuts)[in_order], subsets


def _winning_subset(plan: Plan, subsets: list[Array], feature: Array) -> Array:
    """int32[..., category_words]: the bit set of each node's `feature`, or zeros if that is numeric."""
    total = jnp.zeros((*feature.shape, plan.category_words), jnp.int32)
    for features, bits in zip(plan.layout.groups(categorical=True).values(), subsets, strict=True):
        own = jnp.where((feature[..., None] == features[None, None, None])[..., None], bits, 0).sum(-2, jnp.int32)
        total |= jnp.pad(own, [(0, 0)] * feature.ndim + [(0, plan.category_words - own.shape[-1])])
    return total


def _middle(
    plan: Plan, histograms: Array, _: TreeParams, node: Nodes, constraints: SplitConstraints, best: SplitInfo
) -> Array:
    """The mean of the split's two leaf values, which bounds each side's later leaves in a monotone feature."""
    cells = _histogram(plan.layout, histograms, node.slot, best.feature, plan.layout.largest(categorical=False))
    bins = jnp.arange(cells.shape[1], dtype=jnp.int32)
    goes_left = jnp.where(bins == 0, missing_goes_left(best.cut) == 1, bins <= last_left_bin(best.cut))
    left, total = (as_sums(x.sum(1, jnp.int32), 1) for x in (jnp.where(goes_left[None, :, None], cells, 0), cells))
    left_value, right_value = plan.split_gain.values(left, total, constraints)
    middle = jnp.clip(floats.mul(left_value + right_value, 0.5), constraints.low, constraints.high)
    return floats.to_bits(floats.flush(middle))


def best_splits(
    plan: Plan,
    backend: Backend,
    level_counts: Array | None,
    histograms: Array,
    params: TreeParams,
    children: Children,
    allowed: Array | None,
) -> tuple[Array, SplitInfo, Array | None]:
    """Searches the new nodes of all members, once the smaller siblings' histograms are built.

    `allowed` is bool[members, search_width, 2, features], from interaction constraints; or None.

    Returns:
        The histograms, with the larger siblings' too; each node's best split; and with categorical features, the bit
        set of the levels that it sends left.
    """
    layout = plan.layout
    signs = jnp.asarray(plan.signs[layout.features[: layout.packing.narrow]])
    histograms, gains, cuts = backend.search(
        histograms, children.pairs, children.constraints, signs, plan.split_gain, plan.outputs
    )

    def per_node(function: Callable[..., Any], *by_node: Any) -> Any:
        def member(histograms: Array, params: TreeParams, nodes: Array, numbers: Array, *rest: Any) -> Any:
            own = Nodes.of(nodes[: plan.search_width]), SplitConstraints(*jnp.moveaxis(numbers, -1, 0))
            return jax.vmap(jax.vmap(functools.partial(function, histograms, params)))(*own, *rest)

        return over_members(member)(histograms, params, children.nodes, children.constraints, *by_node)

    subsets: list[Array] = []
    if layout.categorical or layout.packing.wide:
        gains, cuts, subsets = per_node(functools.partial(_by_feature, plan, level_counts), gains, cuts)
    best = backend.best_feature(SAMPLER, params.features, children.nodes, gains, cuts, allowed)
    if plan.split_gain.monotone:
        best = best._replace(middle=per_node(functools.partial(_middle, plan), best))
    return histograms, best, _winning_subset(plan, subsets, best.feature) if subsets else None
