"""The search of a level as two kernels. The first scores every cut in each pair; the second sums over the pairs.

Both hold histograms as `segments` describes. A block that looped over the pairs would leave most of the card idle.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.feature_search import Features, SearchRules
from pallas_kernels.frontier import Children
from pallas_kernels.level_search import Level, or_zero, xla
from pallas_kernels.level_search.cuda_subsets import best_level_subsets, pairs_in_use
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN, NO_GAIN_BITS, Score, make_cut, segments
from pallas_kernels.split_search.segments import SEGMENT, THREADS, TILE, any_nonzero

_UNROLL = 4


def _whole(histograms: Memory, member: Array) -> list[Any]:
    return jax.tree.map(jnp.negative, segments.read(histograms, member, histograms.shape[1] - 1))


def _score_pairs(
    launch: Launcher, histograms: Array, pairs: Array, constraints: Array, columns: Array, score: Score
) -> tuple[Array, Array]:
    """The subtraction, and float32[members, width, blocks, 2, THREADS, SEGMENT]: each pair's gain by missing side."""

    def score_pairs(pairs: Memory, constraints: Memory, columns: Memory, histograms: Memory, gains: Memory) -> None:
        pair, member = thread.block(1), thread.block(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))

        @thread.when(small >= 0)
        def score_pair() -> None:
            window, children = segments.place()[0], segments.subtract(histograms, member, small, parent)
            column, traced = columns.load(window, window < columns.shape[0]), jax.jit(score)
            has_missing = any_nonzero([child.missing for child in children])

            def score_side(missing_left: Array, _: Any) -> list[Array]:
                def add_child(side: Array, sums: list[Array]) -> list[Array]:
                    child = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), *children)
                    limits = [constraints[member, pair, side, k] for k in range(constraints.shape[3])]
                    own = (traced(*child.sides(each, missing_left), limits, column)[0] for each in child.present)
                    return [total + or_zero(gain) for total, gain in zip(sums, own, strict=True)]

                sums = thread.loop(0, 2, add_child, [jnp.float32(0)] * SEGMENT)
                gains.store((member, pair, thread.block(0), missing_left, thread.number(), 0), *sums)
                return sums

            last = thread.loop(0, 1 + has_missing.astype(jnp.int32), score_side, [jnp.float32(0)] * SEGMENT)
            gains.store((member, pair, thread.block(0), 1, thread.number(), 0), *last, mask=~has_missing)

    (members, width, _), blocks = pairs.shape, segments.blocks(len(columns), histograms.shape[4])
    gains = jax.ShapeDtypeStruct((members, width, blocks, 2, THREADS, SEGMENT), jnp.float32)
    grid, reads = (blocks, width, members), (pairs, constraints, columns)
    histograms, gains = launch(score_pairs, grid, THREADS, reads=reads, updates=[histograms], makes=[gains])
    return histograms, gains


def _sum_pairs(pairs: Memory, gains: Memory, member: Array) -> list[Array]:
    """The level's gain at the thread's bins, with the missing values on the right and then on the left."""
    width = pairs.shape[1]

    def add(first: Array, sums: list[Array]) -> list[Array]:
        # All the loads come before the first addition, so that they overlap.
        loaded = []
        for pair in (first + k for k in range(min(width, _UNROLL))):
            live = pairs.load((member, pair, 0), pair < width, -1) >= 0
            places = ((member, pair, thread.block(0), side, thread.number(), 0) for side in (0, 1))
            loaded.append([gain for place in places for gain in gains.load_many(place, SEGMENT, live)])
        for own in loaded:
            sums = [total + gain for total, gain in zip(sums, own, strict=True)]
        return sums

    return thread.loop(0, pairs_in_use(pairs, member), add, [jnp.float32(0)] * (2 * SEGMENT), _UNROLL)


def search_level(
    launch: Launcher,
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    bonus: Array,
    score: Score,
    outputs: int = 1,
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as does a table with no narrow column."""
    if outputs > 1 or not len(columns):
        return xla.search_level(histograms, pairs, constraints, columns, bonus, score, outputs)
    histograms, by_pair = _score_pairs(launch, histograms, pairs, constraints, columns, score)

    def best_level_cuts(histograms: Memory, pairs: Memory, by_pair: Memory, bonus: Memory, out: Any) -> None:
        member, (window, first_bin) = thread.block(1), segments.place()
        wanted, (whole,) = window < len(columns), segments.segments(_whole(histograms, member))
        extra = [bonus.load((member, first_bin + k, window), wanted) for k in range(SEGMENT)]
        level, has_missing = _sum_pairs(pairs, by_pair, member), any_nonzero(whole.missing)
        best = [jnp.asarray(NO_GAIN_BITS), jnp.int32(0), jnp.asarray(NO_GAIN_BITS)]
        # Which side is the heavier does not depend on the limits.
        zero = jnp.float32(0)
        heavier = jax.jit(lambda sides: score(sides[0], sides[1], sides[2], [zero] * constraints.shape[3], zero)[1])
        for k, present in enumerate(whole.present):
            usual = heavier(whole.sides(present, 0)).astype(jnp.int32)
            for side, gain in enumerate(level[k::SEGMENT]):
                merit = jnp.where((gain > 0) & (extra[k] >= 0) & (has_missing | (side == 0)), gain + extra[k], NO_GAIN)
                merit, gain = (lax.bitcast_convert_type(x, jnp.int32) for x in (merit, gain))
                cut = make_cut(first_bin + k, jnp.where(has_missing, side, usual))
                best = segments.better([merit, cut, gain], best)
        _, cut, gain = segments.best_in_block(best, thread.shared(3, WARP))
        for memory, value in zip(out, (lax.bitcast_convert_type(gain, jnp.float32), cut), strict=True):
            memory.store((member, window), value, mask=wanted & (thread.number() < TILE))

    results = [jax.ShapeDtypeStruct((len(pairs), len(columns)), kind) for kind in (jnp.float32, jnp.int32)]
    grid, reads = (-(-len(columns) // TILE), len(pairs)), (histograms, pairs, by_pair, bonus)
    gain, cut = launch(best_level_cuts, grid, THREADS, reads=reads, makes=[results])[0]
    return histograms, gain, cut


def search_level_features(
    launch: Launcher,
    features: Features,
    rules: SearchRules,
    histograms: Array,
    children: Children,
    narrow: tuple[Array, Array],
    columns: Array,
    level_counts: Array | None,
    level: Level,
    bonus: Array | None,
) -> tuple[Array, Array, Array | None]:
    """See the package. XLA searches wide numeric features, and categories for vector leaves."""
    found = None
    if rules.outputs == 1 and level_counts is not None and features.is_categorical.any():
        found = best_level_subsets(launch, features, rules, histograms, children, level_counts, level)
    given = features, rules, histograms, children, narrow, columns, level_counts, level, bonus
    return xla.search_level_features(*given, found)
