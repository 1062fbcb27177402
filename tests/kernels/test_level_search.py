"""Every backend's search of a level against XLA's, with the library's gain. `test_grower` holds XLA's to NumPy."""

import functools

import jax
import numpy as np
import pytest
import runs

from hessboost_jax._grower.gain import SplitGain
from hessboost_jax._grower.quantise import Precision
from pallas_kernels.level_search import xla


@pytest.mark.parametrize(
    ("members", "width", "precision", "columns", "windows"),
    [(2, 2, "int32", 5, 16), runs.slow(1, 40, "exact", 2, 32)],
)
def test_subtraction_and_best_cuts(backend, members, width, precision, columns, windows):
    if backend.name == "xla":
        pytest.skip("it is the reference")
    gain, rng = SplitGain(Precision(precision, 5000), 1, True), np.random.default_rng(width)
    shape = (members, 2 * width + 1, gain.precision.limbs, 256, windows, 2)
    cells = np.zeros(shape, np.int32)
    for member, slot in np.ndindex(members, 2 * width):
        # As a node's rows would fill it, so that every column has the same total.
        rows = rng.choice([0, 3, 200])
        values, bins = rng.integers([-900, 0], 900, (rows, shape[2], 2)), rng.integers(0, 256, (rows, windows))
        bins[:, 1], bins[:, 2:4] = bins[:, 1] % 5, bins[:, 2:4] % 200 + 1
        for window in range(windows):
            np.add.at(cells[member, slot, :, :, window].swapaxes(0, 1), bins[:, window], values)
    pairs = np.stack(
        np.broadcast_arrays(np.arange(width), width + np.arange(width), rng.integers(0, 2, (members, width))), -1
    )
    pairs[1:, 1, 0] = -1
    live = np.tile(pairs[..., 0] >= 0, 2)
    cells[:, -1] = -(cells[:, :-1] * live[:, :, None, None, None, None]).sum(1)
    cells[:, width:-1] += cells[:, :width]
    limits = np.broadcast_to(np.float32([300, 0, 0, -np.inf, 0, -np.inf, np.inf]), (members, width, 2, 7))
    bonus = np.float32(rng.choice([-1, 0, 0, 500], (members, 256, columns)))
    bonus[0, :, -1] = -1
    arguments = cells, pairs.astype(np.int32), limits, np.float32([0, 1, -1, 0, 0][:columns]), bonus
    found, expected = (
        jax.device_get(jax.jit(functools.partial(each.search_level, score=gain))(*arguments)) for each in (backend, xla)
    )
    used = np.r_[:columns, 16:windows]
    runs.assert_same_bytes((found[0][..., used, :], *found[1:]), (expected[0][..., used, :], *expected[1:]))
    assert (found[1][:, :-1] > 0).all() and found[1][0, -1] == -1
