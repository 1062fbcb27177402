"""The split search in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.split_search import Score, as_sums, best_cuts, without_skipped


def child_slots(pairs: Array) -> Array:
    """int32[members, width, 2], where each child's histogram is after the subtraction."""
    small, parent, small_side = (pairs[..., k, None] for k in range(3))
    return jnp.where(small_side == np.arange(2, dtype=np.int32)[None, None], jnp.maximum(small, 0), parent)


def subtract(histograms: Array, pairs: Array) -> tuple[Array, Array]:
    """The histograms with the larger children's too, and those of the children alone, [members, width, 2, ...]."""
    small, parent, member = pairs[..., 0], pairs[..., 1], jnp.arange(len(histograms), dtype=jnp.int32)[:, None]
    smaller = lax.optimization_barrier(histograms[member, jnp.maximum(small, 0)])
    histograms = histograms.at[member, jnp.where(small >= 0, parent, histograms.shape[1])].add(-smaller, mode="drop")
    return histograms, histograms[member[..., None], child_slots(pairs)]


def search(
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int = 1,
    only: Array | None = None,
    bins: Array | None = None,
) -> tuple[Array, Array, Array]:
    """See the package."""
    alone = pairs.shape[:2] == (1, 1)

    def child(cells: Array, limits: Array, only: Array | None) -> tuple[Array, Array]:
        sums = as_sums(cells[:, :, : len(columns)], outputs)
        return best_cuts(sums, list(limits), columns[None], score, only, lazy=alone and len(columns) > 0)

    if alone:
        small, parent = pairs[..., 0], pairs[..., 1]
        # The branch keeps this read out of the update, which XLA would otherwise make on a copy of them all.
        smaller = lax.cond(
            small[0, 0] >= 0,
            lambda: lax.dynamic_slice_in_dim(histograms, small[0, 0], 1, 1),
            lambda: jnp.zeros_like(histograms[:, :1]),
        )
        larger = lax.dynamic_slice_in_dim(histograms, parent[0, 0], 1, 1) - smaller
        histograms = lax.dynamic_update_slice_in_dim(histograms, larger, parent[0, 0], 1)
        each = jax.tree.map(lambda x: x[0, 0], (child_slots(pairs), constraints, only))
        gain, cut = lax.map(lambda own: child(histograms[0, own[0]], *own[1:]), each)
        return histograms, *without_skipped(bins, gain[None, None], cut[None, None])
    histograms, children = subtract(histograms, pairs)
    return histograms, *without_skipped(bins, *jax.vmap(jax.vmap(jax.vmap(child)))(children, constraints, only))
