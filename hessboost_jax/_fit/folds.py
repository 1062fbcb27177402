"""Which fold each row is held out in. It runs on the host."""

import heapq
from typing import Any

import jax
import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._data.schema import numeric_array
from hessboost_jax._numerics import hashing
from hessboost_jax._settings import checks

SPLITS = ("plain", "stratified", "group")


def assign_folds(folds: Any, split: str | None, y: Any, group: Any, counted: np.ndarray, seed: int) -> np.ndarray:
    """int32[rows]. Every fold gets a row that is `counted`, and no group is divided.

    `group` numbers the groups from 0, or is None.
    """
    folds = row_arrays.flat(row_arrays.from_frame("folds", folds))
    if np.ndim(folds):
        if split is not None:
            raise ValueError(f"split={split!r} has no effect when folds gives each row's fold; leave it out.")
        return _given(folds, group, counted)
    count = checks.whole("folds", folds, 2)
    split = checks.choice("split", ("plain" if group is None else "group") if split is None else split, SPLITS)
    if split == "group" and group is None:
        raise ValueError("split='group' needs group, one id per row.")
    if split != "group" and group is not None:
        raise ValueError(f"split={split!r} would divide the rows of a group among folds; use split='group'.")
    draws = hashing.draw(hashing.draw(np.uint32(seed), hashing.Stream.FOLDS), np.arange(len(counted)))
    if split == "group":
        return _by_size(np.bincount(group, counted), draws, count)[group]
    if counted.sum() < count:
        raise ValueError(f"folds={count} needs as many rows of weight above 0; there are {counted.sum()}.")
    strata = _strata(y, counted, count) if split == "stratified" else np.zeros(len(counted))
    fold = np.empty(len(counted), np.int32)
    fold[np.lexsort((draws, strata, ~counted))] = np.arange(len(counted)) % count
    return fold


def _strata(y: Any, counted: np.ndarray, count: int) -> np.ndarray:
    """The labels if they are whole numbers; else runs of `count` neighbouring labels."""
    y = row_arrays.flat(y)
    if not isinstance(y, np.ndarray | jax.Array) or y.ndim != 1:
        raise ValueError("split='stratified' needs y of shape [rows]. For other labels, give each row's fold in folds.")
    y = np.where(counted, np.asarray(y), 0)
    return y if np.all(y == np.floor(y)) else np.argsort(np.lexsort((y, ~counted))) // count


def _by_size(sizes: np.ndarray, draws: np.ndarray, count: int) -> np.ndarray:
    """Each group's fold. The largest group left goes to the smallest fold."""
    if np.count_nonzero(sizes) < count:
        raise ValueError(f"folds={count} needs as many groups of weight above 0; there are {np.count_nonzero(sizes)}.")
    fold, loads = np.empty(len(sizes), np.int32), [(0.0, number) for number in range(count)]
    for group in np.lexsort((draws[: len(sizes)], -sizes)):
        load, number = loads[0]
        fold[group] = number
        heapq.heapreplace(loads, (load + sizes[group], number))
    return fold


def _given(folds: Any, group: Any, counted: np.ndarray) -> np.ndarray:
    fold, rows = np.asarray(numeric_array("folds", folds)), len(counted)
    if fold.shape != (rows,) or fold.dtype.kind not in "iu":
        raise ValueError(
            f"folds must be a count, or an integer for each of the {rows} rows; got {fold.dtype}{list(fold.shape)}."
        )
    row_arrays.refuse_rows("folds", fold, (fold >= 0) & (fold < rows), "numbered from 0, with no gaps")
    fold = fold.astype(np.int32)
    sizes = np.bincount(fold, counted, minlength=2)
    if not sizes.all():
        raise ValueError(f"Fold {np.argmin(sizes)} has no row of weight above 0. Number two or more folds from 0.")
    if group is not None:
        first = np.unique(group, return_index=True)[1]
        row_arrays.refuse_rows("folds", fold, fold == fold[first[group]], "the same for all rows of a group")
    return fold
