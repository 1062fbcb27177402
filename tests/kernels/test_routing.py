"""Every backend's routing against NumPy, over two waves."""

import jax
import numpy as np
import pytest

from pallas_kernels.packing import Packing
from pallas_kernels.routing import Splits, Wave, make_rule

WIDTH, MEMBERS = 2, 2


@pytest.mark.parametrize(("rows", "nodes", "wide"), [(3, 3000, True), (5001, 16, True), (2**18 + 1, 16, False)])
def test_rows_reach_their_children(backend, rows, nodes, wide):
    packing, sizes = (Packing(5, (1024,)), [256] * 5 + [1024]) if wide else (Packing(6), [256] * 6)
    rng = np.random.default_rng(rows)
    bins = np.where(rng.random((rows, 6)) < 0.1, 0, rng.integers(0, sizes, (rows, 6))).astype(np.int32)
    words, active = packing.pack(bins), rng.random((MEMBERS, rows)) < 0.8
    column = rng.integers(0, 6, (MEMBERS, nodes))
    column[0, 0] = 5
    cut = rng.integers(1, np.take(sizes, column), dtype=np.int32)
    missing_left, categorical = rng.random((2, MEMBERS, nodes)) < 0.5
    left_levels = rng.random((MEMBERS, nodes, 1024)) < 0.5
    categories = np.packbits(left_levels, -1, bitorder="little").view(np.int32)
    field = packing.fields()[column]
    rule = np.asarray(make_rule(cut, missing_left, categorical, np.ones_like(categorical)))

    state, node = backend.start(jax.numpy.asarray(active), nodes), np.zeros((MEMBERS, rows), int)
    child, runs = np.zeros((MEMBERS, nodes), np.int32), {(member, 0): (0, rows) for member in range(MEMBERS)}
    for first_child, parents in ((2, [0]), (4, [3, 2])):
        splits, place = np.zeros((MEMBERS, WIDTH, 4), np.int32), np.full((MEMBERS, nodes), -1, np.int32)
        for member, at in np.ndindex(MEMBERS, len(parents)):
            split = member, parents[at]
            splits[member, at] = field[split], rule[split], *runs[split]
            place[split], child[split] = at, first_child + 2 * at
            value = bins[:, column[split]]
            numeric = np.where(value == 0, missing_left[split], value <= cut[split])
            left = left_levels[split][value] if categorical[split] else numeric
            node[member] = np.where(node[member] == parents[at], child[split] + ~left, node[member])
        wave = Wave(splits, categories[:, np.resize(parents, WIDTH)], place, np.full(MEMBERS, first_child, np.int32))
        state, counts = jax.jit(backend.route)(state, words, wave, packing.by_column(words))
        for member, at, side in np.ndindex(MEMBERS, len(parents), 2):
            number = first_child + 2 * at + side
            expected = np.flatnonzero(active[member] & (node[member] == number))
            assert counts[member, at, side] == len(expected)
            begin, size = runs[member, parents[at]]
            begin += side * (size - len(expected))
            runs[member, number] = begin, len(expected)
            listed = np.asarray(state.order)[member, begin : begin + len(expected)]
            np.testing.assert_array_equal(np.sort(listed), expected)
    np.testing.assert_array_equal(jax.jit(backend.locate)(state, words, Splits(child, field, rule, categories)), node)
