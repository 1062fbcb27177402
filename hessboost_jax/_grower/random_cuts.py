"""Chance in the choice of a cut: that of extra trees, and the noise on a symmetric tree's gains.

Draws are hashes of a node's path and a feature, so none depends on the order of growth. A level of a symmetric tree
uses those of its leftmost node.

Extra trees follow LightGBM's form of Geurts, Ernst and Wehenkel's: the cut is uniform over all the feature's bins. The
noise follows CatBoost's `random_strength`: one draw picks a feature's cut, and a fresh one picks the feature, so that
a feature gains nothing from having many cuts.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._grower.quantise import Precision
from hessboost_jax._numerics import floats, hashing
from hessboost_jax._numerics.collectives import Axis, psum
from hessboost_jax._numerics.hashing import Stream

_STEP = np.pi / 148
"""The sum of four random bytes has a standard deviation of 148, and pi / 2 turns a squared mean magnitude into a
variance. So at a strength of 1, the noise at depth d spreads by 2 (d + 2) times the gain of a chance split."""


def cut_seed(seed: Array) -> Array:
    """From a tree's seed, that of these draws."""
    return hashing.draw(seed, Stream.CUTS)


def feature_draws(seed: Array, path: Array, features: int) -> Array:
    """uint32[features], for the node on this path of the tree with this seed."""
    return hashing.draw(hashing.draw(cut_seed(seed), path), jnp.arange(features, dtype=jnp.int32))


def one_of(draw: Array, count: Array) -> Array:
    """A number from 0 to below `count`; or 0."""
    return lax.rem(draw, jnp.maximum(count, 1).astype(jnp.uint32)).astype(jnp.int32)


def random_cut(draws: Array, bins: Array) -> Array:
    """The last left bin that an extra tree tries in each feature, given `BinnedRows.value_bins`."""
    return 1 + one_of(draws, bins - 1)


def noise_step(values: Array, rows: Array, precision: Precision, outputs: int, axis: Axis) -> Array:
    """The unit of `noise` for a tree with these integers: a share of what a split gains by chance."""
    top = len(precision.widths) * outputs
    sums = floats.as_float(psum(jnp.abs(values[top : top + outputs]).sum(1, jnp.int32), axis))
    grad, hess = (floats.div(sums[:, 0], jnp.maximum(each, 1)) for each in (rows, sums[:, 1]))
    return floats.mul(portable.sum(floats.mul(grad, hess)), _STEP)


def noise(step: Array, depth: Array, draws: Array, bins: Array | int) -> Array:
    """What is added to the gain of a cut after each of `bins`; or with bin 0, to that of a feature. It is not negative.

    It grows with depth, as CatBoost's does, which is added to the square root of the whole tree's gain.
    """
    bits = hashing.draw(draws, bins)
    steps = sum((bits >> np.uint32(shift)) & np.uint32(255) for shift in (0, 8, 16, 24))
    return floats.mul(floats.mul(step, depth + 2), jnp.asarray(steps).astype(jnp.int32))
