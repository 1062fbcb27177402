"""A model in a buffer of another size. What is not traced is resized on the host, which compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._model.model import Model, map_rounds
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def round_capacity(rounds: int, leaves_per_round: int, free_leaves: int) -> int:
    """A power of two from `rounds`. It goes up to `free_leaves` in all, as such a buffer costs next to nothing."""
    return max(power_of_two(rounds), free_leaves // power_of_two(leaves_per_round))


def with_length(array: Any, length: int, axis: int = 0, fill: Any = 0) -> Any:
    """`array`, cut or filled up to this length along `axis`: a tracer, or else on the host and a view if it can be."""
    array = array if isinstance(array, jax.core.Tracer) else np.asarray(array)
    kept = (slice(None),) * axis + (slice(min(length, array.shape[axis])),)
    if length <= array.shape[axis]:
        return array[kept]
    if isinstance(array, jax.core.Tracer):
        widths = [(0, length - size if each == axis else 0) for each, size in enumerate(array.shape)]
        return jnp.pad(array, widths, constant_values=np.array(fill, array.dtype))
    result = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), fill, array.dtype)
    result[kept] = array
    return result


def resized(model: Model, rounds: int, leaves: int, levels: int | None = None) -> Model:
    """`model` as NumPy arrays or tracers, with room for so many rounds, leaves in a tree, and levels of a feature.

    No prediction changes while all that it uses fits.
    """
    model, more = jax.device_get(model), leaves - model.leaves.shape[2]

    def resize(array: np.ndarray) -> np.ndarray:
        return with_length(array if array.ndim < 3 else with_length(array, array.shape[2] + more, 2), rounds)

    used = keys.namespace(model.num_rounds).minimum(model.num_rounds, np.int32(rounds))
    model = map_rounds(resize, model).replace(num_rounds=used)
    if levels is None or model.levels is None:
        return model
    trees = model.trees.replace(categories=with_length(model.trees.categories, (levels + 1) // 32, 3))
    return model.replace(trees=trees, levels=with_length(model.levels, levels, 1, keys.BEYOND))


def take_rounds(model: Model, index: Any, count: Any) -> Model:
    """A model of the rounds at the first `count` entries of `index`, with empty ones in place of the rest."""
    xp: Any = jnp if is_traced(model, index, count) else np
    used = xp.arange(len(index), dtype=np.int32) < count
    index = xp.where(used, index, 0)

    def take(array: Any) -> Any:
        kept = used.reshape(len(used), *[1] * (array.ndim - 1))
        return xp.where(kept, xp.asarray(array)[index], np.zeros((), array.dtype))

    return map_rounds(take, model).replace(num_rounds=xp.asarray(count, np.int32))
