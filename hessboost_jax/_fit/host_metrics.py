"""Metrics that JAX cannot trace, such as scikit-learn's. `fit` computes them on the host after each round."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from hessboost_jax._boosting import validation
from hessboost_jax._boosting.state import State
from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._objectives.metrics import Metric, call_metric, resolve_metrics
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings import functions
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper


class Score(NamedTuple):
    """One metric's value in one round, in the form that LightGBM's own functions return."""

    name: str
    value: float
    higher_is_better: bool


def untraceable(
    metrics: Sequence[str | Metric] | None, objective: ResolvedObjective, config: Config, sets: Mapping[str, Dataset]
) -> tuple[Metric, ...]:
    """Those of `metrics` that cannot run in the compiled loop."""

    def traces(metric: Metric, rows: Dataset) -> bool:
        (scorer,) = resolve_metrics((metric,), objective, config, rows)
        margin = jax.ShapeDtypeStruct(objective.head.shape(rows.num_rows), np.float32)
        try:
            jax.eval_shape(lambda margin, rows: scorer.score(margin, rows, Hyper()), margin, rows)
        except Exception:
            # NumPy code fails on a tracer in many ways. A function that is simply wrong fails again on the host.
            return False
        return True

    own = (metric for metric in metrics or () if isinstance(metric, Metric))
    return tuple(metric for metric in own if not all(traces(metric, rows) for rows in sets.values()))


def scores_of(metrics: Sequence[Metric], state: State, padded: Dataset, sums: Array, rows: Dataset) -> list[Score]:
    """The metrics of the set `rows`. The loop knows it as `padded`, whose running sums are `sums`."""
    counted, index = row_arrays.counted(rows.weight), np.arange(rows.num_rows)
    # As in the loop, a row of weight 0 holds a copy of one that counts, as its own label may be anything.
    index = index if counted is None else np.where(counted, index, counted.argmax())
    margin, prediction = validation.predictions_of(state, padded, sums)
    weight = row_arrays.host_weights(rows.weight, rows.num_rows)

    def score(metric: Metric) -> Score:
        # Each gets copies of its own, which it may change.
        output, y = jax.tree.map(lambda x: np.asarray(x)[index], (margin if metric.raw else prediction, rows.y))
        return _read(metric, call_metric(metric, output, y, np.array(weight), on_host=True))

    return [score(metric) for metric in metrics]


def _read(metric: Metric, result: Any) -> Score:
    name, higher = str(metric.name), metric.higher_is_better or _is_sklearn_score(metric.function)
    if isinstance(result, tuple) and len(result) == 3 and isinstance(result[0], str):
        name, result, higher = result
    if not isinstance(result, numbers.Real) and getattr(result, "shape", None) != ():
        raise ValueError(
            f"Metric {name!r} must return one number for the whole data set, or (name, number, higher_is_better); got "
            f"{f'shape {result.shape}' if hasattr(result, 'shape') else type(result).__name__}."
        )
    return Score(name, float(result), bool(higher))


def _is_sklearn_score(function: Any) -> bool:
    """scikit-learn's metrics tell their direction by their names: those to be lowered end in _error or _loss."""
    function = getattr(function, "func", function)
    of_sklearn = (getattr(function, "__module__", None) or "").startswith("sklearn.")
    return of_sklearn and functions.name_of(function).endswith(("_score", "_corrcoef"))
