"""The start of a run, from nothing or from a model (warm start)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting import binned, checksums, footprint
from hessboost_jax._boosting.data_parallel import Role, per_shard
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.state import UNWATCHED, Best, State, check
from hessboost_jax._boosting.status import MESSAGES, Fault, data_faults, flag, refuse_derivatives
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.schema import Schema
from hessboost_jax._model import traversal
from hessboost_jax._model.merge import Lookup, adopt, lacks_levels
from hessboost_jax._model.model import Model, check_single, empty_model, map_rounds
from hessboost_jax._numerics import collectives, floats, hashing
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.resolve import check_labels, starting_objective
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._sharding.sharded import checkable, checked_margin, into_slots, processes_of, stored, usable_with
from hessboost_jax._typing import ArrayLike
from pallas_kernels.sparse_rows import SparseRows

MAX_ROUNDS = 1 << 24


def init(
    key: Array,
    config: Config,
    data: Dataset,
    max_rounds: int,
    *,
    model: Model | None = None,
    margin: ArrayLike | None = None,
) -> State:
    """The state before the first round.

    Args:
        key: From `jax.random.key`. It seeds all sampling and rounding.
        config: The static settings.
        data: The training rows. Without labels the margins start at 0, or at the `start` of an `Objective`.
        max_rounds: The capacity of the tree buffer, with the rounds of `model` included.
        model: A model to continue training from (a warm start).
        margin: That model's raw predictions for these rows. It can be left out if the model was trained with the same
            bins.

    Returns:
        The state for `train`, `train_step` or `update`. It holds the trees of `model`, or none.

    Examples:
        >>> state = hb.init(jax.random.key(0), hb.Config(), data, 128)
        >>> int(state.round), state.margin.shape
        (0, (200,))
        >>> int(hb.init(jax.random.key(0), hb.Config(), data, 128, model=model).round)
        10
    """
    check_data("data", data)
    processes = processes_of("init", data)
    with processes.checking():
        checks.instance("config", config, Config)
        max_rounds = checks.whole("max_rounds", max_rounds, 1, MAX_ROUNDS)
        objective = starting_objective(config, stored(data))
        check_labels(objective, checkable(data))
        refuse_unsuited(config, data)
        if stored(data) is data and not is_traced(data):
            footprint.check_run(config, objective.head, data, sparse=isinstance(data.words, SparseRows))
        seed = hashing.seed_from_key(key)
        if model is not None:
            refuse_other_model(model, config, objective.head, max_rounds)
        if margin is not None:
            if model is None:
                raise ValueError("margin holds the predictions of model, which is None. For a fixed start, use offset.")
            margin = checked_margin(data, margin)
            check_margin("margin", margin, objective.head)
    processes.agree(config=config, max_rounds=max_rounds, key=seed, model=model, margin=margin is not None)
    if model is None:
        state = cold_start(seed, config, data, max_rounds)
    else:
        model, lookup = adopt(usable_with(data, model), data.bins)
        state = warm_start(
            seed, config, data, max_rounds, model.replace(head=objective.head), lookup, into_slots(data, margin)
        )
        if not is_traced(state.status) and state.status & int(Fault.NO_MARGIN):
            raise ValueError(f"Cannot go on: {MESSAGES[Fault.NO_MARGIN]}.")
    if processes.joint and not is_traced(state.status):
        # No host sees all the labels, so the devices have checked them.
        check(state)
    return state


def check_data(name: str, data: Dataset) -> None:
    """Raises unless `data` is one data set."""
    checks.instance(name, data, Dataset)
    if (words := stored(data).words).ndim != 2:
        raise ValueError(f"{name} is a stack of data sets with leading shape {words.shape[:-2]}; use jax.vmap.")


def check_margin(name: str, margin: Array, head: OutputSpec) -> None:
    """Raises unless `margin` has the shape of raw predictions."""
    if margin.shape != head.shape(len(margin)):
        raise ValueError(f"{name} must have shape {head.shape(len(margin))}; got {margin.shape}.")


def check_signs(config: Config, schema: Schema, owner: str) -> None:
    """Raises unless the monotone constraints suit the features of `owner`."""
    signs, features = config.monotone_constraints, schema.num_features
    if signs is not None and len(signs) != features:
        raise ValueError(f"monotone_constraints has {len(signs)} entries, but {owner} has {features} features.")
    if signs is not None and (coded := [feature for feature in schema.categorical if signs[feature]]):
        raise ValueError(f"monotone_constraints is not 0 for features {coded}, which are categorical.")


def refuse_unsuited(config: Config, data: Dataset) -> None:
    """Raises if the settings ask for features, queries or sums that `data` cannot give."""
    layout = data.bins.layout
    check_signs(config, data.bins.schema, "X")
    highest = max((index for each in config.interaction_constraints or () for index in each), default=0)
    if highest >= layout.num_features:
        raise ValueError(f"interaction_constraints names feature {highest}, but X has {layout.num_features} features.")
    if config.sampling == "query" and data.queries is None:
        raise ValueError("sampling='query' needs group, one query id per row.")
    if config.precision == "packed" and data.num_rows * config.packed_levels >= 2**31:
        raise ValueError(
            f"{data.num_rows:,} rows at packed_levels={config.packed_levels} are more than the integer sums can hold. "
            "Use fewer levels, or precision='int32'."
        )


def _round_shape(config: Config, head: OutputSpec) -> tuple[int, int]:
    """Trees in a round, and values in a leaf."""
    return (1, head.outputs) if config.vector_leaves else (head.outputs, 1)


def refuse_other_model(model: Model, config: Config, head: OutputSpec, max_rounds: int) -> None:
    """Raises unless `model` has the outputs, the link and the kind of trees that these settings make."""
    check_single(model)
    old = model.head
    if old.outputs != head.outputs:
        raise ValueError(f"model has {old.outputs} outputs, but this objective and these labels need {head.outputs}.")
    unknown = head.objective == "custom" or (old.objective, old.link) == ("custom", "identity")
    if not unknown and ("identity" if old.link == "sorted" else old.link, old.slope) != (head.link, head.slope):
        raise ValueError(
            f"model has objective={old.objective!r} with the {old.link} link (slope {old.slope}), but config has "
            f"objective={head.objective!r} with the {head.link} link (slope {head.slope}). Give the model's settings."
        )
    if {old.objective, head.objective} == {"cox", "aft"}:
        raise ValueError(
            f"model has objective={old.objective!r}, and config has {head.objective!r}. The margins of 'cox' rise "
            "with the risk, and those of 'aft' with the time."
        )
    if (model.leaves.shape[1], model.leaves.shape[3]) != _round_shape(config, head):
        raise ValueError(f"model was trained with vector_leaves={not config.vector_leaves}; set the same in config.")
    if model.averaged != mode_of(config).averaged:
        raise ValueError(
            f"model {'is' if model.averaged else 'is not'} a random forest, so boosting={config.boosting!r} cannot go "
            "on from it."
        )
    if not is_traced(model.num_rounds) and int(model.num_rounds) > max_rounds:
        raise ValueError(f"model has {model.num_rounds} rounds, but max_rounds={max_rounds} must hold those too.")


def new_state(
    seed: Array, config: Config, data: Dataset, model: Model, sums: Array, status: Array, origin: Array, **rest: Any
) -> State:
    """A state whose `sums` stand for this model on these rows. It has no best round."""
    state = State(
        model=model,
        status=status,
        stopped=jnp.asarray(False),
        sums=sums,
        origin=origin if mode_of(config).rescales else None,
        seed=seed,
        fingerprint=data.fingerprint,
        checksums=checksums.of_run(model, data),
        best=Best(rounds=jnp.asarray(UNWATCHED), score=jnp.float32(0), sums=jnp.zeros_like(sums)),
        config=config,
        **rest,
    )
    # Each array gets a buffer of its own, so that donating the state cannot delete the data's or the old model's.
    return jax.tree.map(jnp.copy, state)


def _faults_at_start(objective: ResolvedObjective, data: Dataset) -> Array:
    """A run needs an event, though a later minibatch may do without."""
    faults = data_faults(objective, data)
    if objective.survival is None:
        return faults
    events = objective.survival.events(floats.as_float(data.y)) & (data.row_weights > 0)
    return faults | flag(Fault.NO_EVENT, (faults == 0) & ~collectives.pany(events.any(), data.axis))


@program(static=(3,))
@per_shard(Role.STATE, max_rounds=Role.STATIC)
def cold_start(seed: Array, config: Config, data: Dataset, max_rounds: int) -> State:
    """A state with no trees, whose margins are the objective's constant start."""
    data = refuse_derivatives(data)
    objective = starting_objective(config, data)
    base = floats.flush(objective.start(data) if config.boost_from_average else jnp.zeros(objective.head.outputs))
    status, finite = _faults_at_start(objective, data), jnp.isfinite(base).all()
    status |= flag(Fault.NOT_FINITE, (status == 0) & ~finite)
    trees, values = _round_shape(config, objective.head)
    shape = (max_rounds, trees, config.leaf_limit, values)
    base = jnp.where(finite, base, 0)
    model = empty_model(data.bins.schema, objective.head, base, data.bins.levels, shape, mode_of(config).averaged)
    # Otherwise XLA folds the checksum of the empty buffer into a constant, which is slow for thousands of rounds.
    model = lax.optimization_barrier(model)
    sums = traversal.start_sums(model, data.num_rows)
    return new_state(seed, config, data, model, sums, status, first_walkable=jnp.int32(0), origin=sums, lookup=None)


def with_room(model: Model, rounds: int, leaves: int) -> Model:
    """`model` in a buffer of this many rounds, and of at least this many leaves."""
    more = max(0, leaves - model.leaves.shape[2])

    def resize(array: Array) -> Array:
        padding = np.zeros((array.ndim, 2), int)
        padding[0, 1], padding[2:3, 1] = max(0, rounds - len(array)), more
        return jnp.pad(array[:rounds], padding)

    return map_rounds(resize, model).replace(num_rounds=jnp.minimum(model.num_rounds, rounds))


@program(static=(3,))
@per_shard(Role.STATE, max_rounds=Role.STATIC, margin=Role.ROWS)
def warm_start(
    seed: Array, config: Config, data: Dataset, max_rounds: int, model: Model, lookup: Lookup, margin: Array | None
) -> State:
    """A state for continued training. Its margins are `margin`, or come from walking the trees over the binned rows."""
    status = _faults_at_start(starting_objective(config, data), data) | flag(Fault.FULL, model.num_rounds > max_rounds)
    model, margin = refuse_derivatives((with_room(model, max_rounds, config.leaf_limit), margin))
    began_from = hash_model(model)
    first = jnp.where(binned.walkable_rounds(model, data.bins, lookup).all(), 0, model.num_rounds)
    origin = binned.origin_sums(model, first, margin, data.num_rows)
    mode = mode_of(config)
    # A mean has lost the bits of its sum, and sums that will be taken again must begin as they will be then.
    if margin is not None and not (mode.averaged or mode.rescales):
        sums = floats.flush(model.head.by_output(margin))
    else:
        rounds = traversal.rounds_between(model, first, max_rounds)
        sums = binned.add_marked(model, data, lookup, origin, rounds, config.backend)
    status |= flag(Fault.NO_MARGIN, (first > 0) & (margin is None))
    status |= flag(Fault.LEVELS_FULL, lacks_levels(lookup, data.bins))
    lookup = lookup.replace(source=checksums.of_lookup(model, data.bins, first))
    state = new_state(seed, config, data, model, sums, status, first_walkable=first, origin=origin, lookup=lookup)
    return state.replace(began_from=began_from)


@program()
def hash_model(model: Model) -> Array:
    """uint32, of the rounds in use whatever the capacity. Checkpoints hold it, so it is part of their format."""
    trees, used = model.trees, traversal.rounds_between(model, 0, model.max_rounds)
    parts = (floats.to_bits(model.leaves), trees.feature, trees.threshold, trees.missing_left)
    total = hashing.draw(model.base.astype(jnp.uint32), jnp.arange(len(model.base))).sum(dtype=jnp.uint32)
    for part in parts:
        draws = hashing.draw(part.astype(jnp.uint32).ravel(), jnp.arange(part.size, dtype=jnp.int32))
        total = hashing.draw(total, jnp.where(used[:, None], draws.reshape(len(part), -1), 0).sum(dtype=jnp.uint32))
    return total
