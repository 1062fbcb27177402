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
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax import portable
from hessboost_jax._grower.quantise import Precision
from hessboost_jax._numerics.floats import as_float, div, flush, mul
from pallas_kernels.split_search import NO_GAIN, Sums

Pair = tuple[Array, Array]


class SplitConstraints(NamedTuple):
    """What a node's split must obey, in the units of the tree's integers.

    Attributes:
        min_share: The least share of the node's rows in a child.
        low: The least value of a leaf under this node.
        high: The greatest.
        smoothing: `path_smooth` as a share of the node's rows. Like the next two, it is None without that setting.
        parent_value: The smoothed value of the node's parent.
        parent_share: The share of that in the node's own value.
    """

    reg_lambda: Array
    reg_alpha: Array
    min_weight: Array
    min_gain: Array
    min_share: Array
    low: Array
    high: Array
    smoothing: Array | None = None
    parent_value: Array | None = None
    parent_share: Array | None = None


def _clip(x: Array, low: Array, high: Array) -> Array:
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _towards(value: Array, target: Array, share: Array) -> Array:
    return value + mul(share, target - value)


def _smoothed(value: Array, constraints: SplitConstraints) -> Array:
    """A node's value, from its Newton step."""
    assert constraints.parent_value is not None and constraints.parent_share is not None
    moved = _towards(value, constraints.parent_value, constraints.parent_share)
    return _clip(moved, constraints.low, constraints.high)


def _gain(
    sides: Sequence[Pair], sizes: Sequence[Array], constraints: SplitConstraints, extra_lambda: Array | None
) -> tuple[Array, Array, Array, Array]:
    """One output's gain, its two leaf values, and the node's Newton step. The sides are left, right and total."""
    left, right, total = sides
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

    def bounded(value: Array, curvature: Array, size: Array) -> tuple[Array, Array]:
        """The value once it is smoothed and within the monotone bounds, and the gain that this costs."""
        held = value
        if constraints.smoothing is not None:
            prior = mul(constraints.smoothing, sizes[2])
            held = _towards(value, _smoothed(parent, constraints), div(prior, size + prior))
        held = _clip(held, constraints.low, constraints.high)
        return held, mul(mul(held - value, curvature), held - value)

    to_value = -mul(per_shares, per_size)
    value_left, loss_left = bounded(mul(pull_left, to_value), left[1] + penalty, sizes[0])
    value_right, loss_right = bounded(mul(pull_right, to_value), right[1] + penalty, sizes[1])
    gain += bounded(parent, total[1] + constraints.reg_lambda, sizes[2])[1] - (loss_left + loss_right)
    # Two leaves at the same bound are no split, whatever rounding leaves of the gain.
    both_held = (value_left == value_right) & (loss_left + loss_right > 0)
    return jnp.where(both_held, np.float32(0), gain), value_left, value_right, parent


@dataclasses.dataclass(frozen=True)
class SplitGain:
    """The gain of candidate splits from their integer sums. With several `outputs`, those are the leading axis."""

    precision: Precision
    outputs: int
    monotone: bool

    @property
    def native_form(self) -> tuple[int, ...]:
        """For the cpu backend's copy of this formula, gain.h."""
        return (self.outputs, int(self.monotone), int(self.precision.counts), *self.precision.widths)

    def weight(self, hess: Array) -> Array:
        """The Hessian that limits on a child's size look at: the mean over a vector leaf's outputs."""
        return hess if self.outputs == 1 else mul(portable.sum(hess, 0), 1 / self.outputs)

    def size(self, sums: Sums) -> Array:
        """What a node's rows are in proportion to: their count if histograms hold that, or else their Hessian."""
        if not self.precision.counts:
            return self.weight(self.precision.decode(sums)[1])
        return as_float(sums[-1][1] if self.outputs == 1 else sums[-1][1][0])

    def _terms(self, sides: Sequence[Sums], constraints: SplitConstraints, extra_lambda: Array | None) -> Any:
        return _gain([*map(self.precision.decode, sides)], [*map(self.size, sides)], constraints, extra_lambda)

    def values(self, left: Sums, total: Sums, constraints: SplitConstraints) -> Pair:
        """The two leaf values of a split with one output."""
        right = [(g - gl, h - hl) for (g, h), (gl, hl) in zip(total, left, strict=True)]
        return self._terms((left, right, total), constraints, None)[1:3]

    def smoothed_value(self, total: Sums, constraints: SplitConstraints) -> Array:
        """The value that `path_smooth` draws this node's children towards."""
        return _smoothed(self._terms((total, total, total), constraints, None)[3], constraints)

    def __call__(
        self,
        left: Sums,
        right: Sums,
        total: Sums,
        numbers: Sequence[Any],
        sign: Array,
        extra_lambda: Array | None = None,
    ) -> Pair:
        """The gain, or `NO_GAIN` if the split is not allowed, and whether the left side is the heavier."""
        constraints = SplitConstraints(*numbers)
        sides = left, right, total
        gain, value_left, value_right, _ = self._terms(sides, constraints, extra_lambda)
        if self.outputs > 1:
            # An output with no curvature on one side has no say.
            gain = portable.sum(jnp.where(jnp.isfinite(gain), gain, 0), 0)
        weight_left, weight_right = (self.weight(self.precision.decode(side)[1]) for side in (left, right))
        lighter, smaller = jnp.minimum(weight_left, weight_right), jnp.minimum(self.size(left), self.size(right))
        allowed = (lighter > 0) & (lighter >= constraints.min_weight)
        allowed &= smaller >= mul(self.size(total), constraints.min_share)
        if self.monotone:
            allowed &= mul(sign, value_right - value_left) >= 0
        return jnp.where(allowed & (gain > constraints.min_gain), gain, NO_GAIN), weight_left >= weight_right
