"""Training in one call, from arrays, frames or sparse matrices."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hessboost_jax._boosting import loop, schedules, validation
from hessboost_jax._boosting.start import MAX_ROUNDS, init
from hessboost_jax._boosting.status import refuse_conflicts
from hessboost_jax._data import row_arrays, unseen
from hessboost_jax._data.bins import SAMPLE_SIZE, Bins, fit_bins
from hessboost_jax._data.dataset import Dataset, dataset
from hessboost_jax._data.inputs import read_features
from hessboost_jax._fit import resume
from hessboost_jax._fit.checkpoint import Checkpoint, as_checkpoint
from hessboost_jax._fit.diagnostics import warn_if_loss_stalls
from hessboost_jax._fit.host_loop import run_chunks
from hessboost_jax._fit.progress import check_progress
from hessboost_jax._model.model import Model, rounds_on_host
from hessboost_jax._model.predict import predict
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.metrics import normalise_metrics
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

_LEAST_SPREAD = 2.0**-15
"""A range of labels of this share of their size spans about 400 float32 values."""
_SHARES = ("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode")
_ONE_LABEL = ("multiclass", "quantile", "lambdarank")
_EXTRAS = ("weight", "group", "offset")


def fit(
    X: Any,
    y: Any,
    config: Config | None = None,
    hyper: Hyper | None = None,
    *,
    num_rounds: int = 100,
    weight: Any = None,
    group: Any = None,
    offset: Any = None,
    categorical: Sequence[int | str] | None = None,
    max_bins: int = 255,
    sample_size: int = SAMPLE_SIZE,
    missing: float | None = None,
    seed: int = 0,
    valid: Any = None,
    metrics: Any = None,
    patience: int | None = None,
    schedule: Any = None,
    model: Model | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    progress: bool | None = None,
    return_history: bool = False,
) -> Any:
    """Trains a model. It gives the bits of `fit_bins`, `dataset`, `init` and `train` with the same seed.

    Args:
        X: [rows, features]: an array, a pandas, Polars or Arrow table, or a SciPy sparse matrix. NaN is missing.
        y: Labels, [rows] or [rows, outputs].
        config: The static settings. For "multiclass", `num_classes` is inferred.
        hyper: The traced settings.
        num_rounds: Rounds to add.
        weight: [rows].
        group: One query id per row.
        offset: A fixed part of each row's margin.
        categorical: The indices or names of the categorical columns; by default those of `model`. A frame's columns
            of text or categories are categorical in any case.
        max_bins: The most bins of a numeric feature.
        sample_size: Rows in the sample from which bins are chosen.
        missing: A value to read as missing, besides NaN; by default that of `model`.
        seed: For the bins, sampling and rounding.
        valid: `(X, y)`, a list of such pairs, or a dict of them by name. A third item gives a set's other columns, as
            in `(X, y, {"group": ids})`. One set is named "valid", and a list's are "valid_0", "valid_1" and so on.
        metrics: As in `train`, like `schedule`.
        patience: As in `train`. The model of the best round is returned, even if patience did not run out.
        model: A model to go on from.
        checkpoint: A folder, or a `Checkpoint`. The run is saved there as it goes, and the same call resumes it.
        progress: Whether to show a progress bar. By default a long run shows one in a terminal or a notebook.
        return_history: Return `(model, history)`, with NumPy arrays in `history[name][metric]`.

    Raises:
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the `model` and the `history` so far.
    """
    if config is None and isinstance(model, Model) and model.head.objective != "regression":
        raise ValueError(f"model has objective={model.head.objective!r}; to go on from it, give its config too.")
    config, hyper = Config() if config is None else config, Hyper() if hyper is None else hyper
    checks.instance("config", config, Config)
    checks.instance("hyper", hyper, Hyper)
    if is_traced(X, y, hyper, weight, offset, seed, model):
        raise TypeError(
            "fit runs on the host, so it cannot be traced or differentiated. Under jit or vmap use fit_bins, dataset, "
            "init and train; under grad, wrap their inputs in jax.lax.stop_gradient."
        )
    num_rounds, return_history = (
        checks.whole("num_rounds", num_rounds, 0, MAX_ROUNDS),
        checks.flag("return_history", return_history),
    )
    metrics, patience, schedule = (
        normalise_metrics(metrics),
        loop.check_patience(patience),
        schedules.check_schedule(schedule),
    )
    checkpoint, progress = as_checkpoint(checkpoint), check_progress(progress)
    refuse_conflicts(config, hyper)
    refuse_alike_trees(config, hyper, schedule)
    done = 0
    if model is not None:
        done = rounds_on_host(model, "fit")
        categorical = model.schema.categorical if categorical is None else categorical
        missing = model.schema.missing if missing is None else missing

    schedules.refuse_values(schedules.tabulate(schedule, jax.numpy.int32(done), num_rounds), done)

    x = read_features(X, None if model is None else model.schema)
    sampling = resume.sampling_settings(checkpoint, row_arrays.count_rows(x), sample_size)
    binning: dict[str, Any] = {"max_bins": max_bins, "sample_size": sample_size, "rare_values": bool(sampling)}
    bins = fit_bins(x, weight=weight, categorical=categorical, seed=seed, missing=missing, **binning)
    data = with_flat_labels(config, dataset(bins, x, y, weight=weight, group=group, offset=offset))
    config = with_classes(config, data, model)
    warn_if_labels_blur(config, data, y)
    margin = _margin(model, x)
    state = init(jax.random.key(np.uint32(seed)), config, data, capacity(done + num_rounds), model=model, margin=margin)
    sets = validation.check_valid(state, data, valid_sets(valid, bins, model, data), metrics, patience)
    warn_if_loss_stalls(config, [hyper], data, num_rounds, schedule, margin=margin, first_round=done)

    settings = {"max_bins": max_bins} | sampling
    result, history = run_chunks(
        state, data, hyper, num_rounds, sets, metrics, patience, schedule, checkpoint, progress, settings
    )
    return (result, history) if return_history else result


def _margin(model: Model | None, x: Any) -> jax.Array | None:
    with unseen.collecting():  # Levels that are new to the model are about to be learnt.
        return None if model is None else predict(model, x, raw=True)


def with_flat_labels(config: Config, data: Dataset) -> Dataset:
    """`data` with labels [rows, 1] as [rows], for the objectives that do not take a column of labels for an output."""
    return _flattened(data) if config.objective in _ONE_LABEL else data


def _flattened(data: Dataset) -> Dataset:
    return data if (y := row_arrays.flat(data.y)) is data.y else data.replace(y=y)


def capacity(rounds: int) -> int:
    """Room for `rounds`: a power of two from 128, so that most changes of `num_rounds` compile nothing."""
    return max(128, 1 << (rounds - 1).bit_length())


def refuse_alike_trees(config: Config, hyper: Hyper, schedule: Mapping[str, Any]) -> None:
    """Raises if a random forest, or any member of a stack of them, samples nothing."""
    whole = np.all(np.broadcast_arrays(*(getattr(hyper, name) == 1 for name in _SHARES)), 0)
    if config.boosting == "rf" and whole.any() and not schedule.keys() & set(_SHARES):
        raise ValueError("boosting='rf' needs subsample or a colsample setting below 1, or every tree would be alike.")


def warn_if_labels_blur(config: Config, data: Dataset, y: Any) -> None:
    """Warns the caller's caller if float32 is too coarse for these labels."""
    if config.objective not in ("regression", "regression_l1", "huber", "quantile") or not isinstance(
        data.y, jax.Array
    ):
        return
    counted = row_arrays.counted(data.weight)
    labels = np.asarray(row_arrays.plain("y", y), np.float64)[slice(None) if counted is None else counted]
    spread = np.ptp(labels, 0)
    if np.any((spread > 0) & (spread < _LEAST_SPREAD * np.abs(labels).max(0))):
        warnings.warn(
            "The labels vary so little beside their size that float32 margins lose most of the variation. Subtract "
            "their mean before training, and add it to the predictions.",
            stacklevel=3,
        )


def with_classes(config: Config, data: Dataset, model: Model | None = None) -> Config:
    """`config` with `num_classes` from the model or the labels, if it needs one."""
    if config.objective != "multiclass" or config.num_classes is not None or not isinstance(data.y, jax.Array):
        return config
    if model is not None:
        return config.replace(num_classes=max(2, model.num_outputs))
    y, counted = np.asarray(data.y), row_arrays.counted(data.weight)
    highest = int((y if counted is None else y[counted]).max())
    if highest >= max(len(y), 1 << 10):
        raise ValueError(f"y must number the classes from 0, but it holds {highest} in {len(y)} rows. Renumber them.")
    return config.replace(num_classes=max(2, highest + 1))


def valid_sets(valid: Any, bins: Bins, model: Model | None = None, data: Dataset | None = None) -> dict[str, Dataset]:
    """The `valid` argument of `fit`, binned and named. Labels [rows, 1] become [rows] if those of `data` are."""
    sets, findings = {}, []
    for name, given in _named_sets(valid).items():
        with unseen.collecting() as found:
            rows = _valid_set(name, given, bins, model)
        sets[name] = _flattened(rows) if data is not None and getattr(data.y, "ndim", None) == 1 else rows
        findings += [f"valid[{name!r}]: {finding}" for finding in found]
    unseen.warn_of(findings)
    return sets


def _named_sets(valid: Any) -> dict[str, Any]:
    if valid is None or isinstance(valid, Mapping):
        return dict(valid or {})
    if isinstance(valid, list | tuple) and all(isinstance(item, tuple | Dataset) for item in valid):
        return {f"valid_{number}": item for number, item in enumerate(valid)}
    return {"valid": valid}


def _valid_set(name: str, given: Any, bins: Bins, model: Model | None) -> Dataset:
    if isinstance(given, Dataset):
        return given
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"valid[{name!r}] must be a pair (X, y), or (X, y, dict of {', '.join(_EXTRAS)}).")
    x, y, extras = given[0], given[1], given[2] if len(given) == 3 else {}
    if not isinstance(extras, Mapping) or not extras.keys() <= set(_EXTRAS):
        raise TypeError(f"The third item of valid[{name!r}] must be a dict with any of {', '.join(_EXTRAS)}.")
    try:
        return dataset(bins, x, y, **extras, margin=_margin(model, x))
    except (TypeError, ValueError) as error:
        raise type(error)(f"valid[{name!r}]: {error}") from None
