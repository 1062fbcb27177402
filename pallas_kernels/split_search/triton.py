"""The split search as one kernel. A block takes four windows, which share each 32-byte sector, of one pair."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.packing import round_up
from pallas_kernels.split_search import Score, best_cuts, xla

_THREADS = 256
_TILE = 4


def search(
    store: Array, pairs: Array, rules: Array, columns: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if outputs > 1:
        return xla.search(store, pairs, rules, columns, score, outputs)
    members, width, _ = pairs.shape
    limbs, windows = store.shape[2], store.shape[4]
    # Windows of wide columns follow the narrow ones. They need the subtraction too.
    used = round_up(len(columns), _TILE) if windows == round_up(len(columns), 16) else windows

    def search_splits(_: Any, pairs: Any, rules: Any, columns: Any, store: Any, gains: Any, cuts: Any) -> None:
        tile, pair, member = ptx.window(ptx.program_id(0) * _TILE, _TILE), ptx.program_id(1), ptx.program_id(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))

        @ptx.when(small >= 0)
        def search_pair() -> None:
            def read(slot: Array) -> Any:
                return [tuple(store[member, slot, limb, :, tile, k] for k in (0, 1)) for limb in range(limbs)]

            smaller = read(small)
            larger = jax.tree.map(jnp.subtract, read(parent), smaller)
            ptx.barrier()
            for limb, k in np.ndindex(limbs, 2):
                store[member, parent, limb, :, tile, k] = larger[limb][k]

            def child(side: Array, _: None) -> None:
                cells = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), smaller, larger)
                rule = [rules[member, pair, side, k] for k in range(rules.shape[3])]
                gain, cut = best_cuts(cells, rule, columns[tile][None], score, lazy=True)
                gains[member, pair, side, tile], cuts[member, pair, side, tile] = gain, cut

            lax.fori_loop(np.int32(0), np.int32(2), child, None)

    results = (store, *(jax.ShapeDtypeStruct((members, width, 2, used), kind) for kind in (jnp.float32, jnp.int32)))
    call = ptx.launch(search_splits, results, (used // _TILE, width, members), _THREADS, {0: 0})
    store, gain, cut = call(store, pairs, rules, jnp.pad(columns, (0, used - len(columns))))
    return store, gain[..., : len(columns)], cut[..., : len(columns)]
