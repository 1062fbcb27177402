"""Sums of trees over rows, whether those come as features or as bins. Trees are always added in order."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.schema import level_numbers
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._numerics import floats, keys
from pallas_kernels.forest.xla import find_leaves, take
from pallas_kernels.runtime.metal import metal_safe


class Reader(NamedTuple):
    """Rows as a tree sees them: `read(feature)` gives each row's key, in the model's terms, for its own feature."""

    read: Callable[[Array], Array]
    rows: int
    is_categorical: np.ndarray


def model_keys(model: Model, values: Array) -> Array:
    """Keys [rows, features] with each level as its number in the model."""
    if model.levels is None:
        return values
    coded = np.array(model.schema.categorical, np.int32)
    levels = values[:, coded]
    numbers = jnp.where(levels == keys.MISSING, levels, level_numbers(model.levels, levels))
    return metal_safe(lambda x, new: x.at[:, coded].set(new), values, numbers)


def read_keys(model: Model, values: Array) -> Reader:
    """A reader of the result of `model_keys`."""
    rows = jnp.arange(values.shape[0], dtype=jnp.int32)
    is_categorical = np.isin(np.arange(model.num_features), model.schema.categorical)
    return Reader(lambda feature: take(values, rows, feature), values.shape[0], is_categorical)


def read_features(model: Model, values: Array) -> Reader:
    """A reader of keys [rows, features]."""
    return read_keys(model, model_keys(model, values))


def round_leaves(trees: Trees, reader: Reader) -> Array:
    """int32[trees, rows]: each row's leaf in each tree of one round."""
    return lax.map(lambda tree: find_leaves(tree, *reader), trees)


def leaf_values(values: Array, leaf: Array) -> Array:
    """float32[outputs, rows] from one round's values [trees, leaves, values] and leaves [trees, rows]."""
    per_tree = jax.vmap(jax.vmap(take, (1, None)))(values, leaf)
    return per_tree.reshape(values.shape[0] * values.shape[2], leaf.shape[1])


def start_sums(model: Model, rows: int, with_base: Array | bool = True) -> Array:
    """float32[outputs, rows] before any tree is added. A random forest adds its base after dividing."""
    base = jnp.where(with_base, floats.from_bits(model.base), 0) * (not model.averaged)
    return jnp.broadcast_to(floats.flush(base)[:, None], (model.num_outputs, rows))


def finish_sums(model: Model, sums: Array, rounds: Array) -> Array:
    """Margins [..., outputs, rows] from the sums of this many rounds."""
    if not model.averaged:
        return sums
    return portable.add(portable.div(sums, jnp.maximum(rounds, 1)), floats.from_bits(model.base)[..., None])


def add_rounds(model: Model, reader: Reader, sums: Array, used: Array, *, stages: bool = False) -> Array:
    """Adds the rounds marked in `used` to `sums`. With `stages`, returns the sums after every round.

    It is differentiable in the leaf values. A round that is not used is not walked.
    """
    trees = model.trees.replace(depth=jnp.where(used[:, None], model.trees.depth, 0))

    def add(total: Array, round_: tuple[Trees, Array, Array]) -> tuple[Array, Array | None]:
        trees, values, is_used = round_
        total = jnp.where(is_used, total + leaf_values(values, round_leaves(trees, reader)), total)
        return total, total if stages else None

    total, history = lax.scan(add, sums, (trees, portable.mul(model.leaves, 1), used))
    return total if history is None else history


def rounds_between(model: Model, start: Array | int, stop: Array | int) -> Array:
    """bool[max_rounds]: the rounds in use from `start` up to `stop`."""
    number = jnp.arange(model.max_rounds, dtype=jnp.int32)
    return (number >= start) & (number < jnp.minimum(stop, model.num_rounds))
