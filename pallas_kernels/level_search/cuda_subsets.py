"""The best split of each categorical feature over a level, as two kernels.

The level's summed histogram gives the candidates, so both kernels run `feature_search`'s search on it. In the first, a
block has one pair and writes each candidate's gain there. In the second, it scores a candidate by the sum of those.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.feature_search import Features, SearchRules
from pallas_kernels.feature_search.column import Column, threads_for
from pallas_kernels.feature_search.cuda_subsets import Candidate, SubsetSearch, node_gain
from pallas_kernels.frontier import Children
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.level_search import Level, or_zero
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import Sums

_UNROLL = 8


def pairs_in_use(pairs: Memory, member: Array) -> Array:
    """One more than the last pair that is not skipped. A whole warp must call it."""
    width, lane, last = pairs.shape[1], thread.number() & (WARP - 1), jnp.int32(0)
    for pair in (first + lane for first in range(0, width, WARP)):
        last = jnp.where(pairs.load((member, pair, 0), pair < width, -1) >= 0, pair + 1, last)
    return thread.across_warp("max", last)


class _Stacked(Column):
    """A column whose `Sums` are the level's, and then those in each of the slots in `slot`."""

    def zeros(self) -> Sums:
        return list(super().zeros()) * (1 + len(self.slot))

    def read(self, bin_: Any, mask: Any = True) -> Sums:
        slots = self.histograms.shape[1] - 1, *self.slot
        negated, *nodes = (Column.read(self._replace(slot=slot), bin_, mask) for slot in slots)
        return [limb for sums in (jax.tree.map(jnp.negative, negated), *nodes) for limb in sums]


def _on_level(rules: SearchRules, limbs: int) -> SearchRules:
    """The rules for a `_Stacked` column."""
    return rules._replace(
        is_filled=lambda cell: rules.is_filled(cell[:limbs]),
        rows=lambda sums, total, rows: rules.rows(sums[:limbs], total[:limbs], rows),
        key=lambda cell, smoothing: rules.key(cell[:limbs], smoothing),
        suffices=lambda left, total, limits: rules.suffices(left[:limbs], total[:limbs], limits),
    )


def best_level_subsets(
    launch: Launcher,
    features: Features,
    rules: SearchRules,
    histograms: Array,
    children: Children,
    level_counts: Array,
    level: Level,
) -> tuple[Array, Array]:
    """float32[members, categorical features] of gains, and each member's `Subsets.words`. A leaf has one value."""
    (members, width, _), limbs = children.pairs.shape, histograms.shape[2]
    own, ranges = np.flatnonzero(features.is_categorical), features.word_ranges()
    sizes = features.sizes[own]
    table = np.stack([own, features.first_windows[own], sizes, np.cumsum(sizes) - sizes, *ranges[own].T], 1)
    threads, words = threads_for(sizes.max()), int(ranges[:, 1].sum())

    def search(given: Any, slots: Any, score: Callable[[Array, Candidate], Array]) -> tuple[Array, Memory]:
        """`score` also takes the place of the feature's first candidate among a pair's gains."""
        (table, histograms, level_counts, level), entry, member = given, thread.block(0), thread.block(2)
        feature, window, size, first, _, count = (table[entry, k] for k in range(6))
        levels, draw = level_counts[entry], None if level.draws is None else level.draws[member, feature]
        settings, limits, rows = jax.tree.map(lambda each: each[member], level[:3])
        column = _Stacked.of(histograms, member, slots, window, jnp.minimum(levels + 1, size), threads)
        bits, on_level = thread.shared(int(ranges[:, 1].max())), _on_level(rules, limbs)
        arguments = on_level, settings, column, limits, rows, draw, bits, lambda each: score(first, each)
        return SubsetSearch.best(levels, count, *arguments), bits

    def score_subsets(given: Any, children: Any, gains: Memory) -> None:
        pair = thread.block(2), thread.block(1)

        def score(first: Array, candidate: Candidate) -> Array:
            def add_child(side: Array, total: Array) -> Array:
                left, whole = (
                    jax.tree.map(lambda a, b: jnp.where(side == 0, a, b), each[limbs:-limbs], each[-limbs:])
                    for each in (candidate.left, candidate.total)
                )
                limits = [children.constraints[*pair, side, k] for k in range(children.constraints.shape[3])]
                return total + or_zero(node_gain(rules, limits, candidate._replace(left=left, total=whole)))

            gain = thread.loop(0, 2, add_child, jnp.float32(0))
            gains.store((*pair, first + candidate.place), gain, mask=candidate.tried)
            return gain

        @thread.when(children.pairs[*pair, 0] >= 0)
        def score_pair() -> None:
            search(given, [children.nodes[*pair, side, Nodes._fields.index("slot")] for side in (0, 1)], score)

    def best_subsets(given: Any, pairs: Memory, gains: Memory, best: Memory, words: Memory) -> None:
        entry, member = thread.block(0), thread.block(2)
        stop = pairs_in_use(pairs, member)

        def score(first: Array, candidate: Candidate) -> Array:
            def add(lowest: Array, total: Array) -> Array:
                # All the loads come before the first addition, so that they overlap.
                own = [lowest + k for k in range(min(width, _UNROLL))]
                slots = [pairs.load((member, pair, 0), pair < stop, -1) for pair in own]
                loaded = [gains.load((member, pair, first + candidate.place), pair < stop) for pair in own]
                return sum((jnp.where(a >= 0, b, np.float32(0)) for a, b in zip(slots, loaded, strict=True)), total)

            return thread.loop(0, jnp.where(candidate.tried, stop, 0), add, jnp.float32(0), _UNROLL)

        (gain, bits), first_word, count = search(given, [], score), given[0][entry, 4], given[0][entry, 5]
        thread.loop(thread.number(), count, lambda k, _: words.store((member, first_word + k), bits[k]), None, threads)
        best.store((member, entry), lax.bitcast_convert_type(gain, jnp.float32), mask=thread.number() == 0)

    given = jnp.asarray(table, jnp.int32), histograms, level_counts, level
    by_pair = jax.ShapeDtypeStruct((members, width, int(sizes.sum())), jnp.float32)
    (by_pair,) = launch(score_subsets, (len(own), width, members), threads, reads=(given, children), makes=[by_pair])
    results = jax.ShapeDtypeStruct((members, len(own)), jnp.float32), jax.ShapeDtypeStruct((members, words), jnp.int32)
    return launch(best_subsets, (len(own), 1, members), threads, reads=(given, children.pairs, by_pair), makes=results)
