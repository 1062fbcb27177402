"""From the `metrics` argument to functions that score a data set."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats, sums
from hessboost_jax._objectives import named_metrics
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.formula import Formula, ScoredRows
from hessboost_jax._objectives.resolve import check_finite, on_host
from hessboost_jax._objectives.resolved import ResolvedObjective, counted_rows
from hessboost_jax._settings import checks, functions
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import all_rows, is_weighted
from hessboost_jax._typing import Scalar

_ALIASES = {
    "rmse": ("l2_root", "root_mean_squared_error"),
    "mse": ("l2", "mean_squared_error", "regression", "regression_l2"),
    "rmsle": ("root_mean_squared_log_error",),
    "r2": (),
    "mae": ("l1", "mean_absolute_error", "regression_l1"),
    "logloss": (
        *("binary_logloss", "binary", "cross_entropy", "xentropy"),
        *("multi_logloss", "mlogloss", "multiclass", "softmax"),
    ),
    "error": ("binary_error", "multi_error", "merror"),
    "auc": (),
    "average_precision": ("aucpr",),
    "ndcg": (),
    "map": ("mean_average_precision",),
    "concordance": ("c_index",),
    "poisson-nloglik": (),
    "gamma-nloglik": (),
    "tweedie-nloglik": (),
    "nll": (),
    **{name: each.metric_aliases for name, each in DEFINITIONS.items() if isinstance(each.metric, Formula)},
    "loss": (),
}
NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in (name, *aliases)}
"""The built-in metric that each accepted name stands for, apart from those with a number after an @."""
_HIGHER_IS_BETTER = ("auc", "average_precision", "ndcg", "map", "r2", "concordance")


@dataclasses.dataclass(frozen=True)
class Metric:
    """Your own metric, for `metrics=`.

    Attributes:
        function: `function(prediction, y, weight)`, a JAX function that returns one number for a whole data set.
            `weight` is all ones if the set has none. A row of weight 0 holds a copy of a row that counts. A first
            parameter that is named as the label, such as `y_true`, gets the label, and the second the prediction.
            `weight` may be keyword-only, also as `sample_weight`; a function without it cannot score a weighted set.
        name: The key in the history; by default the function's name.
        higher_is_better: The direction for early stopping.
        raw: Pass margins in place of predictions. Both include the offset.
    """

    function: Callable[..., Scalar]
    _: dataclasses.KW_ONLY
    name: str | None = None
    higher_is_better: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.function, Hashable):
            raise TypeError(f"Metric needs a hashable function(prediction, y, weight); got {self.function!r}.")
        if _weight_passing(self.function) is None:
            raise TypeError(f"A metric must be a JAX function(prediction, y, weight); {self.function!r} takes others.")
        if self.name is None:
            name = getattr(getattr(self.function, "func", self.function), "__name__", "")
            vars(self)["name"] = name if name.isidentifier() else "metric"
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"A Metric's name must be a non-empty string; got {self.name!r}.")
        for flag in ("higher_is_better", "raw"):
            vars(self)[flag] = checks.flag(flag, getattr(self, flag))


class EstimatorMetric(Metric):
    """A bare function that an estimator was given. LightGBM's and XGBoost's estimators pass the label first.

    So do ours, unless its names say otherwise or it is this library's own kind: a JAX function of three arguments.
    """


def _weight_passing(function: Callable[..., Any]) -> str | None:
    """How a metric takes weights: "third", by a keyword, or "never". None if it cannot be called as a metric."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # It has none.
        return "third"
    ways: dict[str, tuple[int, dict[str, None]]] = {"third": (3, {})}
    ways |= {name: (2, {name: None}) for name in ("weight", "weights", "sample_weight") if name in signature.parameters}
    for way, (count, named) in (ways | {"never": (2, {})}).items():
        with contextlib.suppress(TypeError):
            signature.bind(*range(count), **named)
            return way
    return None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A metric, resolved for one objective and the shapes of one data set.

    Attributes:
        name: The key in the history.
        higher_is_better: The direction for early stopping.
        score: `(margin, data, hyper) -> float32[]`, for margins in the caller's shape that include the offset.
    """

    name: str
    higher_is_better: bool
    score: Callable[[Array, Dataset, Hyper], Array]


def _parse(name: str) -> tuple[str, float | None]:
    """The built-in metric, and any number after its @: the ranks that it reads, or a variance power."""
    if match := re.fullmatch(r"(ndcg|map)@([1-9][0-9]*)|(tweedie-nloglik)@(1\.[0-9]*[1-9][0-9]*)", name):
        return match[1] or match[3], float(match[2] or match[4])
    if name not in NAMES:
        hint = ""
        if match := re.match(r"ndcg|map(?=[@_-])", name):
            hint = f" Did you mean '{match[0]}@10', or another whole number from 1?"
        elif name.startswith("tweedie-nloglik"):
            hint = " Did you mean 'tweedie-nloglik@1.5', or another power strictly between 1 and 2?"
        raise ValueError(
            f"Unknown metric {name!r}.{hint or checks.suggestion(name.lower(), [*NAMES, 'ndcg@10'])} The names are "
            f"{', '.join(_ALIASES)}, ndcg@k and map@k; for another, pass a Metric."
        )
    return NAMES[name], None


def normalise_metrics(metrics: Any) -> tuple[str | Metric, ...] | None:
    """`metrics` checked and hashable. None stands for the objective's own metric."""
    if metrics is None:
        return None
    result: dict[Any, str | Metric] = {}
    for metric in metrics if isinstance(metrics, list | tuple) else [metrics]:
        if isinstance(metric, str):
            _parse(metric)
        elif callable(metric):
            metric = Metric(metric)
        elif not isinstance(metric, Metric):
            raise TypeError(f"metrics must be a name, a function, a Metric, or a list of them; got {metric!r}.")
        name = metric if isinstance(metric, str) else metric.name
        if name in result:
            raise ValueError(f"metrics has {name!r} twice; drop one, or rename it with Metric(function, name=...).")
        result[name] = metric
    if not result:
        raise ValueError("metrics is empty; give at least one, or None for the objective's own.")
    return tuple(result.values())


def resolve_metrics(metrics: Any, objective: ResolvedObjective, config: Config, data: Dataset) -> tuple[Scorer, ...]:
    """The scorers, once each suits the objective and the data set. Labels are checked too if the host can see them."""
    check_finite(objective, data)
    return tuple(
        _named(metric, objective, config, data) if isinstance(metric, str) else _own(metric, objective, data)
        for metric in normalise_metrics(metrics) or (objective.metric,)
    )


def call_metric(metric: Metric, prediction: Any, y: Any, weight: Any, *, on_host: bool = False) -> Any:
    """Its function's result, with the arguments in the order and under the names that it takes."""
    way = str(_weight_passing(metric.function))
    as_peers = isinstance(metric, EstimatorMetric) and (on_host or way != "third")
    function = functions.prediction_first(metric.function, as_peers)
    if way == "third":
        return function(prediction, y, weight)
    return function(prediction, y, **{} if way == "never" else {way: weight})


def _own(metric: Metric, objective: ResolvedObjective, data: Dataset) -> Scorer:
    if _weight_passing(metric.function) == "never" and is_weighted(data):
        raise TypeError(
            f"Metric {metric.name!r} takes no weights, but these rows have some, as the folds of cross_validate always "
            "do. Give it a third parameter, weight."
        )

    def call(prediction: Array, y: Any, weight: Array) -> Any:
        try:
            return call_metric(metric, prediction, y, weight)
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                f"Metric {metric.name!r} runs in the compiled loop, so it must be a JAX function: write it with "
                "jax.numpy, not with NumPy or scikit-learn."
            ) from error

    def score(margin: Array, data: Dataset, _: Hyper) -> Array:
        (margin, y), weight = all_rows(data, (counted_rows(data, (margin, data.y)), data.row_weights))
        value = call(margin if metric.raw else objective.head.apply_link(margin), y, weight)
        if not isinstance(value, Array | np.ndarray | np.number | float | int) or jnp.ndim(value):
            raise ValueError(
                f"Metric {metric.name!r} must return one number for the whole data set; got "
                f"{f'shape {value.shape}' if hasattr(value, 'shape') else type(value).__name__}."
            )
        return floats.as_float(value)

    return Scorer(str(metric.name), metric.higher_is_better, score)


def _loss(name: str, objective: ResolvedObjective) -> Scorer:
    if (row_loss := objective.row_loss) is None:
        advice = (
            "Pass metrics= with another name or a Metric" if objective.metric == "loss" else f"Use {objective.metric!r}"
        )
        raise ValueError(f"Metric 'loss' is the mean of an Objective's loss, and this objective has none. {advice}.")

    def score(margin: Array, data: Dataset, hyper: Hyper) -> Array:
        return sums.mean(row_loss(margin, data, hyper), data.row_weights, data.axis)

    return Scorer(name, False, score)


def _named(name: str, objective: ResolvedObjective, config: Config, data: Dataset) -> Scorer:
    kind, number = _parse(name)
    if kind == "loss":
        return _loss(name, objective)
    formula = named_metrics.formula(name, kind, number, objective, config, data)
    if on_host(data):
        _check_labels(name, formula, data)

    def score(margin: Array, data: Dataset, hyper: Hyper) -> Array:
        margin, y = counted_rows(data, (floats.flush(margin), floats.flush(data.y)))
        rows = ScoredRows(objective.head, margin, y, data.row_weights, data.queries, data.axis)
        if formula.needs_all_rows:
            margins, labels, weights = all_rows(data, (margin, y, data.row_weights))
            rows = ScoredRows(objective.head, margins, labels, weights, None)
        value = formula.score(rows, hyper)
        readable = collectives.pall(jnp.all(formula.labels.holds(y)) & ~jnp.any(jnp.isnan(margin)), data.axis)
        return jnp.where(readable & ~jnp.isnan(value), value, np.float32("nan"))

    return Scorer(name, kind in _HIGHER_IS_BETTER, score)


def _check_labels(name: str, formula: Formula, data: Dataset) -> None:
    y, counted = np.asarray(data.y, np.float32), row_arrays.counted(data.weight)
    formula.labels.enforce("y", data.y, data.weight, f"metric {name!r}")
    if formula.lacks is not None and (lack := formula.lacks(y if counted is None else y[counted])):
        raise ValueError(f"Metric {name!r} is not defined on this data set: {lack}.")
