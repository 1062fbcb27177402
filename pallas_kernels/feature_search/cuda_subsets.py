"""The best split of one categorical feature, as a block of CUDA threads finds it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.feature_search import UNSORTED, CategoryParams, SearchRules, longest_prefix, sort_key
from pallas_kernels.feature_search.column import Column, add, best_in_block
from pallas_kernels.runtime.simt import teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN, Sums
from pallas_kernels.split_search.segments import better, no_candidate

_BATCH = 1792
"""The bins that are sorted at once, a multiple of each block's size. With the ends kept from earlier batches, they are
just under a power of two, and take at most 30 KiB."""


class Candidate(NamedTuple):
    """A split to score. Its `place` is its own among the feature's, and below the feature's size if it is `tried`."""

    left: Sums
    total: Sums
    extra_lambda: Array | None
    place: Array
    tried: Array


def node_gain(rules: SearchRules, limits: Sequence[Array], candidate: Candidate) -> Array:
    left, total, extra_lambda, *_ = candidate
    return rules.score(left, jax.tree.map(jnp.subtract, total, left), total, limits, jnp.float32(0), extra_lambda)[0]


class SubsetSearch(NamedTuple):
    """One feature in one node. Each search returns the bits of its gain, and adds the left bins to `bits`.

    Attributes:
        rows: The node's rows.
        draw: As in `Chance`; or None.
        bits: A shared bit set.
        score: A candidate's gain.
    """

    total: Sums
    rules: SearchRules
    settings: CategoryParams
    column: Column
    limits: Sequence[Array]
    rows: Array
    draw: Array | None
    bits: Memory
    score: Callable[[Candidate], Array]

    @classmethod
    def best(cls, levels: Array, words: Array, *fields: Any) -> Array:
        """The search that suits this many levels, after which `words` of `bits` hold its left bins.

        `fields` are those after `total`.
        """
        search = cls([], *fields)
        column, bits = search.column, search.bits
        thread.loop(thread.number(), words, lambda k, _: bits.store(k, 0), None, column.threads)
        # The barrier of these sums comes before any bit is set.
        search = search._replace(total=column.sums(lambda _, cell: cell, column.zeros())[1])
        gain = lax.cond(levels > search.settings.max_one_hot, search._sorted, search._one_hot)
        thread.barrier()
        return gain

    def _one_hot(self) -> Array:
        """Each thread tries its own bins."""
        column, turn = self.column, None
        if self.draw is not None:
            before, filled = column.sums(lambda _, cell: self.rules.is_filled(cell).astype(jnp.int32), jnp.int32(0))
            turn = self.rules.one_of(self.draw, filled) - before

        def try_level(bin_: Array, cell: Sums, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            (seen, best), filled = carry, self.rules.is_filled(cell)
            gain = self._gain(cell, None, bin_, filled if turn is None else filled & (seen == turn))
            return seen + filled.astype(jnp.int32), better([gain, bin_], best)

        gain, bin_ = best_in_block(column.fold(try_level, (jnp.int32(0), no_candidate()))[1], column.threads)
        self._send_left(bin_, thread.number() == 0)
        return gain

    def _sorted(self) -> Array:
        """The first warp tries the prefixes of the order, and the second those of its reverse."""
        (order, count), own, longest = self._sort_ends(), thread.number(), self.rules.longest

        def bin_at(reverse: Array, step: Array, mask: Any = True) -> Array:
            return order.load((jnp.where(reverse, count - 1 - step, step), 1), mask)

        reach, reverse = jnp.where(own < 2 * WARP, longest_prefix(self.rules, count), 0), own >= WARP
        gain, step = self._best_prefix(lambda *at: bin_at(reverse, *at), reach)
        gain, number = best_in_block([gain, jnp.where(reverse, longest + step, step)], self.column.threads)
        reverse = number >= longest
        length = jnp.where(gain > 0, jnp.where(reverse, number - longest, number) + 1, 0)
        thread.loop(own, length, lambda step, _: self._send_left(bin_at(reverse, step)), None, self.column.threads)
        return gain

    def _gain(self, left: Sums, extra_lambda: Array | None, place: Array, tried: Array) -> Array:
        gain = self.score(Candidate(left, self.total, extra_lambda, place, tried))
        return lax.bitcast_convert_type(jnp.where(tried, gain, NO_GAIN), jnp.int32)

    def _send_left(self, bin_: Array, mask: Any = True) -> None:
        """No bin is sent twice, so adding its bit sets it."""
        self.bits.add(bin_ >> 5, 1 << (bin_ & 31), mask)

    def _sort_ends(self) -> tuple[Memory, Array]:
        """Sorted pairs of a key and a bin, and their number. The first and the last `longest` are those of all levels.

        No prefix goes further than that. So the levels of each batch overwrite the middle of the earlier ones' order,
        and a feature of any size fits in shared memory. The threads' turns vary, but the sorted order does not.
        """
        column, ends = self.column, self.rules.longest
        order, tally = thread.shared(min(32 * self.bits.shape[0], _BATCH + 2 * ends), 2), thread.shared(1)
        tally.store(0, 0, mask=thread.number() == 0)
        thread.barrier()
        share = _BATCH // column.threads

        def add_batch(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            count, seen = carry
            middle, first = jnp.maximum(count - 2 * ends, 0), column.first + done

            def add_level(bin_: Array, cell: Sums, _: None) -> None:
                key = sort_key(self.rules, self.settings, cell, self.total, self.rows)
                turn = tally.reserve(0, 1, key != UNSORTED) - seen
                place = turn + jnp.where(turn < middle, ends, count - middle)
                order.store((place, 0), key, bin_, mask=key != UNSORTED)

            column._replace(first=first, stop=jnp.minimum(first + share, column.stop)).fold(add_level, None)
            thread.barrier()
            # The sort's last barrier comes between this read and the next batch's turns.
            used = tally[0]
            longer = count + jnp.maximum(used - seen - middle, 0)
            teamwork.sort_pairs(order, longer, column.threads)
            return longer, used

        return order, thread.loop(0, column.run, add_batch, (jnp.int32(0), jnp.int32(0)), share)[0]

    def _best_prefix(self, bin_at: Callable[[Array, Array], Array], reach: Array) -> list[Array]:
        """This lane's best prefix, as a candidate numbered by its last step. A warp tries 32 at a time."""
        rules, least = self.rules, self.settings.min_group_rows

        def try_prefixes(first: Array, carry: tuple[Sums, Array, list[Array]]) -> tuple[Sums, Array, list[Array]]:
            (before, last_rows, best), step = carry, first + (thread.number() & (WARP - 1))
            inside = step < reach
            left = add(before, teamwork.warp_running_sums(self.column.read(bin_at(step, inside), inside)))
            rows = rules.rows(left, self.total, self.rows)
            if self.draw is None:
                ready = inside & rules.suffices(left, self.total, self.limits)
                tried, last_rows = _spaced(rows, ready, least, last_rows)
            else:
                tried = (step == rules.one_of(self.draw, reach)) & (rows >= least)
            tried &= self.rows - rows >= least
            gain = self._gain(left, self.settings.extra_lambda, 2 * step + (thread.number() >> 5), tried)
            return jax.tree.map(lambda x: thread.shuffle(x, WARP - 1), left), last_rows, better([gain, step], best)

        return thread.loop(0, reach, try_prefixes, (self.column.zeros(), jnp.int32(0), no_candidate()), WARP)[2]


def _spaced(rows: Array, ready: Array, least: Array, last_rows: Array) -> tuple[Array, Array]:
    """Whether this lane's cut is tried, and the rows of the warp's last that is.

    A `ready` cut is tried if it has at least `least` more rows than the last that was. The warp jumps between those.
    """
    lane = thread.number() & (WARP - 1)

    def following(at: Any, last_rows: Array) -> Array:
        return thread.across_warp("min", jnp.where(ready & (lane > at) & (rows - last_rows >= least), lane, WARP))

    def jump(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        at, tried, _ = now
        last_rows = thread.shuffle(rows, at)
        return following(at, last_rows), tried | (lane == at), last_rows

    return lax.while_loop(lambda now: now[0] < WARP, jump, (following(-1, last_rows), jnp.bool_(False), last_rows))[1:]
