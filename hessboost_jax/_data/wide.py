"""Finds the columns that float32 would blur, and their tables of 64-bit cut points or levels."""

import numpy as np

from hessboost_jax._data import cuts
from hessboost_jax._data.schema import is_missing, narrow, widen


def _distinct(column: np.ndarray, weight: np.ndarray, missing: float | None) -> tuple[np.ndarray, np.ndarray]:
    column = widen(column)
    present = ~is_missing(column, missing) & (weight > 0)
    values, run = np.unique(column[present], return_inverse=True)
    return values, np.bincount(run, weight[present], len(values)).astype(np.int32)


def _meets_missing(narrowed: np.ndarray, missing: float | None) -> bool:
    return missing is not None and bool(np.any(narrowed == narrow(np.array(missing, np.float64))))


def _midpoints(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if low.dtype == np.int64:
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
