"""The host's loop: compiled calls of a few rounds each, with the bar, checkpoints and Ctrl-C between them."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from hessboost_jax._boosting import early_stopping, loop, schedules, validation
from hessboost_jax._boosting.start import cold_start, warm_start
from hessboost_jax._boosting.state import State, check
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.interrupt import Interrupted, Listener
from hessboost_jax._fit.padding import unpad
from hessboost_jax._fit.progress import Bar
from hessboost_jax._fit.resume import CheckpointPolicy, Position
from hessboost_jax._fit.run import History, Run
from hessboost_jax._model.merge import Lookup, look_up
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import hashing
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config

_CHUNK = 64
"""The most rounds in one compiled call."""
_CHUNK_SECONDS = 0.5
"""Calls are kept about this short, so that Ctrl-C is heard."""


def start_compiling(run: Run) -> None:
    """Has the programs of a run compile side by side, while the caller bins its rows."""
    # A saved run may be over, and need no loop.
    if run.checkpoint is not None:
        return
    state = _first_state.start(*_start_arguments(run))
    sums = tuple(validation.sums_of.start(state, rows) for rows in run.valid.values())
    loop.run.start(*_loop_arguments(run, state, sums, run.first_round, 1, None if run.patience is None else 0))


def _start_arguments(run: Run) -> tuple[Any, ...]:
    return np.uint32(run.seed), run.config, run.data, run.max_rounds, run.model, run.lookup, run.margin


@program(static=(3,))
def _first_state(
    seed: Array,
    config: Config,
    data: Dataset,
    max_rounds: int,
    model: Model | None,
    lookup: Lookup | None,
    margin: Array | None,
) -> State:
    """The state of `init`, in one form for cold and warm starts, so that they share the loop."""
    seed = hashing.seed_from_key(jax.random.key(seed))
    if model is None or lookup is None:
        lookup = look_up(data.bins.edges, data.bins.levels, data.bins.levels)
        return cold_start(seed, config, data, max_rounds).replace(lookup=lookup)
    return warm_start(seed, config, data, max_rounds, model, lookup, margin).replace(began_from=None)


def _loop_arguments(run: Run, state: State, sums: Any, first: int, size: int, watched: int | None) -> tuple[Any, ...]:
    tables, sets = schedules.tabulate(run.schedule, np.int32(first), _CHUNK), tuple(run.valid.values())
    return state, run.data, run.hyper, sets, sums, tables, run.patience, size, _CHUNK, run.metrics, watched


def train_in_chunks(run: Run) -> tuple[Model, History]:
    """The model and the history that `fit` returns."""
    fresh = _first_state(*_start_arguments(run))
    if run.model is not None:  # Only now is it known whether the sets need margins.
        validation.check_valid(validation.Start.of(fresh), run.data, run.valid, run.metrics, run.patience)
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
    if run.patience is not None and run.num_rounds and float(state.best.score) == np.inf:
        name = list(run.valid)[watched or 0]
        raise ValueError(f"The first metric on valid[{name!r}] was never finite, so no round is the best.")
    rest = np.full(run.num_rounds - done, np.nan, np.float32)
    history = {name: {key: np.append(curve, rest) for key, curve in each.items()} for name, each in history.items()}
    return _model(run, state, None if run.patience is None else int(state.best.rounds)), history


def _model(run: Run, state: State, rounds: int | None = None) -> Model:
    return jax.device_put(unpad(state.model, run, rounds))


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
        state, sums, scores, coarse = loop.run(*_loop_arguments(run, state, sums, before, size, watched))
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
        stop.model, stop.history = _model(run, position.state), position.history
        try:
            if policy is not None and listener.presses < 2:
                policy.save(position)
        except (KeyboardInterrupt, Exception) as error:
            stop.add_note(f"The last rounds could not be saved in a checkpoint: {error!r}")
        raise stop from None
    return position
