"""Cross-validation of many settings in one call."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._boosting import schedules
from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._boosting.status import describe
from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.row_arrays import host_weights
from hessboost_jax._fit.batched_folds import Outcome, run_batch
from hessboost_jax._fit.cv_result import CrossValidation
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.folds import assign_folds
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.run import Labels, Metrics, Schedules
from hessboost_jax._model.resize import with_length
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.metrics import Scorer, resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.grid import members_of, stack_members
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax._warnings import warn
from pallas_kernels.runtime import cores

_HOST_BYTES = 1 << 30
"""The memory for one batch on a device that does not report its own."""
_MOST_RUNS = 1024
_FAILURES_NAMED = 8


def cross_validate(
    X: Features,
    y: Labels,
    config: Config | None = None,
    hypers: Hyper | Sequence[Hyper] | None = None,
    *,
    num_rounds: int = 100,
    folds: int | np.integer | ArrayLike = 5,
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
) -> CrossValidation:
    """Trains every member of `hypers` on every fold, and scores it on the held-out rows after each round.

    The rows are binned once, from all of `X`. A fold is the run of `train` in which its held-out rows have weight 0,
    bit for bit. A member that fails is named in a warning and cannot be the best; if all fail, it is an error.
    Arguments that are not listed here are as in `fit`.

    Args:
        hypers: One `Hyper`, a list of them, or the result of `grid`.
        folds: Their number; or each row's fold, from 0.
        split: How rows are dealt: "plain" shuffles, "stratified" also balances the labels or the events, and
            "group" keeps groups whole. By default it is "group" if `group` is given, and else "plain".
        group: One id per row. The rows of a group or a query always share a fold.
        seed: For the folds too.
        patience: A member stops once the mean of the first metric over its folds has not improved for so many rounds.
        batch_size: The most runs, members times folds, that take a step together. By default it follows from the
            device's free memory. It changes no result.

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
    if is_traced(X, y, hypers, folds, weight, offset, seed, patience):
        raise TypeError("cross_validate runs on the host, so it cannot be traced. Use jax.vmap over init and train.")
    members = members_of(Hyper() if hypers is None else hypers)
    num_rounds = checks.whole("num_rounds", num_rounds, 1, MAX_ROUNDS)
    batch_size = None if batch_size is None else checks.whole("batch_size", batch_size, 1)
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
    objective, weight = resolve_objective(config, data), host_weights(data.weight, data.num_rows)
    groups = None if data.queries is None else np.asarray(data.queries.of_row)
    strata = data.y if objective.survival is None else np.asarray(objective.survival.events(data.y), np.int32)
    fold = assign_folds(folds, split, strata, groups, weight > 0, seed)
    count = int(fold.max()) + 1
    scorers = _scorers(run.metrics, objective, config, data, fold)

    runs = batch_size or _runs_that_fit(run.config, run.data, objective.head.outputs, num_rounds, count)
    batches = -(-len(members) // max(1, runs // count))
    shared = (np.uint32(seed), run.config, run.data, jax.device_put(with_length(fold, run.data.num_rows)))
    tables, parts = schedules.tabulate(run.schedule, np.int32(0), num_rounds), []
    # The last batch is padded to the size of the others, so that one program serves all.
    for numbers in np.arange(len(members) + -len(members) % batches).reshape(batches, -1):
        batch = jax.tree.map(operator.itemgetter(np.minimum(numbers, len(members) - 1)), run.hyper)
        enabled, in_turn = numbers < len(members), runs < count
        part = jax.device_get(
            run_batch(*shared, batch, enabled, tables, patience, run.min_delta, count, num_rounds, run.metrics, in_turn)
        )
        parts.append(part._replace(predictions=jax.tree.map(lambda each: each[:, : data.num_rows], part.predictions)))
    outcome = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(members)], *parts)
    failures = _failures(outcome, scorers[0].name)
    failed = np.isin(np.arange(len(members)), list(failures))
    warn_if_coarse(float(outcome.coarseness[~failed].max()))
    loss = np.where(failed, np.float32("nan"), outcome.loss)
    outcome.rounds[failed] = 0
    for each in jax.tree.leaves(outcome.predictions):
        each[failed] = np.nan if jnp.issubdtype(each.dtype, jnp.floating) else 0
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
    )


def _scorers(
    metrics: Any, objective: ResolvedObjective, config: Config, data: Dataset, fold: np.ndarray
) -> tuple[Scorer, ...]:
    """The metrics, once each is defined on every fold."""
    scorers, weight = resolve_metrics(metrics, objective, config, data), host_weights(data.weight, data.num_rows)
    for number in range(fold.max() + 1):
        try:
            resolve_metrics(metrics, objective, config, data.replace(weight=weight * (fold == number)))
        except ValueError as error:
            raise ValueError(f"Fold {number}: {error} Use fewer folds, or split='stratified'.") from None
    return scorers


def _runs_that_fit(config: Config, data: Dataset, outputs: int, num_rounds: int, folds: int) -> int:
    """How many runs to batch, from a generous estimate of each one's arrays. The grower bounds its own histograms."""
    per_row = 64 + 128 * outputs + 8 * data.words.shape[1] + (0 if data.queries is None else 512)
    per_leaf = 48 + (0 if data.bins.levels is None else data.bins.levels.shape[1] // 8)
    per_run = data.num_rows * per_row + num_rounds * outputs * config.leaf_limit * per_leaf
    device = next(iter(data.fingerprint.devices()))
    memory = device.memory_stats() or {}
    free = (memory["bytes_limit"] - memory.get("bytes_in_use", 0)) // 2 if "bytes_limit" in memory else _HOST_BYTES
    # The CPU grows a tree on each core, so a larger batch would only keep stopped members waiting.
    useful = folds * -(-cores.allowed() // folds) if device.platform == "cpu" else _MOST_RUNS
    return max(1, min(free // per_run, useful))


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
