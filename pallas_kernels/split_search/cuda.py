"""The split search as one kernel. A block takes four windows of one pair, as `segments` describes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.packing import GROUP, WINDOW, round_up
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN, Score, make_cut, segments, xla
from pallas_kernels.split_search.segments import THREADS, TILE, Segment, any_nonzero


def _best_in_segment(child: Segment, first_bin: Array, bins: Array, score: Any, only: Array | None) -> list[Array]:
    """As `best_cuts`: the bits of the gain, and the cut."""
    has_missing = any_nonzero(child.missing)

    def try_side(side: Array, best: list[Array]) -> list[Array]:
        for k, present in enumerate(child.present):
            gain, heavier = score(*child.sides(present, side))
            tried = any_nonzero(present) if only is None else any_nonzero(present) & (first_bin + k == only)
            gain = lax.bitcast_convert_type(jnp.where(tried, gain, NO_GAIN), jnp.int32)
            cut = make_cut(first_bin + k, jnp.where(has_missing, side, heavier.astype(jnp.int32)))
            best = segments.better([gain, cut], best)
        return best

    # A cut past the last bin has the gain of the cut after that bin, which is lower and so wins.
    sides = jnp.where(first_bin < bins, 1 + has_missing.astype(jnp.int32), 0)
    return thread.loop(0, sides, try_side, segments.no_candidate())


def search(
    launch: Launcher,
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int = 1,
    only: Array | None = None,
    bins: Array | None = None,
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if outputs > 1:
        return xla.search(histograms, pairs, constraints, columns, score, outputs, only, bins)
    (members, width, _), narrow = pairs.shape, len(columns)

    def search_splits(pairs: Memory, constraints: Memory, by_column: Any, histograms: Memory, found: Any) -> None:
        (window, first_bin), pair, member = segments.place(), thread.block(1), thread.block(2)
        (columns, only, bins), wanted = by_column, window < narrow
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))
        # Windows that pad the narrow columns have no bins. Those of wide columns need the subtraction.
        count = jnp.where(wanted | (window >= round_up(narrow, GROUP)), WINDOW, 0)
        count = count if bins is None else bins.load((member, window), wanted, count)
        # Every warp has all four windows, so the block's threads agree on this, and all or none reach its barriers.
        has_bins, writes = thread.across_warp("max", count) > 0, wanted & (thread.number() < TILE)

        def write(side: Array | int, gain: Array, cut: Array | int, mask: Any = True) -> None:
            for memory, value in zip(found, (gain, cut), strict=True):
                memory.store((member, pair, side, window), value, mask=writes & mask)

        for side in (0, 1):
            write(side, jnp.asarray(NO_GAIN), 0, ~has_bins)

        @thread.when((small >= 0) & has_bins)
        def search_pair() -> None:
            children, table = segments.subtract(histograms, member, small, parent, count), thread.shared(2, WARP)

            def search_child(side: Array, _: None) -> None:
                child = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), *children)
                limits = [constraints[member, pair, side, k] for k in range(constraints.shape[3])]
                column, traced = columns.load(window, wanted), jax.jit(score)
                chosen = None if only is None else only.load((member, pair, side, window), wanted)
                best = _best_in_segment(child, first_bin, count, lambda *sums: traced(*sums, limits, column), chosen)
                gain, cut = segments.best_in_block(best, table)
                write(side, lax.bitcast_convert_type(gain, jnp.float32), cut)

            # A loop, so that the gain formula is in the kernel once and not for each child.
            thread.loop(0, 2, search_child, None)

    # An array in a kernel cannot be empty.
    by_column = (columns, only, bins) if narrow else (jnp.zeros(1, jnp.float32), None, None)
    results = [jax.ShapeDtypeStruct((members, width, 2, max(narrow, 1)), kind) for kind in (jnp.float32, jnp.int32)]
    grid = (segments.blocks(narrow, histograms.shape[4]), width, members)
    histograms, (gain, cut) = launch(
        search_splits, grid, THREADS, reads=(pairs, constraints, by_column), updates=[histograms], makes=[results]
    )
    return histograms, gain[..., :narrow], cut[..., :narrow]
