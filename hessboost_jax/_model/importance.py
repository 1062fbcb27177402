"""Feature importance."""

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax._model.model import Model, check_single
from hessboost_jax._numerics import floats, sums
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._typing import ImportanceKind


def feature_importance(model: Model, *, kind: ImportanceKind = "gain") -> Array:
    """Each feature's total over the splits of the rounds in use.

    Args:
        model: A trained model.
        kind: "gain" adds up the splits' gains; "count" counts the splits.

    Returns:
        [features]: float32 gains, or int32 counts.

    Examples:
        >>> int(hb.feature_importance(model).argmax())
        0
    """
    check_single(model)
    return _totals(model, checks.choice("kind", kind, ("gain", "count")))


@program(static=(1,))
def _totals(model: Model, kind: str) -> Array:
    trees = model.trees
    round_, _, split = jnp.indices(trees.feature.shape, jnp.int32, sparse=True)
    in_use = ((round_ < model.num_rounds) & (split < trees.num_leaves[..., None] - 1)).reshape(-1)
    feature = trees.feature.reshape(-1)
    if kind == "count":
        return jax.ops.segment_sum(in_use.astype(jnp.int32), feature, model.num_features)
    gain = jnp.where(in_use, floats.flush(model.split_gains).reshape(-1), 0)
    # A deterministic sum, as in `sums.scaled_total`, with each feature scaled by its own largest gain.
    top = jnp.full(model.num_features, -127, jnp.int32).at[feature].max(floats.exponent(gain))
    block = jnp.arange(gain.size, dtype=jnp.int32) // sums.BLOCK_ROWS
    zeros = jnp.zeros((model.num_features, gain.size // sums.BLOCK_ROWS + 1), jnp.int32)
    digits = sums.digits(floats.scale(gain, 15 - top[feature]), 3)
    total = sums.to_float(sums.join([zeros.at[feature, block].add(digit) for digit in digits]))
    return jnp.where(top < 128, floats.scale(total, top - 47), jnp.inf)
