"""The subtraction trick for each larger child's histogram, and the best cut of every narrow column in both children.

    search(histograms, pairs, constraints, columns, score, outputs=1, only=None, bins=None) -> (histograms, gain, cut)

histograms: int32[members, slots, limbs * outputs, 256, windows, 2], as the histogram fills it.
pairs: int32[members, width, 3]: the smaller child's slot, or -1 to skip the pair; the parent's slot, which becomes
    the larger child's; and which child, 0 or 1, is the smaller.
constraints: float32[members, width, 2, k], numbers for `score` about each child.
columns: float32[narrow columns], a number for `score` about each column.
score: See `Score`.
only: int32[members, width, 2, narrow columns], the one last left bin to try in each; or None to try them all.
bins: int32[members, narrow columns], a promise that each column's cells from this bin on hold zeros, and that `only` is
    below it; or None. A column with 0 is skipped: it has `NO_GAIN`, and its cells may hold anything, before and after.
gain, cut: float32 and int32[members, width, 2, narrow columns], as `best_cuts` gives them; anything in skipped pairs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sums = Sequence[tuple[Array, Array]]
"""A (gradient, Hessian) pair of int32 arrays for each limb. With several outputs, these are their leading axis."""

Score = Callable[[Sums, Sums, Sums, Sequence[Array], Array], tuple[Array, Array]]
"""`score(left, right, total, limits, column)`: the gain, or `NO_GAIN`, and whether the left side is the heavier.
`limits` is one child's `constraints`. It works element by element, and with one output it must be able to run
inside a kernel."""

NO_GAIN = np.float32(-1)
"""The gain of a split that is not allowed. An allowed one's is positive."""
NO_GAIN_BITS = NO_GAIN.view(np.int32)


def make_cut(last_left_bin: Array, missing_goes_left: Array) -> Array:
    """A cut in one int32: bins 1 to `last_left_bin` go left, and so does bin 0 if `missing_goes_left` is 1."""
    return 2 * last_left_bin + missing_goes_left


def last_left_bin(cut: Array) -> Array:
    return cut >> 1


def missing_goes_left(cut: Array) -> Array:
    """1 or 0."""
    return cut & 1


def any_nonzero(sums: Sums) -> Array:
    """bool[bins, columns]."""
    bits = jax.tree.reduce(jnp.bitwise_or, sums)
    return (bits if bits.ndim == 2 else jnp.abs(bits).max(0)) != 0


def running_sums(cells: Sums) -> tuple[Sums, Sums, Sums]:
    """Of histograms [bins, columns]: the sums of bins 1 to each bin, of the missing values, and of all."""
    axis = cells[0][0].ndim - 2
    first = lax.broadcasted_iota(jnp.int32, cells[0][0].shape, axis) == 0
    total = jax.tree.map(lambda x: x.sum(axis, jnp.int32, keepdims=True), cells)
    missing = jax.tree.map(lambda x: jnp.where(first, x, 0).sum(axis, jnp.int32, keepdims=True), cells)
    return jax.tree.map(lambda x, m: jnp.cumsum(x, axis, dtype=jnp.int32) - m, cells, missing), missing, total


def best_cuts(
    cells: Sums, limits: Sequence[Any], column: Array, score: Score, only: Array | None = None, *, lazy: bool
) -> tuple[Array, Array]:
    """Each column's highest gain and its cut, for histograms [bins, columns] whose bin 0 holds the missing values.

    Missing values are tried on each side. Where there are none, later ones go to the heavier side. Of equal gains, the
    lowest cut wins. With `lazy`, a loop skips the second side if no column has missing values.
    """
    bins = lax.broadcasted_iota(jnp.int32, cells[0][0].shape[-2:], 0)
    present, missing, total = running_sums(cells)
    has_missing, tried = any_nonzero(missing), any_nonzero(present)
    if only is not None:
        tried &= bins == only[None]

    def try_side(side: Any, best: tuple[Array, Array]) -> tuple[Array, Array]:
        left = jax.tree.map(lambda x, m: x + m * side, present, missing)
        gain, heavier = score(left, jax.tree.map(jnp.subtract, total, left), total, limits, column)
        gain = jnp.where(tried, gain, NO_GAIN)
        better = gain > best[0]
        cut = make_cut(bins, jnp.where(has_missing, side, heavier.astype(jnp.int32)))
        return jnp.where(better, gain, best[0]), jnp.where(better, cut, best[1])

    best = jnp.full(bins.shape, NO_GAIN), jnp.zeros_like(bins)
    if lazy:
        gain, cut = lax.fori_loop(np.int32(0), 1 + has_missing.astype(jnp.int32).max(), try_side, best)
    else:
        gain, cut = try_side(np.int32(1), try_side(np.int32(0), best))
    top = gain.max(0)
    return top, jnp.where(gain == top[None], cut, np.int32(2**31 - 1)).min(0)


def without_skipped(bins: Array | None, gain: Array, cut: Array) -> tuple[Array, Array]:
    """The results of a search that has read every column, as if it had skipped those without `bins`."""
    if bins is None:
        return gain, cut
    searched = bins[:, None, None] > 0
    return jnp.where(searched, gain, NO_GAIN), jnp.where(searched, cut, 0)


def as_sums(cells: Array, outputs: int) -> Sums:
    """`Sums` from int32[limbs * outputs, ..., 2]."""
    limbs = cells if outputs == 1 else cells.reshape(-1, outputs, *cells.shape[1:])
    return [(limb[..., 0], limb[..., 1]) for limb in limbs]
