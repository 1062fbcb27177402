"""The value of a leaf: the one rule of training and of `refit`. It is differentiable.

1. The Newton step -T / (H + l). H is the leaf's sum of Hessians, T its sum of gradients after the L1 soft threshold,
   and l is `reg_lambda`, plus `cat_l2` below a split of sorted categories. The L1 and quantile objectives renew the
   leaf instead: it takes a quantile of its rows' residuals.
2. `path_smooth` draws a Newton step towards the values on the path above it.
3. `max_delta_step` limits its magnitude.
4. Monotone constraints bound it (`leaf_bounds`).
5. Under a log link, it stops at the minimum of the leaf's loss (`overshoot`).

Shrinkage comes after that, from the caller. *Totals* are float32[..., 2 * values]: sums of gradients, then of Hessians.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower.leaf_bounds import child_places, monotone_bounds, node_totals
from hessboost_jax._grower.overshoot import LogLinkStop
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._objectives.resolved import LogLink
from hessboost_jax._objectives.smooth import div, flush, mul, weighted_quantiles
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.runtime.metal import set_at


class Renewal(NamedTuple):
    """The rows whose weighted quantiles replace the Newton steps.

    Attributes:
        residuals: float32[outputs, rows], the labels minus the margins.
        quantiles: The quantile that each output takes.
        weight: float32[rows]; 0 in rows that take no part.
        leaf: int32[trees, rows].
        factor: float32[rows], the objective's own factor on `weight`; or None.
    """

    residuals: Array
    quantiles: tuple[float, ...]
    weight: Array
    leaf: Array
    axis: Axis = None
    factor: Array | None = None


def leaf_values(
    trees: Trees,
    totals: Array,
    uses_cat_l2: Array,
    hyper: Hyper,
    signs: tuple[int, ...],
    *,
    learning_rate: Array,
    renewal: Renewal | None,
    log_link: LogLink | None,
    bounds: tuple[Array, Array] | None = None,
    differentiable: bool = False,
) -> Array:
    """float32[trees, leaves, values]: the leaves of one round, before shrinkage.

    Args:
        trees: The round's splits.
        totals: [trees, leaves, 2 * values].
        uses_cat_l2: bool[trees, leaves], whether the split above each leaf is one of sorted categories.
        hyper: From `on_device`.
        signs: The monotone constraints.
        learning_rate: The factor that the values will get. Only the log link's stop reads it.
        renewal: Given if the objective's leaves are quantiles.
        log_link: Given if the objective has one.
        bounds: The least and the greatest Newton step of each leaf, [trees, leaves, 1], if the grower has found them.
            That saves two scans over the splits.
        differentiable: Whether reverse-mode derivatives must work, which costs time with a log link and constraints.
    """
    limit = _step_limit(hyper)
    if renewal is None:
        penalty = flush(hyper.reg_lambda + jnp.where(uses_cat_l2, hyper.cat_l2, 0))
        steps = newton_steps(totals, penalty[..., None], hyper.reg_alpha)
        if hyper.path_smooth is not None:
            steps = jax.vmap(functools.partial(_smoothed, hyper))(trees, totals, steps)
    else:
        steps = _renewed(renewal, *uses_cat_l2.shape)
    unbounded = jnp.clip(steps, -limit, limit)

    if not any(signs):
        values = unbounded
    elif renewal is not None:
        values = _bound_quantiles(trees, signs, unbounded, hess=totals[..., 1:])
    elif bounds is not None:
        values = jnp.clip(jnp.clip(steps, *bounds), -limit, limit)
    else:
        node_values = functools.partial(newton_steps, reg_lambda=hyper.reg_lambda, reg_alpha=hyper.reg_alpha)
        # These bounds hold the limit already. A second clip at the same value would halve the derivative.
        values = jnp.clip(steps, *monotone_bounds(trees, signs, totals, node_values, limit))

    if log_link is None:
        return values
    stop = LogLinkStop(log_link, learning_rate)
    return _stop_at_minimum(stop, hyper, trees, signs, totals, unbounded, values, differentiable)


def newton_steps(totals: Array, reg_lambda: Array, reg_alpha: Array) -> Array:
    """-T / (H + l), or 0 where there is no curvature."""
    grad, hess = jnp.split(totals, 2, -1)
    # The soft threshold, negated. Written as a clip, it would have no slope in an empty leaf without an L1 penalty.
    pull = jnp.where(jnp.abs(grad) < reg_alpha, 0, mul(jnp.sign(grad), reg_alpha) - grad)
    curvature = flush(hess + reg_lambda)
    # The inner select keeps a division by 0 out of the derivative.
    return jnp.where(curvature <= 0, 0, div(pull, jnp.where(curvature <= 0, 1, curvature)))


def _smoothed(hyper: Hyper, tree: Trees, totals: Array, steps: Array) -> Array:
    """One tree's `steps`, where each node from the root down moves towards its parent's value. Empty leaves stay."""
    leaves, rows = len(steps), tree.leaf_rows.astype(jnp.float32)[:, None]
    table = node_totals(tree, jnp.concatenate([totals, rows], 1))
    own = jnp.concatenate([steps, newton_steps(table[leaves:, :-1], hyper.reg_lambda, hyper.reg_alpha)])
    rows = table[:, -1:]
    share = jnp.where(rows > 0, div(hyper.path_smooth, jnp.maximum(rows, 1) + hyper.path_smooth), 0)

    def hand_down(values: Array, split: tuple[Array, Array]) -> tuple[Array, None]:
        place, sides = split
        return set_at(values, flush(own[sides] + mul(share[sides], values[place][None] - own[sides])), sides), None

    return lax.scan(hand_down, own, (leaves + jnp.arange(leaves - 1, dtype=jnp.int32), child_places(tree)))[0][:leaves]


def _step_limit(hyper: Hyper) -> Array:
    """The largest magnitude of a leaf before shrinkage."""
    return jnp.where(hyper.max_delta_step > 0, hyper.max_delta_step, np.float32("inf"))


def _renewed(renewal: Renewal, trees: int, leaves: int) -> Array:
    leaf = jnp.broadcast_to(renewal.leaf, renewal.residuals.shape)
    weight = renewal.weight if renewal.factor is None else mul(renewal.weight, renewal.factor)
    by_output = weighted_quantiles(renewal.residuals, weight, leaf, leaves, renewal.quantiles, renewal.axis)
    return by_output.reshape(trees, -1, leaves).swapaxes(1, 2)


def _bound_quantiles(trees: Trees, signs: tuple[int, ...], values: Array, hess: Array) -> Array:
    """Renewed leaves made monotone. The grower's bounds are in units of the gradient, and would not do.

    A side's value is here the mean of its leaves by their Hessians, which is the Newton step of these totals.
    """
    totals, zero = jnp.concatenate([-mul(values, hess), hess], -1), jnp.float32(0)
    means = functools.partial(newton_steps, reg_lambda=zero, reg_alpha=zero)
    return jnp.clip(values, *monotone_bounds(trees, signs, totals, means, jnp.float32("inf")))


def _stop_at_minimum(
    stop: LogLinkStop,
    hyper: Hyper,
    trees: Trees,
    signs: tuple[int, ...],
    totals: Array,
    unbounded: Array,
    values: Array,
    differentiable: bool,
) -> Array:
    """`values`, with those that overshoot cut short. Monotone bounds come first: they can keep a leaf from its minimum.

    `unbounded` are the values before those bounds.
    """
    minimum = stop.minimum(totals)
    stopped = stop.cut_short(unbounded, minimum)
    if not any(signs):
        return stopped

    def node_values(totals: Array) -> Array:
        return stop.cut_short(newton_steps(totals, hyper.reg_lambda, hyper.reg_alpha), stop.minimum(totals))

    # Bounds that lie between overshooting steps overshoot too, so such a tree gets new ones.
    overshoots = (stop.overshoots(unbounded, minimum) & stop.overshoots(values, minimum)).any((1, 2), keepdims=True)

    def mended() -> Array:
        bounds = monotone_bounds(trees, signs, totals, node_values, _step_limit(hyper))
        return jnp.where(overshoots, jnp.clip(stopped, *bounds), values)

    if differentiable:
        return mended()
    # Most rounds can skip the scans over the splits. A loop that runs at most once does so under vmap and on Metal too.
    return lax.while_loop(lambda carry: carry[0], lambda _: (jnp.bool_(False), mended()), (overshoots.any(), values))[1]


def follows_sorted_split(model: Model, tree: Trees, max_cat_to_onehot: Array) -> Array:
    """`uses_cat_l2` for one tree of a model, which does not store it."""
    leaves = jnp.zeros(len(tree.left) + 1, bool)
    if model.levels is None:
        return leaves
    counts = (model.levels != keys.BEYOND).sum(1, jnp.int32)
    num_levels = jnp.zeros(model.num_features, jnp.int32).at[np.array(model.schema.categorical)].set(counts)
    return set_at(leaves, (num_levels[tree.feature] > max_cat_to_onehot)[:, None], child_places(tree))
