"""Runs the functions of one device on each shard of a data set. All but the per-row arrays end up equal everywhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting.state import Best, State
from hessboost_jax._boosting.status import Fault, flag
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, hashing
from hessboost_jax._settings.config import Config
from hessboost_jax._sharding.meshes import EVERYWHERE, on_each_device
from hessboost_jax._sharding.placement import Placement, to_slots, to_whole
from hessboost_jax._sharding.processes import ProcessGroup, team_of
from hessboost_jax._sharding.sharded import Sharded, stored


def _map_rows(function: Callable[[Any], Any], state: State) -> State:
    sums, origin, best = function((state.sums, state.origin, state.best.sums))
    return state.replace(sums=sums, origin=origin, best=state.best.replace(sums=best))


def unplaced(state: State) -> State:
    """`state` as one device would have made it: with its rows in the caller's order, and without padding."""
    placement = state.placement
    if placement is None:
        return state
    return _map_rows(lambda arrays: to_whole(placement, arrays, state.sums.ndim - 1), state).replace(placement=None)


def placed(state: State, data: Dataset) -> State:
    """`state` with its rows where those of `data` are. A state from another mesh goes through the host."""
    wanted = data.placement if isinstance(data, Sharded) else None
    if state.placement is wanted or (wanted is not None and wanted.matches(state.placement)):
        return state
    state = unplaced(state)
    state = jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), state)
    if wanted is None:
        return state
    state = _map_rows(lambda arrays: to_slots(wanted, arrays, 1), state)
    return state.replace(placement=jax.tree.map(jnp.copy, wanted))


def team(call: str, data: Dataset) -> ProcessGroup:
    """The processes that hold the rows of `data`."""
    return team_of(call, data.placement.mesh) if isinstance(data, Sharded) else ProcessGroup(call, joint=False)


def _state_specs(config: Config, placement: Placement) -> State:
    rows: Any = placement.spec(1)
    same: Any = EVERYWHERE
    shared = dict.fromkeys(("model", "status", "stopped", "seed", "fingerprint", "first_walkable", "lookup"), same)
    shared["began_from"] = shared["checksums"] = same
    return State(**shared, sums=rows, origin=rows, best=Best(rounds=same, score=same, sums=rows), config=config)


def _data_specs(data: Dataset) -> Any:
    return data.slots.specs() if isinstance(data, Sharded) else EVERYWHERE


def _sums_spec(data: Dataset) -> Any:
    return data.placement.spec(1) if isinstance(data, Sharded) else EVERYWHERE


def _compared(state: State, placement: Placement, settings: Any) -> State:
    """`state` with a fault if the traced settings differ between processes, which would then wait for each other."""
    if not placement.mesh.is_multi_process or not placement.axis:
        return state
    value = hashing.draw(state.seed, state.round)
    for leaf in map(jnp.asarray, jax.tree.leaves(settings)):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            leaf = lax.bitcast_convert_type(lax.stop_gradient(leaf).astype(jnp.float32), jnp.uint32)
        seeds = hashing.draw(value, jnp.arange(leaf.size, dtype=jnp.uint32))
        value = hashing.draw(seeds, leaf.reshape(-1)).sum(dtype=jnp.uint32) ^ value
    high, low = collectives.pmax(jnp.stack([value, ~value]), placement.axis)
    return state.replace(status=jnp.where(high != ~low, flag(Fault.OTHER_SETTINGS, True), state.status))


def begin(function: Callable[..., State], config: Config, data: Sharded, margin: Array | None, *shared: Any) -> State:
    """`function(part, margin, *shared)`, which makes a state."""
    placement = data.placement
    inputs, outputs = (data.slots.specs(), placement.spec(), EVERYWHERE), _state_specs(config, placement)
    state = on_each_device(
        lambda part, margin, shared: _compared(function(part, margin, *shared), placement, ()),
        *(placement.mesh, inputs, outputs, data.slots, margin, shared),
    )
    return state.replace(placement=jax.tree.map(jnp.copy, placement))


def step(function: Callable[..., Any], state: State, data: Sharded, hyper: Any, *per_row: Array) -> tuple[State, Any]:
    """`function(state, part, hyper, *per_row)`, which returns a state and something that has no rows."""
    placement = data.placement
    specs = _state_specs(state.config, placement)
    inputs = specs, data.slots.specs(), EVERYWHERE, placement.spec()
    new, info = on_each_device(
        lambda state, part, hyper, per_row: function(_compared(state, placement, hyper), part, hyper, *per_row),
        *(placement.mesh, inputs, (specs, EVERYWHERE), state.replace(placement=None), data.slots, hyper, per_row),
    )
    return new.replace(placement=state.placement), info


def rounds(
    function: Callable[..., Any],
    state: State,
    data: Sharded,
    sets: tuple[Dataset, ...],
    sums: tuple[Array, ...] | None,
    *settings: Any,
) -> tuple[State, tuple[Array, ...], Any]:
    """`function(state, part, sets, sums, *settings)`, which returns a state, the sets' sums, and more without rows."""
    placement = data.placement
    specs, by_set = _state_specs(state.config, placement), tuple(map(_sums_spec, sets))
    inputs = (
        specs,
        data.slots.specs(),
        tuple(map(_data_specs, sets)),
        EVERYWHERE if sums is None else by_set,
        EVERYWHERE,
    )

    def on_shard(state: State, part: Dataset, sets: Any, sums: Any, settings: Any) -> Any:
        state, sums, *rest = function(_compared(state, placement, settings), part, sets, sums, *settings)
        return state, sums, rest

    arguments = state.replace(placement=None), data.slots, tuple(map(stored, sets)), sums, settings
    new, sums, rest = on_each_device(on_shard, placement.mesh, inputs, (specs, by_set, EVERYWHERE), *arguments)
    return new.replace(placement=state.placement), sums, rest  # type: ignore[return-value]


def score(function: Callable[[State, Dataset], Array], state: State, rows: Dataset) -> Array:
    """`function(state, part)`, which gives [outputs, rows] and does not read the state's own rows."""
    placement = rows.placement if isinstance(rows, Sharded) else state.placement
    assert placement is not None
    bare = _map_rows(lambda _: (None,) * 3, state).replace(placement=None)
    inputs = EVERYWHERE, _data_specs(rows)
    return on_each_device(function, placement.mesh, inputs, _sums_spec(rows), bare, stored(rows))
