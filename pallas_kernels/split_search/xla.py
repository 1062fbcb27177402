"""The split search in XLA."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.dispatch import over_members
from pallas_kernels.split_search import Score, as_sums, best_cuts


def search(
    store: Array, pairs: Array, rules: Array, columns: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package."""
    alone = pairs.shape[:2] == (1, 1)

    def child(cells: Array, rule: Array) -> tuple[Array, Array]:
        sums = as_sums(cells[:, :, : len(columns)], outputs)
        return best_cuts(sums, list(rule), columns[None], score, lazy=alone and len(columns) > 0)

    def member(store: Array, pairs: Array, rules: Array) -> tuple[Array, Array, Array]:
        small, parent, small_side = pairs.T
        wanted = small >= 0
        # The barrier keeps these reads out of the update, which XLA would otherwise make on a copy of the store.
        smaller, before = lax.optimization_barrier((store[jnp.maximum(small, 0)], store[parent]))
        if alone:
            store = lax.dynamic_update_slice_in_dim(store, before - smaller * wanted[0], parent[0], 0)
        else:
            store = store.at[jnp.where(wanted, parent, len(store))].set(before - smaller, mode="drop")
        is_small = (small_side[:, None] == jnp.arange(2)[None]).reshape(-1, 2, 1, 1, 1, 1)
        cells = jnp.where(is_small, smaller[:, None], (before - smaller)[:, None])
        if alone:
            gain, cut = lax.map(lambda each: child(*each), (cells[0], rules[0]))
            return store, gain[None], cut[None]
        return store, *jax.vmap(jax.vmap(child))(cells, rules)

    return over_members(member)(store, pairs, rules)
