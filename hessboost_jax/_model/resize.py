"""A model in a buffer of another size, on the host. No prediction changes while all that it uses fits."""

from typing import Any

import jax
import numpy as np

from hessboost_jax._model.model import Model, map_rounds
from hessboost_jax._numerics import keys


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def round_capacity(rounds: int, leaves_per_round: int, free_leaves: int) -> int:
    """A power of two from `rounds`. It goes up to `free_leaves` in all, as such a buffer costs next to nothing."""
    return max(power_of_two(rounds), free_leaves // power_of_two(leaves_per_round))


def with_length(array: Any, length: int, axis: int = 0, fill: Any = 0) -> np.ndarray:
    """`array` on the host, cut or filled up to this length along `axis`. It is a view if nothing is added."""
    array = np.asarray(array)
    kept = (slice(None),) * axis + (slice(min(length, array.shape[axis])),)
    if length <= array.shape[axis]:
        return array[kept]
    result = np.full((*array.shape[:axis], length, *array.shape[axis + 1 :]), fill, array.dtype)
    result[kept] = array
    return result


def resized(model: Model, rounds: int, leaves: int, levels: int | None = None) -> Model:
    """`model` as NumPy arrays, with room for so many rounds, leaves in a tree, and levels of a feature."""
    model, more = jax.device_get(model), leaves - model.leaves.shape[2]

    def resize(array: np.ndarray) -> np.ndarray:
        return with_length(array if array.ndim < 3 else with_length(array, array.shape[2] + more, 2), rounds)

    model = map_rounds(resize, model).replace(num_rounds=np.minimum(model.num_rounds, np.int32(rounds)))
    if levels is None or model.levels is None:
        return model
    trees = model.trees.replace(categories=with_length(model.trees.categories, (levels + 1) // 32, 3))
    return model.replace(trees=trees, levels=with_length(model.levels, levels, 1, keys.BEYOND))
