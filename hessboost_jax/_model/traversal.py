"""Sums of trees over rows, whether those come as features or as bins. Trees are always added in order."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.schema import level_numbers
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats, keys
from pallas_kernels.forest.xla import Reader, key_reader
from pallas_kernels.runtime.metal import set_on_last_axis


def model_keys(model: Model, values: Array) -> Array:
    """Keys [rows, features] with each level as its number in the model."""
    if model.levels is None:
        return values
    categorical = np.array(model.schema.categorical, np.int32)
    levels = values[:, categorical]
    numbers = jnp.where(levels == keys.MISSING, levels, level_numbers(model.levels, levels))
    return set_on_last_axis(values, numbers, categorical)


def is_categorical(model: Model) -> np.ndarray:
    """bool[features]."""
    return np.isin(np.arange(model.num_features), model.schema.categorical)


def read_keys(model: Model, values: Array) -> Reader:
    """A reader of the result of `model_keys`."""
    return key_reader(values, is_categorical(model))


def read_features(model: Model, values: Array) -> Reader:
    """A reader of keys [rows, features]."""
    return read_keys(model, model_keys(model, values))


def start_sums(model: Model, rows: int, with_base: Array | bool = True) -> Array:
    """float32[outputs, rows] before any tree is added. A random forest adds its base after dividing."""
    base = jnp.where(with_base & (not model.averaged), model.starting_margin, 0)
    return jnp.broadcast_to(floats.flush(base)[:, None], (model.num_outputs, rows))


def finish_sums(model: Model, sums: Array, rounds: Array) -> Array:
    """Margins [..., outputs, rows] from the sums of this many rounds."""
    if not model.averaged:
        return sums
    base = lax.broadcast_to_rank(model.starting_margin[..., None], sums.ndim)
    return portable.add(portable.div(sums, jnp.maximum(rounds, 1)), base)


def rounds_between(model: Model, start: Array | int, stop: Array | int) -> Array:
    """bool[max_rounds]: the rounds in use from `start` up to `stop`."""
    number = jnp.arange(model.max_rounds, dtype=jnp.int32)
    return (number >= start) & (number < jnp.minimum(stop, model.num_rounds))
