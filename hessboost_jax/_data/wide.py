"""Finds the columns that float32 would blur, and their tables of 64-bit cut points or levels."""

from collections.abc import Sequence

import numpy as np

from hessboost_jax._data import cuts
from hessboost_jax._data.schema import is_missing, narrow, to_pairs, widen
from hessboost_jax._numerics import keys

_INFINITY = int(keys.to_keys(np.array(np.inf, np.float32)))


def _distinct(column: np.ndarray, weight: np.ndarray, missing: float | None) -> tuple[np.ndarray, np.ndarray]:
    column = widen(column)
    present = ~is_missing(column, missing) & (weight > 0)
    return cuts.weighed_values(column[present], weight[present])


def _meets_missing(narrowed: np.ndarray, missing: float | None) -> bool:
    return missing is not None and bool(np.any(narrowed == narrow(np.array(missing, np.float64))))


def _midpoints(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if low.dtype == np.int64:  # Halved first, as the sum could overflow.
        return (low >> 1) + (high >> 1) + (low & high & 1)
    with np.errstate(invalid="ignore", under="ignore"):
        return np.fmax(low, np.minimum(low / 2 + high / 2, np.nextafter(high, -np.inf)))


def cut_table(column: np.ndarray, weight: np.ndarray, missing: float | None, max_bins: int) -> np.ndarray | None:
    """A numeric column's full-width cut points, or None if float32 ones serve.

    They serve unless narrowing merges values that would each have a bin, or moves over a quarter of a bin's weight
    onto one value.
    """
    values, weight = _distinct(column, weight, missing)
    narrowed = narrow(values)
    blurred = _meets_missing(narrowed, missing)
    starts = np.flatnonzero(np.concatenate([[True], narrowed[1:] != narrowed[:-1]]))
    if len(starts) < len(values):
        moved = np.add.reduceat(weight, starts) - np.maximum.reduceat(weight, starts)
        # A few values in a large sample collide by chance; that alone must not make a column wide.
        crowded = np.diff(starts, append=len(values)) > 2
        few = len(values) <= max_bins
        blurred |= few or bool(np.any((moved > weight.sum() // (4 * max_bins)) & (crowded | (len(starts) < max_bins))))
    return _midpoints(values[:-1], values[1:])[cuts.choose_cuts(weight, max_bins)] if blurred else None


def level_table(column: np.ndarray, weight: np.ndarray, missing: float | None, max_levels: int) -> np.ndarray | None:
    """A categorical column's full-width levels, or None if float32 tells each from every other whole number."""
    values, weight = _distinct(column, weight, missing)
    if np.all(np.abs(narrow(values)) < 2**24) and not _meets_missing(narrow(values), missing):
        return None
    return values[cuts.heaviest(weight, max_levels)]


def _last_values(thresholds: np.ndarray) -> np.ndarray:
    """As pairs, the highest int64 or float64 whose float32 key is at most each threshold."""
    low, high = (
        np.clip(keys.from_keys(key).astype(np.float64), -(2.0**128), 2.0**128) for key in (thresholds, thresholds + 1)
    )
    middle = (low + high) / 2
    rounds_up = keys.to_keys(narrow(middle)) > thresholds
    # Here integers lie closer together than floats do.
    coarse = (np.abs(middle) > 2.0**53) & (np.abs(middle) <= 2.0**63)
    pairs = to_pairs(np.where(rounds_up & ~coarse, np.nextafter(middle, -np.inf), middle))
    pairs.imag = np.where(rounds_up & coarse, -1, 0)
    return pairs


def _from_pairs(pairs: np.ndarray) -> np.ndarray:
    """Pairs as int64 or float64, if one of them holds all."""
    if np.all((pairs.real == np.floor(pairs.real)) & (np.abs(pairs.real) < 2.0**63)):
        return pairs.real.astype(np.int64) + pairs.imag.astype(np.int64)
    return pairs if pairs.imag.any() else pairs.real.copy()


def unite(
    tables: Sequence[np.ndarray | None], used: Sequence[np.ndarray], *, categorical: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """One table for a column from several sides', and the thresholds or levels that each side has `used` as its keys.

    A side without a table has float32 keys. A threshold above all values becomes `BEYOND`, and one below all, -1.
    """
    entries, meanings = [], []
    for table, key in zip(tables, used, strict=True):
        if table is None:
            inside = (key >= -_INFINITY) & (key < _INFINITY + categorical)
            values = to_pairs(keys.from_keys(key[inside])) if categorical else _last_values(key[inside])
        else:
            inside = (key >= 0) & (key < len(table))
            values = to_pairs(table)[key[inside]]
        entries.append(values if table is None else to_pairs(table))
        meanings.append((inside, values))
    union = np.unique(np.concatenate(entries))
    moved = [np.where(key < 0, np.int32(-1), keys.BEYOND) for key in used]
    for key, (inside, values) in zip(moved, meanings, strict=True):
        key[inside] = np.searchsorted(union, values)
    whole = [table for table in tables if table is not None and len(table) == len(union)]
    return whole[0] if whole else _from_pairs(union), moved
