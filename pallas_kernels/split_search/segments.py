"""How a block of CUDA threads holds histograms to search them.

A block takes four windows, which share each 32-byte sector. A thread has a segment: four consecutive bins of one
window. A warp has eight segments of all four windows, and the block's eight warps cover the bins.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.packing import WINDOW, round_up
from pallas_kernels.runtime.simt import teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN_BITS, make_cut

THREADS = 256
TILE = 4
SEGMENT = WINDOW * TILE // THREADS
_STRIDES = (4, 8, 16)
"""The distances between a warp's lanes that have the same window."""


def _across_warps(values: list[Array], table: Memory) -> list[Array]:
    """Gives every warp the values of each warp's last segment, as if those were its own eight segments."""
    lane = thread.number()
    for k, value in enumerate(values):
        table.store((k, (lane >> 5) * TILE + (lane & 3)), value, mask=lane & 31 >= WARP - TILE)
    thread.barrier()
    return [table[k, lane & 31] for k in range(len(values))]


def scan(values: Any) -> tuple[Any, Any]:
    """For each scalar of a pytree, the sum over the window's earlier segments, and the sum over all."""
    lane, in_warp = thread.number(), jax.jit(functools.partial(teamwork.warp_running_sum, stride=TILE))
    own, structure = jax.tree.flatten(values)
    running = [in_warp(value) for value in own]
    warps = [in_warp(value) for value in _across_warps(running, thread.shared(len(own), WARP))]
    earlier = [jnp.where(lane < WARP, 0, thread.shuffle(x, ((lane >> 5) - 1) * TILE + (lane & 3))) for x in warps]
    before = [a + b - c for a, b, c in zip(earlier, running, own, strict=True)]
    totals = [thread.shuffle(value, WARP - TILE + (lane & 3)) for value in warps]
    return jax.tree.unflatten(structure, before), jax.tree.unflatten(structure, totals)


def no_candidate() -> list[Array]:
    """A candidate is the bits of its gain, which order as the gain does, and a number. The lowest number wins a tie."""
    return [jnp.asarray(NO_GAIN_BITS), jnp.int32(0)]


def better(one: list[Array], other: list[Array]) -> list[Array]:
    """Of two (bits of a gain, cut, ...), the one with the higher gain, or else the lower cut."""
    wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
    return [jnp.where(wins, a, b) for a, b in zip(one, other, strict=True)]


def _best_in_warp(best: list[Array]) -> list[Array]:
    """A butterfly of shuffles, after which every lane of a window holds the best."""
    for stride in _STRIDES:
        best = better(best, [thread.shuffle(value, thread.number() ^ stride) for value in best])
    return best


def any_nonzero(sums: Any) -> Array:
    return jax.tree.reduce(jnp.bitwise_or, sums) != 0


def with_cut_after(
    bin_: Array, present: Any, missing: Any, total: Any, tried: Array, score: Any, best: list[Array]
) -> list[Array]:
    """`best`, or if it is `tried` and better, the cut after this bin with the missing values on either side."""
    has_missing = any_nonzero(missing)

    def try_side(side: Array, best: list[Array]) -> list[Array]:
        left = jax.tree.map(lambda x, m: x + m * side, present, missing)
        gain, heavier = score(left, jax.tree.map(jnp.subtract, total, left), total)
        cut = make_cut(bin_, jnp.where(has_missing, side, heavier.astype(jnp.int32)))
        return better([lax.bitcast_convert_type(gain, jnp.int32), cut], best)

    return thread.loop(0, jnp.where(tried & any_nonzero(present), 1 + has_missing.astype(jnp.int32), 0), try_side, best)


def best_in_block(best: list[Array], table: Memory) -> list[Array]:
    """The best of each window. `table` is shared memory [len(best), WARP], which an earlier call may have used."""
    best = _best_in_warp(best)
    thread.barrier()
    return _best_in_warp(_across_warps(best, table))


def blocks(columns: int, windows: int) -> int:
    """The blocks for one pair. Windows of wide columns follow the narrow ones, and need the subtraction too."""
    return (round_up(columns, TILE) if windows == round_up(columns, 16) else windows) // TILE


def place() -> tuple[Array, Array]:
    """This thread's window, and the first bin of its segment."""
    lane = thread.number()
    return thread.block(0) * TILE + (lane & 3), (lane >> 2) * SEGMENT


class Segment(NamedTuple):
    """A thread's view of one histogram, as `Sums`: from bin 1 to each of the thread's bins, of bin 0, and of all.

    Without the bins themselves, the search fits in 80 registers, so that a processor runs three blocks at once.
    """

    present: list[Any]
    missing: Any
    total: Any

    @classmethod
    def of(cls, cells: list[Any], missing: Any, before: Any, total: Any) -> "Segment":
        """`before` is the sum of all the bins before the thread's."""
        sums = [jax.tree.map(jnp.subtract, before, missing)]
        for cell in cells:
            sums.append(jax.tree.map(jnp.add, sums[-1], cell))
        return cls(sums[1:], missing, total)

    def sides(self, present: Any, missing_left: Any) -> tuple[Any, Any, Any]:
        """The left, the right and the total of a cut."""
        left = jax.tree.map(lambda x, m: x + m * missing_left, present, self.missing)
        return left, jax.tree.map(jnp.subtract, self.total, left), self.total


def read(histograms: Memory, member: Array, slot: Array | int, bins: Array | None = None) -> list[Any]:
    """The thread's bins, and then bin 0. If its window has only so many `bins`, later segments are not loaded."""
    (window, first_bin), limbs = place(), range(histograms.shape[2])
    # One mask for the whole segment spares registers.
    wanted = bins is None or first_bin < bins
    return [
        [tuple(histograms.load_many((member, slot, limb, bin_, window, 0), 2, wanted)) for limb in limbs]
        for bin_ in (*(first_bin + k for k in range(SEGMENT)), 0)
    ]


def segments(*nodes: list[Any]) -> list[Segment]:
    """From results of `read`. It has a barrier."""
    before, total = scan([jax.tree.map(lambda *cells: sum(cells[1:], cells[0]), *node[:-1]) for node in nodes])
    return [Segment.of(node[:-1], node[-1], before[k], total[k]) for k, node in enumerate(nodes)]


def subtract(
    histograms: Memory, member: Array, small: Array, parent: Array, bins: Array | None = None
) -> list[Segment]:
    """The smaller and the larger child. The larger's histogram replaces the parent's."""
    smaller, (window, first_bin) = read(histograms, member, small, bins), place()
    larger = jax.tree.map(jnp.subtract, read(histograms, member, parent, bins), smaller)
    both = segments(smaller, larger)
    # Every thread has read the parent by the barrier above.
    for k, cells in enumerate(larger[:-1]):
        for limb, cell in enumerate(cells):
            index = member, parent, limb, first_bin + k, window, 0
            histograms.store(index, *cell, mask=bins is None or first_bin < bins)
    return both
