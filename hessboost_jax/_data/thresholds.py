"""From a split's key back to the number that it stands for."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.schema import Schema, from_pair, to_pairs
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced


def threshold_value(schema: Schema, feature: int, key: np.int32) -> float | np.float32:
    """The highest value that goes left at a numeric split, exactly: a Python int or float if the column is wide."""
    table = schema.tables.get(feature)
    if table is None:
        return keys.from_keys(np.array(key))[()]
    return -np.inf if key < 0 else np.inf if key >= len(table) else from_pair(table[key].item())


def threshold_values(schema: Schema, feature: Array, key: Array, num_leaves: Array) -> Array | np.ndarray:
    """`threshold_value` for all splits [..., splits] of some trees, as `Model.split_thresholds` describes them."""
    wide = sorted(schema.tables.keys() - set(schema.categorical))
    if wide and is_traced(feature, key, num_leaves):
        raise TypeError(
            f"Columns {wide} are wide, so their thresholds need 64 bits, which only the host has. Read "
            "split_thresholds outside jit and vmap."
        )
    xp: Any = np if wide else jnp
    feature, key, num_leaves = (xp.asarray(array) for array in (feature, key, num_leaves))
    in_use = xp.broadcast_to(xp.arange(key.shape[-1], dtype=np.int32), key.shape) < num_leaves[..., None] - 1
    is_numeric = in_use & ~xp.isin(feature, np.array(schema.categorical, np.int32))
    values = keys.from_keys(xp.where(is_numeric, key, keys.MISSING))
    if not wide:
        return values
    values = values.astype(object if any(to_pairs(schema.tables[each]).imag.any() for each in wide) else np.float64)
    for each in wide:
        splits = in_use & (feature == each)
        values[splits] = np.array([threshold_value(schema, each, own) for own in key[splits]], values.dtype)
    return values
