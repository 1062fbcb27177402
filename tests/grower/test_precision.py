"""The three ways from gradients to integers."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._grower.quantise import Precision, quantise
from pallas_kernels.packing import Packing

ROWS = 1 << 16
RNG = np.random.default_rng(0)
DRAWS = RNG.integers(0, 2**32, (1, ROWS), np.uint32)
ONES = np.ones(ROWS)
ODD = 2.0 * RNG.integers(-50, 50, ROWS) + 1
SIGNS = RNG.choice([-1, 1], ROWS)
WITHIN_THE_BOUND = {
    "huge among small odd ones": np.where(RNG.random(ROWS) < 0.9, 2.0**37 * SIGNS, ODD),
    "the bound itself": np.r_[2.0 ** np.arange(53), 1, np.zeros(ROWS - 54)],
    "all negative, every low bit set": -ONES * (2**23 - 1) * 2.0 ** RNG.integers(0, 14, ROWS),
    "tiny": ODD * 2.0**-100,
    "vast": ODD * 2.0**100,
    "sigmoids": 1 / (1 + np.exp(RNG.normal(size=ROWS))),
}


@functools.cache
def quantiser(*settings, **options):
    precision = Precision(*settings, **options)
    function = jax.jit(functools.partial(quantise, count=ROWS, precision=precision))
    return lambda grad, hess: jax.device_get(function(np.float32(grad)[None], np.float32(hess)[None], draws=DRAWS))


def in_units(integers, k):
    unit = integers[1 + k]
    return integers.values[0, :, k] * float(unit.factor) * 2.0 ** int(unit.power)


@pytest.mark.parametrize("name", WITHIN_THE_BOUND)
def test_exact_histograms_equal_float64_sums(backend, name):
    grad = np.float32(WITHIN_THE_BOUND[name])
    integers = quantiser("exact", ROWS)(grad, np.abs(grad))
    assert integers.exact
    packing, limbs = Packing(2), len(integers.values)
    bins = np.stack([np.random.default_rng(1).integers(0, 256, ROWS), np.zeros(ROWS, int)], 1).astype(np.int32)
    store = jnp.zeros((1, 1, limbs, 256, packing.windows, 2), jnp.int32)
    arrays = (
        packing.pack(bins),
        integers.values[None],
        np.arange(ROWS, dtype=np.int32)[None],
        np.int32([[[0, ROWS, 0]]]),
    )
    cells = np.asarray(jax.jit(backend.accumulate, static_argnums=5)(store, *arrays, packing))[0, 0].astype(np.int64)
    shifts = np.cumsum([0, *Precision("exact", ROWS).widths])
    for k, (values, unit) in enumerate(((grad, integers.grad_unit), (np.abs(grad), integers.hess_unit))):
        grains = sum(cells[limb, :, :2, k] << shifts[limb] for limb in range(limbs))
        expected = np.stack([np.bincount(column, np.float64(values), 256) for column in bins.T], 1)
        np.testing.assert_array_equal(grains * 2.0 ** (int(unit.power) - 23), expected)
        assert expected[0, 1] == math.fsum(values.tolist())


def test_info_says_when_the_exact_bound_is_passed():
    x = np.float32(np.arange(60) % 4)[:, None]
    data = hb.dataset(hb.fit_bins(x), x, np.zeros(60))
    state = hb.init(jax.random.key(0), hb.Config(precision="exact", max_leaves=2), data, 1)
    for extra, exact, grain in ((1, True, 1), (3, False, 2)):
        grad = np.r_[2.0 ** np.arange(53), extra, np.zeros(6)]
        info = hb.update(state, data, hb.Hyper(), grad, np.ones(60))[1]
        assert (info.status, info.exact) == (0, exact)
        assert grain <= info.grad_grain[0] <= grain * (1 if exact else 2)


@pytest.mark.parametrize(
    "grad", [ONES, -ONES * 0.99999, RNG.normal(size=ROWS) * 1e-20, np.r_[1e30, ODD[1:]], RNG.standard_cauchy(ROWS)]
)
def test_the_int32_grain_is_within_a_factor_of_two_of_the_finest_safe_one(grad):
    integers = quantiser("int32", ROWS)(grad, np.abs(grad))
    for k, values in enumerate((np.float32(grad), np.abs(np.float32(grad)))):
        assert 2**30 * 0.999 < np.abs(np.int64(integers.values[0, :, k])).sum() < 2**31
        assert np.abs(in_units(integers, k) - values).max() < 2.0 ** int(integers[1 + k].power)


@pytest.mark.parametrize("settings", [("int32", ROWS), ("packed", ROWS, 4)])
def test_stochastic_rounding_keeps_the_sum_of_values_far_under_a_grain(settings):
    grad = np.r_[1e10 if settings[0] == "int32" else 10, ONES[1:] * 0.3]
    integers = quantiser(*settings)(grad, grad)
    for k in (0, 1):
        rounded = in_units(integers, k)[1:]
        assert np.median(rounded) == 0
        assert abs(rounded.mean() - 0.3) < 4 * rounded.std() / ROWS**0.5  # Four standard errors.


def test_packed_rounding_to_the_nearest_level():
    grad, hess = RNG.normal(size=ROWS), RNG.uniform(size=ROWS)
    integers = quantiser("packed", ROWS, 16, stochastic=False)(grad, hess)
    for k, (values, steps) in enumerate(((grad, 8), (hess, 16))):
        scaled = values / np.abs(values).max() * steps
        assert np.abs(integers.values[0, :, k] - scaled).max() < 0.5 + 1e-5  # Float32 may tip a near tie.
        assert np.abs(integers.values[0, :, k]).max() == steps


def test_more_rows_than_packed_sums_hold_are_refused():
    bins, config = hb.fit_bins(np.float32([[0], [1]])), hb.Config(precision="packed", packed_levels=126)

    def start(x):
        return hb.init(jax.random.key(0), config, hb.dataset(bins, x, x[:, 0]), 1)

    with pytest.raises(ValueError, match="more than the integer sums can hold"):
        jax.eval_shape(start, jax.ShapeDtypeStruct((2**31 // 126 + 1, 1), np.float32))
