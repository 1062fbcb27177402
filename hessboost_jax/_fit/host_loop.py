"""The host's loop: compiled calls of a few rounds each, with the bar, checkpoints and Ctrl-C between them."""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np

from hessboost_jax._boosting import early_stopping, loop, schedules, validation
from hessboost_jax._boosting.start import init
from hessboost_jax._boosting.state import check
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.interrupt import Interrupted, Listener
from hessboost_jax._fit.padding import unpad
from hessboost_jax._fit.progress import Bar
from hessboost_jax._fit.resume import CheckpointPolicy, Position
from hessboost_jax._fit.run import History, Run
from hessboost_jax._model.model import Model, trim

_CHUNK = 64
"""The most rounds in one compiled call."""
_CHUNK_SECONDS = 0.5
"""Calls are kept about this short, so that Ctrl-C is heard."""


def train_in_chunks(run: Run) -> tuple[Model, History]:
    """The model and the history that `fit` returns."""
    fresh = init(
        jax.random.key(np.uint32(run.seed)), run.config, run.data, run.max_rounds, model=run.model, margin=run.margin
    )
    validation.check_valid(fresh, run.data, run.valid, run.metrics, run.patience)
    position, policy = Position(fresh, 0, {name: {} for name in run.valid}, 0.0), None
    if run.checkpoint is not None:
        policy = CheckpointPolicy(run.checkpoint, run, fresh)
        position = policy.resume(position, run.num_rounds)
    watched = None if run.patience is None else _watched_set(run, position)
    # A saved run that is over needs no compiled loop. A run of no rounds does, to check its data and name its metrics.
    if position.done == 0 or not _is_over(run, position):
        position = _follow(run, position, _chunks(run, position, watched, policy), policy)

    state, done, history, coarseness = position
    warn_if_coarse(coarseness)
    if run.patience is not None:
        if run.num_rounds and state.best.score == np.inf:
            name = list(run.valid)[watched or 0]
            raise ValueError(f"The first metric on valid[{name!r}] was never finite, so no round is the best.")
        state = early_stopping.restore_best(state)
    rest = np.full(run.num_rounds - done, np.nan, np.float32)
    history = {name: {key: np.append(curve, rest) for key, curve in each.items()} for name, each in history.items()}
    return unpad(trim(state.model), run), history


def _watched_set(run: Run, position: Position) -> int:
    """The number of the set that early stopping follows.

    A checkpoint can hold a best score of the training set, which no other set's can be compared with. Such a run ends
    by the set that it began with.
    """
    watched, best = int(early_stopping.watched_set(run.data, tuple(run.valid.values()))), position.state.best
    if watched and position.done and (rounds := int(best.rounds) - run.first_round) > 0:
        scores = [next(iter(curves.values()))[rounds - 1] for curves in position.history.values()]
        if abs(scores[0]) == abs(float(best.score)) != abs(scores[watched]):
            return 0
    return watched


def _is_over(run: Run, position: Position) -> bool:
    return position.done == run.num_rounds or bool(position.state.stopped)


def _chunks(run: Run, start: Position, watched: int | None, policy: CheckpointPolicy | None) -> Iterator[Position]:
    """The position after each compiled call. Its number of rounds is traced, so timing can set it freely."""
    (state, done, history, coarseness), rows, size = start, tuple(run.valid.values()), 1
    sums = tuple(validation.sums_of(state, each) for each in rows)
    while True:
        size = min(size if policy is None else policy.limit(done, size), run.num_rounds - done)
        before, began = int(state.round), time.perf_counter()
        tables = schedules.tabulate(run.schedule, state.round, _CHUNK)
        state, sums, scores, coarse = loop.run(
            state, run.data, run.hyper, rows, sums, tables, run.patience, size, _CHUNK, run.metrics, watched
        )
        check(state)
        seconds = time.perf_counter() - began + 1e-6
        # A stopped state has gone back to its best round, which is `patience` rounds before the last.
        added = int(state.round) - before + (run.patience if run.patience and state.stopped else 0)
        history = {
            name: {key: np.append(old.get(key, np.empty(0, np.float32)), np.asarray(new[key])[:added]) for key in new}
            for (name, old), new in zip(history.items(), scores, strict=True)
        }
        done, coarseness = done + added, max(coarseness, float(coarse))
        yield (position := Position(state, done, history, coarseness))
        if _is_over(run, position):
            return
        size = int(np.clip(size * _CHUNK_SECONDS / seconds, 1, _CHUNK))


def _follow(run: Run, position: Position, positions: Iterator[Position], policy: CheckpointPolicy | None) -> Position:
    """The last of `positions`. Each is whole, so wherever Ctrl-C falls, the one in hand can be given back."""
    listener, bar = Listener(), Bar(run.progress, run.num_rounds)
    try:
        with listener, contextlib.closing(bar):
            for position in positions:
                bar.show(position.done, position.history)
                if policy is not None and (policy.is_due(position.done) or _is_over(run, position)):
                    with listener.holding():
                        policy.save_or_warn(position)
                listener.poll()
    except KeyboardInterrupt:
        stop = Interrupted(
            f"fit was stopped after {position.done} of {run.num_rounds} rounds. They are in this exception's model "
            "attribute; at a prompt, that is sys.last_value.model."
        )
        stop.model, stop.history = unpad(trim(position.state.model), run), position.history
        try:
            if policy is not None and listener.presses < 2:
                policy.save(position)
        except (KeyboardInterrupt, Exception) as error:
            stop.add_note(f"The last rounds could not be saved in a checkpoint: {error!r}")
        raise stop from None
    return position
