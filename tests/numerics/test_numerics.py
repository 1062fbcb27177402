"""The deterministic arithmetic against NumPy: bit for bit where it is correctly rounded, else against float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from hessboost_jax import portable
from hessboost_jax._numerics import floats, hashing, keys, sums
from hessboost_jax._numerics.selection import weighted_quantiles

SIZE = 1 << 16
EDGES = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 1e-35, floats.TINY, floats.HUGE, 3, 2 - 2**-23])


def any_floats(seed):
    """Every sign, exponent and kind of float32."""
    return np.random.default_rng(seed).integers(0, 2**32, SIZE, np.uint32).view(np.float32)


def spread(seed, low, high):
    return np.random.default_rng(seed).uniform(low, high, SIZE).astype(np.float32)


def pairs():
    """Random operands, operands whose quotient is nearly a tie, and each special value with each."""
    a, b = any_floats(0), any_floats(1)
    half = SIZE // 2
    b[half:] = spread(2, 1, 2)[half:]
    a[half:] = (np.float64(spread(3, 1, 2)[half:]) + 2**-24) * b[half:]
    a[: EDGES.size**2], b[: EDGES.size**2] = np.repeat(EDGES, EDGES.size), np.tile(EDGES, EDGES.size)
    return a, b


def flushed(x):
    return np.where(np.abs(x) < floats.TINY, np.float32(0), x)


def assert_same_bits(a, b, name=""):
    """Devices differ in which NaN they give, so every NaN counts as one."""
    a, b = (np.where(np.isnan(x), np.float32("nan"), x) for x in (np.asarray(a), np.asarray(b)))
    assert a.dtype == b.dtype == np.float32, name
    np.testing.assert_array_equal(a.view(np.int32), b.view(np.int32), name)


@pytest.mark.core
def test_quotients_and_products_are_numpys():
    a, b = pairs()
    with np.errstate(all="ignore"):
        assert_same_bits(portable.div(a, b), flushed(flushed(a) / flushed(b)))
        assert_same_bits(portable.mul(a, b), flushed(flushed(a) * flushed(b)))


@pytest.mark.core
def test_square_roots_are_numpys():
    near_ties = np.float32((np.float64(spread(0, 1, 4)) + 2**-24) ** 2)
    for x in (any_floats(0), pairs()[0], near_ties, np.arange(SIZE, dtype=np.float32)):
        with np.errstate(invalid="ignore"):
            assert_same_bits(portable.sqrt(x), np.sqrt(flushed(x)))


def test_square_roots_of_every_significand():
    for first in range(127 << 23, 129 << 23, SIZE):
        x = np.arange(first, first + SIZE, dtype=np.int32).view(np.float32)
        assert np.array_equal(floats.sqrt(x), np.sqrt(x))


@pytest.mark.core
def test_no_product_is_fused_into_a_sum():
    a, b = spread(0, 1, 2), spread(1, 1, 2)
    # A fused multiply-add would give the product's rounding error here, in place of 0.
    assert np.mean(np.float64(a) * b != a * b) > 0.99

    def residuals(a, b, c):
        return [(mul(a, b) - c, c - mul(a, b), mul(a, b) + mul(-b, a + 0)) for mul in (floats.mul, portable.mul)]

    for function in (residuals, jax.vmap(residuals)):
        assert not np.any(jax.jit(function)(a, b, a * b))
    slope = jax.jit(jax.vmap(jax.grad(lambda x, a, b, c: portable.mul(portable.mul(x, a), b) - portable.mul(x, c))))
    assert not np.any(slope(a, a, b, a * b))


@pytest.mark.core
def test_constants_are_not_regrouped():
    x, large, third = spread(0, 0, 1), np.float32(4096), np.float32(1 / 3)
    assert_same_bits(jax.jit(lambda x: portable.add(portable.add(x, large), -large))(x), (x + large) - large)
    assert_same_bits(jax.jit(lambda x: portable.mul(portable.mul(x, third), 3))(x), (x * third) * np.float32(3))
    assert_same_bits(jax.jit(lambda x: portable.div(x, 3))(x), x / np.float32(3))


POSITIVE = np.float32(2 ** np.float64(spread(0, -102, 127)))
# Each function, its float64 version, inputs, and its bound in units of the last place. The last three chain exp or log
# with two more roundings.
ACCURACY = {
    "exp": (np.exp, [spread(0, -71, 88.7), spread(1, -1, 1)], 2),
    "log": (np.log, [POSITIVE, spread(1, 0.5, 2), spread(2, 0.999, 1.001)], 2),
    "log1p": (np.log1p, [POSITIVE, spread(1, -0.999, 2), spread(2, -1e-6, 1e-6)], 4),
    "sigmoid": (special.expit, [spread(0, -70, 70), spread(1, -2, 2)], 4),
    "softplus": (lambda x: np.logaddexp(0, x), [spread(0, -70, 200), spread(1, -2, 2)], 5),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core] * (len(name) == 3)) for name in ACCURACY])
def test_accuracy(name):
    reference, inputs, units = ACCURACY[name]
    for x in inputs:
        exact = reference(np.float64(x))
        error = np.abs(np.asarray(getattr(portable, name)(x)) - exact)
        assert np.max(error / np.spacing(np.abs(np.float32(exact)))) <= units


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("exp", {0: 1, -np.inf: 0, -75: 0, 89: np.inf, np.inf: np.inf, np.nan: np.nan}),
        ("log", {1: 0, 0: -np.inf, 1e-40: -np.inf, -1: np.nan, np.inf: np.inf, np.nan: np.nan}),
        ("log1p", {0: 0, -1: -np.inf, -2: np.nan, 1e-20: 1e-20, np.inf: np.inf, np.nan: np.nan}),
        ("sigmoid", {0: 0.5, -np.inf: 0, np.inf: 1, np.nan: np.nan}),
        ("softplus", {-np.inf: 0, 1e30: 1e30, np.inf: np.inf, np.nan: np.nan}),
    ],
)
def test_special_values(name, cases):
    x, expected = (np.resize(np.float32(list(side)), SIZE) for side in (cases, cases.values()))
    assert_same_bits(getattr(portable, name)(x), expected)


def test_softmax_logsumexp_and_sum_with_their_derivatives():
    x = np.float32(spread(0, -5, 5)[:35].reshape(7, 5) + np.arange(7)[:, None] * 100)

    @jax.jit
    @jax.vmap
    def results(row):
        return portable.softmax(row), portable.logsumexp(row), portable.sum(row), jax.grad(portable.logsumexp)(row)

    exact = np.float64(x)
    shares = special.softmax(exact, 1)
    for result, expected in zip(results(x), (shares, special.logsumexp(exact, 1), exact.sum(1), shares), strict=True):
        # Rounding a difference of up to 10 moves its exponential by 5e-7; a few more roundings follow.
        np.testing.assert_allclose(result, expected, rtol=1e-6)
    np.testing.assert_array_equal(portable.sum(np.arange(6).reshape(3, 2), axis=0), [6, 9])


# Each function with its first and second derivatives.
DERIVATIVES = {
    "exp": (portable.exp, np.exp, np.exp),
    "log": (portable.log, lambda x: 1 / x, lambda x: -1 / x**2),
    "log1p": (portable.log1p, lambda x: 1 / (1 + x), lambda x: -1 / (1 + x) ** 2),
    "sqrt": (portable.sqrt, lambda x: 0.5 / x**0.5, lambda x: -0.25 / x**1.5),
    "sigmoid": (
        portable.sigmoid,
        lambda x: 0.25 / np.cosh(x / 2) ** 2,
        lambda x: -np.tanh(x / 2) / (2 + 2 * np.cosh(x)),
    ),
    "softplus": (portable.softplus, special.expit, lambda x: 0.25 / np.cosh(x / 2) ** 2),
    "reciprocal": (portable.reciprocal, lambda x: -1 / x**2, lambda x: 2 / x**3),
    "cube": (lambda x: portable.mul(portable.square(x), x), lambda x: 3 * x**2, lambda x: 6 * x),
    "ratio": (
        lambda x: portable.div(-x, portable.add(x, -32)),
        lambda x: 32 / (x - 32) ** 2,
        lambda x: 64 / (32 - x) ** 3,
    ),
}


def derivatives(function):
    """By reverse mode, by forward mode, and the second derivative by forward over reverse."""
    return jax.vmap(lambda x: (jax.grad(function)(x), jax.jacfwd(function)(x), jax.jacfwd(jax.grad(function))(x)))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "ratio")) for name in DERIVATIVES]
)
def test_derivatives(name):
    function, first, second = DERIVATIVES[name]
    x = np.float32([0.5, 1, 2.5, 7, 20])
    expected = [formula(np.float64(x)) for formula in (first, first, second)]
    # Up to ten roundings. At 20 the sigmoid rounds to 1, so a rule that took 1 - sigmoid would give 0.
    np.testing.assert_allclose(jax.jit(derivatives(function))(x), expected, rtol=1e-6)


def test_products_broadcast_under_vmap_and_grad():
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([5, 7])
    np.testing.assert_array_equal(jax.jit(jax.vmap(portable.mul, (1, None)))(a, b), a.T * b)
    da, db = jax.jit(jax.grad(lambda a, b: portable.mul(a, b[:, None]).sum(), (0, 1)))(a, b)
    np.testing.assert_array_equal(da, np.broadcast_to(b[:, None], a.shape))
    np.testing.assert_array_equal(db, a.sum(1))


@pytest.mark.core
def test_sums_are_right_and_the_same_in_any_order():
    rng, rows = np.random.default_rng(0), 2 * sums.BLOCK_ROWS + 11
    cancelling = np.append(np.repeat([2.0**37, -(2.0**37)], 20_000), 2 * rng.integers(-9, 5, rows - 40_000) + 1)
    full_digits = np.full(rows, -(2 - 2.0**-23))
    x = np.float32([rng.lognormal(0, 3, rows), cancelling, full_digits, rng.normal(size=rows) * 1e30, np.zeros(rows)])
    total = jax.jit(sums.total)
    # The exact sum of the digits is rounded at most three times on its way to float32.
    np.testing.assert_allclose(total(x), [math.fsum(row.tolist()) for row in x], rtol=3 * 2**-24)
    assert_same_bits(total(x), total(x[:, rng.permutation(rows)]))
    x[0, 5], x[1, -1] = np.inf, np.nan
    np.testing.assert_array_equal(np.isnan(total(x)), [True, True, False, False, False])


@pytest.mark.parametrize(("size", "heaviness"), [(1, 1), (3e38, 3e38), (1e-10, 1e-25)])
def test_means_neither_overflow_nor_read_rows_of_weight_zero(size, heaviness):
    x, weight = spread(0, 0.1, 1) * np.float32(size), spread(1, 0.1, 1) * np.float32(heaviness)
    weight[::3] = 0
    expected = np.average(np.float64(x), weights=np.float64(weight))
    x[::3] = np.nan
    # Two sums of three roundings each, and a quotient.
    np.testing.assert_allclose(sums.mean(x, weight), expected, rtol=7 * 2**-24)


def test_whole_weights_count_as_repeated_rows_in_quantiles():
    rng, levels = np.random.default_rng(0), (0.5, 0.25, 0.75, 0.0625, 1 - 2**-20)
    quantiles = jax.jit(weighted_quantiles, static_argnums=(3, 4))
    for _ in range(30):
        values, weight = np.float32(rng.normal(size=12).round(1)), rng.integers(0, 4, 12)
        result = quantiles(np.tile(values, (5, 1)), np.float32(weight), np.zeros((5, 12), np.int32), 1, levels)
        expected = np.quantile(np.repeat(np.float64(values), weight), levels, method="averaged_inverted_cdf")
        np.testing.assert_array_equal(result[:, 0], np.float32(expected))


@pytest.mark.core
def test_keys_order_as_the_values_do():
    a, b = pairs()
    for to_keys, from_keys in ((keys.to_keys, keys.from_keys), (jax.jit(keys.to_keys), jax.jit(keys.from_keys))):
        left, right, known = np.asarray(to_keys(a)), np.asarray(to_keys(b)), ~np.isnan(a) & ~np.isnan(b)
        np.testing.assert_array_equal((left < right)[known], a[known] < b[known])
        np.testing.assert_array_equal(left == keys.MISSING, np.isnan(a))
        assert_same_bits(from_keys(left), np.where(a == 0, np.float32(0), a))


@pytest.mark.parametrize("size", [1, 31, 255, 256, 1023, 70_000])
def test_binary_search_in_several_tables(size):
    rng = np.random.default_rng(0)
    tables = np.sort(rng.integers(-size, size, (2, size), np.int32))
    wanted = np.append([[keys.MISSING] * 2, [keys.BEYOND] * 2], rng.integers(-size, size + 1, (500, 2), np.int32), 0)
    expected = [np.searchsorted(table, column) for table, column in zip(tables, wanted.T, strict=True)]
    np.testing.assert_array_equal(jax.jit(keys.count_below)(tables, np.int32([[0, 1]]), wanted).T, expected)


def test_draws_are_the_same_on_the_host_and_look_uniform():
    ids = np.arange(SIZE, dtype=np.int32)
    first, second = (hashing.draw(np.uint32(seed), ids) for seed in (0, 1))
    np.testing.assert_array_equal(jax.jit(hashing.draw)(np.uint32(0), ids), first)
    assert len(np.unique(first)) == SIZE
    for a, b in ((first, second), (first[1:], first[:-1])):
        counts = np.histogram2d(hashing.uniform(a), hashing.uniform(b), 16, [[0, 1], [0, 1]])[0]
        # Chi-squared with 255 degrees of freedom has mean 255 and deviation 23.
        assert 160 < np.sum((counts - 256) ** 2) / 256 < 350


@pytest.mark.gpu
@pytest.mark.parametrize("name", portable.__all__)
def test_the_cpu_and_the_default_device_give_the_same_bits(name):
    function, wild, tame = getattr(portable, name), pairs(), (spread(0, -20, 20), spread(1, -20, 20))
    count, shape = 1 + (name in ("add", "div", "mul")), (-1, 8) if name in ("sum", "softmax", "logsumexp") else (-1,)

    def first_output(*row):
        return jnp.ravel(function(*row))[0]

    @jax.jit
    def results(wild, tame):
        grad, curvature = jax.vmap(lambda *row: jax.jvp(jax.grad(first_output), row, row))(*tame)
        return function(*wild), function(*tame), grad, curvature

    inputs = [[x.reshape(shape) for x in operands[:count]] for operands in (wild, tame)]
    on_cpu, on_default = (results(*jax.device_put(inputs, jax.devices(kind)[0])) for kind in ("cpu", None))
    for part, a, b in zip(("any floats", "values", "gradients", "curvature"), on_cpu, on_default, strict=True):
        assert_same_bits(a, b, part)
