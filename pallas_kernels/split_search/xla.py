"""The split search in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.split_search import Score, as_sums, best_cuts


def search(
    histograms: Array, pairs: Array, constraints: Array, columns: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package."""
    alone = pairs.shape[:2] == (1, 1)

    def child(cells: Array, limits: Array) -> tuple[Array, Array]:
        sums = as_sums(cells[:, :, : len(columns)], outputs)
        return best_cuts(sums, list(limits), columns[None], score, lazy=alone and len(columns) > 0)

    small, parent, small_side = jnp.moveaxis(pairs, -1, 0)
    slots = jnp.where(
        small_side[..., None] == np.arange(2, dtype=np.int32)[None, None],
        jnp.maximum(small, 0)[..., None],
        parent[..., None],
    )
    if alone:
        # The branch keeps this read out of the update, which XLA would otherwise make on a copy of them all.
        smaller = lax.cond(
            small[0, 0] >= 0,
            lambda: lax.dynamic_slice_in_dim(histograms, small[0, 0], 1, 1),
            lambda: jnp.zeros_like(histograms[:, :1]),
        )
        larger = lax.dynamic_slice_in_dim(histograms, parent[0, 0], 1, 1) - smaller
        histograms = lax.dynamic_update_slice_in_dim(histograms, larger, parent[0, 0], 1)
        gain, cut = lax.map(lambda each: child(histograms[0, each[0]], each[1]), (slots[0, 0], constraints[0, 0]))
        return histograms, gain[None, None], cut[None, None]
    member = jnp.arange(len(histograms), dtype=jnp.int32)[:, None]
    smaller = lax.optimization_barrier(histograms[member, jnp.maximum(small, 0)])
    histograms = histograms.at[member, jnp.where(small >= 0, parent, histograms.shape[1])].add(-smaller, mode="drop")
    return histograms, *jax.vmap(jax.vmap(jax.vmap(child)))(histograms[member[..., None], slots], constraints)
