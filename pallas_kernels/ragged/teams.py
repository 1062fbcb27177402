"""How threads share the features of a ragged histogram: a thread takes one of few bins, and a warp any other.

No thread here reads what another writes, so there is no barrier.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.runtime.simt import teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory

THREADS = 128
_FEW_BINS = 16
_CELLS_PER_WARP = 256


class Team(NamedTuple):
    """One thread or a whole warp, which takes a feature's bins `size` at a time. `place` is this thread's in it."""

    size: int
    place: Any

    def across(self, operation: str, value: Array) -> Array:
        """As `thread.across_warp`."""
        return value if self.size == 1 else thread.across_warp(operation, value)

    def running_sum(self, value: Array) -> Array:
        return value if self.size == 1 else teamwork.warp_running_sum(value)

    def fold(self, first: int, bins: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
        """A loop over this thread's bins. The team's threads take equal turns, so the last may lie past `bins`."""
        return thread.loop(first, bins, lambda lowest, carry: body(lowest + self.place, carry), carry, self.size)


def blocks(features: int, cells: int) -> int:
    """Enough for a thread to each feature, and for few long features to each warp."""
    return -(-max(features, cells * WARP // _CELLS_PER_WARP) // THREADS)


def for_each_feature(
    features: int, cells: int, bins_of: Callable[[Array, Array], Array], job: Callable[[Team, Array, Array], None]
) -> None:
    """Runs `job(team, feature, bins)` once for each feature, over the grid's first axis of `blocks`.

    `bins_of(feature, wanted)` gives a feature's bins, or 0 if it is not wanted.
    """
    own, lane = thread.block(0) * THREADS + thread.number(), thread.number() & (WARP - 1)
    bins = bins_of(own, own < features)
    thread.when((own < features) & (bins <= _FEW_BINS))(lambda: job(Team(1, 0), own, bins))

    # Long features tend to be neighbours, as frequent words are, so a warp looks for them at wide strides.
    candidate = (own >> 5) + lane * (blocks(features, cells) * THREADS // WARP)
    length = bins_of(candidate, candidate < features)

    def next_after(done: Array | int) -> Array:
        return thread.across_warp("min", jnp.where((length > _FEW_BINS) & (lane > done), lane, WARP))

    def take_one(source: Array) -> Array:
        job(Team(WARP, lane), thread.shuffle(candidate, source), thread.shuffle(length, source))
        return next_after(source)

    lax.while_loop(lambda source: source < WARP, take_one, next_after(-1))


def read_feature(
    team: Team, histograms: Memory, member: Array, slot: Array, table: Memory, feature: Array, bins: Array
) -> tuple[Callable[[Any], Any], Any]:
    """A function from a bin to its `Sums`, which are zeros past the last; and the node's total.

    `table` is `SparseRows.features`. All the team's threads must call this, but they need not all call the function.
    """
    first, usual = table[feature, 1], table[feature, 2]

    def load(cell: Any, mask: Any) -> Any:
        return [tuple(histograms.load_many((member, slot, k, cell, 0), 2, mask)) for k in range(histograms.shape[2])]

    def add(bin_: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, load(first + bin_, bin_ < bins))

    total = load(histograms.shape[3] - 1, True)
    stored = team.fold(0, bins, add, jax.tree.map(jnp.zeros_like, total))
    rest = jax.tree.map(lambda whole, part: whole - team.across("add", part), total, stored)

    def sums_of(bin_: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(bin_ == usual, a, b), rest, load(first + bin_, bin_ < bins))

    return sums_of, total
