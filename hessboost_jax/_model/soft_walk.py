"""The sum of soft trees, in blocks of rounds and rows.

Every split of a block is taken for every row at once. The share of a row that reaches a split is the product of the
shares on its path, which pointer jumping finds in a fixed, logarithmic number of steps: a loop to each tree's own depth
could not be differentiated in reverse. The backward pass computes each block again, so it stores one block at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._model import traversal
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats, keys
from pallas_kernels.runtime.metal import set_at


class Blocks(NamedTuple):
    """How the work is divided.

    Attributes:
        splits: The most splits in a block, unless one round has more. It bounds the memory of a `vmap` over rows.
        cells: The most splits times rows in a block.
    """

    splits: int
    cells: int


CPU_BLOCKS = Blocks(1 << 7, 1 << 16)
"""These stay in the cache."""
DEVICE_BLOCKS = Blocks(1 << 11, 1 << 23)
"""These hide the cost of a launch."""


class _Splits(NamedTuple):
    """Arrays [rounds, trees, splits], with the fields of `Trees` and these.

    Attributes:
        parent: The split above, in the same tree. The root's is the root.
        is_left: Whether this is its parent's left child.
        left_value: [..., values]: the value of the left child if that is a leaf in use, else 0.
    """

    feature: Array
    threshold: Array
    missing_left: Array
    categories: Array | None
    parent: Array
    is_left: Array
    left_value: Array
    right_value: Array


def _describe(model: Model) -> _Splits:
    trees = model.trees
    round_, tree, number = jnp.indices(trees.left.shape, jnp.int32)
    count = trees.num_leaves[..., None]
    # A tree of one leaf is taken as a split with that leaf on both sides.
    left, right = (jnp.where(count > 1, side, ~0) for side in (trees.left, trees.right))
    in_use = (round_ < model.num_rounds) & (number < jnp.maximum(count - 1, 1))
    parent = jnp.zeros_like(number)
    for side in (left, right):
        parent = set_at(parent, number, round_, tree, jnp.where(in_use & (side > 0), side, number.shape[2]))

    def value(side: Array) -> Array:
        return jnp.where((in_use & (side < 0))[..., None], model.leaves[round_, tree, jnp.maximum(~side, 0)], 0)

    is_left = left[round_, tree, parent] == number
    return _Splits(
        trees.feature, trees.threshold, trees.missing_left, trees.categories, parent, is_left, value(left), value(right)
    )


def _pick(array: Array, index: Array) -> Array:
    """`array[index]`, for indices that are known to be in bounds."""
    return array.at[index].get(mode="promise_in_bounds")


def _left_shares(splits: _Splits, key: Array, value: Array, rate: Array, is_categorical: np.ndarray) -> Array:
    """float32[splits, rows], for a flat list of splits and for keys and values [features, rows]."""
    key, value, rate = (_pick(array, splits.feature) for array in (key, value, rate[:, None]))
    goes_left = key <= splits.threshold[:, None]
    if splits.categories is not None:
        word = jnp.take_along_axis(splits.categories, key >> 5, 1, mode="clip")
        in_set = (word >> (key & 31)) & 1 == 1
        goes_left = jnp.where(_pick(jnp.asarray(is_categorical), splits.feature)[:, None], in_set, goes_left)
    goes_left = jnp.where(key == keys.MISSING, splits.missing_left[:, None], goes_left)
    distance = keys.from_keys(splits.threshold)[:, None] - value
    is_soft = (rate > 0) & (key != keys.MISSING) & jnp.isfinite(distance)
    # A hard split's distance is cleared before the product, or its NaN would reach the derivatives.
    return jnp.where(is_soft, jax.nn.sigmoid(jnp.where(is_soft, distance, 0) * rate), goes_left.astype(jnp.float32))


def _sum_block(splits: _Splits, key: Array, value: Array, rate: Array, is_categorical: np.ndarray) -> Array:
    """float32[outputs, rows]: the sum of some rounds, for keys and values [features, rows]."""
    shape, rows = splits.parent.shape, key.shape[1]
    flat = jax.tree.map(lambda array: lax.collapse(array, 0, 3), splits)
    left = _left_shares(flat, key, value, rate, is_categorical)
    number = jnp.arange(len(left), dtype=jnp.int32)
    above = flat.parent + number - number % shape[2]
    from_parent = _pick(left, above)
    reach = jnp.where((above == number)[:, None], 1, jnp.where(flat.is_left[:, None], from_parent, 1 - from_parent))
    # `reach` is the product of the shares from `above` down, and each step doubles that stretch of the path.
    for _ in range(max(shape[2] - 2, 0).bit_length()):
        reach, above = reach * _pick(reach, above), _pick(above, above)
    # The highest precision, as a GPU's default would round the factors to 10 bits.
    sums = [
        jnp.einsum("rtsv,rtsn->tvn", values, share.reshape(*shape, rows), precision="highest")
        for values, share in ((splits.left_value, reach * left), (splits.right_value, reach * (1 - left)))
    ]
    return lax.collapse(sums[0] + sums[1], 0, 2)


def _in_blocks(array: Array, size: int) -> Array:
    """[blocks, size, ...], filled up with zeros."""
    count = (array.shape[0] + size - 1) // size
    array = jnp.pad(array, [(0, count * size - array.shape[0])] + [(0, 0)] * (array.ndim - 1))
    return array.reshape(count, size, *array.shape[1:])


def _even_size(count: int, most: int) -> int:
    """The size of the fewest equal blocks of at most `most` that hold `count`."""
    return -(-count // -(-count // max(most, 1)))


def add_rounds(model: Model, key: Array, value: Array, temperature: Array, blocks: Blocks) -> Array:
    """float32[outputs, rows]: the sum of the rounds in use.

    Args:
        model: Its starting margin is left out.
        key: int32[rows, features], from `traversal.model_keys`. It decides the hard splits.
        value: float32[rows, features].
        temperature: float32[features]; 0 for a hard feature, as every categorical or wide one must be.
        blocks: How the work is divided.
    """
    rows, per_round = key.shape[0], model.leaves.shape[1] * (model.leaves.shape[2] - 1)
    if not model.max_rounds or rows == 0:
        return jnp.zeros((model.num_outputs, rows), jnp.float32)
    rounds = _even_size(model.max_rounds, blocks.splits // per_round)
    height = max(1, blocks.cells // (rounds * per_round))
    height = _even_size(rows, height) if isinstance(rows, int) else height
    splits = jax.tree.map(lambda array: _in_blocks(array, rounds), _describe(model))
    used = jnp.arange(0, model.max_rounds, rounds, dtype=jnp.int32) < model.num_rounds
    is_soft, is_categorical = temperature >= floats.TINY, traversal.is_categorical(model)
    rate = jnp.where(is_soft, 1 / jnp.where(is_soft, temperature, 1), 0)
    zeros = jnp.zeros((model.num_outputs, height), jnp.float32)

    def of_rows(features: tuple[Array, Array]) -> Array:
        key, value = (array.T for array in features)

        def add(total: Array, block: tuple[_Splits, Array]) -> tuple[Array, None]:
            own, is_used = block
            sums = lax.cond(is_used, lambda: _sum_block(own, key, value, rate, is_categorical), lambda: zeros)
            return total + sums, None

        return lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, (splits, used))[0]

    # Without this second checkpoint, each block of rows would store its own copy of the splits.
    sums = lax.map(jax.checkpoint(of_rows, prevent_cse=False), (_in_blocks(key, height), _in_blocks(value, height)))
    return lax.dynamic_slice_in_dim(lax.collapse(sums.swapaxes(0, 1), 1, 3), 0, rows, 1)
