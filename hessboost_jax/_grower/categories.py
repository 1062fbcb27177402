"""The best split of a categorical feature, by LightGBM's rules. Missing values count as one more level.

With few levels, each is tried against the rest (one-hot). With more, they are sorted by their smoothed mean gradient,
and a prefix of that order goes left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower.gain import SplitConstraints, SplitGain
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
) -> tuple[Array, Array, Array]:
    """The gain, whether levels were sorted, and the bit set of the bins that go left.

    Args:
        cells: One feature's histogram in one node, [bins].
        rows: The node's rows.
        levels: How many levels the feature has.
        longest: The most levels that a sorted split sends left.
    """
    size = cells[0][0].shape[-1]
    bins, longest = jnp.arange(size, dtype=jnp.int32), min(longest, size // 2)
    total = jax.tree.map(lambda x: x.sum(-1, jnp.int32, keepdims=True), cells)

    def gains(left: Sums, extra_lambda: Array | None) -> Array:
        return split_gain(
            left, jax.tree.map(jnp.subtract, total, left), total, constraints, jnp.float32(0), extra_lambda
        )[0]

    def weight(sums: Sums) -> Array:
        return split_gain.weight(split_gain.precision.decode(sums)[1])

    def estimated_rows(sums: Sums) -> Array:
        return (floats.mul(weight(sums), floats.div(rows, weight(total))) + np.float32(0.5)).astype(jnp.int32)

    single_gain, single = _first_best(gains(cells, None))

    usable = (weight(cells) > 0) & (floats.as_float(estimated_rows(cells)) >= settings.min_level_rows)
    used = usable.sum(dtype=jnp.int32)
    key = jnp.where(usable, keys.to_keys(_ratios(*split_gain.precision.decode(cells), settings.smoothing)), keys.BEYOND)
    order = lax.sort((key, bins), num_keys=2, is_stable=False)[1]
    # Candidates are the prefixes of that order, then the prefixes of its reverse.
    step = jnp.arange(longest, dtype=jnp.int32)
    taken = order[jnp.stack([step, jnp.maximum(used - 1 - step, 0)])]
    left = jax.tree.map(lambda x: lax.collapse(jnp.cumsum(x[..., taken], -1, dtype=jnp.int32), x.ndim - 1), cells)
    left_rows = estimated_rows(left).reshape(2, longest)
    ready = weight(left) >= jnp.maximum(constraints.min_weight, floats.mul(weight(total), constraints.min_share))
    tried = jax.vmap(_spaced, (0, 0, None))(left_rows, ready.reshape(2, longest), settings.min_group_rows)
    tried &= (step < (used + 1) // 2)[None] & (rows - left_rows >= settings.min_group_rows)
    sorted_gain, best = _first_best(jnp.where(tried.ravel(), gains(left, settings.extra_lambda), NO_GAIN))
    last = taken.ravel()[best]
    before = (key < key[last]) | ((key == key[last]) & (bins < last))
    prefix = usable & ((bins == last) | (before == (best < longest)))

    is_sorted = levels > settings.max_one_hot
    return (
        jnp.where(is_sorted, sorted_gain, single_gain),
        is_sorted,
        pack_bits(jnp.where(is_sorted, prefix, bins == single)),
    )
