"""The gain of a split.

With T the sum of gradients after the soft threshold of the L1 penalty, a leaf is -T / (H + l) and a split gains
TL**2 / (HL + l) + TR**2 / (HR + l) - T**2 / (H + l). Written so, it cancels in float32 when a node's mean gradient is
far from zero. The equal form here takes the difference of the two means first. With a = HL + l, b = HR + l, s = a + b
and D = TL + TR - T, the gain is

    (TL b - TR a)**2 / (a b s) + (D (2T + D) - l T**2 / (H + l)) / s

It is symmetric in the two sides bit for bit, so mirrored splits tie exactly.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._grower.quantise import Precision
from hessboost_jax._numerics.floats import div, flush, mul
from pallas_kernels.split_search import NO_GAIN, Sums

Pair = tuple[Array, Array]


class SplitConstraints(NamedTuple):
    """What a node's split must obey, in the units of the tree's integers.

    Attributes:
        min_share: The least share of the node's Hessian in a child.
        low: The least value of a leaf under this node.
        high: The greatest.
    """

    reg_lambda: Array
    reg_alpha: Array
    min_weight: Array
    min_gain: Array
    min_share: Array
    low: Array
    high: Array


def _clip(x: Array, low: Array, high: Array) -> Array:
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _gain(
    left: Pair, right: Pair, total: Pair, constraints: SplitConstraints, extra_lambda: Array | None
) -> tuple[Array, Array, Array]:
    """One output's gain, and its two leaf values."""
    # The soft threshold takes this much off each sum of gradients.
    l1_left, l1_right, l1_total = (
        _clip(grad, -constraints.reg_alpha, constraints.reg_alpha) for grad, _ in (left, right, total)
    )
    # `whole` is T of the formula above, `excess` is D, and `penalty` is l.
    whole, excess = flush(total[0] - l1_total), l1_total - (l1_left + l1_right)
    penalty = constraints.reg_lambda if extra_lambda is None else flush(constraints.reg_lambda + extra_lambda)
    # a and b enter as shares of s, so that a product of three Hessians cannot overflow. `per_size` is 1 / s, and
    # `gap` is (TL b - TR a) / s.
    per_size = div(1, total[1] + mul(penalty, 2))
    share_left, share_right = (mul(hess + penalty, per_size) for _, hess in (left, right))
    per_shares = div(1, mul(share_left, share_right))
    pull_left, pull_right = mul(left[0] - l1_left, share_right), mul(right[0] - l1_right, share_left)
    gap = pull_left - pull_right
    parent = -div(whole, total[1] + constraints.reg_lambda)
    # A split that is penalised more than its parent also pays the difference.
    charge = penalty if extra_lambda is None else penalty + extra_lambda
    rest = mul(excess, mul(whole, 2) + excess) + mul(mul(charge, parent), whole)
    gain = mul(mul(gap, per_size), mul(gap, per_shares)) + mul(rest, per_size)

    def bounded(value: Array, curvature: Array) -> tuple[Array, Array]:
        """The value within the monotone bounds, and the gain that this costs."""
        held = _clip(value, constraints.low, constraints.high)
        return held, mul(mul(held - value, curvature), held - value)

    to_value = -mul(per_shares, per_size)
    value_left, loss_left = bounded(mul(pull_left, to_value), left[1] + penalty)
    value_right, loss_right = bounded(mul(pull_right, to_value), right[1] + penalty)
    gain += bounded(parent, total[1] + constraints.reg_lambda)[1] - (loss_left + loss_right)
    # Two leaves at the same bound are no split, whatever rounding leaves of the gain.
    both_held = (value_left == value_right) & (loss_left + loss_right > 0)
    return jnp.where(both_held, np.float32(0), gain), value_left, value_right


@dataclasses.dataclass(frozen=True)
class SplitGain:
    """The gain of candidate splits from their integer sums. With several `outputs`, those are the leading axis."""

    precision: Precision
    outputs: int
    monotone: bool

    @property
    def native_form(self) -> tuple[int, ...]:
        """For the cpu backend's copy of this formula, gain.h."""
        return (self.outputs, int(self.monotone), *self.precision.widths)

    def weight(self, hess: Array) -> Array:
        """The Hessian that limits on a child's size look at: the mean over a vector leaf's outputs."""
        return hess if self.outputs == 1 else mul(portable.sum(hess, 0), 1 / self.outputs)

    def values(self, left: Sums, total: Sums, constraints: SplitConstraints) -> Pair:
        """The two leaf values of a split with one output."""
        right = [(g - gl, h - hl) for (g, h), (gl, hl) in zip(total, left, strict=True)]
        decode = self.precision.decode
        return _gain(decode(left), decode(right), decode(total), constraints, None)[1:]

    def __call__(
        self,
        left: Sums,
        right: Sums,
        total: Sums,
        numbers: Sequence[Array],
        sign: Array,
        extra_lambda: Array | None = None,
    ) -> Pair:
        """The gain, or `NO_GAIN` if the split is not allowed, and whether the left side is the heavier."""
        constraints = SplitConstraints(*numbers)
        sides = [self.precision.decode(side) for side in (left, right, total)]
        gain, value_left, value_right = _gain(sides[0], sides[1], sides[2], constraints, extra_lambda)
        if self.outputs > 1:
            # An output with no curvature on one side has no say.
            gain = portable.sum(jnp.where(jnp.isfinite(gain), gain, 0), 0)
        weight_left, weight_right, weight = (self.weight(hess) for _, hess in sides)
        lighter = jnp.minimum(weight_left, weight_right)
        allowed = (lighter > 0) & (lighter >= jnp.maximum(constraints.min_weight, mul(weight, constraints.min_share)))
        if self.monotone:
            allowed &= mul(sign, value_right - value_left) >= 0
        return jnp.where(allowed & (gain > constraints.min_gain), gain, NO_GAIN), weight_left >= weight_right
