"""Cross-validation of many settings in one call."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._boosting import schedules
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._boosting.status import describe
from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.row_arrays import host_weights
from hessboost_jax._fit.batched_folds import Outcome, run_batch
from hessboost_jax._fit.cv_result import CrossValidation
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.folds import Folds, make_splits
from hessboost_jax._fit.padding import unpad
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.room import runs_that_fit
from hessboost_jax._fit.run import Labels, Metrics, Run, Schedules
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import with_length
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.metrics import Scorer, resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._programs.program import to_device
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.grid import members_of, stack_members
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax._warnings import warn

_FAILURES_NAMED = 8


def cross_validate(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hypers: Hyper | Sequence[Hyper] | None = None,
    *,
    num_rounds: int = 100,
    folds: Folds = 5,
    split: Literal["plain", "stratified", "group"] | None = None,
    weight: ArrayLike | None = None,
    group: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    categorical: Sequence[int | str] | None = None,
    max_bins: int = 255,
    sample_size: int = SAMPLE_SIZE,
    missing: float | None = None,
    seed: int = 0,
    metrics: Metrics | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    schedule: Schedules | None = None,
    batch_size: int | None = None,
    keep_models: bool = False,
) -> CrossValidation:
    """Trains every member of `hypers` on every fold, and scores it on the held-out rows after each round.

    The rows are binned once, from all of `X`. A fold is the run of `train` in which its held-out rows have weight 0,
    bit for bit. A member that fails is named in a warning and cannot be the best; if all fail, it is an error.
    Arguments that are not listed here are as in `fit`.

    Args:
        hypers: One `Hyper`, a list of them, or the result of `grid`.
        folds: Their number; each row's fold, from 0; a splitter of scikit-learn; or pairs of the numbers of the
            training rows and of the held-out rows.
        split: How rows are dealt: "plain" shuffles, "stratified" also balances the labels or the events, and
            "group" keeps groups whole. By default it is "group" if `group` is given, and else "plain".
        group: One id per row. The rows of a group or a query always share a fold.
        seed: For the folds too.
        patience: A member stops once the mean of the first metric over its folds has not improved for so many rounds.
        batch_size: The most runs, members times folds, that take a step together. By default it follows from the
            device's free memory. It changes no result.
        keep_models: Whether the result holds every fold's model.

    Returns:
        A `CrossValidation`, with each member's curves, best round, score and out-of-fold predictions, and the best
        member.

    Examples:
        >>> hypers = hb.grid(hb.Hyper(), learning_rate=[0.01, 0.3])
        >>> result = hb.cross_validate(X, y, hypers=hypers, num_rounds=10, folds=2)
        >>> result.best_hyper.learning_rate, result.best_rounds
        (0.3, 10)
        >>> result.curves["rmse"].shape  # members, folds, rounds
        (2, 2, 10)
    """
    if is_traced(X, y, hypers, weight, offset, seed, patience, None if isinstance(folds, Iterator) else folds):
        raise TypeError("cross_validate runs on the host, so it cannot be traced. Use jax.vmap over init and train.")
    members = members_of(Hyper() if hypers is None else hypers)
    num_rounds = checks.whole("num_rounds", num_rounds, 1, MAX_ROUNDS)
    batch_size = None if batch_size is None else checks.whole("batch_size", batch_size, 1)
    keep_models = checks.flag("keep_models", keep_models)
    if keep_models and isinstance(config, Config) and mode_of(config).rescales:
        raise ValueError(
            "keep_models cannot go with boosting='dart', which rescales the trees of the best round later."
        )
    run = prepare(
        X,
        y,
        config,
        stack_members(members),
        num_rounds=num_rounds,
        weight=weight,
        group=group,
        offset=offset,
        categorical=categorical,
        max_bins=max_bins,
        sample_size=sample_size,
        missing=missing,
        seed=seed,
        metrics=metrics,
        patience=patience,
        min_delta=min_delta,
        schedule=schedule,
        members=members,
    )
    given, patience = run.unpadded or run, run.patience or num_rounds
    config, data = given.config, given.data
    objective = resolve_objective(config, data)
    splits = make_splits(folds, split, data, objective, seed, (X, y, group))
    count, fold = len(splits.holds), splits.fold
    scorers = _scorers(run.metrics, objective, config, data, splits.holds)

    runs = batch_size or runs_that_fit(run.config, run.data, objective.head.outputs, num_rounds, count)
    batches = -(-len(members) // max(1, runs // count))
    padded = jax.tree.map(lambda x: with_length(x, run.data.num_rows, x.ndim - 1), (splits, np.maximum(fold, 0)))
    shared = (np.uint32(seed), run.config, run.data, *jax.device_put(padded))
    static = (num_rounds, run.metrics, runs < count, keep_models)
    tables, parts = schedules.tabulate(run.schedule, np.int32(0), num_rounds), []
    # The last batch is padded to the size of the others, so that one program serves all.
    for numbers in np.arange(len(members) + -len(members) % batches).reshape(batches, -1):
        batch = jax.tree.map(operator.itemgetter(np.minimum(numbers, len(members) - 1)), run.hyper)
        part = jax.device_get(
            run_batch(*shared, batch, numbers < len(members), tables, patience, run.min_delta, *static)
        )
        parts.append(part._replace(predictions=jax.tree.map(lambda each: each[:, : data.num_rows], part.predictions)))
    outcome = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(members)], *parts)
    failures = _failures(outcome, scorers[0].name)
    failed = np.isin(np.arange(len(members)), list(failures))
    warn_if_coarse(float(outcome.coarseness[~failed].max()))
    loss = np.where(failed, np.float32("nan"), outcome.loss)
    outcome.rounds[failed] = 0
    for each in jax.tree.leaves(outcome.predictions):
        each[failed] = each[:, fold < 0] = np.nan if jnp.issubdtype(each.dtype, jnp.floating) else 0
    models = None
    if keep_models:
        stacks = (jax.tree.map(operator.itemgetter(member), outcome.models) for member in range(len(members)))
        models = tuple(_models(each, run, int(n)) if n else () for each, n in zip(stacks, outcome.rounds, strict=True))
    return CrossValidation(
        hypers=members,
        metric=scorers[0].name,
        curves={scorer.name: outcome.curves[:, :, place] for place, scorer in enumerate(scorers)},
        rounds=outcome.rounds,
        scores=-loss if scorers[0].higher_is_better else loss,
        predictions=outcome.predictions,
        fold=fold,
        failures=failures,
        best=int(np.nanargmin(loss)),
        models=models,
    )


def _scorers(
    metrics: Any, objective: ResolvedObjective, config: Config, data: Dataset, holds: np.ndarray
) -> tuple[Scorer, ...]:
    """The metrics, once each is defined on every fold."""
    scorers, weight = resolve_metrics(metrics, objective, config, data), host_weights(data.weight, data.num_rows)
    for number, held in enumerate(holds):
        try:
            resolve_metrics(metrics, objective, config, data.replace(weight=weight * held))
        except ValueError as error:
            raise ValueError(f"Fold {number}: {error} Use fewer folds, or split='stratified'.") from None
    return scorers


def _models(stack: Model, run: Run, rounds: int) -> tuple[Model, ...]:
    """One member's, from its folds' padded buffers."""
    folds = (jax.tree.map(operator.itemgetter(fold), stack) for fold in range(len(stack.leaves)))
    return tuple(jax.tree.map(to_device, unpad(model, run, rounds)) for model in folds)


def _failures(outcome: Outcome, metric: str) -> dict[int, str]:
    """Why members failed. It warns of them, or raises if no member is left."""
    failures = {}
    for member, (status, loss) in enumerate(zip(outcome.status, outcome.loss, strict=True)):
        if status.any():
            fold = int(np.argmax(status != 0))
            failures[member] = f"in fold {fold}, {describe(int(status[fold]))}"
        elif not np.isfinite(loss):
            failures[member] = f"the mean of {metric!r} over the folds was not finite"
    lines = [f"member {member}: {reason}." for member, reason in list(failures.items())[:_FAILURES_NAMED]]
    message = "\n".join([f"Cross-validation failed for {len(failures)} of {len(outcome.loss)} members:", *lines])
    if len(failures) == len(outcome.loss):
        raise ValueError(message)
    if failures:
        warn(message)
    return failures
