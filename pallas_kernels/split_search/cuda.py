"""The split search as one kernel. A block takes four windows of one pair, as `segments` describes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN, NO_GAIN_BITS, Score, make_cut, segments, xla
from pallas_kernels.split_search.segments import THREADS, TILE, Segment, any_nonzero


def _best_in_segment(child: Segment, first_bin: Array, score: Any, only: Array | None) -> list[Array]:
    """As `best_cuts`: the bits of the gain, and the cut."""
    has_missing = any_nonzero(child.missing)

    def try_side(side: Array, best: list[Array]) -> list[Array]:
        for k, present in enumerate(child.present()):
            gain, heavier = score(*child.sides(present, side))
            tried = any_nonzero(present) if only is None else any_nonzero(present) & (first_bin + k == only)
            gain = lax.bitcast_convert_type(jnp.where(tried, gain, NO_GAIN), jnp.int32)
            cut = make_cut(first_bin + k, jnp.where(has_missing, side, heavier.astype(jnp.int32)))
            best = segments.better([gain, cut], best)
        return best

    return thread.loop(0, 1 + has_missing.astype(jnp.int32), try_side, [jnp.asarray(NO_GAIN_BITS), jnp.int32(0)])


def search(
    launch: Launcher,
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int = 1,
    only: Array | None = None,
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if outputs > 1:
        return xla.search(histograms, pairs, constraints, columns, score, outputs, only)
    members, width, _ = pairs.shape

    def search_splits(
        pairs: Memory, constraints: Memory, columns: Memory, only: Any, histograms: Memory, gains: Memory, cuts: Memory
    ) -> None:
        pair, member = thread.block(1), thread.block(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))

        @thread.when(small >= 0)
        def search_pair() -> None:
            (window, first_bin), children = segments.place(), segments.subtract(histograms, member, small, parent)
            table, wanted = thread.shared(2, WARP), window < columns.shape[0]

            def search_child(side: Array, _: None) -> None:
                child = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), *children)
                limits = [constraints[member, pair, side, k] for k in range(constraints.shape[3])]
                column, traced, index = columns.load(window, wanted), jax.jit(score), (member, pair, side, window)
                chosen = None if only is None else only.load(index, wanted)
                best = _best_in_segment(child, first_bin, lambda *sums: traced(*sums, limits, column), chosen)
                (gain, cut), writes = segments.best_in_block(best, table), wanted & (thread.number() < TILE)
                gains.store(index, lax.bitcast_convert_type(gain, jnp.float32), mask=writes)
                cuts.store(index, cut, mask=writes)

            # A loop, so that the gain formula is in the kernel once and not for each child.
            thread.loop(0, 2, search_child, None)

    # An array in a kernel cannot be empty.
    numbers, only = (columns, only) if len(columns) else (jnp.zeros(1, jnp.float32), None)
    results = [jax.ShapeDtypeStruct((members, width, 2, len(numbers)), kind) for kind in (jnp.float32, jnp.int32)]
    grid = (segments.blocks(len(columns), histograms.shape[4]), width, members)
    histograms, gain, cut = launch(
        search_splits, grid, THREADS, reads=(pairs, constraints, numbers, only), updates=[histograms], makes=results
    )
    return histograms, gain[..., : len(columns)], cut[..., : len(columns)]
