"""Under a log link, a leaf's step stops at the value that minimises the leaf's loss.

The loss is exponential in the margin, so a Newton step grows with the ratio of labels to predictions where the minimum
lies at its logarithm. With variance power p, a leaf's sums of gradients and Hessians are

    G = A - B  and  H = (2 - p) A + (p - 1) B,  where  A = sum(w mean**(2 - p))  and  B = sum(w y mean**(1 - p)),

and its loss is least after a step of log(B / A). So G and H give the minimum, and no row is read again.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._objectives.resolved import LogLink
from hessboost_jax._objectives.smooth import div, flush, log1p, mul

_ROUNDING = 2.0**-20
"""A share that covers the rounding of a leaf's sums and of the few operations on them."""
_FAR = 2.0**60
"""Ratios stay within this factor of 1, so that their derivatives, which hold their squares, are finite."""


class LogLinkStop(NamedTuple):
    """The stop for steps that `learning_rate` has yet to multiply. Totals are as in `leaf_values`."""

    link: LogLink
    learning_rate: Array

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

    def overshoots(self, values: Array, minimum: Array) -> Array:
        """Whether each step goes beyond the minimum, by more than rounding."""
        step, limit = mul(values, self.learning_rate), mul(minimum, 1 + _ROUNDING)
        return ((minimum > 0) & (step > limit)) | ((minimum < 0) & (step < limit))

    def cut_short(self, values: Array, minimum: Array) -> Array:
        """`values`, with the minimum in place of each step that goes beyond it."""
        passes = self.overshoots(values, minimum)
        return jnp.where(passes, div(minimum, jnp.where(passes, self.learning_rate, 1)), values)
