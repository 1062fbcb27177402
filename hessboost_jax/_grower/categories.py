"""The best split of a categorical feature, by LightGBM's rules. Missing values count as one more level.

With few levels, each is tried against the rest (one-hot). With more, they are sorted by their smoothed mean gradient,
and a prefix of that order goes left.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower.gain import SplitConstraints, SplitGain
from hessboost_jax._grower.random_cuts import one_of
from hessboost_jax._numerics import floats, keys
from pallas_kernels.packing import pack_bits
from pallas_kernels.split_search import NO_GAIN, Sums


class CategoryParams(NamedTuple):
    """The settings of categorical splits. `smoothing` and `extra_lambda` are in the units of the tree's Hessians."""

    smoothing: Array
    extra_lambda: Array
    min_level_rows: Array
    min_group_rows: Array
    max_one_hot: Array


Gains = Callable[[Callable[[Array], Array], Array | None], Array]
"""`gains(on_left, extra_lambda)` scores the candidates whose left sums `on_left` makes from a histogram's arrays."""


def node_gains(cells: Sums, constraints: SplitConstraints, split_gain: SplitGain) -> Gains:
    """The gains in one node, from a feature's histogram there."""
    total = jax.tree.map(lambda x: x.sum(-1, jnp.int32, keepdims=True), cells)

    def gains(on_left: Callable[[Array], Array], extra_lambda: Array | None) -> Array:
        left = jax.tree.map(on_left, cells)
        right = jax.tree.map(jnp.subtract, total, left)
        return split_gain(left, right, total, constraints, jnp.float32(0), extra_lambda)[0]

    return gains


def _first_best(gain: Array) -> tuple[Array, Array]:
    top = gain.max()
    return top, jnp.where(gain == top, jnp.arange(gain.size, dtype=jnp.int32), gain.size - 1).min()


def _ratios(grad: Array, hess: Array, smoothing: Array) -> Array:
    """Each level's smoothed mean gradient. Of a vector leaf's outputs, the one with the most extreme level is used."""
    ratio = jnp.where(hess > 0, floats.div(grad, hess + smoothing), 0)
    return ratio if ratio.ndim == 1 else ratio[_first_best(floats.mul(ratio, grad).max(1))[1]]


def _spaced(rows: Array, ready: Array, least: Array) -> Array:
    """Which cuts to try: each `ready` one with at least `least` more rows than the last that was tried.

    The chain is followed by doubling. A loop would cost a GPU many launches, and unrolled it compiles for minutes.
    """
    count = len(rows)
    cut = jnp.arange(count, dtype=jnp.int32)
    tried = cut == jnp.where(ready & (rows >= least), cut, count).min()
    may_follow = ready[None] & (cut[None] > cut[:, None]) & (rows[None] - rows[:, None] >= least)
    jump = jnp.where(may_follow, cut[None], count).min(1)
    for _ in range((count - 1).bit_length()):
        lands = jump[:, None] == cut[None]
        tried, jump = tried | (lands & tried[:, None]).any(0), jnp.where(lands, jump[None], count).min(1)
    return tried


def best_subset(
    cells: Sums,
    constraints: SplitConstraints,
    rows: Array,
    levels: Array,
    settings: CategoryParams,
    split_gain: SplitGain,
    longest: int,
    draw: Array | None,
    gains: Gains,
) -> tuple[Array, Array, Array]:
    """The gain, whether levels were sorted, and the bit set of the bins that go left.

    Args:
        cells: One feature's histogram in one node, or in a whole level, [bins]. It gives the candidates.
        rows: The node's rows.
        levels: How many levels the feature has.
        longest: The most levels that a sorted split sends left.
        draw: For an extra tree, a uint32 that picks one level, or one length of the prefixes.
        gains: What scores them.
    """
    size = cells[0][0].shape[-1]
    bins, longest = jnp.arange(size, dtype=jnp.int32), min(longest, size // 2)
    total = jax.tree.map(lambda x: x.sum(-1, jnp.int32, keepdims=True), cells)

    def weight(sums: Sums) -> Array:
        return split_gain.weight(split_gain.precision.decode(sums)[1])

    def estimated_rows(sums: Sums) -> Array:
        per_size = floats.div(rows, split_gain.size(total))
        return (floats.mul(split_gain.size(sums), per_size) + np.float32(0.5)).astype(jnp.int32)

    tried = filled = weight(cells) > 0
    if draw is not None:
        tried &= jnp.cumsum(filled, dtype=jnp.int32) - 1 == one_of(draw, filled.sum(dtype=jnp.int32))
    single_gain, single = _first_best(jnp.where(tried, gains(lambda x: x, None), NO_GAIN))

    usable = filled & (floats.as_float(estimated_rows(cells)) >= settings.min_level_rows)
    used = usable.sum(dtype=jnp.int32)
    key = jnp.where(usable, keys.to_keys(_ratios(*split_gain.precision.decode(cells), settings.smoothing)), keys.BEYOND)
    order = lax.sort((key, bins), num_keys=2, is_stable=False)[1]
    # Candidates are the prefixes of that order, then the prefixes of its reverse.
    step = jnp.arange(longest, dtype=jnp.int32)
    taken = order[jnp.stack([step, jnp.maximum(used - 1 - step, 0)])]

    def prefixes(x: Array) -> Array:
        return lax.collapse(jnp.cumsum(x[..., taken], -1, dtype=jnp.int32), x.ndim - 1)

    left, reach = jax.tree.map(prefixes, cells), jnp.minimum((used + 1) // 2, longest)
    left_rows = estimated_rows(left).reshape(2, longest)
    if draw is None:
        least = floats.mul(split_gain.size(total), constraints.min_share)
        ready = (weight(left) >= constraints.min_weight) & (split_gain.size(left) >= least)
        tried = jax.vmap(_spaced, (0, 0, None))(left_rows, ready.reshape(2, longest), settings.min_group_rows)
    else:
        tried = (step == one_of(draw, reach))[None] & (left_rows >= settings.min_group_rows)
    tried &= (step < reach)[None] & (rows - left_rows >= settings.min_group_rows)
    sorted_gain, best = _first_best(jnp.where(tried.ravel(), gains(prefixes, settings.extra_lambda), NO_GAIN))
    last = taken.ravel()[best]
    before = (key < key[last]) | ((key == key[last]) & (bins < last))
    prefix = usable & ((bins == last) | (before == (best < longest)))

    is_sorted = levels > settings.max_one_hot
    return (
        jnp.where(is_sorted, sorted_gain, single_gain),
        is_sorted,
        pack_bits(jnp.where(is_sorted, prefix, bins == single)),
    )
