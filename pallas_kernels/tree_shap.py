"""TreeSHAP by quadrature as a CUDA kernel. hessboost_jax/_explain/tree_shap.py explains the method.

A thread takes one row depth-first through whole trees, carrying the chance of reaching a split on the way down and the
split's mean on the way up. Every row visits every split, so a warp never diverges. Threads share nothing that they
write: there is no barrier and no atomic, and each sum has a fixed order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.forest import MISSING
from pallas_kernels.runtime.division import divide
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory

BLOCK_ROWS = 128
_POINTS = 4
"""A walk serves this many points of the rule, which are one vector in memory."""
_BLOCKS_PER_PROCESSOR = 8
"""All are resident at once if a thread has at most 64 registers."""
_USUAL_DEPTH = 32
"""Every block has a stack for trees of this depth. For deeper ones, fewer blocks divide the same memory."""
_MOST_SUMS = 1 << 25
"""Trees are divided between blocks only while their separate sums are no more than this."""
_MISSING_LEFT, _EARLIER_LEFT, _CATEGORICAL = 1, 2, 4


class Splits(NamedTuple):
    """Arrays [trees, splits], as in hessboost_jax/_explain/splits.py. A split is numbered after its parent.

    Attributes:
        depth: Splits above this one; 0 if it is unused.
        earlier_depth: That of the nearest ancestor on the same feature, or -1.
        flags: From `pack_flags`.
    """

    feature: Array
    threshold: Array
    left: Array
    right: Array
    parent: Array
    depth: Array
    earlier_depth: Array
    flags: Array
    share: Array
    passed: Array
    left_value: Array
    right_value: Array


class _Stack(NamedTuple):
    """What a thread keeps of each ancestor of its split, in global memory, as a tree may have any depth.

    Attributes:
        side: int32[frames, BLOCK_ROWS]: 1 if the value goes left, -1 if right, and 0 if it left the path earlier.
        reached: float32[frames, BLOCK_ROWS, _POINTS], the chance of reaching it.
        left_mean: The same shape. It is kept only while the walk is on the right of two splits.
    """

    side: Any
    reached: Any
    left_mean: Any


def pack_flags(missing_left: Array, earlier_left: Array, categorical: Array) -> Array:
    flags = {_MISSING_LEFT: missing_left, _EARLIER_LEFT: earlier_left, _CATEGORICAL: categorical}
    return jnp.asarray(sum(bit * flag.astype(jnp.int32) for bit, flag in flags.items()))


def _read_split(records: Memory, tree: Array, number: Array) -> Splits:
    words = [word for first in (0, 4, 8) for word in records.load_many((tree, number, first), 4)]
    return Splits(*words[:8], *(lax.bitcast_convert_type(word, jnp.float32) for word in words[8:]))


def _side(split: Splits, key: Array, sets: Memory | None, at: tuple[Array, Array]) -> Array:
    """1 if the key goes left, and -1 if it goes right."""
    goes_left = key <= split.threshold
    if sets is not None:
        coded = split.flags & _CATEGORICAL != 0
        word = sets.load((*at, jnp.clip(key >> 5, 0, sets.shape[2] - 1)), coded)
        goes_left = jnp.where(coded, (word >> (key & 31)) & 1 == 1, goes_left)
    return jnp.where(jnp.where(key == MISSING, split.flags & _MISSING_LEFT != 0, goes_left), 1, -1)


def contributions(
    launch: Launcher, splits: Splits, sets: Array | None, sizes: Array, points: Array, weights: Array, keys: Array
) -> Array:
    """float32[blocks, features, BLOCK_ROWS]: the SHAP values of the trees' sum.

    Args:
        launch: Runs the kernel.
        splits: The trees.
        sets: int32[trees, splits, words], the levels that go left; or None without categories.
        sizes: int32[trees, 3]: the splits in use, and the first and the past-the-end group of the tree's rule.
        points: float32[groups, 4].
        weights: The same shape.
        keys: int32[blocks, features, BLOCK_ROWS].
    """
    (trees, room), row_blocks, most = splits.left.shape, len(keys), _BLOCKS_PER_PROCESSOR * launch.processors
    # Few rows would leave most of the card idle, so then each block takes only a part of the trees.
    parts = max(1, min(trees, most // row_blocks, _MOST_SUMS // keys.size))
    tasks = parts * row_blocks
    blocks = min(tasks, most)
    frames = max(room, blocks * min(room, _USUAL_DEPTH))

    def tree_shap(
        records: Memory, sets: Any, sizes: Memory, rule: Any, height: Memory, keys: Memory, sums: Memory, stack: _Stack
    ) -> None:
        lane, block = thread.number(), thread.block(0)
        workers, bottom = jnp.minimum(thread.divmod_(frames, height[0])[0], blocks), block * height[0]

        def walk(part: Array, rows: Array, tree: Array, group: Array) -> None:
            ts, ws = (table.load_many((group, 0), _POINTS) for table in rule)

            def visit(_: Array, carry: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
                """`carried` is the chance of reaching this split if it is new, and else the last child's mean."""
                number, last, carried = carry
                split = _read_split(records, tree, number)
                frame, cell = (bottom + split.depth, lane), (part, rows, split.feature, lane)
                is_new, from_left = last < number, (last > number) & (last == split.left)
                to_left = is_new & (split.left >= 0)
                descends = to_left | ((is_new | from_left) & (split.right >= 0))

                # All loads come before the first use, so that they overlap.
                repeats = is_new & (split.earlier_depth >= 0)
                key = keys.load((rows, split.feature, lane), is_new)
                kept = stack.side.load(
                    (bottom + jnp.where(is_new, split.earlier_depth, split.depth), lane), repeats | ~is_new
                )
                reached = stack.reached.load_many((*frame, 0), _POINTS, ~is_new)
                left_mean = stack.left_mean.load_many((*frame, 0), _POINTS, ~is_new & ~from_left & (split.left >= 0))
                so_far = sums.load(cell, ~descends)

                scales = [divide(jnp.float32(1), t + (1 - t) * split.passed) for t in ts]
                on_path = ~repeats | (kept == jnp.where(split.flags & _EARLIER_LEFT != 0, 1, -1))
                side = jnp.where(is_new, jnp.where(on_path, _side(split, key, sets, (tree, number)), 0), kept)
                pull = jnp.where(side == 0, 0, (side > 0).astype(jnp.float32) - split.share)
                chances = [split.share + pull * (t * scale) for t, scale in zip(ts, scales, strict=True)]
                reached = [jnp.where(is_new, *pair) for pair in zip(carried, reached, strict=True)]

                def down() -> tuple[Array, list[Array]]:
                    stack.side.store(frame, side, mask=is_new)
                    stack.reached.store((*frame, 0), *reached, mask=is_new)
                    stack.left_mean.store((*frame, 0), *carried, mask=from_left)
                    below = [r * jnp.where(to_left, c, 1 - c) for r, c in zip(reached, chances, strict=True)]
                    return jnp.where(to_left, split.left, split.right), below

                def up() -> tuple[Array, list[Array]]:
                    effect, means = jnp.float32(0), []
                    for k in range(_POINTS):
                        left = jnp.where(from_left, carried[k], left_mean[k])
                        right = jnp.where(split.right < 0, split.right_value, carried[k])
                        gap = jnp.where(split.left < 0, split.left_value, left) - right
                        effect += ws[k] * scales[k] * scales[k] * reached[k] * gap
                        means.append(right + chances[k] * gap)
                    sums[cell] = so_far + pull * split.passed * effect
                    return split.parent, means

                following, carried = lax.cond(descends, down, up)
                return following, number, carried

            # The walk crosses each link between two splits twice, and then leaves the root.
            start = jnp.int32(0), jnp.int32(-1), [jnp.float32(1)] * _POINTS
            thread.loop(0, 2 * sizes[tree, 0] - 1, visit, start)

        def take(task: Array, _: None) -> None:
            part, rows = thread.divmod_(task, row_blocks)

            def add_tree(tree: Array, _: None) -> None:
                thread.loop(sizes[tree, 1], sizes[tree, 2], lambda group, _: walk(part, rows, tree, group), None)

            thread.loop(part, trees, add_tree, None, parts)

        thread.loop(jnp.where(block < workers, block, tasks), tasks, take, None, workers)

    records = jnp.stack([lax.bitcast_convert_type(array, jnp.int32) for array in splits], -1)
    reads = records, sets, sizes, (points, weights), splits.depth.max()[None] + 1, keys
    vectors = jax.ShapeDtypeStruct((frames, BLOCK_ROWS, _POINTS), np.float32)
    stack = _Stack(jax.ShapeDtypeStruct((frames, BLOCK_ROWS), np.int32), vectors, vectors)
    zeros = jnp.zeros((parts, *keys.shape), jnp.float32)
    return launch(tree_shap, (blocks,), BLOCK_ROWS, reads=reads, updates=[zeros], makes=[stack])[0].sum(0)
