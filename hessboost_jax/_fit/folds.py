"""Which rows each fold trains on, and which it holds out. It runs on the host."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.schema import numeric_array
from hessboost_jax._numerics import hashing
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike

SPLITS = ("plain", "stratified", "group")


class Splitter(Protocol):
    """One of scikit-learn's, or anything like it."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[Any, Any]]: ...


Folds: TypeAlias = int | np.integer | ArrayLike | Splitter | Iterable[tuple[ArrayLike, ArrayLike]]


class Splits(NamedTuple):
    """bool[folds, rows]: the rows that each fold trains on, and those that score it. A row may be in neither."""

    trains: np.ndarray
    holds: np.ndarray

    @property
    def fold(self) -> np.ndarray:
        """int32[rows]: the last fold that holds each row out, or -1."""
        return np.where(self.holds.any(0), len(self.holds) - 1 - self.holds[::-1].argmax(0), -1).astype(np.int32)


def make_splits(
    folds: Any, split: str | None, data: Dataset, objective: ResolvedObjective, seed: int, given: tuple[Any, Any, Any]
) -> Splits:
    """The folds of unpadded `data`. `given` is the caller's own X, y and group, for a splitter to read."""
    counted = row_arrays.host_weights(data.weight, data.num_rows) > 0
    group = None if data.queries is None else np.asarray(data.queries.of_row)
    # pandas gives a column or a label named "split" as an attribute.
    is_splitter = callable(getattr(folds, "split", None)) and not isinstance(folds, str | bytes)
    is_splitter = is_splitter and not hasattr(folds, "__array__")
    is_pairs = isinstance(folds, list | tuple) and all(isinstance(each, list | tuple) for each in folds[:1])
    if is_splitter or is_pairs or isinstance(folds, Iterator):
        if split is not None:
            raise ValueError(f"split={split!r} has no effect when folds gives each fold's rows; leave it out.")
        return _from_pairs(folds.split(*given) if is_splitter else folds, group, counted)
    strata = data.y if objective.survival is None else np.asarray(objective.survival.events(data.y), np.int32)
    fold = assign_folds(folds, split, strata, group, counted, seed)
    holds = fold == np.arange(fold.max() + 1)[:, None]
    return Splits(~holds, holds)


def _from_pairs(pairs: Iterable[Any], group: Any, counted: np.ndarray) -> Splits:
    masks = []
    for number, pair in enumerate(pairs):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(
                f"Fold {number} must be a pair: the numbers of its training rows, and of its held-out rows."
            )
        trains, holds = (
            _mask(f"The {part} rows of fold {number}", rows, group, counted)
            for part, rows in zip(("training", "held-out"), pair, strict=True)
        )
        if (trains & holds).any():
            raise ValueError(f"Fold {number} both trains on row {np.argmax(trains & holds)} and holds it out.")
        masks.append((trains, holds))
    if not masks:
        raise ValueError("folds gave no fold. If it is a generator, it may have been used up.")
    return Splits(*map(np.stack, zip(*masks, strict=True)))


def _mask(name: str, numbers: Any, group: Any, counted: np.ndarray) -> np.ndarray:
    numbers, mask = np.asarray(numbers), np.zeros(len(counted), bool)
    if numbers.size:
        if numbers.ndim != 1 or numbers.dtype.kind not in "iu" or numbers.min() < 0 or numbers.max() >= len(mask):
            raise ValueError(f"{name} must be a list of row numbers, from 0 to {len(mask) - 1}.")
        mask[numbers] = True
    if mask.sum() < numbers.size:
        raise ValueError(f"{name} have repeats. To count a row more than once, use weight.")
    if not (mask & counted).any():
        raise ValueError(f"{name} include none of weight above 0.")
    if group is not None and (left_out := np.isin(group, group[mask]) & ~mask).any():
        raise ValueError(
            f"{name} divide the group of row {np.argmax(left_out)}. Use a splitter that keeps groups whole."
        )
    return mask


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
