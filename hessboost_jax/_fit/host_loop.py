"""The host's loop: compiled calls of a few rounds each, with callbacks, the bar, checkpoints and Ctrl-C between."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from hessboost_jax._boosting import early_stopping, loop, validation
from hessboost_jax._boosting.start import cold_start, warm_start
from hessboost_jax._boosting.state import State, with_model_checksum
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._fit.callbacks import Round, asks_to_stop
from hessboost_jax._fit.chunks import Chunk, chunks, is_over, loop_arguments
from hessboost_jax._fit.diagnostics import warn_if_coarse
from hessboost_jax._fit.interrupt import Interrupted, Listener
from hessboost_jax._fit.padding import unpad
from hessboost_jax._fit.progress import Bar
from hessboost_jax._fit.resume import CheckpointPolicy, Position
from hessboost_jax._fit.run import History, Run
from hessboost_jax._model import traversal
from hessboost_jax._model.merge import Lookup, look_up
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats, hashing
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config

_CHUNK_SECONDS = 0.5
"""Calls are kept about this short, so that Ctrl-C is heard."""


def start_compiling(run: Run) -> None:
    """Has the programs of a run compile side by side, while the caller bins its rows."""
    # A saved run may be over, and need no loop.
    if run.checkpoint is not None:
        return
    state = _first_state.start(*_start_arguments(run))
    sums = tuple(validation.sums_of.start(state, rows) for rows in run.valid.values())
    loop.run.start(*loop_arguments(run, state, sums, run.first_round, 1, 0))


def _start_arguments(run: Run) -> tuple[Any, ...]:
    return np.uint32(run.seed), run.config, run.data, run.max_rounds, run.model, run.lookup, run.margin, run.start


@program(static=(3,))
def _first_state(
    seed: Array,
    config: Config,
    data: Dataset,
    max_rounds: int,
    model: Model | None,
    lookup: Lookup | None,
    margin: Array | None,
    start: Array | None,
) -> State:
    """The state of `init`, in one form for cold and warm starts, so that they share the loop."""
    seed = hashing.seed_from_key(jax.random.key(seed))
    if model is None or lookup is None:
        lookup = look_up(data.bins.edges, data.bins.levels, data.bins.levels)
        state = cold_start(seed, config, data, max_rounds).replace(lookup=lookup)
        return state if start is None else _starting_from(state, start)
    return warm_start(seed, config, data, max_rounds, model, lookup, margin).replace(began_from=None)


def _starting_from(state: State, margin: Array) -> State:
    """A state without trees, with another starting margin."""
    model = state.model.replace(base=floats.to_bits(floats.flush(margin)))
    sums = traversal.start_sums(model, state.sums.shape[1])
    return with_model_checksum(state.replace(model=model, sums=sums, origin=None if state.origin is None else sums))


def train_in_chunks(run: Run) -> tuple[Model, History]:
    """The model and the history that `fit` returns."""
    fresh = _first_state(*_start_arguments(run))
    if run.model is not None:  # Only now is it known whether the sets need margins.
        validation.check_valid(validation.Start.of(fresh), run.data, run.valid, run.metrics, run.patience)
    position, policy = Position(fresh, 0, {name: {} for name in run.valid}, 0.0), None
    if run.checkpoint is not None:
        policy = CheckpointPolicy(run.checkpoint, run, fresh)
        position = policy.resume(position, run.num_rounds)
    watched = _watched_set(run, position) if run.patience is not None or (run.callbacks and run.valid) else 0
    # A saved run that is over needs no compiled loop. A run of no rounds does, to check its data and name its metrics.
    if position.done == 0 or not is_over(run, position):
        position = _follow(run, position, chunks(run, position, watched, policy, _CHUNK_SECONDS), watched, policy)

    state, done, history, coarseness = position
    warn_if_coarse(coarseness)
    if run.patience is not None and run.num_rounds and float(state.best.score) == np.inf:
        name = list(run.valid)[watched]
        raise ValueError(f"The first metric on valid[{name!r}] was never finite, so no round is the best.")
    rest = np.full(run.num_rounds - done, np.nan, np.float32)
    history = {name: {key: np.append(curve, rest) for key, curve in each.items()} for name, each in history.items()}
    return _model(run, state, None if run.patience is None else int(state.best.rounds)), history


def _model(run: Run, state: State, rounds: int | None = None) -> Model:
    return jax.device_put(unpad(state.model, run, rounds))


def _as_given(run: Run, curves: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One set's curves in the order of the metrics. JAX sorts them, unless the host puts them together."""
    names = () if run.host_metrics else (getattr(metric, "name", metric) for metric in run.metrics or ())
    return {str(name): curves[str(name)] for name in names if name in curves} | curves


def _watched_set(run: Run, position: Position) -> int:
    """The number of the set that early stopping follows.

    A checkpoint can hold a best score of the training set, which no other set's can be compared with. Such a run ends
    by the set that it began with.
    """
    watched, best = int(early_stopping.watched_set(run.data, tuple(run.valid.values()))), position.state.best
    if watched and position.done and (rounds := int(best.rounds) - run.first_round) > 0:
        scores = [next(iter(_as_given(run, curves).values()))[rounds - 1] for curves in position.history.values()]
        if abs(scores[0]) == abs(float(best.score)) != abs(scores[watched]):
            return 0
    return watched


def _rounds_of(run: Run, chunk: Chunk, watched: int) -> Iterator[tuple[int, Round]]:
    """For the callbacks: each round of a call, and the rounds that were done with it."""
    history = {name: _as_given(run, curves) for name, curves in chunk.end.history.items()}

    def model(done: int) -> Model:
        return _model(run, chunk.at(done).state)

    for done in range(chunk.start.done + 1, chunk.end.done + 1) if run.callbacks else ():
        scores = {name: {key: float(curve[done - 1]) for key, curve in each.items()} for name, each in history.items()}
        yield done, Round(run.first_round + done, scores, watched, functools.partial(model, done))


def _follow(
    run: Run, position: Position, calls: Iterator[Chunk], watched: int, policy: CheckpointPolicy | None
) -> Position:
    """The last position. Each is whole, so wherever Ctrl-C or an exception falls, the one in hand can be given back."""
    listener, bar, stop = Listener(), Bar(run.progress, run.num_rounds), False
    try:
        with listener, contextlib.closing(bar):
            for chunk in calls:
                position = chunk.end
                for done, finished in _rounds_of(run, chunk, watched):
                    try:
                        stop = asks_to_stop(run.callbacks, finished)
                    except Exception:
                        position = chunk.at(done)
                        raise
                    if stop:
                        position = chunk.at(done)
                        break
                bar.show(position.done, position.history)
                if policy is not None and (stop or policy.is_due(position.done) or is_over(run, position)):
                    with listener.holding():
                        policy.save_or_warn(position)
                listener.poll()
                if stop:
                    break
    except KeyboardInterrupt:
        interrupted = Interrupted(f"{_whereabouts(run, position)}; at a prompt, that is sys.last_value.model.")
        _hand_over(interrupted, run, position, policy if listener.presses < 2 else None)
        raise interrupted from None
    except Exception as error:
        # The exception keeps its type, as Optuna knows a pruned trial by it.
        if run.callbacks or run.host_metrics:
            error.add_note(f"{_whereabouts(run, position)}.")
            _hand_over(error, run, position, policy)
        raise
    return position


def _whereabouts(run: Run, position: Position) -> str:
    rounds = f"{position.done} of {run.num_rounds} rounds"
    return f"fit was stopped after {rounds}. They are in this exception's model attribute"


def _hand_over(error: BaseException, run: Run, position: Position, policy: CheckpointPolicy | None) -> None:
    """Puts the rounds so far in the exception that ends the run, and in a checkpoint."""
    vars(error).update(model=_model(run, position.state), history=position.history)
    try:
        if policy is not None:
            policy.save(position)
    except (KeyboardInterrupt, Exception) as failure:
        error.add_note(f"The last rounds could not be saved in a checkpoint: {failure!r}")
