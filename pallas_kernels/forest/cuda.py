"""The walk as one kernel, with a thread for each row and output.

A thread takes a fixed number of steps over the forest's `nodes`, through several trees at once to overlap their loads.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.forest import TooLarge, Tree, nodes
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory

_TREES_AT_ONCE = 4


def _check_size(trees: Tree, keys: Array, outputs: int, *sizes: int) -> None:
    if not nodes.fits(trees, keys.shape[1]):
        raise TooLarge("a tree's leaves times the features, both rounded up to powers of two, must be at most 2**29")
    if max(keys.size, 6 * trees.left.size, *sizes) >= 1 << 31 or outputs >= 1 << 16:
        raise TooLarge("it takes fewer than 2**31 values in each array, and fewer than 2**16 outputs")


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
    _check_size(trees, keys, len(base), 2 * values.size, len(base) * len(keys))
    laid = nodes.lay_out(trees, is_categorical)
    limits = jnp.clip(jnp.stack([start, stop]).astype(jnp.int32), 0, len(values))
    return _walk(launch, trees, laid, nodes.leaf_values(laid, values), keys, limits, base)


def leaf_indices(launch: Launcher, trees: Tree, keys: Array, is_categorical: np.ndarray) -> Array:
    """See the package."""
    rounds, count = trees.depth.shape
    _check_size(trees, keys, count, rounds * count * len(keys))
    laid = nodes.lay_out(trees, is_categorical)
    return _walk(launch, trees, laid, ~laid.target[:, :, None], keys, jnp.array([0, rounds], jnp.int32), None)


def _walk(
    launch: Launcher, trees: Tree, laid: nodes.Nodes, ends: Array, keys: Array, limits: Array, base: Array | None
) -> Array:
    """Reads `ends` [rounds, trees, k, nodes] where each row's walk ends. Adds them to `base`, or else keeps each."""
    (rounds, count, per_leaf, size), (rows, features), at_once = ends.shape, keys.shape, _TREES_AT_ONCE
    threads, rows_fit, trees_fit = _share_memory(launch, rows, features, size)

    def walk_forest(forest: Sequence[Memory], sets: Any, keys: Memory, base: Any, limits: Memory, out: Memory) -> None:
        (pairs, ends, depths), lane, output = forest, thread.number(), thread.block(1)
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

        def read_key(feature: Array) -> Array:
            return own[feature, lane] if rows_fit else keys[row, feature]

        def descend(k: int, number: Array, node: Array) -> Array:
            def read_set(split: Array, place: Array, coded: Array) -> Array:
                return sets.load((number, tree, split, jnp.clip(place, 0, sets.shape[3] - 1)), coded)

            threshold, word = (
                near.load_many((k, node, 0), 2) if trees_fit else pairs.load_many((number, tree, node, 0), 2)
            )
            return nodes.step(threshold, word, features, read_key, None if sets is None else read_set)

        def walk_group(lowest: Array, total: Any) -> Any:
            numbers = [jnp.minimum(lowest + k, last - 1) for k in range(at_once)]
            depth = jax.tree.reduce(jnp.maximum, [depths[number, tree] for number in numbers])
            if trees_fit:
                places = [(k, lane + at) for k in range(at_once) for at in range(0, size, threads)]
                copies = [pairs.load_many((numbers[k], tree, node, 0), 2, node < size) for k, node in places]
                thread.barrier()
                for (k, node), pair in zip(places, copies, strict=True):
                    near.store((k, node, 0), *pair, mask=node < size)
                thread.barrier()
            at = [jnp.int32(0)] * at_once
            at = thread.loop(0, depth, lambda _, at: list(map(descend, range(at_once), numbers, at)), at)
            found = [ends[number, tree, value, node] for number, node in zip(numbers, at, strict=True)]
            for k, (number, end) in enumerate(zip(numbers, found, strict=True)):
                if base is None:
                    out.store((number, tree, row), end, mask=wanted < rows)
                else:
                    total = jnp.where(lowest + k < last, total + end, total)
            return total

        total = thread.loop(first, last, walk_group, None if base is None else base[output], at_once)
        if base is not None:
            out.store((output, row), total, mask=wanted < rows)

    reads = (jnp.stack([laid.threshold, laid.word], -1), ends, trees.depth), trees.categories, keys, base, limits
    result = jax.ShapeDtypeStruct((rounds, count, rows) if base is None else (len(base), rows), ends.dtype)
    return launch(walk_forest, (-(-rows // threads), count * per_leaf), threads, reads=reads, makes=[result])[0]
