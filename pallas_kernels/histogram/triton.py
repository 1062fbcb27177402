"""Histograms in shared memory.

A block takes one stretch of one node's rows and 16 windows, which it holds as [bin][window][2] in 32 KiB. Four
threads share a row, each with four windows. A warp's eight rows start at different places among a thread's eight
cells, so its 32 atomic adds always go to 32 different banks. At the end the block adds its table to the node's slot.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.packing import GROUP, SPAN, WINDOW, Packing, read_field, word_of

_THREADS = 512
_CELLS = WINDOW * GROUP * 2
_UNROLL = 4
_STEP = _UNROLL * _THREADS // 4
"""Rows per turn of the main loop."""
_BLOCKS = 396
"""The blocks that an H100 runs at once. More would only add tables to merge."""


def accumulate(
    store: Array, words: Array, values: Array, order: Array, runs: Array, packing: Packing, levels: int | None = None
) -> Array:
    """See the package."""
    if packing.narrow:
        store = _launch(store, words, values, order, runs, levels, range(packing.narrow_windows // GROUP), None)
    if packing.wide:
        groups = range(packing.narrow_windows // GROUP, packing.windows // GROUP)
        fields = packing.fields()[packing.narrow :]
        spans = [
            (field, first) for field, size in zip(fields, packing.wide, strict=True) for first in range(0, size, SPAN)
        ]
        spans += [(0, 1 << 16)] * (4 * len(groups) - len(spans))
        store = _launch(store, words, values, order, runs, levels, groups, jnp.asarray(np.array(spans, np.int32)))
    return store


def _find_stretch(runs: Any, member: Array, block: Array, blocks: int) -> tuple[Array, Array, Array]:
    """Cuts the member's runs into about `blocks` equal stretches. Returns this block's begin, end and slot."""
    nodes = runs.shape[1]
    node = ptx.lanes(1 << (nodes - 1).bit_length())
    begin, size, slot = (ptx.load(runs, (member, node, field), node < nodes) for field in range(3))
    length = jnp.maximum(lax.div(size.sum(dtype=jnp.int32), np.int32(blocks)) + 1, _STEP)
    count = lax.div(size + length - 1, length)
    number = block - (jnp.cumsum(count, dtype=jnp.int32) - count)
    mine = (number >= 0) & (number < count)
    even = lax.div(size + count - 1, jnp.maximum(count, 1))
    first, last = begin + number * even, begin + jnp.minimum((number + 1) * even, size)
    first, last, slot = (jnp.where(mine, x, 0).sum(dtype=jnp.int32) for x in (first, last, slot))
    return first, last, slot


def _launch(
    store: Array,
    words: Array,
    values: Array,
    order: Array,
    runs: Array,
    levels: int | None,
    groups: range,
    spans: Array | None,
) -> Array:
    """Fills some groups of windows: of narrow columns, or of wide ones with each thread's (field, first bin)."""
    members, slots, pairs, _, windows, _ = store.shape
    # Where groups and members already fill the card, shorter stretches still even out the blocks' work.
    blocks = max(_BLOCKS // (len(groups) * pairs * members), min(len(words) >> 14, 24), 4)
    blocks = min(blocks, len(words) // _STEP + 1)

    def histogram(_: Any, words: Any, values: Any, order: Any, runs: Any, spans: Any, out: Any) -> None:
        group, pair = (
            lax.rem(ptx.program_id(0), np.int32(len(groups))),
            lax.div(ptx.program_id(0), np.int32(len(groups))),
        )
        member = ptx.program_id(2)
        first, last, slot = _find_stretch(runs, member, ptx.program_id(1), blocks)

        @ptx.when(first < last)
        def add_stretch() -> None:
            lane = ptx.lanes(_THREADS)
            quarter, place, parity = lane & 3, lane >> 2, (lane >> 2) & 1
            table = ptx.shared_zeros(_CELLS, lane)
            own = table + quarter * 32 + parity * 4
            column = group * 4 + quarter
            if spans is not None:
                field, lowest = spans[column, 0], spans[column, 1]

            def add(address: Array, value: Array, other: Array) -> None:
                if levels is None:
                    ptx.shared_add(address, value)
                    ptx.shared_add(address ^ 4, other)
                else:
                    ptx.shared_add(address, value * 65536 + other)

            def add_rows(step: Array, _: None) -> None:
                places = [first + step * _STEP + u * (_STEP // _UNROLL) + place for u in range(_UNROLL)]
                rows = [ptx.load(order, (member, p), p < last, -1) for p in places]
                swap = parity if levels is None else jnp.zeros_like(parity)
                loaded = [
                    (
                        ptx.load(words, (row, column if spans is None else word_of(field)), row >= 0),
                        ptx.load(values, (member, pair, row, swap), row >= 0),
                        ptx.load(values, (member, pair, row, swap ^ 1), row >= 0),
                    )
                    for row in rows
                ]
                for word, value, other in loaded:
                    if spans is None:
                        for k in range(4):
                            byte = (k + (place >> 1)) & 3
                            add(own + byte * 8 + ((word >> (byte * 8)) & 255) * 128, value, other)
                    else:
                        offset = read_field(word, field) - lowest
                        here = ((offset >= 0) & (offset < SPAN)).astype(jnp.int32)
                        add(own + ((offset >> 8) & 3) * 8 + (offset & 255) * 128, value * here, other * here)

            steps = lax.div(last - first + _STEP - 1, np.int32(_STEP))
            cells = [lane + k for k in range(0, _CELLS, _THREADS)]
            if levels is None:
                lax.fori_loop(np.int32(0), steps, add_rows, None)
                ptx.barrier()
                totals = [ptx.shared_load(table + 4 * cell) for cell in cells]
            else:
                totals = _add_packed(add_rows, steps, levels, table, cells)
            start = ((member * slots + slot) * pairs + pair) * (WINDOW * windows * 2) + (groups.start + group) * 32
            for cell, total in zip(cells, totals, strict=True):
                ptx.global_add(out, start + (cell >> 5) * (windows * 2) + (cell & 31), total)

    grid = (len(groups) * pairs, blocks + runs.shape[1], members)
    return ptx.launch(histogram, store, grid, _THREADS, {0: 0})(store, words, values, order, runs, spans)


def _add_packed(add_rows: Any, steps: Array, levels: int, table: Array, cells: list[Array]) -> list[Array]:
    """Runs the steps with both values in one word, and empties the table into registers before a half can overflow.

    A window's two cells then hold the even and the odd rows, so each takes half of a step's rows at most.
    """
    safe = np.int32(65535 // (levels * _STEP // 2))

    def add_and_empty(turn: Array, totals: list[Array]) -> list[Array]:
        lax.fori_loop(turn * safe, jnp.minimum((turn + 1) * safe, steps), add_rows, None)
        ptx.barrier()
        copies = [[ptx.shared_load(table + 4 * (cell ^ side)) for side in (0, 1)] for cell in cells]
        ptx.barrier()
        for cell in cells:
            ptx.shared_store(table + 4 * cell, 0)
        ptx.barrier()
        return [
            total + jnp.where(cell & 1 == 0, (a >> 16) + (b >> 16), (a & 0xFFFF) + (b & 0xFFFF))
            for total, cell, (a, b) in zip(totals, cells, copies, strict=True)
        ]

    return lax.fori_loop(
        np.int32(0), lax.div(steps + safe - 1, safe), add_and_empty, [jnp.zeros_like(cell) for cell in cells]
    )
