"""The formulas behind LightGBM's rules for categories, which `pallas_kernels.feature_search` applies.

Levels are sorted by their smoothed mean gradient. Unless histograms count rows, a level's Hessian stands for them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._grower.gain import SplitConstraints, SplitGain
from hessboost_jax._grower.random_cuts import one_of
from hessboost_jax._numerics import floats, keys
from pallas_kernels.feature_search import SearchRules
from pallas_kernels.feature_search.xla_subsets import first_best
from pallas_kernels.split_search import Sums


def _weight(gain: SplitGain, sums: Sums) -> Array:
    return gain.weight(gain.precision.decode(sums)[1])


def _is_filled(gain: SplitGain, cell: Sums) -> Array:
    return _weight(gain, cell) > 0


def _estimated_rows(gain: SplitGain, sums: Sums, total: Sums, node_rows: Array) -> Array:
    per_size = floats.div(node_rows, gain.size(total))
    return (floats.mul(gain.size(sums), per_size) + np.float32(0.5)).astype(jnp.int32)


def _key(gain: SplitGain, cell: Sums, smoothing: Array) -> Array:
    """Of a vector leaf's outputs, the one with the most extreme level is used."""
    grad, hess = gain.precision.decode(cell)
    ratio = jnp.where(hess > 0, floats.div(grad, hess + smoothing), 0)
    return keys.to_keys(ratio if gain.outputs == 1 else ratio[first_best(floats.mul(ratio, grad).max(1))[1]])


def _suffices(gain: SplitGain, left: Sums, total: Sums, limits: Sequence[Any]) -> Array:
    constraints = SplitConstraints(*limits)
    least = floats.mul(gain.size(total), constraints.min_share)
    return (_weight(gain, left) >= constraints.min_weight) & (gain.size(left) >= least)


def search_rules(gain: SplitGain, longest: int) -> SearchRules:
    """The rules for this gain, with `longest` from `max_cat_threshold`."""
    is_filled, rows, key, suffices = (
        functools.partial(each, gain) for each in (_is_filled, _estimated_rows, _key, _suffices)
    )
    return SearchRules(gain.outputs, longest, gain, is_filled, rows, key, suffices, one_of)
