"""Interventional SHAP values for one block of trees and rows: an unknown feature takes a background row's value.

A row *misses* a feature of a leaf's path if its value goes the other way at a split on that feature. If the row and
the background row miss the same one, no mix of the two reaches the leaf. Otherwise say that the row misses m features
and the background row n. The leaf is reached just if all those n are known and none of those m, so with

    u = m! n! / (m + n)!

each of the n gains u / n of the leaf's value, and each of the m loses u / m. Only u and the test for a common miss
depend on both rows. The sum over the background is then a product of matrices.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._explain.splits import UNUSED, Splits
from hessboost_jax._explain.tree_shap import _at
from pallas_kernels.forest.xla import take

_STRETCH = 8
"""Paths are followed this many splits at a time."""
_FEWER = 32
"""If both rows miss so many features, u is under 1e-18. The table ends there."""


class Paths(NamedTuple):
    """A place on each leaf's way to its root.

    Attributes:
        split: int32[leaves], negative past the root.
        is_left: bool[leaves], whether the leaf is on that split's left.
    """

    split: Array
    is_left: Array


def list_leaves(splits: Splits, trees: int) -> tuple[Paths, Array]:
    """Each leaf's parent and value, for the splits of so many trees. Spare entries are past the root."""
    count = len(splits.depth)
    is_leaf = (jnp.concatenate([splits.left, splits.right]) < 0) & jnp.tile(splits.depth != UNUSED, 2)
    spare, side = lax.sort(((~is_leaf).astype(jnp.int32), jnp.arange(2 * count, dtype=jnp.int32)), num_keys=1)
    spare, side = spare[: count + trees] > 0, side[: count + trees]
    values = take(jnp.concatenate([splits.left_value, splits.right_value]), side)
    return Paths(jnp.where(spare, -1, side % count), side < count), jnp.where(spare, 0, values)


@functools.cache
def _orderings(longest: int) -> np.ndarray:
    """float32[fewer misses, more misses]: u."""
    fewer, more = np.arange(1, _FEWER + 1)[:, None], np.arange(longest + 1)
    return np.vstack([np.ones(longest + 1), np.cumprod(fewer / (fewer + more), 0)]).astype(np.float32)


def _next_stretch(splits: Splits, paths: Paths) -> tuple[Paths, tuple[Array, Array]]:
    """The paths further up; and [leaves, stretch] for the splits on the way, with each one's side as a direction."""

    def climb(paths: Paths, _: None) -> tuple[Paths, tuple[Array, Array]]:
        side = jnp.where(paths.split < 0, np.int8(0), jnp.where(paths.is_left, np.int8(1), np.int8(-1)))
        above = Paths(jnp.where(paths.split < 0, -1, _at(splits.parent, paths.split)), _at(splits.is_left, paths.split))
        return above, (paths.split, side)

    paths, (split, side) = lax.scan(climb, paths, None, _STRETCH)
    return paths, (split.T, side.T)


def _misses(directions: Array, split: Array, side: Array) -> tuple[Array, Array]:
    """bool[leaves, stretch, rows]: whether a row has missed a split's feature by then, and whether first at it."""
    found, side = _at(directions, split.ravel()).reshape(*split.shape, -1), side[..., None]
    return (side != 0) & (found != side), (side != 0) & (found == -side)


def add_against(
    splits: Splits, leaves: tuple[Paths, Array], own: Array, others: Array, weight: Array, total: Array, longest: int
) -> Array:
    """Adds to float32[features, rows] the values against each background row, times its `weight`.

    Args:
        splits: From `by_depth`.
        leaves: From `list_leaves`.
        own: int8[splits, rows], the rows' directions as `tree_shap` finds them.
        others: The same of the background rows.
        weight: float32[background rows].
        total: The sums so far.
        longest: A bound on `splits.distinct`.
    """
    start, values = leaves
    bits = (1 << np.arange(_STRETCH, dtype=np.int32))[None, :, None]

    def unfinished(carry: tuple[Any, ...]) -> Array:
        return (carry[0].split >= 0).any()

    def count(carry: tuple[Paths, Array, Array, Array]) -> tuple[Paths, Array, Array, Array]:
        paths, stretch = _next_stretch(splits, carry[0])
        (missed, first), (their_missed, their_first) = _misses(own, *stretch), _misses(others, *stretch)
        mask, their_mask = (jnp.where(each, bits, 0).sum(1, dtype=jnp.int32) for each in (missed, their_missed))
        common = carry[1] | (mask[:, :, None] & their_mask[:, None] != 0)
        return paths, common, carry[2] + first.sum(1, dtype=jnp.int32), carry[3] + their_first.sum(1, dtype=jnp.int32)

    m, n = (jnp.zeros((len(values), each.shape[1]), jnp.int32) for each in (own, others))
    _, common, m, n = lax.while_loop(unfinished, count, (start, jnp.zeros((*m.shape, n.shape[1]), bool), m, n))
    fewer, more = jnp.minimum(m[:, :, None], n[:, None]), jnp.maximum(m[:, :, None], n[:, None])
    u = take(_orderings(longest).ravel(), jnp.minimum(fewer, _FEWER) * (longest + 1) + more)
    u, worth = jnp.where(common, 0, u), values[:, None] * weight[None]
    # A GPU would otherwise multiply with ten bits.
    product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    loss = product("lrb,lb->lr", u, worth) / jnp.maximum(m, 1).astype(jnp.float32)
    gain = worth / jnp.maximum(n, 1).astype(jnp.float32)

    def credit(carry: tuple[Paths, Array]) -> tuple[Paths, Array]:
        paths, stretch = _next_stretch(splits, carry[0])
        gains = product("lsb,lrb->lsr", jnp.where(_misses(others, *stretch)[1], gain[:, None], 0), u)
        effects = lax.collapse(gains - jnp.where(_misses(own, *stretch)[1], loss[:, None], 0), 0, 2)
        return paths, carry[1].at[_at(splits.feature, stretch[0].ravel())].add(effects, mode="promise_in_bounds")

    return lax.while_loop(unfinished, credit, (start, total))[1]
