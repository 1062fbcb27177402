"""The split search as one kernel.

A block takes four windows of one pair, which share each 32-byte sector. A thread has a segment: four consecutive bins
of one window. A warp has eight segments of all four windows, and the block's eight warps cover the bins.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.packing import WINDOW, round_up
from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import WARP, Memory
from pallas_kernels.split_search import NO_GAIN, NO_GAIN_BITS, Score, make_cut, xla

_THREADS = 256
_TILE = 4
_SEGMENT = WINDOW * _TILE // _THREADS
_STRIDES = (4, 8, 16)
"""The distances between a warp's lanes that have the same window."""


def _across_warps(values: list[Array], table: Memory) -> list[Array]:
    """Gives every warp the values of each warp's last segment, as if those were its own eight segments."""
    lane = thread.number()
    for k, value in enumerate(values):
        table.store((k, (lane >> 5) * _TILE + (lane & 3)), value, mask=lane & 31 >= WARP - _TILE)
    thread.barrier()
    return [table[k, lane & 31] for k in range(len(values))]


def _scan(values: Any) -> tuple[Any, Any]:
    """For each scalar of a pytree, the sum over the window's earlier segments, and the sum over all."""
    lane, in_warp = thread.number(), jax.jit(functools.partial(teamwork.warp_running_sum, stride=_TILE))
    own, structure = jax.tree.flatten(values)
    running = [in_warp(value) for value in own]
    warps = [in_warp(value) for value in _across_warps(running, thread.shared(len(own), WARP))]
    earlier = [jnp.where(lane < WARP, 0, thread.shuffle(x, ((lane >> 5) - 1) * _TILE + (lane & 3))) for x in warps]
    before = [a + b - c for a, b, c in zip(earlier, running, own, strict=True)]
    totals = [thread.shuffle(value, WARP - _TILE + (lane & 3)) for value in warps]
    return jax.tree.unflatten(structure, before), jax.tree.unflatten(structure, totals)


def _better(one: list[Array], other: list[Array]) -> list[Array]:
    """Of two (bits of a gain, cut), the one with the higher gain, or else the lower cut."""
    wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
    return [jnp.where(wins, a, b) for a, b in zip(one, other, strict=True)]


def _best_in_warp(best: list[Array]) -> list[Array]:
    """A butterfly of shuffles, after which every lane of a window holds the best."""
    for stride in _STRIDES:
        best = _better(best, [thread.shuffle(value, thread.number() ^ stride) for value in best])
    return best


def _any_nonzero(sums: Any) -> Array:
    return jax.tree.reduce(jnp.bitwise_or, sums) != 0


def _best_in_segment(child: list[Any], first_bin: Array, score: Any) -> list[Array]:
    """As `best_cuts`, from a child's segment, its missing values, and the two results of `_scan`."""
    cells, missing, before, total = child

    def try_side(side: Array, best: list[Array]) -> list[Array]:
        present = jax.tree.map(jnp.subtract, before, missing)
        for k, cell in enumerate(cells):
            present = jax.tree.map(jnp.add, present, cell)
            left = jax.tree.map(lambda x, m: x + m * side, present, missing)
            gain, heavier = score(left, jax.tree.map(jnp.subtract, total, left), total)
            gain = lax.bitcast_convert_type(jnp.where(_any_nonzero(present), gain, NO_GAIN), jnp.int32)
            cut = make_cut(first_bin + k, jnp.where(_any_nonzero(missing), side, heavier.astype(jnp.int32)))
            best = _better([gain, cut], best)
        return best

    start = [jnp.asarray(NO_GAIN_BITS), jnp.int32(0)]
    return thread.loop(0, 1 + _any_nonzero(missing).astype(jnp.int32), try_side, start)


def search(
    launch: Launcher,
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int = 1,
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if outputs > 1:
        return xla.search(histograms, pairs, constraints, columns, score, outputs)
    (members, width, _), (_, _, limbs, _, windows, _) = pairs.shape, histograms.shape
    # Windows of wide columns follow the narrow ones. They need the subtraction too.
    used = round_up(len(columns), _TILE) if windows == round_up(len(columns), 16) else windows

    def search_splits(
        pairs: Memory, constraints: Memory, columns: Memory, histograms: Memory, gains: Memory, cuts: Memory
    ) -> None:
        pair, member = thread.block(1), thread.block(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))

        @thread.when(small >= 0)
        def search_pair() -> None:
            lane = thread.number()
            window, first_bin = thread.block(0) * _TILE + (lane & 3), (lane >> 2) * _SEGMENT
            bins = [first_bin + k for k in range(_SEGMENT)]

            def read(slot: Array) -> list[Any]:
                """The thread's bins, and then bin 0."""
                return [
                    [tuple(histograms.load_many((member, slot, limb, bin_, window, 0), 2)) for limb in range(limbs)]
                    for bin_ in (*bins, 0)
                ]

            smaller = read(small)
            both = smaller, jax.tree.map(jnp.subtract, read(parent), smaller)
            before, total = _scan(
                [jax.tree.map(lambda *cells: sum(cells[1:], cells[0]), *child[:-1]) for child in both]
            )
            # Every thread has read the parent by the barrier in the scan.
            for bin_, cells in zip(bins, both[1], strict=False):
                for limb, cell in enumerate(cells):
                    histograms.store((member, parent, limb, bin_, window, 0), *cell)
            children = [[both[k][:-1], both[k][-1], before[k], total[k]] for k in (0, 1)]
            table, wanted = thread.shared(2, WARP), window < columns.shape[0]

            def search_child(side: Array, _: None) -> None:
                child = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), *children)
                limits = [constraints[member, pair, side, k] for k in range(constraints.shape[3])]
                column, traced = columns.load(window, wanted), jax.jit(score)
                best = _best_in_warp(_best_in_segment(child, first_bin, lambda *sums: traced(*sums, limits, column)))
                # The first child's readers must be done with the table.
                thread.barrier()
                gain, cut = _best_in_warp(_across_warps(best, table))
                index, writes = (member, pair, side, window), wanted & (lane < _TILE)
                gains.store(index, lax.bitcast_convert_type(gain, jnp.float32), mask=writes)
                cuts.store(index, cut, mask=writes)

            # A loop, so that the gain formula is in the kernel once and not for each child.
            thread.loop(0, 2, search_child, None)

    # An array in a kernel cannot be empty.
    numbers = columns if len(columns) else jnp.zeros(1, jnp.float32)
    results = [jax.ShapeDtypeStruct((members, width, 2, len(numbers)), kind) for kind in (jnp.float32, jnp.int32)]
    grid = (used // _TILE, width, members)
    histograms, gain, cut = launch(
        search_splits, grid, _THREADS, reads=(pairs, constraints, numbers), updates=[histograms], makes=results
    )
    return histograms, gain[..., : len(columns)], cut[..., : len(columns)]
