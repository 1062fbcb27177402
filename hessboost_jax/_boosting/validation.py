"""Validation sets: their checks, their running sums, and the best round."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting import binned, checksums, data_parallel
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.start import check_data
from hessboost_jax._boosting.state import UNWATCHED, Best, State
from hessboost_jax._boosting.status import MESSAGES, Fault, data_faults, flag
from hessboost_jax._boosting.step import objective_of, record_status
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model import traversal
from hessboost_jax._model.model import map_rounds
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced, select
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.task import with_offset
from hessboost_jax._settings.hyper import Hyper, on_device
from hessboost_jax._sharding.part import all_rows, total_rows
from hessboost_jax._sharding.sharded import Sharded, checkable, stored


def check_valid(state: State, data: Dataset, valid: Any, metrics: Any, patience: Any) -> dict[str, Dataset]:
    """`valid` as a dict, once its sets suit the run."""
    if valid is not None and not isinstance(valid, Mapping):
        raise TypeError(f"valid must map names to data sets, as in {{'valid': data}}; got {type(valid).__name__}.")
    for name, value in (("metrics", metrics), ("patience", patience)):
        if value is not None and not valid:
            raise ValueError(f"{name} needs a data set in valid. The training set can be one: valid={{'train': data}}.")
    if patience is not None:
        mode_of(state.config).check_supports("patience")
    sets = dict(valid or {})
    if (
        patience is not None
        and type(valid) is dict
        and len(sets) > 1
        and list(sets) == sorted(sets)
        and is_traced(sets)
    ):
        warnings.warn(
            f"Early stopping follows the first of {list(sets)} that is not the training set, but JAX sorts a dict that "
            "is passed to a transformed function. Use a collections.OrderedDict to keep your order.",
            stacklevel=4,
        )
    for name, rows in sets.items():
        try:
            _check_set(state, data, rows, metrics)
        except (TypeError, ValueError) as error:
            raise type(error)(f"valid[{name!r}]: {error}") from None
    return sets


def _check_mesh(data: Dataset, rows: Dataset) -> None:
    ours, theirs = (each.placement if isinstance(each, Sharded) else None for each in (data, rows))
    if ours is None and theirs is not None:
        raise ValueError("it is sharded, but the training set is not.")
    if ours is not None and theirs is None and ours.mesh.is_multi_process:
        raise ValueError("it must be sharded like the training set, so that all processes see the same scores.")
    if ours is not None and theirs is not None and (theirs.mesh != ours.mesh or not {*theirs.axis} <= {*ours.axis}):
        raise ValueError("it is sharded over another mesh or other axes than the training set.")


def _check_set(state: State, data: Dataset, rows: Dataset, metrics: Any) -> None:
    check_data("it", rows)
    _check_mesh(data, rows)
    data, rows = stored(data), checkable(rows)
    ours, theirs = data.bins, rows.bins
    if ours.schema.num_features != theirs.schema.num_features:
        raise ValueError(f"it has {theirs.schema.num_features} features, but training has {ours.schema.num_features}.")
    alike = (ours.schema, ours.layout) == (theirs.schema, theirs.layout)
    if not alike or not (is_traced(ours, theirs) or jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))):
        raise ValueError("it has other columns or bins than the training set; make it with dataset(data.bins, X, y).")
    if data.offset is not None and rows.offset is None:
        raise ValueError("it has no offset, but the training set has one. If that is meant, give it zeros.")
    if rows.margin is not None and state.lookup is None:
        raise ValueError("it has a margin, but init was given no model. For a fixed start, use offset.")
    if rows.margin is None and not is_traced(state.first_walkable) and state.first_walkable > 0:
        raise ValueError(f"{MESSAGES[Fault.NO_MARGIN]}.")
    resolve_metrics(metrics, objective_of(state, rows), state.config, rows)


def set_faults(state: State, data: Dataset, rows: Dataset) -> Array:
    """The same checks on the device. A finite label that does not suit a metric makes its scores NaN."""
    differ = jax.tree.reduce(jnp.logical_or, jax.tree.map(lambda a, b: (a != b).any(), data.bins, rows.bins))
    faults = flag(Fault.OTHER_BINS, differ) | data_faults(
        dataclasses.replace(objective_of(state, rows), good_labels=None), rows
    )
    return faults | flag(Fault.NO_MARGIN, (state.first_walkable > 0) & (rows.margin is None))


@jax.jit
def sums_of(state: State, rows: Dataset) -> Array:
    """What `State.sums` would be for these rows."""
    if isinstance(rows, Sharded) or state.placement is not None:
        return data_parallel.score(sums_of, state, rows)
    model = state.model
    origin = binned.origin_sums(model, state.first_walkable, rows.margin, rows.num_rows)
    rounds = traversal.rounds_between(model, state.first_walkable, model.max_rounds)
    return binned.add_marked(model, binned.read_bins(rows, state.lookup), origin, rounds)


def follow(state: State, rows: Dataset, sums: Array, added: Array) -> Array:
    """A set's sums after a step, which `added` a round or not."""
    if mode_of(state.config).rescales:
        return sums_of(state, rows)
    values = binned.round_values(state.model, binned.read_bins(rows, state.lookup), jnp.maximum(state.round - 1, 0))
    return jnp.where(added, sums + values, sums)


def scores_of(state: State, rows: Dataset, sums: Array, hyper: Hyper, metrics: Any) -> list[tuple[str, bool, Array]]:
    """Each metric's name, whether higher is better, and its value."""
    task, hyper = objective_of(state, rows), on_device(hyper)[0]
    margin = with_offset(task.head, task.head.by_row(traversal.finish_sums(state.model, sums, state.round)), rows)
    scorers = resolve_metrics(metrics, task, state.config, rows)
    return [(scorer.name, scorer.higher_is_better, scorer.score(margin, rows, hyper)) for scorer in scorers]


def watched_set(data: Dataset, sets: tuple[Dataset, ...]) -> Array | int:
    """The number of the set that early stopping follows: the first that is not the training set, or else 0."""
    if len(sets) == 1 or not _has_shapes_of(data, sets[0]):
        return 0
    watched: Array | int = 0
    for number, rows in reversed(list(enumerate(sets))):
        is_training = _has_shapes_of(data, rows) and _is_training_set(data, rows)
        watched = jnp.where(is_training, watched, np.int32(number))
    return watched


def _has_shapes_of(data: Dataset, rows: Dataset) -> bool:
    ours, theirs = ([leaf.shape[1:] for leaf in jax.tree.leaves(each.y)] for each in (data, rows))
    return (total_rows(data), ours) == (total_rows(rows), theirs)


@jax.jit
def _is_training_set(data: Dataset, rows: Dataset) -> Array:
    """Whether `rows` has the training rows and labels. Its weights may differ, unless they pick only held-out rows."""
    (ours, our_weight), (theirs, their_weight) = (all_rows(each, (each.y, each.row_weights)) for each in (data, rows))
    in_both = (our_weight > 0) & (their_weight > 0)
    same = (data.fingerprint == rows.fingerprint) & (checksums.of_sample(data) == checksums.of_sample(rows))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        same &= ((floats.as_float(a) == floats.as_float(b)).reshape(len(a), -1).all(1) | ~in_both).all()
    return same & in_both.any()


def begin_watch(state: State) -> State:
    """`state` with a best round: its own, which any score beats, unless `patience` is already watching."""
    fresh = Best(rounds=state.round, score=jnp.float32("inf"), sums=state.sums)
    return state.replace(best=select(state.best.rounds == UNWATCHED, fresh, state.best))


def update_best(state: State, best: Best, loss: Array, patience: Array) -> State:
    """`state` after a round with this loss, which is NaN if none was added. Of equal rounds the first is the best."""
    best = select(loss < best.score, Best(rounds=state.round, score=loss, sums=state.sums), best)
    ran_out, unscored = state.round - best.rounds >= patience, best.score == np.inf
    state = record_status(state, flag(Fault.NO_SCORE, ran_out & unscored))
    return state.replace(best=best, stopped=state.stopped | (ran_out & ~unscored))


@jax.jit
def restore_best(state: State, wanted: Array | bool = True) -> State:
    """`state` at its best round, if `wanted`."""
    rounds = jnp.where(wanted, state.best.rounds, state.round)
    kept = traversal.rounds_between(state.model, 0, rounds)
    model = map_rounds(lambda x: jnp.where(kept.reshape(-1, *[1] * (x.ndim - 1)), x, jnp.zeros_like(x)), state.model)
    return state.replace(model=model.replace(num_rounds=rounds), sums=jnp.where(wanted, state.best.sums, state.sums))
