"""Every backend's subtraction and search against NumPy, with a score whose many ties are exact."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hessboost_jax._grower.gain import SplitGain
from hessboost_jax._grower.quantise import Precision
from pallas_kernels.split_search import xla


def score(left, right, total, rule, column, xp=jnp):
    mixed = sum(limb[0] * 3 + limb[1] for limb in left) + right[0][0] + total[0][1]
    gain = (mixed & 63).astype(np.float32) + rule[0] + column
    return xp.where(gain > 40, gain, np.float32(-1)), left[0][1] >= right[0][1]


def best(cells, rule, column):
    """The gain and the cut of one column, from [limbs, bins, 2]."""
    present, missing, total = np.cumsum(cells, 1) - cells[:, :1], cells[:, 0], cells.sum(1)
    options = [(-1, 0)]
    for last, side in np.ndindex(256, 2):
        left = present[:, last] + side * missing
        gain, heavier = score(left, total - left, total, rule, column, np)
        if present[:, last].any() and gain > 0:
            options.append((gain, 2 * last + (side if missing.any() else heavier)))
    return max(options, key=lambda option: (option[0], -option[1]))


@pytest.mark.parametrize(("members", "width", "limbs", "columns", "windows"), [(1, 1, 1, 3, 16), (2, 3, 2, 6, 32)])
def test_subtraction_and_best_cuts(backend, members, width, limbs, columns, windows):
    rng = np.random.default_rng(width)
    histograms = rng.integers(-99, 99, (members, 2 * width, limbs, 256, windows, 2), np.int32)
    histograms[:, :, :, 0, 1:] = histograms[:, :, :, 1:9, 2] = histograms[:, :, :, 3:, 3] = 0
    slots = np.stack([rng.permutation(2 * width).reshape(width, 2) for _ in range(members)])
    pairs = np.concatenate([slots, rng.integers(0, 2, (members, width, 1))], -1).astype(np.int32)
    pairs[1:, 1:2, 0] = -1
    rules, numbers = np.float32(rng.integers(0, 9, (members, width, 2, 1))), np.float32(rng.integers(0, 9, columns))
    bins = np.int32([[256, 2, 256, 3, 77, 0], [0, 0, 0, 0, 5, 256]])[:members, :columns]
    for member, column in np.argwhere(bins):
        histograms[member, :, :, bins[member, column] :, column] = 0
    search = functools.partial(backend.search, score=score, bins=bins if members > 1 else None)
    found = jax.device_get(jax.jit(search)(histograms, pairs, rules, numbers))

    for member, pair in np.argwhere(pairs[..., 0] >= 0):
        small, parent, small_side = pairs[member, pair]
        histograms[member, parent] -= histograms[member, small]
        for side, column in np.ndindex(2, columns):
            cells = histograms[member, small if side == small_side else parent, :, :, column]
            at = member, pair, side, column
            expected = best(cells, rules[at[:3]], numbers[column]) if bins[member, column] else (-1, 0)
            assert (found[1][at], found[2][at]) == expected
    for member in range(members):
        used = np.r_[np.flatnonzero(bins[member]), 16:windows]
        np.testing.assert_array_equal(found[0][member][..., used, :], histograms[member][..., used, :])


@pytest.mark.parametrize(("precision", "outputs", "monotone"), [("int32", 1, True), ("exact", 3, False)])
def test_the_copy_of_the_gain_in_cpp_has_the_bits_of_xla(cpp, precision, outputs, monotone):
    from pallas_kernels.split_search import cpu

    gain = SplitGain(Precision(precision, 5000), outputs, monotone)
    shape = (4, 2, outputs * (len(gain.precision.widths) + 1), 256, 16, 2)
    searches = [jax.jit(functools.partial(each.search, score=gain, outputs=outputs)) for each in (cpu, xla)]
    splittable = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        size, filled = 10 ** rng.integers(1, 7, 2), rng.random((4, 2, 1, 256, 16, 1)) < rng.choice([0.01, 0.3, 1])
        cells = (rng.integers([-size[0], 0], size, shape) * filled).astype(np.int32)
        cells[:, 0] += cells[:, 1]
        # reg_lambda, reg_alpha, min_weight, min_gain, min_share, and the two bounds.
        options = [0, 1, 1e4, 2.0**60], [0, 0, 50, 1e7], [0, 100], [0, 0, 3], [0, 0.1], [-np.inf, -0.1], [np.inf, 0.02]
        limits = np.stack([rng.choice(each, (4, 1, 2)) for each in options], -1).astype(np.float32)
        pairs, signs = (
            np.int32([[[1, 0, side]] for side in (0, 1, 0, 1)]),
            np.float32(rng.integers(-1, 2, 16) * monotone),
        )
        found, expected = (jax.device_get(search(cells, pairs, limits, signs)) for search in searches)
        jax.tree.map(np.testing.assert_array_equal, found, expected)
        splittable += np.count_nonzero(found[1] > 0)
    assert splittable > 1000
