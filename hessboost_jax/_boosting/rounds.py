"""One round: from gradients to new trees with their leaf values."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hessboost_jax._boosting import binned
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.sampling import round_seed, sample_rows
from hessboost_jax._boosting.state import State
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._grower.grower import GrownTree, TreeInputs, grow
from hessboost_jax._grower.leaf_values import Renewal, leaf_values
from hessboost_jax._grower.plan import BinnedRows, Plan, tree_params
from hessboost_jax._grower.quantise import Precision, Quantised, quantise, with_counts
from hessboost_jax._model.model import Trees
from hessboost_jax._numerics import collectives, floats, hashing, keys
from hessboost_jax._numerics.hashing import Stream
from hessboost_jax._objectives.resolved import LeafMap, LogLink, map_leaves
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import is_weighted, total_rows
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.sparse_rows import SparseRows, ragged_cells


class Gradients(NamedTuple):
    """What a round fits, before weighting. Arrays are float32[outputs, rows].

    Attributes:
        constant_hessian: Whether every Hessian is 1.
        residuals: If given, each output's leaves are renewed as its entry in `quantiles` of these.
        quantile_weights: As `Renewal.factor`.
        log_link: If given, the loss whose minimum no leaf's step may pass.
        leaf_map: If given, it makes the leaves from the Newton steps.
    """

    grad: Array
    hess: Array
    constant_hessian: bool = False
    residuals: Array | None = None
    quantiles: tuple[float, ...] = ()
    quantile_weights: Array | None = None
    log_link: LogLink | None = None
    leaf_map: LeafMap | None = None


class Round(NamedTuple):
    """A round's trees, their values [trees, leaves, values], and each row's leaves [trees, rows]."""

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
        counts=config.count_rows,
    )
    outputs = state.model.leaves.shape[3]
    return Plan(config, data.bins.layout, precision, outputs, axis=data.axis, cells=ragged_cells(data.words))


def _tree_inputs(
    plan: Plan, state: State, data: Dataset, hyper: Hyper, active: Array, tree: Array, grad: Array, hess: Array
) -> tuple[TreeInputs, Quantised]:
    outputs = tree * plan.outputs + jnp.arange(plan.outputs, dtype=jnp.int32)
    draws = hashing.draw(hashing.draw(round_seed(state, Stream.ROUNDING), outputs)[:, None], data.row_ids[None])
    count = collectives.psum(active.sum(dtype=jnp.int32), data.axis)
    integers = quantise(grad, hess, count, draws, plan.precision, data.axis)
    powers = integers.powers
    if not plan.config.renew_leaves:
        # The leaves are then summed from the rounded gradients, as the splits are.
        units = (integers.grad_unit, integers.hess_unit)
        grad, hess = (unit.value(integers.values[..., k]) for k, unit in enumerate(units))
        # The integers sum to under 2**31, and two more bits cover a unit's factor.
        powers = jnp.broadcast_to(jnp.stack([unit.power for unit in units]) + 2, powers.shape)
    params = tree_params(plan, hyper, integers, count, hashing.draw(round_seed(state, Stream.TREE_COLUMNS), tree))
    values = with_counts(integers.values, plan.precision)
    return TreeInputs(values, active & integers.finite, grad, hess, powers, params), integers


def _in_real_units(plan: Plan, grown: GrownTree, integers: Quantised) -> tuple[tuple[Array, Array], Array, Array]:
    """One tree's monotone bounds [leaves, 1], gains and leaf Hessians. The grower works in units of its integers."""
    tree, (_, hess) = grown.tree, grown.leaf_totals
    step = integers.grad_unit.over(integers.hess_unit)
    bounds = step.value(tree.low)[:, None], step.value(tree.high)[:, None]
    gain = jnp.minimum(step.times(integers.grad_unit).value(tree.gain), floats.HUGE)
    return bounds, gain, plan.split_gain.weight(hess).reshape(-1)


def fit_round(
    state: State, data: Dataset, hyper: Hyper, gradients: Gradients, enabled: Array, columns: Array | None
) -> Round:
    """Grows the round's trees, without shrinkage. Unless `enabled`, they take no rows and little time."""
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
    num_levels = None if data.bins.levels is None else (data.bins.levels != keys.BEYOND).sum(1, jnp.int32)
    # Sparse rows say for themselves how many bins each feature has.
    edges = (
        jnp.zeros((plan.layout.num_features, 0), jnp.int32) if isinstance(data.words, SparseRows) else data.bins.edges
    )
    grown = grow(plan, BinnedRows(data.words, columns, num_levels, edges), inputs)

    bounds, gain, hessian = over_members(lambda *own: _in_real_units(plan, *own))(grown, integers)
    tree = grown.tree
    trees = Trees(
        **{name: getattr(tree, name) for name in ("feature", "left", "right", "leaf_rows", "num_leaves", "depth")},
        **binned.split_terms(tree, model, data.bins, state.lookup),  # type: ignore[arg-type]
        gain=floats.to_bits(gain),
        leaf_hessian=floats.to_bits(hessian),
    )
    renewal = None
    if gradients.residuals is not None:
        weight, factor = jnp.where(active, weight, 0), gradients.quantile_weights
        renewal = Renewal(gradients.residuals, gradients.quantiles, weight, grown.leaf, data.axis, factor)
    learning_rate = mode_of(state.config).learning_rate(hyper)
    steps = leaf_values(
        trees,
        grown.leaf_totals.reshape(count, -1, plan.leaves).swapaxes(1, 2),
        tree.uses_cat_l2 == 1,
        hyper,
        tuple(plan.config.monotone_constraints or ()),
        learning_rate=learning_rate,
        renewal=renewal,
        log_link=gradients.log_link,
        # A symmetric tree has no bounds while it grows, as no node can refuse a split.
        bounds=None if plan.symmetric else bounds,
    )
    return Round(trees, map_leaves(gradients.leaf_map, steps, learning_rate), grown.leaf, integers)
