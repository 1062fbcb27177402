"""The host's loop in `fit`: compiled calls of a few rounds each, with the bar, checkpoints and Ctrl-C between them."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from hessboost_jax._boosting import loop, schedules, validation
from hessboost_jax._boosting.state import State, check
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit import identity
from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._fit.interrupt import Interrupted, Listener
from hessboost_jax._fit.progress import Bar
from hessboost_jax._fit.resume import CheckpointPolicy, History, Position
from hessboost_jax._model.model import Model, trim
from hessboost_jax._settings.hyper import Hyper

_CHUNK = 64
"""The most rounds in one compiled call."""
_CHUNK_SECONDS = 0.5
"""Calls are kept about this short, so that Ctrl-C is heard."""
_TOO_COARSE = 0.5


def warn_if_coarse(coarseness: float, stacklevel: int) -> None:
    """Warns if a run's highest `Info.coarseness` costs accuracy."""
    if coarseness > _TOO_COARSE:
        warnings.warn(
            f"A few very large gradients made the integer grain too coarse for {coarseness:.0%} of the data, which "
            "costs accuracy. Check the labels and weights for outliers, or set Config(precision='exact').",
            stacklevel=stacklevel + 1,
        )


def run_chunks(
    state: State,
    data: Dataset,
    hyper: Hyper,
    num_rounds: int,
    sets: dict[str, Dataset],
    metrics: Any,
    patience: int | None,
    schedule: Any,
    checkpoint: Checkpoint | None,
    progress: bool | None,
    settings: dict[str, Any],
) -> tuple[Model, History]:
    """The model and the history that `fit` returns. `settings` are its other arguments that a checkpoint must match."""
    position, policy = Position(state, 0, {name: {} for name in sets}, 0.0), None
    if checkpoint is not None:
        settings = settings | {"metrics": metrics, "patience": patience, "schedule": sorted(schedule)}
        record = identity.of_state(state, data, hyper) | identity.of_fit(sets, settings)
        policy = CheckpointPolicy(checkpoint, state, record, schedule)
        position = policy.resume(position, num_rounds)
    watched = None if patience is None else _watched_set(position, int(state.round), data, sets)
    # A saved run that is over needs no compiled loop. A run of no rounds does, to check its data and name its metrics.
    if position.done == 0 or not _is_over(position, num_rounds):
        positions = _chunks(position, data, hyper, num_rounds, sets, metrics, patience, watched, schedule, policy)
        position = _follow(position, positions, num_rounds, policy, Bar(progress, num_rounds))

    state, done, history, coarseness = position
    warn_if_coarse(coarseness, stacklevel=3)
    if patience is not None:
        if num_rounds and state.best.score == np.inf:
            name = list(sets)[watched or 0]
            raise ValueError(f"The first metric on valid[{name!r}] was never finite, so no round is the best.")
        state = validation.restore_best(state)
    rest = np.full(num_rounds - done, np.nan, np.float32)
    history = {name: {key: np.append(curve, rest) for key, curve in each.items()} for name, each in history.items()}
    return trim(state.model), history


def _watched_set(position: Position, first_round: int, data: Dataset, sets: dict[str, Dataset]) -> int:
    """The number of the set that early stopping follows.

    A checkpoint can hold a best score of the training set, which no other set's can be compared with. Such a run ends
    by the set that it began with.
    """
    watched, best = int(validation.watched_set(data, tuple(sets.values()))), position.state.best
    if watched and position.done and (rounds := int(best.rounds) - first_round) > 0:
        scores = [next(iter(curves.values()))[rounds - 1] for curves in position.history.values()]
        if abs(scores[0]) == abs(float(best.score)) != abs(scores[watched]):
            return 0
    return watched


def _is_over(position: Position, num_rounds: int) -> bool:
    return position.done == num_rounds or bool(position.state.stopped)


def _chunks(
    start: Position,
    data: Dataset,
    hyper: Hyper,
    num_rounds: int,
    sets: dict[str, Dataset],
    metrics: Any,
    patience: int | None,
    watched: int | None,
    schedule: Any,
    policy: CheckpointPolicy | None,
) -> Iterator[Position]:
    """The position after each compiled call."""
    (state, done, history, coarseness), rows, size = start, tuple(sets.values()), 1
    sums = tuple(validation.sums_of(state, each) for each in rows)
    while True:
        size = min(size if policy is None else policy.limit(done, size), num_rounds - done)
        before, began = int(state.round), time.perf_counter()
        tables = schedules.tabulate(schedule, state.round, _CHUNK)
        state, sums, scores, coarse = loop.run(
            state, data, hyper, rows, sums, tables, patience, size, _CHUNK, metrics, watched
        )
        check(state)
        seconds = time.perf_counter() - began + 1e-6
        # A stopped state has gone back to its best round, which is `patience` rounds before the last.
        added = int(state.round) - before + (patience if patience and state.stopped else 0)
        history = {
            name: {key: np.append(old.get(key, np.empty(0, np.float32)), np.asarray(new[key])[:added]) for key in new}
            for (name, old), new in zip(history.items(), scores, strict=True)
        }
        done, coarseness = done + added, max(coarseness, float(coarse))
        yield (position := Position(state, done, history, coarseness))
        if _is_over(position, num_rounds):
            return
        size = int(np.clip(size * _CHUNK_SECONDS / seconds, 1, _CHUNK))


def _follow(
    position: Position, positions: Iterator[Position], num_rounds: int, policy: CheckpointPolicy | None, bar: Bar
) -> Position:
    """The last of `positions`. Each is whole, so wherever Ctrl-C falls, the one in hand can be given back."""
    listener = Listener()
    try:
        with listener, contextlib.closing(bar):
            for position in positions:
                bar.show(position.done, position.history)
                if policy is not None and (policy.is_due(position.done) or _is_over(position, num_rounds)):
                    with listener.holding():
                        policy.save_or_warn(position)
                listener.poll()
    except KeyboardInterrupt:
        stop = Interrupted(
            f"fit was stopped after {position.done} of {num_rounds} rounds. They are in this exception's model "
            "attribute; at a prompt, that is sys.last_value.model."
        )
        stop.model, stop.history = trim(position.state.model), position.history
        try:
            if policy is not None and listener.presses < 2:
                policy.save(position)
        except (KeyboardInterrupt, Exception) as error:
            stop.add_note(f"The last rounds could not be saved in a checkpoint: {error!r}")
        raise stop from None
    return position
