"""Where to cut one column into bins. Integer arithmetic on keys, so NumPy and every JAX device agree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hessboost_jax._numerics import floats, keys
from pallas_kernels.runtime.metal import set_at

_ONE = np.float32(1).view(np.int32)


class Chosen(NamedTuple):
    """A column's edges or levels, and what they were chosen from.

    Attributes:
        table: The edges or the levels.
        values: The lowest distinct keys, at most as many as `table` has room for.
        weight: Their weights.
        count: The number of distinct keys.
    """

    table: Any
    values: Any
    weight: Any
    count: Any


def _chosen(table: Any, values: Any, weight: Any) -> Chosen:
    return Chosen(table, values[: len(table)], weight[: len(table)], (weight > 0).sum(dtype=np.int32))


def _exponent(x: Any) -> Any:
    return (x.astype(np.float32).view(np.int32) >> 23) - np.int32(127)


def integer_weights(weight: Any) -> Any:
    """Flushed float32 weights as int32 that sum to at most 2**30, scaled by a power of two and rounded up."""
    xp = keys.namespace(weight)

    def scaled(power: Any) -> Any:
        # Adding to the exponent's bits multiplies by 2**power with no float arithmetic.
        bits = xp.maximum(weight.view(np.int32) + (power << 23), _ONE)
        return xp.where(weight > 0, xp.ceil(bits.view(np.float32)).astype(np.int32), np.int32(0))

    # The first scale is safe for any weights. Their sum at that scale tells how much finer the second can be.
    coarse = np.int32(29 - weight.size.bit_length()) - _exponent(xp.maximum(weight.max(), floats.TINY))
    return scaled(coarse + np.int32(29) - _exponent(xp.maximum(scaled(coarse).sum(dtype=np.int32), 1)))


def weighed_values(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values, and the int32 weight of each."""
    if weight.size and weight.min() == weight.max():  # Then a sort will do, which is far quicker than an argsort.
        values, counts = np.unique(values, return_counts=True)
        return values, counts.astype(np.int32) * weight[0]
    values, run = np.unique(values, return_inverse=True)
    return values, np.bincount(run, weight, len(values)).astype(np.int32)


def distinct(column: Any, weight: Any) -> tuple[Any, Any]:
    """The sorted distinct keys that are present, and their weights. JAX results are padded with weight 0."""
    if isinstance(column, np.ndarray):
        present = (column != keys.MISSING) & (weight > 0)
        return weighed_values(column[present], weight[present])
    column = jnp.where((column == keys.MISSING) | (weight == 0), keys.BEYOND, column)
    column, weight = lax.sort((column, jnp.where(column == keys.BEYOND, 0, weight)), num_keys=1, is_stable=False)
    place = jnp.cumsum(column != jnp.concatenate([column[:1], column[:-1]]), dtype=jnp.int32)
    return jnp.full_like(column, keys.BEYOND).at[place].min(column), jax.ops.segment_sum(weight, place, column.size)


def choose_cuts(weight: Any, max_bins: int) -> Any:
    """Whether to cut between each distinct value and the next, for at most `max_bins` bins.

    Few values get a bin each. Otherwise a value with over two bins' worth of weight gets its own, and the remaining
    cuts fall at equal steps of the others' weight, of which no value may count for more than a step.
    """
    xp = keys.namespace(weight)
    heavy = weight > 2 * (weight.sum(dtype=np.int32) // max_bins + 1)
    beside_heavy = (heavy[:-1] | heavy[1:]) & (weight[1:] > 0)
    bins_left = xp.maximum(max_bins - beside_heavy.sum(dtype=np.int32), 1)
    light = xp.where(heavy, np.int32(0), weight)
    # Capping the weights shortens the step, which lowers the cap; so it is repeated.
    for _ in range(4):
        light = xp.minimum(light, light.sum(dtype=np.int32) // bins_left + 1)
    step = light.sum(dtype=np.int32) // bins_left + 1
    # A value belongs to the step in which its middle lies.
    place = (xp.cumsum(light, dtype=np.int32) - (light >> 1)) // step
    few = (weight > 0).sum(dtype=np.int32) <= max_bins
    return (few | beside_heavy | (place[:-1] != place[1:])) & (weight[1:] > 0)


def _halve(key: Any) -> Any:
    xp = keys.namespace(key)
    half = keys.from_keys(key) * np.float32(0.5)
    return xp.where(xp.abs(half) < floats.TINY, np.float32(0), half)


def midpoints(low: Any, high: Any) -> Any:
    """A key halfway between the values of two keys: at least `low` and below `high`."""
    xp = keys.namespace(low)
    with np.errstate(invalid="ignore", under="ignore"):
        return xp.maximum(low, xp.minimum(keys.to_keys(_halve(low) + _halve(high)), high - 1))


def gather(values: Any, chosen: Any, size: int) -> Any:
    """The chosen values in order, padded with `BEYOND`. JAX drops those beyond `size`."""
    if isinstance(values, np.ndarray):
        return np.pad(values[chosen], (0, size - chosen.sum()), constant_values=keys.BEYOND)
    place = jnp.where(chosen, jnp.cumsum(chosen, dtype=jnp.int32) - 1, size)
    return set_at(jnp.full(size, keys.BEYOND), values, place)


def edges(column: Any, weight: Any, max_bins: int) -> Chosen:
    """The table is int32[max_bins]: the highest key of each bin. The last bin's, and any padding, is `BEYOND`."""
    values, weight = distinct(column, weight)
    low, high, chosen = values[:-1], values[1:], choose_cuts(weight, max_bins)
    if isinstance(values, np.ndarray):  # With shapes free to vary, only the few that are chosen need a midpoint.
        low, high, chosen = low[chosen], high[chosen], chosen[chosen]
    return _chosen(gather(midpoints(low, high), chosen, max_bins), values, weight)


def edges_by_rank(values: np.ndarray, weight: np.ndarray, max_bins: int) -> np.ndarray | None:
    """The table of `edges` for float32 values of equal weight, none of which fills a quarter of a bin; else None.

    No value is then heavy or capped, so each step ends at a known rank, and the sort is the only work that grows with
    the sample. That is a tenth of the time, for most columns of real numbers.
    """
    if not len(weight) or (each := int(weight.min())) < 2 or each != weight.max():
        return None
    values = np.sort(values)
    values = values[: np.searchsorted(values, np.float32("nan"))]
    longest = len(values) // (4 * max_bins)
    if not longest or (values[longest:] == values[:-longest]).any():
        return None
    total = each * len(values)
    ends = np.arange(0, total, total // max_bins + 1)[1:]
    first, stop = (np.searchsorted(values, values[ends // each], side) for side in ("left", "right"))
    # As in `choose_cuts`, the value that a step ends in goes with its middle.
    above = np.where(each * stop - (each * (stop - first) >> 1) >= ends, first, stop)
    above = above[above < len(values)]
    found = midpoints(keys.to_keys(values[above - 1]), keys.to_keys(values[above]))
    return gather(found, np.ones(len(found), bool), max_bins)


def heaviest(weight: Any, count: int) -> Any:
    """Which values are among the `count` heaviest. Of equal ones, the lower are taken."""
    if len(weight) <= count:
        return weight > 0
    xp = keys.namespace(weight)
    least = xp.sort(weight)[len(weight) - count]
    room = count - (weight > least).sum(dtype=np.int32)
    return (weight > 0) & ((weight > least) | ((weight == least) & (xp.cumsum(weight == least) <= room)))


def levels(column: Any, weight: Any, max_levels: int) -> Chosen:
    """The table is int32[max_levels]: the sorted keys of the heaviest levels, padded with `BEYOND`."""
    values, weight = distinct(column, weight)
    return _chosen(gather(values, heaviest(weight, max_levels), max_levels), values, weight)
