"""Partial dependence: the mean prediction as some features are set to each point of a grid."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._data.inputs import check_features, prepare
from hessboost_jax._data.unseen import check_levels, collecting
from hessboost_jax._explain import grids
from hessboost_jax._explain.mean_margins import mean_margins
from hessboost_jax._model.model import Model, rounds_on_host
from hessboost_jax._model.predict import predict
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import is_tracing
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike, Features, RowValues

_BLOCK_CELLS = 1 << 22
_MOST_POINTS = 1 << 24


def partial_dependence(
    model: Model,
    X: Features,
    features: int | str | Sequence[int | str],
    *,
    grid: ArrayLike | Sequence[ArrayLike | None] | None = None,
    grid_resolution: int = 100,
    percentiles: tuple[float, float] = (0.05, 0.95),
    weight: RowValues | None = None,
    raw: bool = False,
) -> tuple[Any, np.ndarray]:
    """The mean prediction over the rows of `X`, with `features` set to each point of a grid. It cannot be traced.

    The grid and the means are those of scikit-learn 1.10's `partial_dependence` with `method="brute"`.

    Args:
        model: A trained model.
        X: Rows [rows, features], as for `predict`.
        features: A column's name or its number in the model; or a list of them, which vary together.
        grid: The values to try, as `X` would hold them; NaN or None is a missing value. For a list of features it is
            a list, in which None asks for the default.
        grid_resolution: By default a feature takes so many evenly spaced values. One with fewer distinct values in `X`
            takes those, and so does a categorical one.
        percentiles: The ends of those evenly spaced values, as shares of the column's known values.
        weight: Each row's weight in the mean.
        raw: Average the margins, without the link. That is much quicker for a large grid, unless the model has none.

    Returns:
        `grid` and `average`, on the host. For one feature they are its values [points] and float32[points]. For a list
        they are a list of each one's values, and an array with an axis for each. A model with an axis of outputs adds
        it last.

    Examples:
        >>> grid, average = hb.partial_dependence(model, X, 0, grid=[-1.0, 0.0, 1.0])
        >>> bool(average[0] < average[1] < average[2])
        True
        >>> grid, average = hb.partial_dependence(model, X, [0, 1], grid_resolution=5)
        >>> len(grid), average.shape
        (2, (5, 5))
    """
    if is_tracing() or is_traced(model, X):
        raise TypeError("partial_dependence runs on the host; call it outside jit and vmap.")
    rounds_on_host(model, "partial_dependence")
    schema, raw = model.schema, checks.flag("raw", raw)
    x = check_features(schema, X)
    x = np.asarray(x) if isinstance(x, jax.Array) else x
    if x.ndim != 2 or not len(x):
        raise ValueError(f"X must have shape [rows, features], with at least one row; got {x.shape}.")
    check_levels(schema, model.levels, x)
    weight = row_arrays.host_weights(row_arrays.weights(weight, len(x)), len(x)).astype(np.float64)
    numbers, is_single = grids.feature_numbers(schema, features), isinstance(features, str) or not np.ndim(features)
    given = [grid] if is_single else [None] * len(numbers) if grid is None else checks.sequence("grid", grid)
    if len(given) != len(numbers):
        raise ValueError(f"grid must have an entry for each of the {len(numbers)} features; it has {len(given)}.")
    spacing = grids.read_spacing(grid_resolution, percentiles)
    axes = [
        grids.default_axis(schema, x, number, *spacing) if values is None else grids.read_axis(schema, number, values)
        for number, values in zip(numbers, given, strict=True)
    ]
    if (points := math.prod(len(axis.values) for axis in axes)) > _MOST_POINTS:
        raise ValueError(f"The grid has {points:,} points. Lower grid_resolution, or vary fewer features together.")
    # Values that no split tells apart have one mean, so only the first of them is tried.
    cells = [grids.distinct_cells(model, number, axis) for number, axis in zip(numbers, axes, strict=True)]
    tried = np.stack(np.meshgrid(*(encoded for encoded, _ in cells), indexing="ij"), -1)
    average = _average(model, x, weight / weight.sum(), numbers, tried.reshape(-1, len(numbers)), raw)
    average = average.reshape(*tried.shape[:-1], *average.shape[1:])[np.ix_(*(cell for _, cell in cells))]
    values = [grids.as_given(axis) for axis in axes]
    return values[0] if is_single else values, average


def _average(
    model: Model, x: Any, shares: np.ndarray, features: list[int], points: np.ndarray, raw: bool
) -> np.ndarray:
    """float32[points, ...] for prepared points [points, features], a block of rows at a time."""
    mean = mean_margins if raw or model.head.link == "identity" else _mean_predictions
    height = max(1, _BLOCK_CELLS // x.shape[1])
    blocks = (slice(first, first + height) for first in range(0, len(x), height))
    total: Any = sum(mean(model, prepare(model.schema, x[own]), shares[own], features, points) for own in blocks)
    return total.astype(np.float32)


def _mean_predictions(
    model: Model, rows: np.ndarray, shares: np.ndarray, features: list[int], points: np.ndarray
) -> np.ndarray:
    """As `mean_margins`, but after the link: every row is predicted at every point."""

    def at(points: np.ndarray) -> np.ndarray:
        changed = np.repeat(rows[None], len(points), 0)
        changed[:, :, features] = points[:, None]
        with collecting():  # The levels of X have been checked.
            predictions = predict(model, changed)
        if not hasattr(predictions, "shape"):
            raise TypeError("This model's link gives several arrays, and partial_dependence takes one. Set raw=True.")
        return np.tensordot(shares, np.asarray(predictions, np.float64), (0, 1))

    step = max(1, _BLOCK_CELLS // rows.size)
    return np.concatenate([at(points[first : first + step]) for first in range(0, len(points), step)])
