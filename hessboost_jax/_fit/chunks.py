"""The compiled calls of `fit`, each of a few rounds."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from hessboost_jax._boosting import early_stopping, loop, schedules, validation
from hessboost_jax._boosting.state import State, check
from hessboost_jax._fit import host_metrics
from hessboost_jax._fit.host_metrics import Score
from hessboost_jax._fit.resume import CheckpointPolicy, Position
from hessboost_jax._fit.run import Run
from hessboost_jax._objectives.metrics import Metric

_CHUNK = 64
"""The most rounds in one compiled call."""
_CALLBACK_SECONDS = 0.1
"""With callbacks, calls are kept about this short, as the rounds that follow a stop in its call are wasted."""
_LEAST_CALLS = 8
"""But not under so many times the quickest call, most of which may go on copying a large tree buffer."""


class Chunk(NamedTuple):
    """One compiled call.

    Attributes:
        at: The position when so many rounds were done, at any point of the call. Before its end, that runs its first
            rounds again. They have the same bits, so where a callback stops a run does not depend on timing.
    """

    start: Position
    end: Position
    at: Callable[[int], Position]


def loop_arguments(run: Run, state: State, sums: Any, first: int, size: int, watched: int) -> tuple[Any, ...]:
    """Those of `loop.run`. With metrics on the host, early stopping is left to the host too."""
    tables, sets = schedules.tabulate(run.schedule, np.int32(first), _CHUNK), tuple(run.valid.values())
    patience = None if run.host_metrics else run.patience
    stopping = () if patience is None else (watched, np.float32(run.min_delta))
    return state, run.data, run.hyper, sets, sums, tables, patience, size, _CHUNK, run.compiled_metrics, *stopping


def is_over(run: Run, position: Position) -> bool:
    """Whether the run has all its rounds, or has stopped early."""
    return position.done == run.num_rounds or bool(position.state.stopped)


def chunks(run: Run, start: Position, watched: int, policy: CheckpointPolicy | None, limit: float) -> Iterator[Chunk]:
    """The calls to the end of the run. Their number of rounds is traced, so each can be kept to `limit` seconds."""
    sums, size = tuple(validation.sums_of(start.state, each) for each in run.valid.values()), 1
    one_by_one, quickest = bool(run.host_metrics), np.inf

    def at(start: Position, sums: tuple[Array, ...], end: Position, done: int) -> Position:
        nonlocal one_by_one
        one_by_one = True  # A callback that reads one round's model is likely to read the next.
        return end if done == end.done else _advance(run, start, sums, done - start.done, watched)[0]

    while True:
        size = min(size if policy is None else policy.limit(start.done, size), run.num_rounds - start.done)
        began = time.perf_counter()
        end, new_sums = _advance(run, start, sums, size, watched)
        seconds = time.perf_counter() - began + 1e-6
        yield Chunk(start, end, functools.lru_cache(1)(functools.partial(at, start, sums, end)))
        if is_over(run, end):
            return
        quickest = min(quickest, seconds)
        aim = min(limit, max(_CALLBACK_SECONDS, _LEAST_CALLS * quickest)) if run.callbacks else limit
        start, sums, size = end, new_sums, 1 if one_by_one else int(np.clip(size * aim / seconds, 1, _CHUNK))


def _advance(run: Run, start: Position, sums: Any, size: int, watched: int) -> tuple[Position, tuple[Array, ...]]:
    """The position, and the validation sets' sums, after up to `size` more rounds."""
    before = int(start.state.round)
    state, sums, scores, coarseness = loop.run(*loop_arguments(run, start.state, sums, before, size, watched))
    check(state)
    curves: Any = scores
    if run.host_metrics and size:
        every = [_all_scores(run, state, *each) for each in zip(run.valid, sums, scores, strict=True)]
        curves = [{each.name: np.array([each.value], np.float32) for each in of_set} for of_set in every]
        if run.patience is not None:
            _, value, higher_is_better = every[watched][0]
            loss, min_delta = np.float32(-value if higher_is_better else value), np.float32(run.min_delta)
            state = early_stopping.after_round(start.state, state, loss, run.patience, min_delta)
            check(state)
    # A stopped state has gone back to its best round, which is `patience` rounds before the last.
    added = int(state.round) - before + (run.patience if run.patience and state.stopped else 0)
    history = {
        name: {key: np.append(old.get(key, np.empty(0, np.float32)), np.asarray(new[key])[:added]) for key in new}
        for (name, old), new in zip(start.history.items(), curves, strict=True)
    }
    return Position(state, start.done + added, history, max(start.coarseness, float(coarseness))), sums


def _all_scores(run: Run, state: State, name: str, sums: Array, compiled: dict[str, Array]) -> list[Score]:
    """One set's scores after a call of one round, from the loop and from the host, in the order of `run.metrics`."""
    rows = (run.unpadded or run).valid[name]
    on_host = iter(host_metrics.scores_of(run.host_metrics, state, run.valid[name], sums, rows))

    def from_loop(metric: str | Metric) -> Score:
        key = metric if isinstance(metric, str) else str(metric.name)
        return Score(key, np.asarray(compiled[key])[0], key in run.rising)

    scores = [next(on_host) if metric in run.host_metrics else from_loop(metric) for metric in run.metrics or ()]
    if len(set(names := [score.name for score in scores])) < len(names):
        raise ValueError(f"The metrics must have distinct names; they gave {names}.")
    return scores
