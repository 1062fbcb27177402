"""The best split of one categorical feature in XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.feature_search import UNSORTED, CategoryParams, SearchRules, longest_prefix, sort_key
from pallas_kernels.packing import pack_bits
from pallas_kernels.split_search import NO_GAIN, Sums

Gains = Callable[[Callable[[Array], Array], Array | None], Array]
"""`gains(on_left, extra_lambda)` scores the candidates whose left sums `on_left` makes from a histogram's arrays."""


def node_gains(rules: SearchRules, cells: Sums, limits: Sequence[Any]) -> Gains:
    """The gains in one node, from a feature's histogram there."""
    total = jax.tree.map(lambda x: x.sum(-1, jnp.int32, keepdims=True), cells)

    def gains(on_left: Callable[[Array], Array], extra_lambda: Array | None) -> Array:
        left = jax.tree.map(on_left, cells)
        right = jax.tree.map(jnp.subtract, total, left)
        return rules.score(left, right, total, limits, jnp.float32(0), extra_lambda)[0]

    return gains


def first_best(gain: Array) -> tuple[Array, Array]:
    """The maximum and its first place, by plain reductions: Metal lacks argmax."""
    top = gain.max()
    return top, jnp.where(gain == top, jnp.arange(gain.size, dtype=jnp.int32), gain.size - 1).min()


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
    rules: SearchRules,
    settings: CategoryParams,
    cells: Sums,
    limits: Sequence[Any],
    rows: Array,
    levels: Array,
    draw: Array | None,
    gains: Gains,
) -> tuple[Array, Array, Array]:
    """The gain, whether levels were sorted, and the bit set of the bins that go left.

    Args:
        cells: One feature's histogram in one node, or in a whole level, [bins]. It gives the candidates.
        limits: The node's constraints.
        rows: The node's rows.
        levels: How many levels the feature has.
        draw: For an extra tree, a uint32 that picks one level, or one length of the prefixes.
        gains: What scores them.
    """
    size = cells[0][0].shape[-1]
    bins, longest = jnp.arange(size, dtype=jnp.int32), min(rules.longest, size // 2)
    total = jax.tree.map(lambda x: x.sum(-1, jnp.int32, keepdims=True), cells)

    tried = filled = rules.is_filled(cells)
    if draw is not None:
        tried &= jnp.cumsum(filled, dtype=jnp.int32) - 1 == rules.one_of(draw, filled.sum(dtype=jnp.int32))
    single_gain, single = first_best(jnp.where(tried, gains(lambda x: x, None), NO_GAIN))

    key = sort_key(rules, settings, cells, total, rows)
    usable = key != UNSORTED
    used = usable.sum(dtype=jnp.int32)
    order = lax.sort((key, bins), num_keys=2, is_stable=False)[1]
    # Candidates are the prefixes of that order, then the prefixes of its reverse.
    step = jnp.arange(longest, dtype=jnp.int32)
    taken = order[jnp.stack([step, jnp.maximum(used - 1 - step, 0)])]

    def prefixes(x: Array) -> Array:
        return lax.collapse(jnp.cumsum(x[..., taken], -1, dtype=jnp.int32), x.ndim - 1)

    left, reach = jax.tree.map(prefixes, cells), longest_prefix(rules, used)
    left_rows = rules.rows(left, total, rows).reshape(2, longest)
    if draw is None:
        ready = rules.suffices(left, total, limits).reshape(2, longest)
        tried = jax.vmap(_spaced, (0, 0, None))(left_rows, ready, settings.min_group_rows)
    else:
        tried = (step == rules.one_of(draw, reach))[None] & (left_rows >= settings.min_group_rows)
    tried &= (step < reach)[None] & (rows - left_rows >= settings.min_group_rows)
    sorted_gain, best = first_best(jnp.where(tried.ravel(), gains(prefixes, settings.extra_lambda), NO_GAIN))
    last = taken.ravel()[best]
    before = (key < key[last]) | ((key == key[last]) & (bins < last))
    prefix = usable & ((bins == last) | (before == (best < longest)))

    is_sorted = levels > settings.max_one_hot
    return (
        jnp.where(is_sorted, sorted_gain, single_gain),
        is_sorted,
        pack_bits(jnp.where(is_sorted, prefix, bins == single)),
    )
