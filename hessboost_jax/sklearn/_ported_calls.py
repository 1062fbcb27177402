"""What code written for LightGBM or XGBoost passes to `fit`: their keywords, and their stock callbacks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from hessboost_jax._fit.callbacks import Round, listed
from hessboost_jax._formats import param_values
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike
from hessboost_jax.sklearn._evaluation import PerSet
from hessboost_jax.sklearn._translation import Given


class PortedFit(TypedDict, total=False):
    """The further keywords of `fit`."""

    verbose: bool | int | None
    early_stopping_rounds: int | None
    feature_name: Sequence[str] | Literal["auto"] | None
    eval_at: Sequence[int] | None
    base_margin: ArrayLike | None
    base_margin_eval_set: PerSet | None
    sample_weight_eval_set: PerSet | None
    xgb_model: Any


_XGBOOST_NAMES = {
    "init_score": "base_margin",
    "eval_init_score": "base_margin_eval_set",
    "eval_sample_weight": "sample_weight_eval_set",
    "init_model": "xgb_model",
}


def check_keywords(method: str, given: Mapping[str, Any], known: Any) -> None:
    """Raises unless all are keys of the `TypedDict` `known`."""
    for name in sorted(given.keys() - known.__annotations__.keys()):
        raise TypeError(f"{method} does not support {name!r}.{checks.suggestion(name, known.__annotations__)}")


def either(ported: Mapping[str, Any], **own: Any) -> list[Any]:
    """Each of these arguments of `fit`, whether it came under its own name or under XGBoost's."""
    check_keywords("fit", ported, PortedFit)
    for name, value in own.items():
        if value is not None and ported.get(_XGBOOST_NAMES[name]) is not None:
            raise ValueError(f"{name} and {_XGBOOST_NAMES[name]} are both given; keep one.")
    return [ported.get(_XGBOOST_NAMES[name]) if value is None else value for name, value in own.items()]


def read_call(given: Given, callbacks: Any, ported: Mapping[str, Any], has_sets: bool) -> None:
    """Adds to the parameters what the arguments of `fit` say of them."""
    values = given.values
    if (rounds := ported.get("early_stopping_rounds")) is not None:
        given.put("patience", param_values.limit("early_stopping_rounds", rounds), "fit's early_stopping_rounds")
    if (ranks := ported.get("eval_at")) is not None:
        given.put("eval_at", param_values.list_of(param_values.whole)("eval_at", ranks), "fit's eval_at")
    if ported.get("base_margin") is not None:
        # In XGBoost it replaces the starting score.
        values["boost_from_average"] = False
        given.drop("base_score", "base_margin replaces it")
    verbose = ported.get("verbose") or 0
    periods, own = [int(verbose) if isinstance(verbose, bool) else param_values.whole("verbose", verbose)], []
    for callback in (*listed(values.get("callbacks")), *listed(callbacks)):
        # By name, as neither library need be installed.
        match type(callback).__module__.partition(".")[0], type(callback).__name__:
            case "lightgbm", "_EarlyStoppingCallback":
                _stop_early(given, callback.stopping_rounds, callback.min_delta, "lightgbm.early_stopping")
                values["first_metric_only"] = values.get("first_metric_only") or callback.first_metric_only
            case "xgboost", "EarlyStopping":
                if any(each is not None for each in (callback.metric_name, callback.data, callback.maximize)):
                    raise ValueError(
                        "EarlyStopping's metric_name, data_name and maximize are not supported; leave them out. Early "
                        "stopping follows the first of fit's eval_metric, or else the last of the constructor's, on "
                        "the first set that is not the training set."
                    )
                _stop_early(given, callback.rounds, callback._min_delta, "EarlyStopping")
            case ("lightgbm", "_LogEvaluationCallback") | ("xgboost", "EvaluationMonitor"):
                periods.append(callback.period)
            case _:
                own.append(callback)
    logs = [functools.partial(_log, period) for period in periods if period > 0 and has_sets]
    values["callbacks"] = logs + own


def _stop_early(given: Given, rounds: int, min_delta: Any, name: str) -> None:
    given.put("patience", param_values.limit(name, rounds), name)
    # LightGBM takes one for each metric, of which only the first decides here.
    if min_delta := next(iter(listed(min_delta)), 0):
        given.put("min_delta", min_delta, name)


def _log(period: int, finished: Round) -> None:
    if finished.number % period == 0:
        print(finished)
