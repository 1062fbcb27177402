"""The split search as one kernel.

A block takes four windows of one pair, which share each 32-byte sector. A thread has a segment: four consecutive bins
of one window. A warp has eight segments of all four windows, and the block's eight warps cover the bins.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.packing import WINDOW, round_up
from pallas_kernels.split_search import Score, Sums, xla

_THREADS = 256
_TILE = 4
_SEGMENT = WINDOW * _TILE // _THREADS
_STRIDES = (4, 8, 16)
"""The distances between a warp's lanes that have the same window."""


def _across_warps(values: list[Array], table: Array, lane: Array) -> list[Array]:
    """Gives every warp the values of each warp's last segment, as if those were its own eight segments."""
    for k, value in enumerate(values):
        ptx.shared_store(table + 4 * (32 * k + (lane >> 5) * _TILE + (lane & 3)), value, lane & 31 >= 32 - _TILE)
    ptx.barrier()
    return [ptx.shared_load(table + 4 * (32 * k + (lane & 31))) for k in range(len(values))]


def _scan(values: Any, table: Array, lane: Array) -> tuple[Any, Any]:
    """For each array of a pytree, the sum over the window's earlier segments, and the sum over all."""

    def in_warp(value: Array) -> Array:
        for stride in _STRIDES:
            value += jnp.where(lane & 31 >= stride, ptx.shuffle(value, lane - stride), 0)
        return value

    own, structure = jax.tree.flatten(values)
    running = [in_warp(value) for value in own]
    warps = [in_warp(value) for value in _across_warps(running, table, lane)]
    earlier = [jnp.where(lane < 32, 0, ptx.shuffle(value, ((lane >> 5) - 1) * _TILE + (lane & 3))) for value in warps]
    before = [a + b - c for a, b, c in zip(earlier, running, own, strict=True)]
    totals = [ptx.shuffle(value, 32 - _TILE + (lane & 3)) for value in warps]
    return jax.tree.unflatten(structure, before), jax.tree.unflatten(structure, totals)


def _better(one: list[Array], other: list[Array]) -> list[Array]:
    """Of two (bits of a gain, cut), the one with the higher gain, or else the lower cut."""
    wins = (one[0] > other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))
    return [jnp.where(wins, a, b) for a, b in zip(one, other, strict=True)]


def _best_in_warp(best: list[Array], lane: Array) -> list[Array]:
    for stride in _STRIDES:
        best = _better(best, [ptx.shuffle(value, lane ^ stride) for value in best])
    return best


def _any_nonzero(sums: Any) -> Array:
    return jax.tree.reduce(jnp.bitwise_or, sums) != 0


def _best_in_segment(child: list[Any], first_bin: Array, sides: Array, score: Any) -> list[Array]:
    """As `best_cuts`, from a child's segment, its missing values, and the two results of `_scan`."""
    cells, missing, before, total = child

    def try_side(side: Array, best: list[Array]) -> list[Array]:
        present = jax.tree.map(jnp.subtract, before, missing)
        for k, cell in enumerate(cells):
            present = jax.tree.map(jnp.add, present, cell)
            left = jax.tree.map(lambda x, m: x + m * side, present, missing)
            gain, heavier = score(left, jax.tree.map(jnp.subtract, total, left), total)
            gain = lax.bitcast_convert_type(jnp.where(_any_nonzero(present), gain, np.float32(-1)), jnp.int32)
            best = _better(
                [gain, 2 * (first_bin + k) + jnp.where(_any_nonzero(missing), side, heavier.astype(jnp.int32))], best
            )
        return best

    start = [jnp.full(_THREADS, np.float32(-1).view(np.int32)), jnp.zeros_like(first_bin)]
    return lax.fori_loop(np.int32(0), sides, try_side, start)


def search(
    store: Array, pairs: Array, rules: Array, columns: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if outputs > 1:
        return xla.search(store, pairs, rules, columns, score, outputs)
    (members, width, _), (_, slots, limbs, _, windows, _) = pairs.shape, store.shape
    # Windows of wide columns follow the narrow ones. They need the subtraction too.
    used = round_up(len(columns), _TILE) if windows == round_up(len(columns), 16) else windows

    def search_splits(_: Any, pairs: Any, rules: Any, columns: Any, store: Any, gains: Any, cuts: Any) -> None:
        pair, member = ptx.program_id(1), ptx.program_id(2)
        small, parent, small_side = (pairs[member, pair, k] for k in range(3))

        @ptx.when(small >= 0)
        def search_pair() -> None:
            lane = ptx.lanes(_THREADS)
            window, first_bin = ptx.program_id(0) * _TILE + (lane & 3), (lane >> 2) * _SEGMENT
            table = ptx.shared_array(32 * (4 * limbs + 4), lane)

            def places(slot: Array, bin_: Any) -> list[Array]:
                return [
                    (((member * slots + slot) * limbs + limb) * WINDOW + bin_) * windows + window
                    for limb in range(limbs)
                ]

            def read(slot: Array) -> list[Sums]:
                """The thread's bins, and then bin 0."""
                bins = [*(first_bin + k for k in range(_SEGMENT)), 0]
                return [[ptx.load_pair(store, place) for place in places(slot, bin_)] for bin_ in bins]

            smaller = read(small)
            both = smaller, jax.tree.map(jnp.subtract, read(parent), smaller)
            sums = [jax.tree.map(lambda *cells: sum(cells[1:], cells[0]), *child[:-1]) for child in both]
            before, total = _scan(sums, table, lane)
            # Every thread has read the parent by the barrier in the scan.
            for k in range(_SEGMENT):
                for place, cell in zip(places(parent, first_bin + k), both[1][k], strict=True):
                    ptx.store_pair(store, place, *cell)
            sides = 1 + _any_nonzero([child[-1] for child in both]).astype(jnp.int32).max()
            children = [[both[k][:-1], both[k][-1], before[k], total[k]] for k in (0, 1)]

            def search_child(side: Array, _: None) -> None:
                child = jax.tree.map(lambda a, b: jnp.where(side == small_side, a, b), *children)
                rule, column = [rules[member, pair, side, k] for k in range(rules.shape[3])], columns[window]
                best = _best_in_warp(
                    _best_in_segment(child, first_bin, sides, lambda a, b, c: score(a, b, c, rule, column)), lane
                )
                gain, cut = _best_in_warp(_across_warps(best, table + 128 * (4 * limbs + 2 * side), lane), lane)
                ptx.store(
                    gains, (member, pair, side, window), lax.bitcast_convert_type(gain, jnp.float32), lane < _TILE
                )
                ptx.store(cuts, (member, pair, side, window), cut, lane < _TILE)

            lax.fori_loop(np.int32(0), np.int32(2), search_child, None)

    results = (store, *(jax.ShapeDtypeStruct((members, width, 2, used), kind) for kind in (jnp.float32, jnp.int32)))
    call = ptx.launch(search_splits, results, (used // _TILE, width, members), _THREADS, {0: 0})
    store, gain, cut = call(store, pairs, rules, jnp.pad(columns, (0, used - len(columns))))
    return store, gain[..., : len(columns)], cut[..., : len(columns)]
