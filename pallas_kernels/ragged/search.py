"""The subtraction and the search of ragged histograms.

They are two kernels, as every feature of a child reads its total, which no block could then replace without a race.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.ragged import teams
from pallas_kernels.ragged.teams import Team
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.sparse_rows import SparseRows
from pallas_kernels.split_search import Score
from pallas_kernels.split_search.segments import any_nonzero, no_candidate, with_cut_after

_THREADS = 256
_UNROLL = 4


def _subtract(launch: Launcher, histograms: Array, pairs: Array) -> Array:
    members, _, limbs, cells, _ = histograms.shape

    def subtract_cells(pairs: Memory, histograms: Memory) -> None:
        (part, limb), pair, member = thread.divmod_(thread.block(0), limbs), thread.block(1), thread.block(2)
        small, parent = pairs[member, pair, 0], pairs[member, pair, 1]

        @thread.when(small >= 0)
        def subtract_pair() -> None:
            own = [(part * _UNROLL + u) * _THREADS + thread.number() for u in range(_UNROLL)]
            smaller = [histograms.load_many((member, small, limb, cell, 0), 2, cell < cells) for cell in own]
            # Most cells of a small node are empty, and leave the parent's as they are.
            changes = list(map(any_nonzero, smaller))
            places = [(member, parent, limb, cell, 0) for cell in own]
            whole = [histograms.load_many(place, 2, mask) for place, mask in zip(places, changes, strict=True)]
            for place, mask, old, less in zip(places, changes, whole, smaller, strict=True):
                histograms.store(place, *map(jnp.subtract, old, less), mask=mask)

    grid = (-(-cells // (_UNROLL * _THREADS)) * limbs, pairs.shape[1], members)
    return launch(subtract_cells, grid, _THREADS, reads=[pairs], updates=[histograms])[0]


def _best_cut(
    team: Team, sums_of: Callable[[Any], Any], total: Any, bins: Array, score: Any, only: Array | None
) -> tuple[Array, Array]:
    """As `best_cuts`, for one feature: the bits of the gain, and the cut."""
    missing = sums_of(0)

    def try_bin(bin_: Array, carry: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
        (before, best), cell = carry, sums_of(bin_)
        present = jax.tree.map(lambda a, b: a + team.running_sum(b), before, cell)
        # A cut after an empty bin has the gain of a lower one, which wins. In a small node most bins are empty.
        tried = any_nonzero(cell) if only is None else bin_ == only
        best = with_cut_after(bin_, present, missing, total, tried, score, best)
        return jax.tree.map(lambda a, b: a + team.across("add", b), before, cell), best

    start = jax.tree.map(jnp.zeros_like, total), no_candidate()
    gain, cut = team.fold(1, bins, try_bin, start)[1]
    top = team.across("max", gain)
    return top, team.across("min", jnp.where(gain == top, cut, np.int32(2**31 - 1)))


def search(
    launch: Launcher,
    rows: SparseRows,
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int,
    only: Array | None,
    bins: Array,
) -> tuple[Array, Array, Array]:
    """See the package. A block takes some features of one child."""
    if outputs > 1:
        raise ValueError(f"The search of ragged histograms takes leaves of one value; got {outputs}.")
    (members, width, _), features, cells = pairs.shape, len(columns), histograms.shape[3]

    def search_cells(histograms: Memory, pairs: Memory, constraints: Memory, by_feature: Any, found: Any) -> None:
        pair, side, member = thread.block(1) >> 1, thread.block(1) & 1, thread.block(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))
        table, columns, only, bins = by_feature

        @thread.when(small >= 0)
        def search_child() -> None:
            limits = [constraints[member, pair, side, k] for k in range(constraints.shape[3])]
            slot, traced = jnp.where(side == small_side, small, parent), jax.jit(score)

            def search_feature(team: Team, feature: Array, count: Array) -> None:
                index, column = (member, pair, side, feature), columns[feature]
                sums_of, total = teams.read_feature(team, histograms, member, slot, table, feature, count)
                chosen = None if only is None else only[index]
                gain, cut = _best_cut(team, sums_of, total, count, lambda *sums: traced(*sums, limits, column), chosen)
                for memory, value in zip(found, (lax.bitcast_convert_type(gain, jnp.float32), cut), strict=True):
                    memory.store(index, value, mask=team.place == 0)

            teams.for_each_feature(features, cells, lambda own, mask: bins.load((member, own), mask), search_feature)

    histograms = _subtract(launch, histograms, pairs)
    results = [jax.ShapeDtypeStruct((members, width, 2, features), kind) for kind in (jnp.float32, jnp.int32)]
    grid = (teams.blocks(features, cells), 2 * width, members)
    reads = histograms, pairs, constraints, (rows.features, columns, only, bins)
    gain, cut = launch(search_cells, grid, teams.THREADS, reads=reads, makes=[results])[0]
    return histograms, gain, cut
