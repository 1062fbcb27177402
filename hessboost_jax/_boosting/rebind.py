"""A run that goes on with other rows, or with an edited model."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting import binned, checksums
from hessboost_jax._boosting.data_parallel import Role, per_shard, through_host
from hessboost_jax._boosting.start import (
    check_data,
    check_margin,
    new_state,
    refuse_other_model,
    refuse_unsuited,
    with_room,
)
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.status import MESSAGES, Fault, flag, marked_faults, refuse_derivatives
from hessboost_jax._boosting.step import check_state, objective_of
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model import traversal
from hessboost_jax._model.merge import Lookup, adopt, lacks_levels
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._numerics import hashing
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config
from hessboost_jax._sharding.sharded import placement_of, stored


class _Run(NamedTuple):
    """The fields of a `State` that do not depend on its rows."""

    model: Model
    status: Array
    seed: Array
    first_walkable: Array
    lookup: Lookup | None
    began_from: Array | None


def rebind(state: State, batch: Dataset, *, key: Array | None = None) -> State:
    """The run on other rows, or after an edit of `state.model`. It walks every round, so its cost grows with the model.

    With as many rows in the same bins it keeps every shape, so it can sit in a `scan`. Other bins change the shapes:
    give those outside `jit`. It keeps the status, and forgets the best round and a stop.

    Args:
        state: The run.
        batch: The rows of the next steps. If some rounds were grown on other bins, `batch.margin` must hold their raw
            predictions: those of `state.model` as it was when `init` or `rebind` first met the bins of `batch`. To
            edit those rounds, use `init(model=...)`.
        key: From `jax.random.key`. It replaces the key of `init`, so that copies of a state go different ways.

    Returns:
        The state, with the margins of `state.model` on these rows.

    Examples:
        >>> moved = hb.rebind(state.replace(model=model), data.take(np.arange(50)))
        >>> int(moved.round), np.array_equal(moved.margin, hb.predict(model, X)[:50])
        (10, True)
    """
    _check(state, batch)
    run = _Run(*(getattr(state, name) for name in _Run._fields))
    if _mesh(state.placement) != _mesh(placement_of(batch)):
        run = through_host(run)
    if key is not None:
        run = run._replace(seed=hashing.seed_from_key(key))

    if _has_shapes_for(run, batch.bins):
        new, faults = _rebind(run, state.config, batch, False)
        if not _is_known(faults, Fault.NEW_BINS):
            return _unless_margin_is_missing(new, faults)
    model, lookup = adopt(run.model, batch.bins)
    return _unless_margin_is_missing(*_rebind(run._replace(model=model, lookup=lookup), state.config, batch, True))


def _check(state: State, batch: Dataset) -> None:
    check_state(state)
    check_data("batch", batch)
    model, rows = state.model, stored(batch)
    check_single(model)
    if not model.max_rounds:
        raise ValueError("state.model has no room for rounds. Make a new state with init(model=...).")
    head = model.head if rows.y is None else objective_of(state, rows).head
    # The rounds are left out, as reading them would wait for the device.
    refuse_other_model(model.replace(num_rounds=np.int32(0)), state.config, head, model.max_rounds)
    refuse_unsuited(state.config, batch)
    if rows.margin is not None:
        check_margin("batch.margin", rows.margin, head)


def _mesh(placement: Any) -> Any:
    return None if placement is None else placement.mesh


def _is_known(faults: Array, fault: Fault) -> bool:
    return not is_traced(faults) and bool(int(faults) & fault)


def _unless_margin_is_missing(state: State, faults: Array) -> State:
    for fault in (Fault.NO_MARGIN, Fault.OTHER_SPLITS):
        if _is_known(faults, fault):
            raise ValueError(f"Cannot go on: {MESSAGES[fault]}.")
    return state


def _has_shapes_for(run: _Run, bins: Bins) -> bool:
    """Whether the run's lookup, or its lack of one, may serve for these bins. Only their values can tell for sure."""
    model, lookup = run.model, run.lookup
    if lookup is None:
        return model.schema == bins.schema and _width(model.levels) == _width(bins.levels)
    # A lookup's tables have an entry for level 0 too.
    ours = lookup.edges.shape, _width(lookup.level_of_bin, -1), _width(lookup.bin_of_level, -1)
    theirs = bins.edges.shape, _width(bins.levels), _width(model.levels)
    columns = {(schema.num_features, schema.categorical) for schema in (model.schema, bins.schema)}
    return ours == theirs and len(columns) == 1


def _width(table: Array | None, more: int = 0) -> tuple[int, int] | None:
    return None if table is None else (len(table), table.shape[1] + more)


@program(static=(3,))
@per_shard((Role.STATE, Role.REPLICATED), adopted=Role.STATIC)
def _rebind(run: _Run, config: Config, data: Dataset, adopted: bool) -> tuple[State, Array]:
    """The new state, and the faults that this call found. `adopted` says that the lookup was just made for `data`."""
    model, lookup = with_room(run.model, run.model.max_rounds, config.leaf_limit), run.lookup
    model, data = refuse_derivatives((model, data))
    foreign = ~binned.walkable_rounds(model, data.bins, lookup) & traversal.rounds_between(model, 0, model.max_rounds)
    if adopted:
        assert lookup is not None
        first, faults = model.num_rounds, flag(Fault.LEVELS_FULL, lacks_levels(lookup, data.bins))
        lookup = lookup.replace(source=checksums.of_lookup(model, data.bins, first))
    else:
        first = jnp.minimum(run.first_walkable, model.num_rounds)
        faults = _faults_of_lookup(model, data.bins, lookup, foreign, first)
    first = jnp.where(foreign.any(), first, 0)
    faults |= flag(Fault.NO_MARGIN, (faults == 0) & (first > 0) & (data.margin is None)) | marked_faults(data)
    origin, sums = binned.walk(model, data, lookup, first, config.backend)
    status = jnp.where(run.status == 0, faults, run.status)
    rest = {"first_walkable": first, "lookup": lookup, "began_from": run.began_from}
    return new_state(jnp.asarray(run.seed), config, data, model, sums, status, origin, **rest), faults


def _faults_of_lookup(model: Model, bins: Bins, lookup: Lookup | None, foreign: Array, first: Array) -> Array:
    """What keeps binned rows from walking the rounds from `first` on, with the lookup that the run has."""
    stray = (foreign & traversal.rounds_between(model, first, model.max_rounds)).any()
    if lookup is None:
        return flag(Fault.NEW_BINS, stray | ~binned.has_levels(model, bins.levels))
    # A pickle may hold a lookup without a source, which is then not known to be for these bins or for others.
    known = lookup.source is not None
    found = checksums.of_lookup(model, bins, first)
    other, edited = jnp.zeros(2, bool) if lookup.source is None else lookup.source != found
    unusable = other | stray | (edited & (first > 0) & foreign.any()) | (not known)
    # In the same bins a margin stands for the first rounds only, so it must not be taken for that of all.
    return jnp.where(unusable & ~other & (first > 0), np.int32(Fault.OTHER_SPLITS), flag(Fault.NEW_BINS, unusable))
