"""An accurate model in one call, with nothing to tune."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from hessboost_jax._autofit import portfolio, stages
from hessboost_jax._autofit.ensemble import ensemble
from hessboost_jax._autofit.race import MOST_STAGES, Race
from hessboost_jax._autofit.report import AutofitReport
from hessboost_jax._data import row_arrays
from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.folds import Folds, Splits, make_splits
from hessboost_jax._fit.interrupt import Interrupted, Listener
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.progress import Bar
from hessboost_jax._fit.run import Labels, Metrics, Run
from hessboost_jax._model.model import Model
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.builtin import ObjectiveName, names_where
from hessboost_jax._objectives.metrics import Scorer, normalise_metrics, resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._programs.program import to_device
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.grid import members_of
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax._warnings import warn

_MOST_SETTINGS = 1024
_CLASSIFIERS = names_where(lambda each: each.kind == "classification")


class AutofitOptions(TypedDict, total=False):
    """The keywords that the overloads of `autofit` share."""

    objective: ObjectiveName | Objective | None
    num_settings: int | None
    folds: Folds
    seed: int
    config: Config | None
    hyper: Hyper | None
    max_rounds: int | None
    metrics: Metrics | None
    weight: ArrayLike | None
    group: ArrayLike | None
    offset: ArrayLike | None
    categorical: Sequence[int | str] | None
    max_bins: int
    sample_size: int
    missing: float | None
    batch_size: int | None
    progress: bool | None


@overload
def autofit(
    X: Features, y: Labels, *, return_report: Literal[False] = False, **options: Unpack[AutofitOptions]
) -> Model: ...
@overload
def autofit(
    X: Features, y: Labels, *, return_report: Literal[True], **options: Unpack[AutofitOptions]
) -> tuple[Model, AutofitReport]: ...
@overload
def autofit(
    X: Features, y: Labels, *, return_report: bool, **options: Unpack[AutofitOptions]
) -> Model | tuple[Model, AutofitReport]: ...
def autofit(
    X: Features,
    y: Labels,
    *,
    objective: ObjectiveName | Objective | None = None,
    num_settings: int | None = None,
    folds: Folds = 5,
    seed: int = 0,
    config: Config | None = None,
    hyper: Hyper | None = None,
    max_rounds: int | None = None,
    metrics: Metrics | None = None,
    weight: ArrayLike | None = None,
    group: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    categorical: Sequence[int | str] | None = None,
    max_bins: int = 255,
    sample_size: int = SAMPLE_SIZE,
    missing: float | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    return_report: bool = False,
) -> Model | tuple[Model, AutofitReport]:
    """Trains a portfolio of settings and tree kinds, and returns the best weighted sum of them as one model.

    Each setting trains on every fold and on all rows. The folds' held-out rows say when it stops and what weight it
    gets, and the trees from all rows go into the model. Arguments that are not listed here are as in `fit`.

    Args:
        objective: As in `Config`. By default that of `config`, unless that is "regression", the default of every
            `Config`. Then it is "binary" if every label is 0 or 1, and else "regression".
        num_settings: How many settings to try. By default the whole portfolio, or less of it for a large table.
        folds: As in `cross_validate`. A number of folds is stratified by the labels, or keeps groups whole.
        config: Static settings for all members, such as `quantiles` or constraints. Those that the portfolio chooses
            must be left out; at their default values they count as left out, and are replaced.
        hyper: The same for traced settings, such as `huber_delta`. `scale_pos_weight` multiplies the positive rows'
            weights, for the start and the metric too.
        max_rounds: The most rounds that the model may have, from 32 up.
        metrics: The one metric that stops, drops and weighs the members; by default the objective's.
        group: One id per row. The rows of a group or a query always share a fold.
        batch_size: The most runs that train at once. By default it follows from the device's free memory. It changes
            no result.
        return_report: Whether to return an `AutofitReport` too.

    Returns:
        The `Model`. With `return_report`, `(model, report)`.

    Raises:
        Interrupted: On Ctrl-C, with the best `model` so far and its `report`.

    Examples:
        >>> best, report = hb.autofit(X, y, num_settings=1, max_rounds=256, return_report=True)
        >>> best
        Model(objective='regression', features=3, outputs=1, rounds=256)
        >>> report.metric, report.predictions.shape
        ('rmse', (200,))
    """
    if is_traced(X, y, hyper, weight, offset, seed, None if isinstance(folds, Iterator) else folds):
        raise TypeError("autofit runs on the host, so it cannot be traced. Use jax.vmap over init and train.")
    return_report = checks.flag("return_report", return_report)
    num_settings = None if num_settings is None else checks.whole("num_settings", num_settings, 1, _MOST_SETTINGS)
    limit = math.inf if max_rounds is None else checks.whole("max_rounds", max_rounds, stages.ROUNDS)
    batch_size = None if batch_size is None else checks.whole("batch_size", batch_size, 1)
    if len(normalise_metrics(metrics) or ()) > 1:
        raise ValueError(f"autofit follows one metric, but metrics has several: {metrics!r}.")
    _refuse_text(y)
    config, hyper = _shared_settings(objective, config, hyper, y)
    most_stages = int(min(MOST_STAGES * stages.ROUNDS, limit)) // stages.ROUNDS

    # The first member stands for all in the checks. Like the others it samples columns, so none is added as padding.
    (first,) = portfolio.portfolio(1, config, hyper)
    run = prepare(
        X,
        y,
        first.config,
        first.hyper,
        num_rounds=most_stages * stages.ROUNDS,
        weight=weight,
        group=group,
        offset=offset,
        categorical=categorical,
        max_bins=max_bins,
        sample_size=sample_size,
        missing=missing,
        seed=seed,
        metrics=metrics,
        progress=progress,
        members=[first.at_stage(most_stages // 2)],
    )
    if hyper.scale_pos_weight != 1:
        run, hyper = _with_positives_weighed(run, hyper.scale_pos_weight), hyper.replace(scale_pos_weight=1.0)
    given = run.unpadded or run
    splits, scorer = _splits_and_scorer(given, folds, (X, y, group))
    weights = row_arrays.host_weights(given.data.weight, given.data.num_rows)
    counted = weights[weights > 0]
    count = num_settings or portfolio.default_size(len(counted) * given.schema.num_features)
    count_rows = config.count_rows or portfolio.are_uneven(counted)
    config = config.replace(num_classes=given.config.num_classes, count_rows=count_rows)
    settings = portfolio.portfolio(count, config, hyper, len(counted), float(np.median(counted)))
    race = Race(run, splits, settings, batch_size)

    def finish() -> tuple[Model, AutofitReport]:
        return ensemble(race, run, splits.fold, scorer, limit)

    model, report = _follow(race, most_stages, scorer, run.progress, finish)
    _report_faults(race, report)
    return (model, report) if return_report else model


def _shared_settings(objective: Any, config: Config | None, hyper: Hyper | None, y: Any) -> tuple[Config, Hyper]:
    config = Config() if config is None else config
    checks.instance("config", config, Config)
    if objective is None and config.objective == Config.objective:
        objective = _usual_objective(y)
    if objective is not None and objective != config.objective:
        if config.objective != Config.objective:
            raise ValueError(f"objective is {objective!r}, but config has {config.objective!r}; keep one.")
        config = config.replace(objective=objective)
    hyper = Hyper() if hyper is None else hyper
    checks.instance("hyper", hyper, Hyper)
    if len(members := members_of(hyper)) > 1:
        raise ValueError("hyper must be one setting, and not a grid. To compare your own, use cross_validate.")
    portfolio.refuse_chosen(config)
    portfolio.refuse_chosen(members[0])
    return config, members[0]


def _refuse_text(y: Any) -> None:
    """Raises for labels that are names. Whatever else is wrong with them is left to `prepare`."""
    with contextlib.suppress(ValueError):  # A pytree of arrays may be ragged.
        labels = np.asarray(y)
        if labels.dtype.kind in "OSTU" and any(isinstance(label, str | bytes) for label in labels.flat):
            raise TypeError(
                "y must hold numbers; it holds text. For classes with names, use "
                "hessboost_jax.sklearn.HessboostClassifier(autofit=True)."
            )


def _usual_objective(y: Any) -> ObjectiveName:
    labels = np.asarray(row_arrays.from_frame("y", y))
    return "binary" if labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all() else "regression"


def _with_positives_weighed(run: Run, factor: Any) -> Run:
    """`scale_pos_weight` as part of the rows' weights, so that the metric scores the loss that the members train on."""
    if np.size(run.data.y) != run.data.num_rows:
        raise ValueError("autofit cannot score scale_pos_weight with several labels a row. Use weight, or fit.")

    def weighed(each: Run) -> Run:
        factors = np.where(np.ravel(np.asarray(each.data.y)) == 1, np.float32(factor), np.float32(1))
        weight: Any = to_device(row_arrays.host_weights(each.data.weight, each.data.num_rows) * factors)
        data = Dataset(**vars(each.data) | {"weight": weight})
        return dataclasses.replace(each, data=data, unpadded=each.unpadded and weighed(each.unpadded))

    return weighed(run)


def _splits_and_scorer(run: Run, folds: Any, given: tuple[Any, Any, Any]) -> tuple[Splits, Scorer]:
    data, objective = run.data, resolve_objective(run.config, run.data)
    is_flat = getattr(data.y, "ndim", None) == 1
    stratified = isinstance(folds, int | np.integer) and data.queries is None and (is_flat or objective.survival)
    splits = make_splits(folds, "stratified" if stratified else None, data, objective, run.seed, given)
    weight = row_arrays.host_weights(data.weight, data.num_rows)
    if is_flat and run.config.objective in _CLASSIFIERS:
        # A fold gives a class that it never saw no chance at all, and that one loss would drown all the others.
        y = np.asarray(data.y)
        known = np.stack([np.isin(y, y[trains & (weight > 0)]) for trains in splits.trains])
        splits = splits._replace(holds=splits.holds & (known | (weight == 0)))
        if not (weight * splits.holds).any():
            raise ValueError("No held-out row has a class that its fold trains on. autofit needs more rows a class.")
    scored = data.replace(weight=weight * splits.holds.any(0))
    return splits, resolve_metrics(run.metrics, objective, run.config, scored)[0]


def _follow(
    race: Race, most: int, scorer: Scorer, progress: bool | None, finish: Callable[[], tuple[Model, AutofitReport]]
) -> tuple[Model, AutofitReport]:
    """Runs the race and finishes. The bar counts a member that has ended as having run all its rounds."""
    bar = Bar(progress, len(race.entrants) * most * stages.ROUNDS)

    def show() -> None:
        done = sum(len(each.losses) - 1 if each.outcome == "running" else most for each in race.entrants)
        loss = min(min(each.losses) for each in race.entrants)
        bar.show(done * stages.ROUNDS, {"best": {scorer.name: np.array([-loss if scorer.higher_is_better else loss])}})

    try:
        with Listener() as listener, contextlib.closing(bar):
            for _ in race.run(most):
                show()
                listener.poll()
            show()
        return finish()
    except KeyboardInterrupt:
        interrupted = Interrupted(
            "autofit was stopped. The best model so far is in this exception's model attribute; at a prompt, that is "
            "sys.last_value.model."
        )
        model, report = finish()
        vars(interrupted).update(model=model, history={}, report=report)
        raise interrupted from None


def _report_faults(race: Race, report: AutofitReport) -> None:
    """Raises if no member learnt anything because of a fault, and else warns of failures and of a constant model."""
    failed = [f"member {number}: {each.failure}." for number, each in enumerate(race.entrants) if each.failure]
    message = "\n".join([f"autofit failed for {len(failed)} of {len(race.entrants)} members:", *failed[:8]])
    if len(failed) == len(race.entrants) and not report.weights.any():
        raise ValueError(message)
    if not np.isfinite(report.score):
        raise ValueError(f"The metric {report.metric!r} was never finite on the held-out rows, so no member is best.")
    if failed:
        warn(f"{message}\nOnly their rounds before the fault can be in the model.")
    if not report.weights.any():
        warn(
            f"autofit's model is a constant, with 0 rounds: no member improved {report.metric!r} on the held-out rows. "
            "Check the features and the labels, or try another metric."
        )
    warn_if_coarse(max(each.coarseness for each in race.entrants))
