"""The two halves of a step as calls of their own, between which the new round is an ordinary model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._boosting import binned, step
from hessboost_jax._boosting.data_parallel import Role, per_shard, placed
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.state import State
from hessboost_jax._boosting.status import MESSAGES, Fault, flag
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._model.model import Model, map_rounds
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.placement import to_rows
from hessboost_jax._sharding.sharded import placement_of, usable_with
from hessboost_jax._typing import ArrayLike, Scalar
from pallas_kernels.forest.xla import round_leaves


def grow(
    state: State,
    data: Dataset,
    hyper: Hyper,
    *,
    grad: ArrayLike | None = None,
    hess: ArrayLike | Scalar | None = None,
) -> tuple[Model, Array]:
    """Grows the next round, and leaves the state alone. With `append` after it, it has the bits of `train_step`.

    Args:
        state: From `init`, or from an earlier round. DART is refused.
        data: The training rows.
        hyper: The traced settings.
        grad: Your own gradients, in place of the objective's. The pair then has the bits of `update`.
        hess: Their Hessians, as in `update`.

    Returns:
        The round as a model, which starts from margin 0 and has the learning rate in its leaves; and int32[rows,
        trees], each row's leaf in each of its trees. Where a step would have failed, the model has no rounds, and
        `append` sets the status of that step.

    Examples:
        >>> tree, leaf = hb.grow(state, data, hb.Hyper())
        >>> int(tree.num_rounds), np.array_equal(leaf, hb.leaf_index(tree, X))
        (1, True)
    """
    step.check_step(state, data, hyper)
    mode_of(state.config).check_supports("grow")
    if (grad is None) != (hess is None):
        raise TypeError("Give both grad and hess, or neither. For steps along the gradient alone, give hess=1.0.")
    given = None if grad is None else step.checked_gradients(state, data, grad, hess)
    tree, leaf = _grow(placed(state, data), data, hyper, given)
    placement = placement_of(data)
    return tree, leaf if placement is None else to_rows(placement, leaf)


@program(most=LARGE)
@per_shard((Role.REPLICATED, Role.ROWS), hyper=Role.SETTING, given=Role.ROWS)
def _grow(state: State, data: Dataset, hyper: Hyper, given: tuple[Array, Array] | None) -> tuple[Model, Array]:
    objective = step.objective_of(state, data) if given is None else None
    state, hyper, enabled = step.prepare_round(step.check_data_on_device(state, data, objective), hyper, True)
    if objective is None:
        assert given is not None
        gradients = step.given_gradients(state, *given)
    else:
        gradients = step.objective_gradients(state, data, hyper, objective, enabled)[0]
    new, rate, finite = step.grow_round(state, data, hyper, gradients, enabled)
    status = step.record_status(state, flag(Fault.NOT_FINITE, ~finite)).status
    trees, values, leaf = jax.tree.map(
        lambda x: jnp.where(status == 0, x, jnp.zeros_like(x)), (new.trees, new.values, new.leaf)
    )
    tree = state.model.replace(
        trees=jax.tree.map(lambda x: x[None], trees),
        leaves=values[None],
        # A model has no status. Nothing reads the rate of an unused round, so that carries the cause to `append`.
        rates=jnp.where(status == 0, floats.to_bits(rate), status)[None],
        base=jnp.zeros_like(state.model.base),
        # A buffer of its own, which outlives a state that is donated.
        levels=jax.tree.map(jnp.copy, state.model.levels),
        num_rounds=(status == 0).astype(jnp.int32),
    )
    return tree, leaf.T


def _faults_of_grow(tree: Model) -> Array:
    """The status that a failed `grow` left in its tree. As a float it is subnormal, which no real rate is."""
    status = tree.rates[0]
    return jnp.where((tree.num_rounds == 0) & (status > 0) & (status < 2 * int(max(Fault))), status, 0)


def append(state: State, data: Dataset, tree: Model, *, scale: Scalar | ArrayLike = 1.0) -> State:
    """Adds a round from `grow` to the model and to the margins. It is differentiable in the leaves and in `scale`.

    Args:
        state: The run. DART is refused.
        data: The rows of `state`. They need not be those that the tree was grown on, but must have their bins.
        tree: From `grow`, with any other leaves from `with_leaves`.
        scale: A factor on the leaves: a number, or one for each output. A number also multiplies the round's entry in
            `Model.shrinkage`. In a random forest it must be 1.

    Returns:
        The new state. If the round cannot be added, only `state.status` changes; see `check`.

    Examples:
        >>> tree, _ = hb.grow(state, data, hb.Hyper())
        >>> new = hb.append(state, data, tree, scale=0.5)
        >>> print(new.round, new.model.shrinkage[0])
        1 0.05
    """
    step.check_rows(state, data)
    mode_of(state.config).check_supports("grow")
    _check_tree(state.model, tree)
    scale = _checked_scale(state.model, scale)
    return _append(placed(state, data), data, *usable_with(data, (tree, scale)))


def _check_tree(model: Model, tree: Model) -> None:
    """Raises unless `tree` has the shapes and the schema of a round of `model`."""
    checks.instance("tree", tree, Model)
    if tree.leaves.ndim != 4:
        raise ValueError(f"tree is a stack of models with leading shape {tree.leaves.shape[:-4]}; use jax.vmap.")
    if not tree.max_rounds:
        raise ValueError(f"Cannot go on: {MESSAGES[Fault.NOT_A_ROUND]}.")
    if tree.schema != model.schema or np.shape(tree.levels) != np.shape(model.levels):  # type: ignore[arg-type]
        raise ValueError(f"Cannot go on: {MESSAGES[Fault.OTHER_TREE]}. It has other columns, levels or cut points.")
    (trees, leaves, values), room = tree.leaves.shape[1:], model.leaves.shape[1:]
    if (trees, values) != (room[0], room[2]) or leaves > room[1]:
        raise ValueError(
            f"tree has {trees} trees of up to {leaves} leaves with {values} values each, but a round of state.model "
            f"has {room[0]} of up to {room[1]} with {room[2]}. Grow it with the state's config."
        )
    if tree.averaged != model.averaged:
        raise ValueError("Only one of tree and state is of a random forest. Grow it with the state's config.")


def _checked_scale(model: Model, scale: Any) -> Any:
    scale = narrow(numeric_array("scale", scale))
    if scale.shape not in ((), (model.num_outputs,)):
        raise ValueError(f"scale must be a number, or have shape ({model.num_outputs},); got {scale.shape}.")
    if not is_traced(scale) and not _is_usable(model, np.asarray(scale), np):
        raise ValueError(f"Cannot go on: {MESSAGES[Fault.SCALE]}; got {np.asarray(scale)}.")
    return scale


def _is_usable(model: Model, scale: Any, xp: Any) -> Any:
    return xp.all(scale == 1 if model.averaged else xp.isfinite(scale))


@program()
@per_shard(Role.STATE, tree=Role.SETTING, scale=Role.SETTING)
def _append(state: State, data: Dataset, tree: Model, scale: Array) -> State:
    state = step.check_data_on_device(step.record_status(state, _faults_of_grow(tree)), data, None)
    tree, model = map_rounds(lambda x: x[:1], tree), state.model
    walkable = binned.has_levels(tree, model.levels) & binned.walkable_rounds(tree, data.bins, state.lookup)[0]
    faults = flag(Fault.FULL, state.round >= model.max_rounds) | flag(Fault.OTHER_TREE, ~walkable)
    faults |= flag(Fault.NOT_A_ROUND, (tree.num_rounds != 1) | (tree.starting_margin != 0).any())
    state = step.record_status(state, faults | flag(Fault.SCALE, ~_is_usable(model, scale, jnp)))

    trees, values = jax.tree.map(lambda x: x[0], (tree.trees, tree.leaves))
    # A caller's formula may put anything in the unused leaves, such as 0 / 0.
    used = jnp.arange(values.shape[1], dtype=jnp.int32)[None, :, None] < trees.num_leaves[:, None, None]
    by_output = jnp.broadcast_to(scale, (model.num_outputs,)).reshape(len(values), 1, -1)
    values = portable.mul(jnp.where(used, values, 0), by_output)
    rate = floats.mul(tree.shrinkage[0], scale.reshape(()) if scale.size == 1 else 1)
    leaf = round_leaves(trees, binned.read_bins(data, state.lookup))
    finite = jnp.isfinite(values).all() & jnp.isfinite(rate)
    return step.track_model(state, step.append_round(state, trees, values, rate, leaf, state.status == 0, finite))
