"""Early stopping: the set that it follows, the best round so far, and the way back to that round."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting import checksums
from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._boosting.state import UNWATCHED, Best, State
from hessboost_jax._boosting.status import Fault, flag
from hessboost_jax._boosting.step import record_status, track_model
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model import traversal
from hessboost_jax._model.model import map_rounds
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced, select
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._sharding.part import all_rows, total_rows


def check_patience(patience: Any) -> Any:
    """`patience` as an integer scalar, or None."""
    if not is_traced(patience):
        return None if patience is None else checks.whole("patience", patience, 1, MAX_ROUNDS)
    if patience.ndim or not jnp.issubdtype(patience.dtype, jnp.integer):
        raise TypeError(f"patience must be an integer scalar; got {patience.dtype}{list(patience.shape)}.")
    return patience


def check_min_delta(min_delta: Any, patience: Any) -> float:
    """`min_delta` as a float."""
    if (value := checks.real("min_delta", min_delta)) < 0:
        raise ValueError(f"min_delta must be at least 0; got {min_delta}.")
    if value and patience is None:
        raise ValueError("min_delta counts only in early stopping, so it needs patience.")
    return value


def watched_set(data: Dataset, sets: tuple[Dataset, ...]) -> Array | int:
    """The number of the set that early stopping follows: the first that is not the training set, or else 0."""
    if len(sets) == 1 or not _has_shapes_of(data, sets[0]):
        return 0
    watched: Any = 0
    for number, rows in reversed(list(enumerate(sets))):
        is_training = _has_shapes_of(data, rows) and _is_training_set(data, rows)
        watched = (jnp if is_traced(is_training, watched) else np).where(is_training, watched, np.int32(number))
    return watched


def _has_shapes_of(data: Dataset, rows: Dataset) -> bool:
    ours, theirs = ([leaf.shape[1:] for leaf in jax.tree.leaves(each.y)] for each in (data, rows))
    return (total_rows(data), ours) == (total_rows(rows), theirs)


@program()
def _is_training_set(data: Dataset, rows: Dataset) -> Array:
    """Whether `rows` has the training rows and labels. Its weights may differ, unless they pick only held-out rows."""
    (ours, our_weight), (theirs, their_weight) = (all_rows(each, (each.y, each.row_weights)) for each in (data, rows))
    in_both = (our_weight > 0) & (their_weight > 0)
    same = (data.fingerprint == rows.fingerprint) & (checksums.of_sample(data) == checksums.of_sample(rows))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        same &= ((floats.as_float(a) == floats.as_float(b)).reshape(len(a), -1).all(1) | ~in_both).all()
    return same & in_both.any()


def begin(state: State) -> State:
    """`state` with a best round: its own, which any score beats, unless early stopping is under way."""
    fresh = Best(rounds=state.round, score=jnp.float32("inf"), sums=state.sums)
    return state.replace(best=select(state.best.rounds == UNWATCHED, fresh, state.best))


def update_best(state: State, best: Best, loss: Array, patience: Array, min_delta: Array | float) -> State:
    """`state` after a round with this loss, or NaN if none was added. The best must be beaten by over `min_delta`."""
    best = select(loss < best.score - min_delta, Best(rounds=state.round, score=loss, sums=state.sums), best)
    ran_out, unscored = state.round - best.rounds >= patience, best.score == np.inf
    state = record_status(state, flag(Fault.NO_SCORE, ran_out & unscored))
    return state.replace(best=best, stopped=state.stopped | (ran_out & ~unscored))


@program()
def after_round(before: State, state: State, loss: Array, patience: Array, min_delta: Array) -> State:
    """Early stopping outside the loop: `state` is one round on from `before`, made without `patience`."""
    end = update_best(state, begin(before).best, loss, patience, min_delta)
    return track_model(state, restore_best(end, end.stopped))


def restore_best(state: State, wanted: Array) -> State:
    """`state` at its best round, if `wanted`."""
    rounds = jnp.where(wanted, state.best.rounds, state.round)
    kept = traversal.rounds_between(state.model, 0, rounds)
    model = map_rounds(lambda x: jnp.where(kept.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.zeros_like(x)), state.model)
    return state.replace(model=model.replace(num_rounds=rounds), sums=jnp.where(wanted, state.best.sums, state.sums))
