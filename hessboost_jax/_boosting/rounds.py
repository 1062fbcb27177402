"""One round: from gradients to new trees with their leaf values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax import portable
from hessboost_jax._boosting import binned
from hessboost_jax._boosting.sampling import round_seed, sample_rows
from hessboost_jax._boosting.state import State
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._grower.gain import leaf_value
from hessboost_jax._grower.grower import GrownTree, TreeInputs, grow
from hessboost_jax._grower.leaf_values import hold_quantiles, step_limit
from hessboost_jax._grower.overshoot import stop_at_minimum
from hessboost_jax._grower.plan import Plan, tree_params
from hessboost_jax._grower.quantise import Precision, Quantised, quantise
from hessboost_jax._grower.waves import BinnedRows
from hessboost_jax._model.model import Trees
from hessboost_jax._numerics import collectives, floats, hashing, keys
from hessboost_jax._numerics.hashing import Stream
from hessboost_jax._numerics.selection import weighted_quantiles
from hessboost_jax._objectives.task import LogLink
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import is_weighted, total_rows
from pallas_kernels.runtime.dispatch import over_members


class Gradients(NamedTuple):
    """What a round fits, before weighting. Arrays are float32[outputs, rows].

    Attributes:
        constant_hessian: Whether every Hessian is 1.
        residuals: If given, each output's leaves are its level in `quantiles` of these.
        log_link: If given, the loss whose minimum no leaf's step may pass.
    """

    grad: Array
    hess: Array
    constant_hessian: bool = False
    residuals: Array | None = None
    quantiles: tuple[float, ...] = ()
    log_link: LogLink | None = None


class Round(NamedTuple):
    """A round's trees, their values [trees, leaves, values] before shrinking, and each row's leaves [trees, rows]."""

    trees: Trees
    values: Array
    leaf: Array
    integers: Quantised


def _plan(state: State, data: Dataset, constant_hessian: bool) -> Plan:
    config, packed = state.config, state.config.precision == "packed"
    precision = Precision(
        name=config.precision,
        rows=total_rows(data),
        packed_levels=config.packed_levels if packed else 0,
        stochastic=config.stochastic_rounding,
        constant_hessian=packed and constant_hessian and not is_weighted(data) and config.sampling != "goss",
    )
    return Plan(config, data.bins.layout, precision, state.model.leaves.shape[3], axis=data.axis)


def _tree_inputs(
    plan: Plan, state: State, data: Dataset, hyper: Hyper, active: Array, tree: Array, grad: Array, hess: Array
) -> tuple[TreeInputs, Quantised]:
    outputs = tree * plan.outputs + jnp.arange(plan.outputs, dtype=jnp.int32)
    draws = hashing.draw(hashing.draw(round_seed(state, Stream.ROUNDING), outputs)[:, None], data.row_ids[None])
    count = collectives.psum(active.sum(dtype=jnp.int32), data.axis)
    integers = quantise(grad, hess, count, draws, plan.precision, data.axis)
    powers = integers.powers
    if not plan.config.renew_leaves:
        units = (integers.grad_unit, integers.hess_unit)
        grad, hess = (unit.value(integers.values[..., k]) for k, unit in enumerate(units))
        powers = jnp.broadcast_to(jnp.stack([unit.power for unit in units]) + 2, powers.shape)
    params = tree_params(plan, hyper, integers, hashing.draw(round_seed(state, Stream.TREE_COLUMNS), tree))
    return TreeInputs(integers.values, active & integers.finite, grad, hess, powers, params), integers


def _finish_tree(
    plan: Plan, hyper: Hyper, grown: GrownTree, integers: Quantised, values: Array | None
) -> tuple[Array, ...]:
    """One tree's leaf values [leaves, values] without and with its monotone bounds, its gains and its leaf Hessians.

    `values` replaces the Newton steps.
    """
    shape, (grad, hess) = grown.shape, grown.sums
    step = integers.grad_unit.over(integers.hess_unit)
    if values is None:
        penalty = portable.add(hyper.reg_lambda, jnp.where(shape.after_sort == 1, hyper.cat_l2, 0))
        free = values = leaf_value(grad, hess, penalty[None], hyper.reg_alpha)
        if plan.scorer.monotone:
            values = jnp.clip(values, step.value(shape.low)[None], step.value(shape.high)[None])
    else:
        free = values
    free, values = (jnp.clip(each, -step_limit(hyper), step_limit(hyper)) for each in (free, values))
    gain = jnp.minimum(step.times(integers.grad_unit).value(shape.gain), floats.HUGE)
    return free.T, values.T, gain, plan.scorer.weight(hess).reshape(-1)


def fit_round(
    state: State, data: Dataset, hyper: Hyper, gradients: Gradients, enabled: Array, columns: Array | None
) -> Round:
    """Grows the round's trees. Unless `enabled`, they take no rows and little time."""
    model, plan = state.model, _plan(state, data, gradients.constant_hessian)
    count, weight = model.leaves.shape[1], data.row_weights
    grad, hess = (floats.mul(floats.flush(x), weight[None]) for x in (gradients.grad, gradients.hess))
    active, factor = sample_rows(state, data, hyper, grad, hess)
    if factor is not None:
        grad, hess, weight = floats.mul(grad, factor[None]), floats.mul(hess, factor[None]), floats.mul(weight, factor)
    active &= enabled
    grad, hess = (jnp.where(active[None], x, 0).reshape(count, plan.outputs, -1) for x in (grad, hess))
    inputs, integers = over_members(lambda *own: _tree_inputs(plan, state, data, hyper, active, *own))(
        jnp.arange(count, dtype=jnp.int32), grad, hess
    )
    levels = None if data.bins.levels is None else (data.bins.levels != keys.BEYOND).sum(1, jnp.int32)
    grown = grow(plan, BinnedRows(data.words, columns, levels), inputs)

    renewed = None
    if gradients.residuals is not None:
        leaf = jnp.broadcast_to(grown.leaf, gradients.residuals.shape)
        renewed = weighted_quantiles(
            gradients.residuals, jnp.where(active, weight, 0), leaf, plan.leaves, gradients.quantiles, data.axis
        )
        renewed = renewed.reshape(count, plan.outputs, plan.leaves)
    free, values, gain, hessian = over_members(lambda *own: _finish_tree(plan, hyper, *own))(grown, integers, renewed)
    shape = grown.shape
    trees = Trees(
        **{name: getattr(shape, name) for name in ("feature", "left", "right", "leaf_rows", "num_leaves", "depth")},
        **binned.split_terms(shape, model, data.bins, state.lookup),  # type: ignore[arg-type]
        gain=floats.to_bits(gain),
        leaf_hessian=floats.to_bits(hessian),
    )
    signs = tuple(plan.config.monotone_constraints or ())
    if gradients.log_link is not None:
        # DART's division by k + 1 is left out. The dropped trees come back with the other k parts, so a step that is
        # held only after that division would overshoot together with them.
        rate = jnp.float32(1) if state.config.boosting == "rf" else hyper.learning_rate
        totals = grown.sums.reshape(count, -1, plan.leaves).swapaxes(1, 2)
        values = stop_at_minimum(gradients.log_link, hyper, rate, trees, signs, totals, free, values)
    if renewed is not None and plan.scorer.monotone:
        values = jax.vmap(lambda tree, *own: hold_quantiles(tree, signs, *own))(trees, values, hessian[..., None])
    return Round(trees, values, grown.leaf, integers)
