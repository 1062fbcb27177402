"""Every backend's histogram against np.add.at."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.packing import Packing

LARGEST = 2**31 - 1


def compare(backend, packing, bins, values, order, runs, levels=None):
    members, pairs = values.shape[:2]
    expected = np.zeros((members, runs.shape[1] + 1, pairs, 256, packing.windows, 2), np.int64)
    windows = packing.first_windows() + bins // 256
    for member, node, pair in np.ndindex(members, runs.shape[1], pairs):
        begin, size, slot = runs[member, node]
        rows = order[member, begin : begin + size]
        rows = rows[rows >= 0]
        np.add.at(expected[member, slot, pair], (bins[rows] % 256, windows[rows]), values[member, pair, rows, None])
    accumulate = jax.jit(functools.partial(backend.accumulate, packing=packing, packed_levels=levels))
    arrays = (np.zeros_like(expected), jax.jit(packing.pack)(bins.astype(np.int32)), values, order, runs)
    found = np.asarray(accumulate(*(array.astype(np.int32) for array in arrays)))
    used = np.r_[: packing.narrow, packing.narrow_windows + np.arange(sum(packing.wide) // 256)]
    np.testing.assert_array_equal(found[..., used, :], expected[..., used, :])
    return expected


def whole(rows):
    """The order and the runs of one node with every row."""
    return np.arange(rows)[None], np.array([[[0, rows, 0]]])


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.core), *range(1, 8)])
def test_random_shapes(backend, seed):
    if backend.name == "emulated" and seed > 5:
        pytest.skip("too slow in the emulator")
    rng = np.random.default_rng(seed)
    rows = [37, 1, 1023, 1025, 4097, 9001, 20_011, 60_013][seed]
    members, pairs, nodes = rng.integers(1, [4, 3, 9])
    packing = Packing(int(rng.integers(1, 40)) * (seed != 5), [(), (1024,), (2048, 1024, 3072)][seed % 3])
    bins = rng.integers(0, [256] * packing.narrow + list(packing.wide), (rows, packing.narrow + len(packing.wide)))
    values = rng.integers(-(LARGEST // rows), LARGEST // rows, (members, pairs, rows, 2))
    order = np.stack([np.where(rng.random(rows) < 0.1, -1, rng.permutation(rows)) for _ in range(members)])
    ends = np.sort(rng.integers(0, rows + 1, (members, nodes + 1)))
    slots = np.stack([rng.permutation(nodes + 1)[:nodes] for _ in range(members)])
    compare(backend, packing, bins, values, order, np.stack([ends[:, :-1], np.diff(ends), slots], -1))


@pytest.mark.gpu
def test_many_rows_listed_up_and_down(backend):
    rng, rows = np.random.default_rng(0), 2_200_003
    order = np.r_[1:rows:2, rows - 1 : -1 : -2][None]
    runs = np.array([[[0, rows // 2, 1], [rows // 2, rows // 2 + 1, 0]]])
    compare(backend, Packing(28), rng.integers(0, 256, (rows, 28)), rng.integers(-99, 99, (1, 1, rows, 2)), order, runs)


def test_sums_at_the_edge_of_int32(backend):
    rows = 70_001
    values = np.full((1, 1, rows, 2), LARGEST // rows)
    values[0, 0, 0] += LARGEST % rows
    values[..., 0] *= -1
    expected = compare(backend, Packing(3), np.tile([0, 255, 17], (rows, 1)), values, *whole(rows))
    assert (expected.min(), expected.max()) == (-LARGEST, LARGEST)


@pytest.mark.parametrize(("levels", "sign"), [(126, 1), (126, -1), (4, -1)])
def test_packed_sums_with_every_row_in_one_bin(backend, levels, sign):
    rows = (
        9_000_001 if backend.name in ("triton", "mosaic") else 70_001
    )  # Enough for one block to empty its table several times.
    values = np.broadcast_to([sign * levels // 2, levels], (1, 1, rows, 2))
    compare(backend, Packing(1), np.full((rows, 1), 200), values, *whole(rows), levels)


def test_packed_sums_of_random_levels(backend):
    rng, rows = np.random.default_rng(0), 30_011
    values = rng.integers([-15, 0], [16, 31], (1, 1, rows, 2))
    bins = rng.integers(0, [256] * 18 + [1024], (rows, 19))
    compare(backend, Packing(18, (1024,)), bins, values, *whole(rows), 30)


@pytest.mark.parametrize(("by_column", "levels"), [(True, None), (False, 30)])
def test_a_copy_of_the_sampled_columns(backend, by_column, levels):
    if backend.launch is None:
        pytest.skip("only the kernels make one")
    from pallas_kernels.histogram.column_sample import take_columns

    rng, rows, packing = np.random.default_rng(0), 301 if backend.name == "emulated" else 200_003, Packing(90)
    bins, values = (
        rng.integers(0, 256, (rows, 90), np.int32),
        rng.integers([-15, 0], [16, 31], (4, 1, rows, 2), np.int32),
    )
    # One column, a part of the room, all of it, and more than it holds.
    wanted = np.stack([rng.permutation(90) < count for count in (1, 37, 64, 65)])
    order = np.stack([rng.permutation(rows) for _ in wanted]).astype(np.int32)
    runs = np.tile(np.int32([[0, rows // 3, 1], [rows // 2, rows // 2, 0]]), (4, 1, 1))

    @jax.jit
    def accumulate(words, columns, empty):
        sample = take_columns(backend.launch, words, columns, jax.numpy.asarray(wanted), 64)
        return backend.accumulate(empty, words, values, order, runs, packing, levels, sample)

    expected = np.zeros((4, 2, 1, 256, packing.windows, 2), np.int32)
    found = accumulate(packing.pack(bins), bins.T.astype(np.uint8) if by_column else None, expected.copy())
    for member, node in np.ndindex(4, 2):
        begin, size, slot = runs[member, node]
        own, columns = order[member, begin : begin + size], np.flatnonzero(wanted[member] | (member == 3))
        np.add.at(expected[member, slot, 0], (bins[own][:, columns], columns), values[member, 0, own, None])
    np.testing.assert_array_equal(np.asarray(found)[..., :90, :], expected[..., :90, :])
