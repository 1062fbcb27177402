"""Data-parallel training. `per_shard` runs a function that is written for one device on each shard of a data set.

The function sees a `Part` in place of the data set, and the integer sums that it takes over `data.axis` are then summed
over all shards. So every device grows the same trees, and only the per-row arrays differ between them.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hessboost_jax._boosting.state import Best, State
from hessboost_jax._boosting.status import Fault, flag
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, hashing
from hessboost_jax._settings.config import Config
from hessboost_jax._sharding.meshes import EVERYWHERE, on_each_device
from hessboost_jax._sharding.placement import Placement, to_slots, to_whole
from hessboost_jax._sharding.sharded import placement_of, specs_of, stored
from hessboost_jax._typing import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(enum.Enum):
    """How an argument or a result of `per_shard` lies on the mesh."""

    REPLICATED = enum.auto()
    """The same on every device."""
    SETTING = enum.auto()
    """Replicated, and a fault in the state if the processes were given different values."""
    STATIC = enum.auto()
    """A Python value, which is not traced."""
    ROWS = enum.auto()
    """Arrays whose first axis has the slots of `data`."""
    DATASETS = enum.auto()
    """A data set or a tuple of them, each sharded or not."""
    STATE = enum.auto()
    """The argument `state`, or a new one. Its running sums have the slots of `data`."""
    STATE_WITHOUT_ROWS = enum.auto()
    """The argument `state`, if its running sums are not read. `data` may then be any rows."""


@dataclasses.dataclass(frozen=True)
class SumsOf:
    """The role of an array [outputs, rows] for each data set in the argument of this name."""

    name: str


def per_shard(returns: PyTree, **roles: Role | SumsOf) -> Callable[[Function], Function]:
    """Makes a function of one device data-parallel. With no mesh it is called as it is. Put `program` outside.

    Args:
        returns: The roles of the results, in their nesting.
        **roles: Those of the arguments, by name. Every function takes `data`. One that returns a state takes `state`
            or `config`. `state` and `data` have the roles `STATE` and `DATASETS`, and the others are `REPLICATED`,
            unless they are named here.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        defaults = dict.fromkeys(signature.parameters, Role.REPLICATED) | {"state": Role.STATE, "data": Role.DATASETS}
        every_role = defaults | roles

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            placement = placement_of(arguments["data"])
            if placement is None and every_role["state"] is Role.STATE_WITHOUT_ROWS:
                # The model lies on a mesh, so every device of it scores all of these rows.
                placement = arguments["state"].placement
            if placement is None:
                return function(*args, **kwargs)
            return _call_on_mesh(function, arguments, every_role, returns, placement)

        return cast(Function, call)

    return decorate


def _call_on_mesh(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    roles: dict[str, Role | SumsOf],
    returns: PyTree,
    placement: Placement,
) -> Any:
    static = {name: value for name, value in arguments.items() if roles[name] is Role.STATIC}
    names = [name for name in arguments if name not in static]
    continues_run = "state" in arguments and roles["state"] is Role.STATE
    if continues_run:
        arguments = arguments | {"state": placed(arguments["state"], arguments["data"])}

    def spec(role: Role | SumsOf) -> PyTree:
        if isinstance(role, SumsOf):
            return _map_datasets(_sums_spec, arguments[role.name])
        if role is Role.STATE:
            return _state_specs((arguments["state"].config if continues_run else arguments["config"]), placement)
        return placement.spec() if role is Role.ROWS else EVERYWHERE

    def as_input(name: str) -> tuple[PyTree, PyTree]:
        """An argument as `shard_map` takes it, and its specs. Inside, a state is one of the shard's own rows."""
        value, role = arguments[name], roles[name]
        if role is Role.DATASETS:
            return _map_datasets(stored, value), _map_datasets(specs_of, value)
        if role is Role.STATE_WITHOUT_ROWS:
            value = _map_rows(lambda arrays: (None,) * len(arrays), value)
        if name == "state":
            value = value.replace(placement=None)
        return value, EVERYWHERE if value is None else spec(role)

    def map_state(change: Callable[[State], State], results: PyTree) -> PyTree:
        return jax.tree.map(lambda role, result: change(result) if role is Role.STATE else result, returns, results)

    def on_shard(*values: Any) -> PyTree:
        own = dict(zip(names, values, strict=True))
        settings = [own[name] for name in names if roles[name] is Role.SETTING]
        compare = functools.partial(_compare_settings, placement=placement, settings=settings)
        if continues_run:
            # First, as the fault is what keeps the processes from running loops of different lengths.
            return function(**own | {"state": compare(own["state"])}, **static)
        return map_state(compare, function(**own, **static))

    values, specs = zip(*map(as_input, names), strict=True)
    results = on_each_device(on_shard, placement.mesh, specs, jax.tree.map(spec, returns), *values)
    # A state has a placement of its own, so that donating it cannot delete the data's.
    kept = arguments["state"].placement if continues_run else jax.tree.map(jnp.copy, placement)
    return map_state(lambda state: state.replace(placement=kept), results)


def _map_datasets(function: Callable[[Dataset], Any], sets: PyTree) -> PyTree:
    return jax.tree.map(function, sets, is_leaf=lambda node: isinstance(node, Dataset))


def _sums_spec(data: Dataset) -> PyTree:
    placement = placement_of(data)
    return EVERYWHERE if placement is None else placement.spec(1)


def _state_specs(config: Config, placement: Placement) -> State:
    rows: Any = placement.spec(1)
    same: Any = EVERYWHERE
    shared = dict.fromkeys(("model", "status", "stopped", "seed", "fingerprint", "first_walkable", "lookup"), same)
    shared["began_from"] = shared["checksums"] = same
    return State(**shared, sums=rows, origin=rows, best=Best(rounds=same, score=same, sums=rows), config=config)


def _compare_settings(state: State, placement: Placement, settings: Any) -> State:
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
    # The maximum of the complements is the complement of the minimum, so one exchange finds both.
    high, low = collectives.pmax(jnp.stack([value, ~value]), placement.axis)
    return state.replace(status=jnp.where(high != ~low, flag(Fault.OTHER_SETTINGS, True), state.status))


def _map_rows(function: Callable[[Any], Any], state: State) -> State:
    sums, origin, best = function((state.sums, state.origin, state.best.sums))
    return state.replace(sums=sums, origin=origin, best=state.best.replace(sums=best))


def unplaced(state: State) -> State:
    """`state` as one device would have made it: with its rows in the caller's order, and without padding."""
    placement = state.placement
    if placement is None:
        return state
    return _map_rows(lambda arrays: to_whole(placement, arrays, state.sums.ndim - 1), state).replace(placement=None)


def through_host(tree: PyTree) -> PyTree:
    """`tree` free of its devices, so that it can join a call on others. Tracers stay."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.core.Tracer) else np.asarray(x), tree)


def placed(state: State, data: Dataset) -> State:
    """`state` with its rows where those of `data` are. A state from another mesh goes through the host."""
    wanted = placement_of(data)
    if state.placement is wanted or (wanted is not None and wanted.matches(state.placement)):
        return state
    state = through_host(unplaced(state))
    if wanted is None:
        return state
    state = _map_rows(lambda arrays: to_slots(wanted, arrays, 1), state)
    return state.replace(placement=jax.tree.map(jnp.copy, wanted))
