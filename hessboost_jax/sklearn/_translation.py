"""From an estimator's parameters, under whichever names, to the settings of `fit`.

A declared name keeps this library's meaning and default, and an alias takes them over. So the peers' values are read as
`from_params` reads them, but none is rescaled, and none of the peers' defaults is filled in.
"""

import dataclasses
import re
from typing import Any

import numpy as np

from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._data.bins import MAX_BINS, SAMPLE_SIZE
from hessboost_jax._fit.callbacks import listed
from hessboost_jax._formats import param_draft as shared
from hessboost_jax._formats import param_names as names
from hessboost_jax._formats import param_values
from hessboost_jax._formats.param_draft import CONFIG_FIELDS, Draft
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.metrics import EstimatorMetric, Metric
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import RANGES, Hyper
from hessboost_jax._typing import ImportanceKind
from hessboost_jax._warnings import warn
from hessboost_jax.sklearn._columns import Columns
from hessboost_jax.sklearn._parameters import Parameters

_IMPORTANCE_KINDS: dict[str, ImportanceKind] = {
    "split": "count",
    "gain": "gain",
    "weight": "count",
    "total_gain": "gain",
}
_RENAMED = {"boosting": "boosting_type", "max_leaves": "num_leaves"}
_ONLY_OURS = tuple(DEFINITIONS.keys() - names.OBJECTIVES.keys())
_LIGHTGBM_DEFAULTS = {"reg_lambda": 0, "subsample_freq": 0, "max_leaves": 31}
"""Those that are not ours. An alias overrides them too, as `get_params` of its estimators lists them beside one."""
_PASSED_ON = ("missing", "categorical", "base_score", "callbacks")


@dataclasses.dataclass
class Given(Draft):
    """The parameters that are set, by the keys of `param_names.SETTINGS`.

    Attributes:
        declared: The keys that were set under the estimator's own names.
        library: The peer whose parameters these are, if there are any of a peer's and they tell.
    """

    declared: set[str] = dataclasses.field(default_factory=set)
    library: str | None = None


def read(estimator: Parameters, columns: Columns) -> Given:
    """The parameters that are not left at their defaults. Two that set one thing to different values are an error."""
    given, own = Given(), next(cls for cls in type(estimator).__mro__ if cls.__module__.startswith(__package__))
    aliased = {names.KEYS.get(name) for name in estimator._ported if getattr(estimator, name) is not None}
    for field in dataclasses.fields(estimator):
        key, value = names.KEYS.get(field.name, field.name), getattr(estimator, field.name)
        if key in aliased and _is_default(value, _LIGHTGBM_DEFAULTS.get(key)):
            continue
        value = 0 if key == "subsample_freq" and value is None else value
        if not _is_default(value, getattr(own, field.name, None)):
            given.declared.add(key)
            _read_declared(given, key, field.name, columns.by_position(key, field.name, value))
    for name in estimator._ported:
        if (value := getattr(estimator, name)) is not None:
            _read_ported(given, name, columns.by_position(names.KEYS.get(name, name), name, value), own)
    if ported := [
        *estimator._ported,
        *(name for name in ("eval_metric", "base_score") if name in given.given.values()),
    ]:
        given.library = shared.library_of(given, ported, None)
    return given


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (np.isscalar(value) and bool(value == default))


def _read_declared(given: Given, key: str, name: str, value: Any) -> None:
    if key == "missing" and value != value:
        return  # NaN, which is XGBoost's default, is missing in any case.
    if key == "metrics":
        _put_metrics(given, name, value)
    elif name not in names.KEYS or key in ("seed", "missing") or (key == "objective" and value in _ONLY_OURS):
        given.put(key, value, name)
    elif np.isscalar(value):
        shared.read(given, name, value)
    elif value is not None:
        is_list = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
        given.put(key, tuple(value) if is_list else value, name)


def _read_ported(given: Given, name: str, value: Any, own: type) -> None:
    if name in names.THREADS:
        given.put("n_jobs", param_values.whole(name, value), name)
    elif name in names.UNBALANCED and hasattr(own, "is_unbalance"):
        given.put("is_unbalance", param_values.flag(name, value), name)
    elif name == "verbosity" and param_values.number(name, value) <= 0:
        given.values.setdefault("verbose", 0)
    elif names.KEYS.get(name) == "metrics":
        _put_metrics(given, name, value)
    elif name not in names.NO_EFFECT and value is not None:
        shared.read(given, name, value)


def _with_functions(metrics: Any) -> list[Any]:
    return [EstimatorMetric(each) if callable(each) else each for each in listed(metrics)]


def _put_metrics(given: Given, name: str, value: Any) -> None:
    """Names in any of the peers' forms, and functions."""
    read = [
        (each,) if callable(each) or isinstance(each, Metric) else param_values.metrics(name, each) or ()
        for each in _with_functions(value)
    ]
    if metrics := sum(read, ()):
        given.put("metrics", metrics, name)


def importance_kind(name: Any) -> ImportanceKind:
    """What `feature_importance` calls an `importance_type`."""
    return _IMPORTANCE_KINDS[checks.choice("importance_type", "split" if name is None else name, _IMPORTANCE_KINDS)]


def settings(given: Given, metrics: Any, has_sets: bool) -> tuple[Config, Hyper, dict[str, Any]]:
    """`fit`'s config, hyper and options, once the objective is settled. `metrics` are those given to `fit`."""
    values = given.values
    importance_kind(values.get("importance_type"))
    if not has_sets and (values.get("patience") or metrics is not None):
        raise ValueError(f"{given.given['patience'] if metrics is None else 'eval_metric'} needs an eval_set.")
    if values.get("min_delta") and not values.get("patience"):
        raise ValueError(f"{given.given['min_delta']} needs early_stopping_rounds.")
    _tree_size(given)
    for translate in (shared.objective_settings, shared.boosting, shared.columns):
        translate(given, given.library)
    shared.sampling(given, None)  # Here `subsample` works without a frequency, whoever's the other names are.
    # A dump of a peer's estimator is full of defaults, which are not worth a warning.
    for key in [key for key in RANGES.keys() & values.keys() if _is_default(values[key], getattr(Hyper, key))]:
        del values[key]
    shared.drop_unused(given, keep=given.declared)
    options = {"metrics": _metrics(given, metrics) if has_sets else None} | _options(given)
    try:
        config = Config(**{key: values.pop(key) for key in CONFIG_FIELDS if key in values})
        hyper = Hyper(**{key: values[key] for key in (*RANGES, "loss_params") if key in values})
    except (TypeError, ValueError) as error:
        renamed = _RENAMED | given.given
        raise type(error)(re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), str(error))) from None
    if remarks := given.remarks():
        warn(f"{remarks[0].upper() if given.unused else remarks[0]}{remarks[1:]}.")
    return config, hyper, options


def _tree_size(given: Given) -> None:
    values = given.values
    if given.given.get("max_leaves") == "max_leaves" and values["max_leaves"] == 0 and "max_depth" not in values:
        del values["max_leaves"]  # XGBoost's default, which leaves the size to its default depth.
    if given.given.get("growth") == "grow_policy" or values.get("max_leaves") == 0:
        shared.tree_size(given, None)
        return
    depth = values["max_depth"] = values.get("max_depth") or None
    if given.library == names.XGBOOST and (depth or 0) >= 5 and not values.keys() & {"max_leaves", "growth"}:
        given.notes.append("max_depth limits leaf-wise trees of 31 leaves; for XGBoost's, add grow_policy='depthwise'")


def _metrics(given: Given, of_fit: Any) -> Any:
    """Those of `fit`, and then those of the constructor, as in LightGBM."""
    values, first = given.values, _with_functions(of_fit)
    library = names.OWNERS.get(given.given.get("metrics", ""), names.LIGHTGBM)
    if "eval_at" in values:
        values["metrics"], first, library = (*first, *values.get("metrics", ())) or ("ndcg",), [], names.LIGHTGBM
    if "metrics" not in values:
        return None if of_fit is None else first
    shared.metrics(given, library)
    return [*first, *(metric for metric in values["metrics"] if metric not in first)]


def _options(given: Given) -> dict[str, Any]:
    values = given.values

    def whole(key: str, default: int, low: int, high: int) -> int:
        return checks.whole(given.given.get(key, key), values.get(key, default), low, high)

    seed = values.get("seed")
    draws = isinstance(seed, np.random.RandomState | np.random.Generator)
    return {key: values.get(key) for key in _PASSED_ON} | {
        "num_rounds": whole("num_rounds", 100, 0, MAX_ROUNDS),
        "max_bins": whole("max_bins", 255, 2, MAX_BINS),
        "sample_size": whole("sample_size", SAMPLE_SIZE, 1, 1 << 24),
        "patience": whole("patience", 0, 0, MAX_ROUNDS) or None,
        "min_delta": values.get("min_delta", 0.0),
        "seed": int.from_bytes(seed.bytes(4), "little") if draws else whole("seed", 0, 0, 2**32 - 1),  # type: ignore[union-attr]
        "progress": bool(values["verbose"] > 0) if "verbose" in values else None,
    }
