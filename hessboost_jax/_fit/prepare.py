"""The one preparation of a run, for `fit`, the estimators and `cross_validate`.

A check or a warning that is added here reaches all three.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hessboost_jax._boosting import footprint, schedules
from hessboost_jax._boosting.early_stopping import check_min_delta, check_patience
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.start import MAX_ROUNDS, refuse_other_model, refuse_unsuited
from hessboost_jax._boosting.status import refuse_conflicts
from hessboost_jax._boosting.validation import Start, check_valid
from hessboost_jax._data import row_arrays
from hessboost_jax._data.bins import MAX_BINS, SAMPLE_SIZE, choose_bins, with_padded_edges
from hessboost_jax._data.dataset import Dataset, unbinned, with_binned_rows
from hessboost_jax._data.inputs import read_features, small_to_host
from hessboost_jax._fit import diagnostics, host_metrics, padding, resume, sparse_runs
from hessboost_jax._fit.base_score import starting_margin
from hessboost_jax._fit.callbacks import Callbacks, check_callbacks
from hessboost_jax._fit.checkpoint import Checkpoint, as_checkpoint
from hessboost_jax._fit.progress import check_progress
from hessboost_jax._fit.run import Labels, Metrics, Run, Schedules
from hessboost_jax._fit.valid_sets import HOST_CELLS, ValidSets, valid_sets, warm_start_margin
from hessboost_jax._model.model import Model, rounds_on_host
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.builtin import names_where
from hessboost_jax._objectives.metrics import normalise_metrics, resolve_metrics
from hessboost_jax._objectives.resolve import check_labels, resolve_objective, with_classes
from hessboost_jax._objectives.resolved import check_offset
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, Features, PathLike

_SAMPLING_RATES = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_ONE_LABEL = names_where(lambda each: not each.multi_target)
"""Objectives for which labels [rows, 1] are one label a row, and not a column for each output."""


def prepare(
    X: Features,
    y: Labels,
    config: Config | None,
    hyper: Hyper | None,
    *,
    num_rounds: int = 100,
    weight: ArrayLike | None = None,
    group: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    categorical: Sequence[int | str] | None = None,
    max_bins: int = 255,
    sample_size: int = SAMPLE_SIZE,
    missing: float | None = None,
    seed: int = 0,
    valid: ValidSets | None = None,
    metrics: Metrics | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    callbacks: Callbacks | None = None,
    base_score: float | Sequence[float] | None = None,
    schedule: Schedules | None = None,
    model: Model | None = None,
    checkpoint: PathLike | Checkpoint | None = None,
    progress: bool | None = None,
    members: Sequence[Hyper] = (),
    meanwhile: Callable[[Run], None] | None = None,
) -> Run:
    """Checks the settings and the labels, warns of what would train badly, pads the run, and bins its rows.

    Arguments that are not listed here are those of `fit`.

    Args:
        members: In cross-validation, the single settings that `hyper` stacks.
        meanwhile: Starts compiling. It is given the run before the rows are binned, when they are only shapes.
    """
    # The settings come first, as binning can take long.
    config, hyper = _config(config, model), Hyper() if hyper is None else hyper
    checks.instance("hyper", hyper, Hyper)
    if is_traced(X, y, hyper, weight, offset, seed, patience, model):
        raise TypeError(
            "fit runs on the host, so it cannot be traced or differentiated. Under jit or vmap use fit_bins, dataset, "
            "init and train; under grad, wrap their inputs in jax.lax.stop_gradient."
        )
    num_rounds = checks.whole("num_rounds", num_rounds, 0, MAX_ROUNDS)
    metrics, patience = normalise_metrics(metrics), check_patience(patience)
    min_delta, callbacks = check_min_delta(min_delta, patience), check_callbacks(callbacks)
    schedule = schedules.check_schedule(schedule)
    checkpoint, progress = as_checkpoint(checkpoint), check_progress(progress)
    refuse_conflicts(config, hyper)
    _refuse_alike_trees(config, hyper, schedule)
    first_round = 0
    if model is not None:
        first_round = rounds_on_host(model, "fit")
        categorical = model.schema.categorical if categorical is None else categorical
        missing = model.schema.missing if missing is None else missing
    schedules.refuse_values(schedules.tabulate(schedule, np.int32(first_round), num_rounds), first_round)

    x = small_to_host(read_features(X, None if model is None else model.schema), HOST_CELLS)
    sampling = resume.sampling_settings(checkpoint, row_arrays.count_rows(x), sample_size)
    bins = choose_bins(x, max_bins, weight, categorical, seed, missing, MAX_BINS, sample_size, bool(sampling))
    checked, data = unbinned(bins, x, y, weight=weight, group=group, offset=offset)
    if config.objective in _ONE_LABEL:
        data = _with_flat_labels(data)
    config = with_classes(config, data, None if model is None else model.num_outputs)
    objective = resolve_objective(config, data)
    check_labels(objective, data)
    if model is not None:
        refuse_other_model(model, config, objective.head, first_round + num_rounds)
    refuse_unsuited(config, data)
    check_offset(objective.head, data)
    start = None if base_score is None else starting_margin(base_score, objective.head)
    given = valid_sets(valid, bins, model)
    stays_sparse = sparse_runs.stays_sparse(config, checked, data, given.values(), (hyper, model))
    sets = {name: rows for name, (_, rows) in given.items()}
    # A set that the caller has binned is compared with the run by its edges.
    if not stays_sparse or any(features is None for features, _ in given.values()):
        data, sets = _with_padded_edges(data, sets)
    if getattr(data.y, "ndim", None) == 1:
        sets = {name: _with_flat_labels(rows) for name, rows in sets.items()}
    if not members:
        check_valid(Start(config, objective.head, model is not None), data, sets, metrics, patience)
    on_host = host_metrics.untraceable(metrics, objective, config, sets)
    scorers = resolve_metrics(metrics, objective, config, next(iter(sets.values()))) if on_host else ()

    margin = warm_start_margin(model, x)
    diagnostics.warn_if_labels_blur(config, data, y)
    diagnostics.warn_if_loss_stalls(
        config, members or [hyper], data, num_rounds, schedule, margin=margin, first_round=first_round
    )
    footprint.check_run(config, objective.head, data, sets.values(), stays_sparse)
    if stays_sparse:
        saved = checkpoint is not None
        data = sparse_runs.with_sparse_rows(data, checked, saved)
        sets = {name: sparse_runs.with_sparse_rows(rows, given[name][0], saved) for name, rows in sets.items()}
    run = Run(
        config,
        hyper,
        data,
        num_rounds=num_rounds,
        seed=seed,
        valid=sets,
        metrics=metrics,
        host_metrics=on_host,
        rising=frozenset(scorer.name for scorer in scorers if scorer.higher_is_better),
        patience=patience,
        min_delta=min_delta,
        callbacks=callbacks,
        start=start if model is None else None,
        schedule=schedule,
        model=model,
        margin=margin,
        checkpoint=checkpoint,
        progress=progress,
        bin_settings={"max_bins": max_bins} | sampling,
    )
    run = padding.pad(run)
    if meanwhile is not None:
        meanwhile(run)
    return _binned(run, checked, {name: features for name, (features, _) in given.items() if features is not None})


def _with_padded_edges(data: Dataset, sets: Mapping[str, Dataset]) -> tuple[Dataset, dict[str, Dataset]]:
    """The sets that had the bins of `data` still share them."""
    bins = with_padded_edges(data.bins)

    def swap(rows: Dataset) -> Dataset:
        return dataclasses.replace(rows, bins=bins) if rows.bins is data.bins else rows

    return swap(data), {name: swap(rows) for name, rows in sets.items()}


def _binned(run: Run, x: Any, valid: Mapping[str, Any]) -> Run:
    """A padded run with the features `x`, and those of these validation sets, in its bins."""
    given = run.unpadded or run
    data = with_binned_rows(run.data, given.data.bins, x)
    sets = run.valid | {name: with_binned_rows(run.valid[name], given.data.bins, each) for name, each in valid.items()}
    given = dataclasses.replace(
        given,
        data=dataclasses.replace(given.data, fingerprint=data.fingerprint),
        valid={name: dataclasses.replace(given.valid[name], fingerprint=sets[name].fingerprint) for name in sets},
    )
    return dataclasses.replace(run, data=data, valid=sets, unpadded=given)


def _config(config: Config | None, model: Model | None) -> Config:
    """`config`, or the default one unless that would change the objective of a warm start."""
    if config is not None:
        checks.instance("config", config, Config)
        return config
    if isinstance(model, Model) and model.head.objective != Config.objective:
        raise ValueError(f"model has objective={model.head.objective!r}; to go on from it, give its config too.")
    return Config()


def _refuse_alike_trees(config: Config, hyper: Hyper, schedule: Mapping[str, Any]) -> None:
    """Raises if a random forest, or any member of a stack of them, samples nothing."""
    unsampled = np.all(np.broadcast_arrays(*(getattr(hyper, name) == 1 for name in _SAMPLING_RATES)), 0)
    if mode_of(config).averaged and unsampled.any() and not schedule.keys() & set(_SAMPLING_RATES):
        raise ValueError("boosting='rf' needs subsample or a colsample setting below 1, or every tree would be alike.")


def _with_flat_labels(data: Dataset) -> Dataset:
    """`data` with labels [rows, 1] as [rows]."""
    return data if (y := row_arrays.flat(data.y)) is data.y else data.replace(y=y)
