"""The split search as a native loop, one column at a time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime import cpu_loops
from pallas_kernels.runtime.cpu_loops import block, read, repeat, write
from pallas_kernels.split_search import NO_GAIN, Score, Sums, make_cut


def _ordered(bits: Array) -> Array:
    """The bits of floats as integers in the same order, and back."""
    return bits ^ ((bits >> 31) & np.int32(2**31 - 1))


def _rank(gain: Array, cut: Array) -> Array:
    """An int64 that is higher for a higher gain, and then for a lower cut."""
    high = _ordered(lax.bitcast_convert_type(gain, jnp.int32)).astype(jnp.int64)
    return high << 32 | (~cut).astype(jnp.uint32).astype(jnp.int64)


def _running_sums(histograms: Array, member: Array, slot: Array, columns: int) -> Array:
    """int32[limbs * outputs, bins, columns, 2]: each bin's sum with those before it."""
    count = histograms.shape[2]

    def add_bin(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total = carry[1] + block(histograms, (count, 1, columns, 2), member, slot, 0, number)
        return write(carry[0], total, 0, number), total

    start = jnp.zeros((count, WINDOW, columns, 2), jnp.int32), jnp.zeros((count, 1, columns, 2), jnp.int32)
    return repeat(WINDOW, add_bin, start)[0]


def _best_cut(
    running: Array, column: Array, limits: list[Array], number: Array, score: Score, outputs: int
) -> tuple[Array, Array]:
    """What `best_cuts` gives for one column."""
    lead = () if outputs == 1 else (outputs,)

    def sums(first: int, bins: int) -> Sums:
        def part(limb: int, k: int) -> Array:
            return block(running, (outputs, bins, 1, 1), limb, first, column, k).reshape(*lead, bins)

        return [(part(limb, 0), part(limb, 1)) for limb in range(0, len(running), outputs)]

    def any_nonzero(sums: Sums) -> Array:
        flags = jax.tree.reduce(jnp.bitwise_or, sums) != 0
        return flags.any(0) if lead else flags

    missing, total = sums(0, 1), sums(WINDOW - 1, 1)
    present, has_missing = jax.tree.map(jnp.subtract, sums(0, WINDOW), missing), any_nonzero(missing)

    def try_side(side: Array, best: Array) -> Array:
        left = jax.tree.map(lambda x, m: x + m * side, present, missing)
        gain, heavier = score(left, jax.tree.map(jnp.subtract, total, left), total, limits, number)
        cut = make_cut(jnp.arange(WINDOW, dtype=jnp.int32), jnp.where(has_missing, side, heavier.astype(jnp.int32)))
        return jnp.maximum(best, _rank(jnp.where(any_nonzero(present), gain, NO_GAIN), cut))

    none = jnp.full(WINDOW, _rank(jnp.asarray(NO_GAIN), jnp.int32(0)))
    top = repeat(1 + has_missing[0].astype(jnp.int32), try_side, none).max()
    return lax.bitcast_convert_type(_ordered((top >> 32).astype(jnp.int32)), jnp.float32), ~top.astype(jnp.int32)


def search(
    histograms: Array, pairs: Array, constraints: Array, columns: Array, score: Score, outputs: int
) -> tuple[Array, Array, Array]:
    """See the package."""
    members, width, _ = pairs.shape

    def search_pair(job: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        member, pair = cpu_loops.unravel(job, members, width)
        small, parent, small_side = (read(pairs, member, pair, k) for k in range(3))
        wanted = (small >= 0).astype(jnp.int32)
        # The loop keeps this read out of the update, which XLA would otherwise make on a copy of them all.
        smaller = repeat(
            wanted, lambda k, _: read(carry[0], member, small + k), jnp.zeros(histograms.shape[2:], jnp.int32)
        )
        larger = cpu_loops.add(carry[0], -smaller, member, parent)

        def search_child(side: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            running = _running_sums(larger, member, jnp.where(side == small_side, small, parent), len(columns))
            limits = [read(constraints, member, pair, side, k) for k in range(constraints.shape[3])]

            def search_column(column: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
                gain, cut = _best_cut(running, column, limits, read(columns, column), score, outputs)
                return write(found[0], gain, member, pair, side, column), write(
                    found[1], cut, member, pair, side, column
                )

            return repeat(len(columns), search_column, found)

        return larger, *repeat(2 * wanted, search_child, carry[1:])

    shape = (members, width, 2, len(columns))
    return cpu_loops.loop(
        members * width, search_pair, (histograms, jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))
    )
