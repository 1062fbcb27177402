"""Under a log link, a leaf's step stops at the value that minimises the leaf's loss.

The loss is exponential in the margin, so a Newton step grows with the ratio of labels to predictions where the minimum
lies at its logarithm. With variance power p, a leaf's sums of gradients and Hessians are

    G = A - B  and  H = (2 - p) A + (p - 1) B,  where  A = sum(w mean**(2 - p))  and  B = sum(w y mean**(1 - p)),

and its loss is least after a step of log(B / A). So G and H give the minimum, and no row is read again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower import leaf_values
from hessboost_jax._model.model import Trees
from hessboost_jax._objectives.smooth import div, flush, log1p, mul
from hessboost_jax._objectives.task import LogLink
from hessboost_jax._settings.hyper import Hyper

_ROUNDING = 2.0**-20
"""A share that covers the rounding of a leaf's sums and of the few operations on them."""
_FAR = 2.0**60
"""Ratios stay within this factor of 1, so that their derivatives, which hold their squares, are finite."""


class _Steps(NamedTuple):
    """Steps before the learning rate `rate`, with totals [..., 2 * values] as in `leaf_values.newton_steps`."""

    link: LogLink
    rate: Array

    def minimum(self, totals: Array) -> Array:
        """log(B / A), as log1p(|G| / min(A, B)) with the sign of -G, which keeps its digits near 0 too."""
        grad, hess = jnp.split(totals, 2, -1)
        hess, rising = div(hess, self.link.damping), grad < 0
        flat = jnp.abs(grad) <= mul(hess, 1 / _FAR)
        share = flush(jnp.where(rising, self.link.power - np.float32(1), np.float32(2) - self.link.power))
        # min(A, B) is H - share |G|. Where that cancels to noise, the floor keeps the step on the near side.
        smaller = flush(div(hess, jnp.where(flat, 1, jnp.abs(grad))) - share)
        distance = log1p(div(1, jnp.maximum(smaller, jnp.maximum(mul(share, _ROUNDING), 1 / _FAR))))
        return jnp.where(flat, 0, jnp.where(rising, distance, -distance))

    def overshoot(self, values: Array, minimum: Array) -> Array:
        """Whether each step goes beyond the minimum, by more than rounding."""
        step, limit = mul(values, self.rate), mul(minimum, 1 + _ROUNDING)
        return ((minimum > 0) & (step > limit)) | ((minimum < 0) & (step < limit))

    def stop(self, values: Array, minimum: Array) -> Array:
        passes = self.overshoot(values, minimum)
        return jnp.where(passes, div(minimum, jnp.where(passes, self.rate, 1)), values)


def stop_at_minimum(
    link: LogLink,
    hyper: Hyper,
    rate: Array,
    trees: Trees,
    signs: tuple[int, ...],
    totals: Array,
    free: Array,
    values: Array,
    *,
    differentiable: bool = False,
) -> Array:
    """A round's `values` [trees, leaves, values], with those that overshoot cut short.

    Args:
        rate: The factor that the values will get.
        signs: The monotone constraints. They come first: a leaf's bounds can keep it from its minimum.
        totals: [trees, leaves, 2 * values], the sums of gradients and then of Hessians.
        free: The values before they were held to monotone bounds.
        differentiable: Whether reverse-mode derivatives must work, which costs time with monotone constraints.
    """
    steps = _Steps(link, rate)
    minimum = steps.minimum(totals)
    stopped = steps.stop(free, minimum)
    if not any(signs):
        return stopped

    def node_values(totals: Array) -> Array:
        return steps.stop(leaf_values.newton_steps(totals, hyper.reg_lambda, hyper.reg_alpha), steps.minimum(totals))

    # Bounds that lie between overshooting steps overshoot too, so such a tree gets new ones.
    def bound_again(tree: Trees, totals: Array, stopped: Array) -> Array:
        return jnp.clip(
            stopped, *leaf_values.monotone_bounds(tree, signs, totals, node_values, leaf_values.step_limit(hyper))
        )

    overshoots = (steps.overshoot(free, minimum) & steps.overshoot(values, minimum)).any((1, 2), keepdims=True)

    def mended() -> Array:
        return jnp.where(overshoots, jax.vmap(bound_again)(trees, totals, stopped), values)

    if differentiable:
        return mended()
    # Most rounds can skip the scans over the splits. A loop of at most one turn does so under vmap and on Metal too.
    return lax.while_loop(lambda carry: carry[0], lambda _: (jnp.bool_(False), mended()), (overshoots.any(), values))[1]
