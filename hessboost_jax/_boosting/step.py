"""The boosting step: a round is grown, checked, and then added to the state or skipped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._boosting import checksums, status
from hessboost_jax._boosting.data_parallel import Role, per_shard, placed
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.rounds import Gradients, Round, fit_round
from hessboost_jax._boosting.start import check_data, check_margin
from hessboost_jax._boosting.state import UNWATCHED, Info, State
from hessboost_jax._boosting.status import Fault, flag
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._numerics import floats
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import ResolvedObjective, usable_hessian, with_offset
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper, on_device
from hessboost_jax._sharding.sharded import given_rows, into_slots
from hessboost_jax._typing import ArrayLike, Scalar
from pallas_kernels.forest.xla import gather_leaves
from pallas_kernels.runtime import platform_choice
from pallas_kernels.runtime.metal import metal_safe


def train_step(state: State, data: Dataset, hyper: Hyper) -> tuple[State, Info]:
    """Adds one round, on the gradients of the objective. It is pure, and can be jitted, scanned and mapped.

    Args:
        state: From `init`, or from an earlier round.
        data: The training rows.
        hyper: The traced settings. They may change from round to round.

    Returns:
        The new state, and what the round did. A round that fails changes only `state.status`; see `check`.

    Examples:
        >>> state, info = hb.train_step(state, data, hb.Hyper(learning_rate=0.5))
        >>> int(state.round), float(info.learning_rate)
        (1, 0.5)
    """
    check_step(state, data, hyper)
    return _train_step(placed(state, data), data, hyper)


def update(state: State, data: Dataset, hyper: Hyper, grad: ArrayLike, hess: ArrayLike | Scalar) -> tuple[State, Info]:
    """Adds one round of Newton steps on your own gradients. It needs no labels, and reads no offset.

    Args:
        state: From `init`.
        data: Its weights multiply `grad` and `hess`.
        hyper: The traced settings.
        grad: In the shape of `state.margin`.
        hess: The same, or one number. A negative one counts by its magnitude, and a zero by that of the gradient.

    Returns:
        The new state, and what the round did, as from `train_step`.

    Examples:
        The gradients of the squared error:

        >>> new, info = hb.update(state, data, hb.Hyper(), state.margin - y, 1.0)
        >>> int(new.round), bool(np.mean((new.margin - y) ** 2) < np.mean((state.margin - y) ** 2))
        (1, True)
    """
    check_step(state, data, hyper)
    mode_of(state.config).check_supports("update")
    return _update(placed(state, data), data, hyper, *checked_gradients(state, data, grad, hess))


def checked_gradients(state: State, data: Dataset, grad: Any, hess: Any) -> tuple[Array, Array]:
    """The caller's gradients and Hessians as float32 in the shape of the margins, where the rows of `data` lie."""
    grad, hess = narrow(numeric_array("grad", grad)), narrow(numeric_array("hess", hess))
    shape = state.model.head.shape(given_rows(data, (grad, hess) if hess.ndim else grad))
    if grad.shape != shape:
        raise ValueError(f"grad must have the shape of state.margin, {shape}; got {grad.shape}.")
    if hess.shape not in (shape, ()):
        raise ValueError(f"hess must have the shape of state.margin, {shape}, or be one number; got {hess.shape}.")
    return into_slots(data, grad), into_slots(data, hess if hess.ndim else _filled(hess, shape))


@program(static=(1,))
def _filled(value: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(value, shape)


def check_step(state: State, data: Dataset, hyper: Hyper) -> None:
    """Raises unless the three suit each other, as far as the host can see."""
    check_rows(state, data)
    checks.instance("hyper", hyper, Hyper)
    status.refuse_conflicts(state.config, hyper)


def check_state(state: State) -> None:
    """Raises unless `state` is one state."""
    checks.instance("state", state, State)
    if state.sums.ndim != 2:
        raise ValueError(f"state is a stack of states with leading shape {state.sums.shape[:-2]}; use jax.vmap.")
    checks.instance("state.model", state.model, Model)


def check_rows(state: State, data: Dataset) -> None:
    """Raises unless the state has the shapes of a run on these rows."""
    check_state(state)
    check_data("data", data)
    shape = state.model.leaves.shape
    if len(shape) != 4 or not shape[0] or shape[2] < state.config.leaf_limit or shape[1] * shape[3] != len(state.sums):
        raise ValueError(f"Cannot go on: {status.MESSAGES[Fault.OTHER_MODEL]}.")
    rows = state.sums.shape[1] if state.placement is None else state.placement.rows
    ours, theirs = (rows, state.model.num_features), (data.num_rows, data.bins.schema.num_features)
    if ours != theirs:
        remedy = " To change rows, call rebind first." if ours[1] == theirs[1] else ""
        raise ValueError(f"state was made for {ours} rows and features, but data has {theirs}.{remedy}")
    if state.lookup is None and data.bins.schema != state.model.schema:
        raise ValueError("data has other categorical or wide columns than the state was made for.")


def objective_of(state: State, data: Dataset) -> ResolvedObjective:
    """The state's objective, once the labels have the shape that it began with."""
    return objective_for(state.config, state.model.head, data)


def objective_for(config: Config, head: OutputSpec, data: Dataset) -> ResolvedObjective:
    """The objective, once the labels suit a model with this head."""
    objective = resolve_objective(config, data)
    if objective.head.shape(data.num_rows) != head.shape(data.num_rows):
        raise ValueError(
            f"The labels need margins of shape {objective.head.shape(data.num_rows)}, but the model gives "
            f"{head.shape(data.num_rows)}."
        )
    if data.margin is not None:
        check_margin("A data set's margin", data.margin, objective.head)
    return objective


def record_status(state: State, faults: Array) -> State:
    """`state` with these faults, unless it has earlier ones."""
    return state.replace(status=jnp.where(state.status == 0, faults, state.status))


def check_data_on_device(
    state: State, data: Dataset, objective: ResolvedObjective | None, *, every_row: bool = False
) -> State:
    """`state` with the faults of its model, and of the data that it is about to be given.

    Reading `every_row` would slow a single round, so by default only a sample of the binned rows is compared.
    """
    name, found = ("rows", checksums.of_rows(data)) if every_row else ("sample", checksums.of_sample(data))
    same_source, known = data.fingerprint == state.fingerprint, getattr(state.checksums, name)
    known = jnp.where((known == checksums.UNKNOWN) & same_source, found, known)
    faults = status.data_faults(objective, data) | flag(Fault.OTHER_ROWS, ~same_source | (found != known))
    faults |= flag(Fault.OTHER_MODEL, checksums.of_model(state.model) != state.checksums.model)
    return record_status(state, faults).replace(checksums=state.checksums.replace(**{name: known}))


def track_model(before: State, after: State) -> State:
    """`after` with the checksum of its model, once the rounds of a call are done. A mismatch in `before` stays one."""
    change = checksums.of_model(after.model) - checksums.of_model(before.model)
    return after.replace(checksums=after.checksums.replace(model=before.checksums.model + change))


@program(most=LARGE)
@per_shard((Role.STATE, Role.REPLICATED), hyper=Role.SETTING)
def _train_step(state: State, data: Dataset, hyper: Hyper) -> tuple[State, Info]:
    objective = objective_of(state, data)
    new, info = boost(check_data_on_device(state, data, objective), data, hyper, objective)
    return track_model(state, new), info


@program(most=LARGE)
@per_shard((Role.STATE, Role.REPLICATED), hyper=Role.SETTING, grad=Role.ROWS, hess=Role.ROWS)
def _update(state: State, data: Dataset, hyper: Hyper, grad: Array, hess: Array) -> tuple[State, Info]:
    state, hyper, enabled = prepare_round(check_data_on_device(state, data, None), hyper, True)
    new, info = _add_round(state, data, hyper, given_gradients(state, grad, hess), enabled, None)
    return track_model(state, new), info


def prepare_round(state: State, hyper: Hyper, wanted: Array | bool) -> tuple[State, Hyper, Array]:
    """The state with any new faults, the settings on the device, and whether the round goes ahead."""
    hyper, in_range = on_device(status.refuse_derivatives(hyper))
    faults = flag(Fault.SETTING, ~in_range | status.has_conflict(state.config, hyper))
    faults |= flag(Fault.FULL, state.round >= state.model.max_rounds)
    state = record_status(state, jnp.where(wanted, faults, 0))
    return state, hyper, (state.status == 0) & wanted


def boost(
    state: State,
    data: Dataset,
    hyper: Hyper,
    objective: ResolvedObjective,
    wanted: Array | bool = True,
    columns: Array | None = None,
) -> tuple[State, Info]:
    """One boosting round, on data that `check_data_on_device` has seen. With `wanted=False` it changes nothing.

    `columns` is the result of `Packing.by_column`, which pays only if several rounds share it.
    """
    state, hyper, enabled = prepare_round(state, hyper, wanted)
    gradients, dropped = objective_gradients(state, data, hyper, objective, enabled)
    return _add_round(state, data, hyper, gradients, enabled, dropped, columns)


def given_gradients(state: State, grad: Array, hess: Array) -> Gradients:
    """What a round fits, from the result of `checked_gradients`."""
    head = state.model.head
    return Gradients(head.by_output(grad), head.by_output(usable_hessian(grad, hess)))


def objective_gradients(
    state: State, data: Dataset, hyper: Hyper, objective: ResolvedObjective, enabled: Array
) -> tuple[Gradients, Array | None]:
    """What a round fits, from the objective; and any rounds that the mode dropped from the margins for that."""
    sums, dropped = mode_of(state.config).margins_for_gradients(state, data, hyper, enabled)
    sums, data = status.refuse_derivatives((sums, data))
    margin = with_offset(objective.head, objective.head.by_row(sums), data)
    grad, hess = map(objective.head.by_output, objective.gradients(margin, data, hyper))
    gradients = Gradients(
        grad,
        hess,
        objective.constant_hessian,
        log_link=objective.log_link(hyper),
        leaf_map=objective.leaf_map(data),
    )
    if objective.leaf_quantiles is not None:
        y = floats.flush(data.y).reshape(data.num_rows, -1).T
        gradients = gradients._replace(
            residuals=y - objective.head.by_output(margin),
            quantiles=objective.leaf_quantiles,
            quantile_weights=objective.quantile_weights(data),
        )
    return gradients, dropped


def _write(model: Model, entries: Any, added: Array) -> Model:
    """Puts (trees, leaves, rate) in the next round of the buffer if `added`. Other rounds are not touched."""
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0)

    def write(buffer: Array, entry: Array) -> Array:
        entry = jnp.pad(
            entry[None], [(0, 0), *((0, a - b) for a, b in zip(buffer.shape[1:], entry.shape, strict=True))]
        )
        old = lax.dynamic_index_in_dim(buffer, model.num_rounds)
        # Under vmap this is a scatter behind the leading axis.
        return metal_safe(put, buffer, jnp.where(added, entry, old), model.num_rounds)

    trees, values, rates = jax.tree.map(write, (model.trees, model.leaves, model.rates), entries)
    return model.replace(trees=trees, leaves=values, rates=rates, num_rounds=model.num_rounds + added.astype(jnp.int32))


def grow_round(
    state: State,
    data: Dataset,
    hyper: Hyper,
    gradients: Gradients,
    enabled: Array,
    dropped: Array | None = None,
    columns: Array | None = None,
) -> tuple[Round, Array, Array]:
    """The first half of a step: the next round with its leaves shrunk, the shrinkage, and whether all is finite."""
    grad, hess, data = status.refuse_derivatives((gradients.grad, gradients.hess, data))
    new = fit_round(state, data, hyper, gradients._replace(grad=grad, hess=hess), enabled, columns)
    rate = mode_of(state.config).shrinkage(hyper, dropped)
    values = floats.mul(new.values, rate)
    return new._replace(values=values), rate, new.integers.finite.all() & jnp.isfinite(values).all()


def _add_leaves(sums: Array, values: Array, leaf: Array, added: Array) -> Array:
    return jnp.where(added, sums + gather_leaves(values, leaf), sums)


def _add_in_a_branch(sums: Array, values: Array, leaf: Array, added: Array) -> Array:
    """On a CPU, XLA would fuse the leaves' arithmetic into the gather and do it for each row. It cannot into a branch.

    JAX 0.10 fuses through an `optimization_barrier`.
    """
    return lax.cond(added, lambda: sums + gather_leaves(values, leaf), lambda: sums)


def append_round(
    state: State, trees: Trees, values: Array, rate: Array, leaf: Array, enabled: Array, finite: Array
) -> State:
    """The second half: if `enabled` and `finite`, the round joins the model, and the rows' `leaf` values their sums."""
    added = enabled & finite
    return record_status(state, flag(Fault.NOT_FINITE, enabled & ~finite)).replace(
        model=_write(state.model, (trees, values, floats.to_bits(rate)), added),
        sums=platform_choice.choose(_add_in_a_branch, _add_leaves, state.sums, state.sums, values, leaf, added),
        stopped=state.stopped & ~added,
        best=state.best.replace(rounds=jnp.where(added, UNWATCHED, state.best.rounds)),
    )


def _add_round(
    state: State,
    data: Dataset,
    hyper: Hyper,
    gradients: Gradients,
    enabled: Array,
    dropped: Array | None,
    columns: Array | None = None,
) -> tuple[State, Info]:
    """Both halves, with the leaves that the grower found for the rows."""
    new, rate, finite = grow_round(state, data, hyper, gradients, enabled, dropped, columns)
    number, integers = state.round, new.integers
    state = append_round(state, new.trees, new.values, rate, new.leaf, enabled, finite)
    state = mode_of(state.config).normalise(state, data, dropped, enabled & finite)
    # A unit is that of the top limb. Exact precision has 23 bits below it.
    grain = 2.0**-23 if state.config.precision == "exact" else 1.0
    return state, Info(
        round=number,
        status=state.status,
        learning_rate=rate,
        num_leaves=new.trees.num_leaves,
        grad_grain=integers.grad_unit.value(grain),
        hess_grain=integers.hess_unit.value(grain),
        coarseness=integers.coarseness.max(),
        exact=integers.exact.all(),
    )
