"""Routing by partitioning each node's range, so that the work follows the rows being split."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.forest.xla import take
from pallas_kernels.packing import read_field, word_of
from pallas_kernels.routing import RowPartition, Splits, Wave, goes_right, list_active
from pallas_kernels.runtime.chunks import chunk_size, fold_nodes, fold_range
from pallas_kernels.runtime.dispatch import over_members


def start(active: Array, nodes: int) -> RowPartition:
    """See the package. The private array is scratch space for a partition."""
    return RowPartition(list_active(active), jnp.zeros(active.shape, jnp.int32))


def _sides(words: Array, row: Array, field: Array, rule: Array, categories: Array | None, split: Array) -> Array:
    def category_word(index: Array, _: Array) -> Array:
        assert categories is not None
        return take(categories, split, jnp.minimum(index, categories.shape[1] - 1))

    bins = read_field(take(words, row, word_of(field)), field)
    return goes_right(bins, rule, None if categories is None else category_word)


def route(
    rows: RowPartition, words: Array, wave: Wave, columns: Array | None = None, *, on_cpu: bool = True
) -> tuple[RowPartition, Array]:
    """See the package."""
    length = len(words)
    chunk = chunk_size(length, on_cpu)

    def member(rows: RowPartition, wave: Wave) -> tuple[RowPartition, Array]:
        def partition(place: Array, carry: tuple[RowPartition, Array]) -> tuple[RowPartition, Array]:
            (order, scratch), counts = carry
            field, rule, begin, size = wave.splits[place]

            def spread(first: Array, inside: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                scratch, seen = carry
                row = lax.dynamic_slice_in_dim(order, first, chunk)
                inside &= row >= 0
                right = _sides(words, jnp.maximum(row, 0), field, rule, wave.categories, place) == 1
                sides = jnp.stack([inside & ~right, inside & right])
                running = seen[:, None] + jnp.cumsum(sides, 1, dtype=jnp.int32)
                target = jnp.where(right, begin + size - running[1], begin + running[0] - 1)
                return scratch.at[jnp.where(inside, target, length)].set(row, mode="drop"), running[:, -1]

            scratch, seen = fold_range(spread, (scratch, jnp.zeros(2, jnp.int32)), length, begin, size, chunk)

            def copy_back(first: Array, inside: Array, order: Array) -> Array:
                new, old = (lax.dynamic_slice_in_dim(array, first, chunk) for array in (scratch, order))
                return lax.dynamic_update_slice_in_dim(order, jnp.where(inside, new, old), first, 0)

            # Tying the copy to the partition's result tells XLA that `order` has been read, so it is updated in place.
            order = fold_range(copy_back, order, length, begin, jnp.where(seen.max() > 0, size, 0), chunk)
            return RowPartition(order, scratch), counts.at[place].set(seen)

        return fold_nodes(partition, (rows, jnp.zeros((len(wave.splits), 2), jnp.int32)), len(wave.splits))

    return over_members(member, in_turn=True)(rows, wave)


def locate(rows: RowPartition, words: Array, splits: Splits) -> Array:
    """See the package. Inactive rows are in no range, so every row walks down from the root."""
    row = jnp.arange(len(words), dtype=jnp.int32)

    def member(splits: Splits) -> Array:
        def descend(node: Array) -> Array:
            child = take(splits.child, node)
            side = _sides(words, row, take(splits.field, node), take(splits.rule, node), splits.categories, node)
            return jnp.where(child > 0, child + side, node)

        return lax.while_loop(lambda node: take(splits.child, node).max() > 0, descend, jnp.zeros_like(row))

    return over_members(member, in_turn=True)(splits)
