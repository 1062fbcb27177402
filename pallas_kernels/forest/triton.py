"""The walk as one kernel, with a thread for each row and output.

A node is two words. One is its threshold. The other has its left child (17 bits), its feature (13), whether that is
categorical, and whether missing values go right. The right child follows the left. A leaf sends every key to itself, so
a thread takes a fixed number of steps without a branch, through several trees at once to overlap their loads.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import ptx
from pallas_kernels.forest.xla import MISSING, Tree

_THREADS = 256
_TREES_AT_ONCE = 4
_SHARED_FEATURES = 48
"""Up to this many features, a block keeps its rows in shared memory."""
_FEATURES = 1 << 13


def obstacle(values: Array, keys: Array) -> str | None:
    """Why the kernel cannot take arrays of these shapes, if it cannot."""
    if keys.shape[1] > _FEATURES:
        return f"it takes at most {_FEATURES:,} features"
    outputs = values.shape[1] * values.shape[3]
    if max(keys.size, 2 * values.size, outputs * len(keys)) >= 1 << 31 or outputs >= 1 << 16:
        return "it takes fewer than 2**31 values in each array, and fewer than 2**16 outputs"
    return None


def _compact(trees: Tree, values: Array, is_categorical: np.ndarray) -> tuple[Array, Array, Array]:
    """Each node's two words, its leaf's values and its split's number. Split i's children are 2i + 1 and 2i + 2."""
    children = jnp.stack([trees.left, trees.right], -1).reshape(*trees.depth.shape, -1)
    target = jnp.concatenate([jnp.where(trees.depth > 0, 0, -1).astype(jnp.int32)[..., None], children], -1)
    split, own = jnp.maximum(target, 0), lax.broadcasted_iota(jnp.int32, target.shape, 2)
    threshold, feature, missing_left = (
        jnp.take_along_axis(array, split, -1, mode="clip")
        for array in (trees.threshold, trees.feature, trees.missing_left)
    )
    flags = 2 * jnp.asarray(is_categorical, jnp.int32)[feature] + 1 - missing_left.astype(jnp.int32)
    rest = jnp.where(target < 0, own << 15, (2 * split + 1) << 15 | feature << 2 | flags)
    nodes = jnp.stack([jnp.where(target < 0, np.int32(2**31 - 1), threshold), rest], -1)
    return nodes, jnp.take_along_axis(values, jnp.maximum(~target, 0)[..., None], 2, mode="clip"), split


def add_rounds(
    trees: Tree, values: Array, keys: Array, is_categorical: np.ndarray, base: Array, start: Array, stop: Array
) -> Array:
    """See the package."""
    (rounds, count, _, per_leaf), (rows, features) = values.shape, keys.shape
    nodes, node_values, splits = _compact(trees, values, is_categorical)
    size = nodes.shape[2]

    def walk_forest(
        nodes: Any, values: Any, depths: Any, sets: Any, keys: Any, base: Any, limits: Any, out: Any
    ) -> None:
        lane, output = ptx.lanes(_THREADS), ptx.program_id(1)
        tree, value = lax.div(output, np.int32(per_leaf)), lax.rem(output, np.int32(per_leaf))
        row = jnp.minimum(ptx.program_id(0) * _THREADS + lane, rows - 1)
        if features <= _SHARED_FEATURES:
            own = ptx.shared_array(features * _THREADS, lane) + 4 * lane
            lax.fori_loop(
                np.int32(0),
                np.int32(features),
                lambda k, _: ptx.shared_store(own + 4 * _THREADS * k, keys[row, k]),
                None,
            )

        def descend(number: Array, node: Array) -> Array:
            threshold, rest = ptx.load_pair(nodes, (number * count + tree) * size + node)
            feature = (rest >> 2) & (_FEATURES - 1)
            key = ptx.shared_load(own + 4 * _THREADS * feature) if features <= _SHARED_FEATURES else keys[row, feature]
            right = (key > threshold).astype(jnp.int32)
            if sets is not None:
                coded = rest & 2 != 0
                split = ptx.load(sets[0], (number, tree, node), coded)
                word = ptx.load(sets[1], (number, tree, split, jnp.clip(key >> 5, 0, sets[1].shape[3] - 1)), coded)
                right = jnp.where(coded, ~(word >> (key & 31)) & 1, right)
            return lax.shift_right_logical(rest, np.int32(15)) + jnp.where(key == MISSING, rest & 1, right)

        def add_group(group: Array, total: Array) -> Array:
            wanted = [limits[0] + group * _TREES_AT_ONCE + k for k in range(_TREES_AT_ONCE)]
            numbers = [jnp.minimum(number, limits[1] - 1) for number in wanted]
            depth = jax.tree.reduce(jnp.maximum, [depths[number, tree] for number in numbers])
            at = [jnp.zeros_like(lane)] * _TREES_AT_ONCE
            at = lax.fori_loop(np.int32(0), depth, lambda _, at: list(map(descend, numbers, at)), at)
            for asked, number, node in zip(wanted, numbers, at, strict=True):
                total = jnp.where(asked == number, total + values[number, tree, node, value], total)
            return total

        groups = lax.div(limits[1] - limits[0] + _TREES_AT_ONCE - 1, np.int32(_TREES_AT_ONCE))
        total = lax.fori_loop(np.int32(0), groups, add_group, jnp.full(_THREADS, base[output]))
        ptx.store(out, (output, row), total, ptx.program_id(0) * _THREADS + lane < rows)

    limits = jnp.clip(jnp.stack([start, stop]).astype(jnp.int32), 0, rounds)
    sets = None if trees.categories is None else (splits, trees.categories)
    result = jax.ShapeDtypeStruct((len(base), rows), jnp.float32)
    call = ptx.launch(walk_forest, result, (-(-rows // _THREADS), len(base)), _THREADS)
    return call(nodes, node_values, trees.depth, sets, keys, base, limits)
