"""The walk as one kernel, with a thread for each row and output.

A node is two words. One is its threshold. The other has its left child (17 bits), its feature (13), whether that is
categorical, and whether missing values go right. The right child follows the left. A leaf sends every key to itself, so
a thread takes a fixed number of steps without a branch, through several trees at once to overlap their loads.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import MISSING, TooLarge, Tree
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory

_TREES_AT_ONCE = 4
_FEATURES, _LEAVES = 1 << 13, 1 << 16
"""What the 13 bits for a feature and the 17 for a node can number."""


def _check_size(values: Array, keys: Array) -> None:
    if keys.shape[1] > _FEATURES:
        raise TooLarge(f"it takes at most {_FEATURES:,} features")
    if values.shape[2] > _LEAVES:
        raise TooLarge(f"it takes at most {_LEAVES:,} leaves in a tree")
    outputs = values.shape[1] * values.shape[3]
    if max(keys.size, 2 * values.size, outputs * len(keys)) >= 1 << 31 or outputs >= 1 << 16:
        raise TooLarge("it takes fewer than 2**31 values in each array, and fewer than 2**16 outputs")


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


def _share_memory(launch: Launcher, rows: int, features: int, size: int) -> tuple[int, bool, bool]:
    """A block's threads, and whether their rows, and the trees that they are walking, are kept in shared memory."""
    row_bytes, tree_bytes = 4 * features, 8 * size * _TREES_AT_ONCE
    for threads in (1024, 512):
        # Copying the trees pays when many threads use them.
        fits = threads * row_bytes + tree_bytes <= launch.shared_bytes
        if fits and size <= 3 * threads and rows >= threads * launch.processors:
            return threads, True, True
    return 256, 256 * row_bytes <= min(launch.shared_bytes, 64 << 10), False


def add_rounds(
    launch: Launcher,
    trees: Tree,
    values: Array,
    keys: Array,
    base: Array,
    start: Array,
    stop: Array,
    is_categorical: np.ndarray,
) -> Array:
    """See the package."""
    _check_size(values, keys)
    (rounds, _, _, per_leaf), (rows, features) = values.shape, keys.shape
    nodes, node_values, splits = _compact(trees, values, is_categorical)
    at_once, size = _TREES_AT_ONCE, nodes.shape[2]
    threads, rows_fit, trees_fit = _share_memory(launch, rows, features, size)

    def walk_forest(
        forest: Sequence[Memory], sets: Any, keys: Memory, base: Memory, limits: Memory, out: Memory
    ) -> None:
        (nodes, values, depths), lane, output = forest, thread.number(), thread.block(1)
        (tree, value), (first, last) = thread.divmod_(output, per_leaf), limits.load_many(0, 2)
        wanted = thread.block(0) * threads + lane
        row = jnp.minimum(wanted, rows - 1)
        if rows_fit:
            # Laid out by feature, a thread's keys lie in its own bank, whichever feature each thread asks for.
            own, vector = thread.shared(features, threads), math.gcd(features, 4)
            loaded = [key for k in range(0, features, vector) for key in keys.load_many((row, k), vector)]
            for feature, key in enumerate(loaded):
                own[feature, lane] = key
        if trees_fit:
            near = thread.shared(at_once, size, 2)

        def descend(k: int, number: Array, node: Array) -> Array:
            threshold, rest = (
                near.load_many((k, node, 0), 2) if trees_fit else nodes.load_many((number, tree, node, 0), 2)
            )
            feature = (rest >> 2) & (_FEATURES - 1)
            key = own[feature, lane] if rows_fit else keys[row, feature]
            right = (key > threshold).astype(jnp.int32)
            if sets is not None:
                coded = rest & 2 != 0
                split = sets[0].load((number, tree, node), coded)
                word = sets[1].load((number, tree, split, jnp.clip(key >> 5, 0, sets[1].shape[3] - 1)), coded)
                right = jnp.where(coded, ~(word >> (key & 31)) & 1, right)
            return lax.shift_right_logical(rest, np.int32(15)) + jnp.where(key == MISSING, rest & 1, right)

        def add_group(lowest: Array, total: Array) -> Array:
            numbers = [jnp.minimum(lowest + k, last - 1) for k in range(at_once)]
            depth = jax.tree.reduce(jnp.maximum, [depths[number, tree] for number in numbers])
            if trees_fit:
                places = [(k, lane + at) for k in range(at_once) for at in range(0, size, threads)]
                pairs = [nodes.load_many((numbers[k], tree, node, 0), 2, node < size) for k, node in places]
                thread.barrier()
                for (k, node), pair in zip(places, pairs, strict=True):
                    near.store((k, node, 0), *pair, mask=node < size)
                thread.barrier()
            at = [jnp.int32(0)] * at_once
            at = thread.loop(0, depth, lambda _, at: list(map(descend, range(at_once), numbers, at)), at)
            for k, (number, node) in enumerate(zip(numbers, at, strict=True)):
                total = jnp.where(lowest + k < last, total + values[number, tree, node, value], total)
            return total

        out.store((output, row), thread.loop(first, last, add_group, base[output], at_once), mask=wanted < rows)

    limits = jnp.clip(jnp.stack([start, stop]).astype(jnp.int32), 0, rounds)
    sets = None if trees.categories is None else (splits, trees.categories)
    reads = (nodes, node_values, trees.depth), sets, keys, base, limits
    result = jax.ShapeDtypeStruct((len(base), rows), jnp.float32)
    return launch(walk_forest, (-(-rows // threads), len(base)), threads, reads=reads, makes=[result])[0]
