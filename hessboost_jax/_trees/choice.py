"""From the histograms of a wave's new nodes to each one's best split. All arrays are one member's."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._arithmetic import floats, hashing
from hessboost_jax._trees import columns
from hessboost_jax._trees.categories import best_subset
from hessboost_jax._trees.gain import NO_GAIN, Rule
from hessboost_jax._trees.nodes import Nodes
from hessboost_jax._trees.plan import Limits, Plan
from pallas_kernels.packing import WINDOW
from pallas_kernels.split_search import as_sums, best_cuts


class Choice(NamedTuple):
    """The fields of `Nodes` that describe a split, and its bit set if there are categorical features."""

    gain: Array
    feature: Array
    cut: Array
    middle: Array
    categories: Array | None


def rules_for(nodes: Nodes, limits: Limits) -> Array:
    """float32[..., fields of Rule]."""
    share = floats.div(limits.rule.min_share, jnp.maximum(nodes.rows, 1))
    rule = limits.rule._replace(min_share=share, low=floats.from_bits(nodes.low), high=floats.from_bits(nodes.high))
    return jnp.stack(jnp.broadcast_arrays(*rule), -1)


def _read(store: Array, slot: Array, first_window: Array, size: int) -> Array:
    """int32[limbs * outputs, size, 2]: one feature's histogram in one node."""
    count = -(-size // WINDOW)
    zero = jnp.int32(0)
    cells = jax.lax.dynamic_slice(
        store, (slot, zero, zero, first_window, zero), (1, store.shape[1], min(size, WINDOW), count, 2)
    )
    return cells[0].swapaxes(1, 2).reshape(store.shape[1], size, 2)


def _allowed(plan: Plan, limits: Limits, node: Nodes, sets: Array | None) -> Array:
    level_seed, node_seed = (
        hashing.draw(hashing.draw(limits.seed, stream), place)
        for stream, place in ((hashing.Stream.LEVEL_COLUMNS, node.depth), (hashing.Stream.NODE_COLUMNS, node.path))
    )
    allowed = columns.sample(limits.features, limits.level_share, level_seed)
    if sets is not None:
        allowed &= (sets[:, None] & plan.sets).any(0)
    return columns.sample(allowed, limits.node_share, node_seed)


def _middle(plan: Plan, store: Array, node: Nodes, rule: Rule, feature: Array, cut: Array) -> Array:
    """The mean of the split's two leaf values, which bounds each side's later leaves in a monotone feature."""
    layout, middle = plan.layout, jnp.float32(0)
    for size in layout.groups(categorical=False):
        cells = _read(store, node.slot, jnp.asarray(layout.first_windows)[feature], size)
        bins = jnp.arange(size, dtype=jnp.int32)
        goes_left = jnp.where(bins == 0, cut & 1 == 1, bins <= cut >> 1)
        left, total = (as_sums(x.sum(1, jnp.int32), 1) for x in (jnp.where(goes_left[None, :, None], cells, 0), cells))
        mean = floats.mul(sum(plan.scorer.values(left, total, rule)), 0.5)
        middle = jnp.where(jnp.asarray(layout.sizes)[feature] == size, jnp.clip(mean, rule.low, rule.high), middle)
    return floats.flush(middle)


def choose(
    plan: Plan,
    store: Array,
    level_counts: Array | None,
    limits: Limits,
    node: Nodes,
    sets: Array | None,
    numbers: Array,
    narrow_gain: Array,
    narrow_cut: Array,
) -> Choice:
    """One node's best split, given the best cut of each narrow column. Of equal gains, the lowest feature wins."""
    layout, rule, count = plan.layout, Rule(*numbers), plan.layout.num_features
    narrow = layout.features[: layout.packing.narrow]
    numeric = np.flatnonzero(~layout.is_categorical[narrow])
    found = [
        (narrow, narrow_gain, narrow_cut)
        if len(numeric) == len(narrow)
        else (narrow[numeric], narrow_gain[numeric], narrow_cut[numeric])
    ]
    subsets = []

    def histograms(features: np.ndarray, size: int) -> Array:
        return jax.vmap(lambda first: _read(store, node.slot, first, size))(layout.first_windows[features])

    for size, features in layout.groups(categorical=False).items():
        if size > WINDOW:
            cells = as_sums(jnp.moveaxis(histograms(features, size), 0, 2), plan.outputs)
            found.append((features, *best_cuts(cells, rule, plan.signs[None, features], plan.scorer, lazy=False)))
    for size, features in layout.groups(categorical=True).items():
        assert level_counts is not None and limits.categories is not None
        search = functools.partial(
            best_subset, settings=limits.categories, scorer=plan.scorer, longest=plan.config.max_cat_threshold
        )
        gain, is_sorted, bits = jax.vmap(
            lambda cells, levels, search=search: search(as_sums(cells, plan.outputs), rule, node.rows, levels)
        )(histograms(features, size), level_counts[np.searchsorted(layout.categorical, features)])
        found.append((features, gain, 2 * is_sorted.astype(jnp.int32) + (bits[:, 0] & 1)))
        subsets.append((features, jnp.pad(bits, ((0, 0), (0, plan.category_words - bits.shape[1])))))

    features = np.concatenate([part[0] for part in found])
    gains, cuts = (jnp.concatenate([part[k] for part in found]) for k in (1, 2))
    allowed = _allowed(plan, limits, node, sets)
    gains = jnp.where(allowed if np.array_equal(features, np.arange(count)) else allowed[features], gains, NO_GAIN)
    gain = gains.max()
    feature = jnp.where(gains == gain, features, count - 1).min()
    cut = jnp.where(features == feature, cuts, 0).max()
    categories = None
    for features, bits in subsets:
        mine = jnp.where((features == feature)[:, None], bits, 0).sum(0, jnp.int32)
        categories = mine if categories is None else categories | mine
    middle = _middle(plan, store, node, rule, feature, cut) if plan.scorer.monotone else jnp.float32(0)
    return Choice(floats.to_bits(gain), feature, cut, floats.to_bits(middle), categories)
