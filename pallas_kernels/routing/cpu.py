"""Routing by native loops without branches. Row ranges stay in order, so that later passes read memory forwards.

The private array has scratch space for a range's left rows and for its right rows, then each node's begin and size.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.packing import read_field, word_of
from pallas_kernels.routing import RowPartition, Splits, Wave, goes_right
from pallas_kernels.runtime import cpu_loops
from pallas_kernels.runtime.cpu_loops import block, gather, read, repeat, write

_CHUNK = 128
"""Both sides' counts within a chunk must fit in a byte."""
_UNROLL = 8


def _scratch(rows: int) -> int:
    """Room for one side's rows, with a chunk to spare at each end."""
    return rows + 2 * _CHUNK


def private_size(rows: int, nodes: int) -> int:
    """The length of a member's private array."""
    return 2 * _scratch(rows) + 2 * nodes


def _lanes(count: int = _CHUNK) -> Array:
    return jnp.arange(count, dtype=jnp.int32)


def _read_bins(words: Array, columns: Array | None, row: Array, field: Array) -> Array:
    if columns is None:
        return read_field(gather(words, row, word_of(field)), field)
    low, high = (gather(columns, line, row).astype(jnp.int32) for line in (field >> 1, (field + 1) >> 1))
    return low | (high << 8) * (field & 1)


def _sides(bins: Array, rule: Array, categories: Array | None, member: Array, split: Array) -> Array:
    return goes_right(bins, rule, None if categories is None else lambda at, _: gather(categories, member, split, at))


def _separate(row: Array, step: Array, unroll: int) -> tuple[Array, Array, Array]:
    """A chunk's rows whose step is 1, those whose step is 256, and the sum of the steps. Junk follows each list."""

    def place_rows(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        left, right, seen = carry
        for k in range(unroll):
            place = (number * unroll & (_CHUNK - unroll)) + k
            value = read(row, place)
            left, right = write(left, value, seen & (_CHUNK - 1)), write(right, value, (seen >> 8) & (_CHUNK - 1))
            seen += read(step, place)
        return left, right, seen

    return repeat(_CHUNK // unroll, place_rows, (jnp.zeros_like(row), jnp.zeros_like(row), jnp.int32(0)))


def route(rows: RowPartition, words: Array, wave: Wave, columns: Array | None) -> tuple[RowPartition, Array]:
    """See the package."""
    (members, width, _), length = wave.splits.shape, len(words)
    unroll, span = _UNROLL if length >= cpu_loops.MANY_ROWS else 1, min(_CHUNK, length)

    def partition(job: Array, carry: tuple[RowPartition, Array]) -> tuple[RowPartition, Array]:
        (order, private), counts = carry
        member, split = cpu_loops.unravel(job, members, width)
        field, rule, begin, size = (read(wave.splits, member, split, k) for k in range(4))

        def spread(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            private, lefts, rights = carry
            place = number * _CHUNK + _lanes()
            row = jnp.where(place < size, gather(order, member, begin + place), -1)
            side = _sides(_read_bins(words, columns, row, field), rule, wave.categories, member, split)
            left, right, seen = _separate(row, jnp.where(row < 0, 0, 1 + 255 * side), unroll)
            private = write(private, left, member, _CHUNK + lefts)
            private = write(private, right, member, _scratch(length) + _CHUNK + rights)
            return private, lefts + (seen & 255), rights + (seen >> 8)

        private, lefts, rights = repeat(cpu_loops.turns(size, _CHUNK), spread, (private, jnp.int32(0), jnp.int32(0)))

        sizes, starts = jnp.stack([lefts, rights]), jnp.stack([begin, begin + size - rights])
        if length >= cpu_loops.MANY_ROWS:
            at = 2 * _scratch(length) + 2 * read(wave.first_child, member) + 4 * split
            spans = jnp.where(size > 0, jnp.stack([starts, sizes], 1).ravel(), block(private, (4,), member, at))
            private = write(private, spans, member, at)

        def copy_back(number: Array, order: Array) -> Array:
            first = jnp.minimum(begin + number * span, length - span)
            done = first - begin
            left = block(private, (span,), member, _CHUNK + done)
            right = block(private, (span,), member, _scratch(length) + _CHUNK + done - (size - rights))
            place = done + _lanes(span)
            new = jnp.where(place < lefts, left, right)
            return write(
                order,
                jnp.where((place >= 0) & (place < size), new, block(order, (span,), member, first)),
                member,
                first,
            )

        # Tying the copy to the counts tells XLA that `order` has been read, so it is updated in place.
        order = repeat(jnp.where(lefts + rights > 0, cpu_loops.turns(size, span), 0), copy_back, order)
        return RowPartition(order, private), write(counts, sizes, member, split)

    return cpu_loops.loop(members * width, partition, (rows, jnp.zeros((members, width, 2), jnp.int32)))


def _fill_ranges(found: Array, rows: RowPartition, child: Array, member: Array) -> tuple[Array, Array]:
    """Gives the rows in each leaf's range their node. Also returns how many those are."""

    def fill(node: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        begin, size = (read(rows.private, member, 2 * _scratch(found.shape[1]) + 2 * node + k) for k in range(2))
        size = jnp.where(read(child, member, node) > 0, 0, size)

        def mark(number: Array, found: Array) -> Array:
            for k in range(_UNROLL):
                place = begin + jnp.minimum(number * _UNROLL + k, size - 1)
                found = write(found, node, member, read(rows.order, member, place))
            return found

        return repeat(cpu_loops.turns(size, _UNROLL), mark, carry[0]), carry[1] + size

    return repeat(child.shape[1], fill, (found, jnp.int32(0)))


def locate(rows: RowPartition, words: Array, splits: Splits) -> Array:
    """See the package, for `cpu_loops.MANY_ROWS` or more. Only rows that are in no range walk down from the root."""
    members, length = rows.order.shape

    def locate_member(member: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        found, listed = _fill_ranges(carry[0], rows, splits.child, member)

        def list_chunk(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row = number * _CHUNK + _lanes()
            lost, _, count = _separate(row, ((row < length) & (gather(found, member, row) == 0)).astype(jnp.int32), 1)
            return write(carry[0], lost, carry[1]), carry[1] + count

        chunks = jnp.where(listed < length, cpu_loops.turns(length, _CHUNK), 0)
        waiting, count = repeat(chunks, list_chunk, (carry[1], jnp.int32(0)))

        def walk_chunk(number: Array, found: Array) -> Array:
            row = gather(waiting, jnp.minimum(number * 32 + _lanes(32), count - 1))

            def descend(node: Array) -> Array:
                child, field, rule = (gather(x, member, node) for x in (splits.child, splits.field, splits.rule))
                side = _sides(_read_bins(words, None, row, field), rule, splits.categories, member, node)
                return jnp.where(child > 0, child + side, node)

            node = lax.while_loop(lambda node: gather(splits.child, member, node).max() > 0, descend, row * 0)
            return repeat(32, lambda k, found: write(found, read(node, k), member, read(row, k)), found)

        return repeat(cpu_loops.turns(count, 32), walk_chunk, found), waiting

    start = jnp.zeros_like(rows.order), jnp.zeros(length + _CHUNK, jnp.int32)
    return cpu_loops.loop(members, locate_member, start)[0]
