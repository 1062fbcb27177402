"""Sums of a model's rounds, differentiable in its leaves. The keys are from `traversal.model_keys`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._model import traversal
from hessboost_jax._model.by_leaf import row_values
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._model.walks import Walker

_BLOCK_CELLS = 1 << 25
"""A derivative holds the leaves of so many pairs of a row and an output's tree at once."""
_OPEN_BLOCK_ROUNDS = 16
"""A block's rounds if an export leaves the number of rows open."""
_STAGES_AT_ONCE = 8


def sum_rounds(model: Model, keys: Array, start: Array, stop: Array, backend: str) -> Array:
    """float32[outputs, rows]: the leaves of rounds `start` up to `stop`, added in order."""
    start, stop = jnp.asarray(start, jnp.int32), jnp.minimum(jnp.asarray(stop, jnp.int32), model.num_rounds)
    base = traversal.start_sums(model, 1, start <= 0)[:, 0]
    return _sum(Walker(backend, model.schema.categorical), model.leaves, model.trees, keys, base, start, stop)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum(walker: Walker, values: Array, trees: Trees, keys: Array, base: Array, start: Array, stop: Array) -> Array:
    return walker.add_rounds(trees, values, keys, base, start, stop)


@_sum.defjvp
def _(walker: Walker, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (values, trees, keys, _, start, stop), sums = primals, _sum(walker, *primals)
    if not len(values):
        return sums, jnp.zeros_like(sums)
    add = functools.partial(_add_in_any_order, walker, trees, keys, start, stop, jnp.zeros_like(sums))
    return sums, jax.jvp(add, (values,), tangents[:1])[1]


def _add_in_any_order(
    walker: Walker, trees: Trees, keys: Array, start: Array, stop: Array, zeros: Array, values: Array
) -> Array:
    """The sum of the rounds in a form that can be transposed."""
    (rounds, count, _, per_leaf), rows = values.shape, keys.shape[0]
    most = _BLOCK_CELLS // max(1, count * per_leaf * rows) if isinstance(rows, int) else _OPEN_BLOCK_ROUNDS
    blocks = -(-rounds // max(1, most))

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -rounds % blocks)] + [(0, 0)] * (array.ndim - 1))
        return padded.reshape(blocks, len(padded) // blocks, *array.shape[1:])

    # The backward pass walks a block again, as the leaves of all rows in all trees might not fit in memory.
    @jax.checkpoint
    def add_block(total: Array, block: tuple[Trees, Array]) -> tuple[Array, None]:
        return total + row_values(block[1], walker.leaf_indices(block[0], keys), walker.backend).sum(0), None

    number = jnp.arange(rounds, dtype=jnp.int32)[:, None]
    used = (number >= start) & (number < stop)
    # A tree of depth 0 is not walked.
    forest = trees.replace(depth=jnp.where(used, trees.depth, 0)), jnp.where(used[..., None, None], values, 0)
    return lax.scan(add_block, zeros, jax.tree.map(in_blocks, forest))[0]


def sum_stages(model: Model, keys: Array, backend: str) -> Array:
    """float32[rounds, outputs, rows]: the sums after each round. Unused rounds repeat the last."""
    leaf = Walker(backend, model.schema.categorical).leaf_indices(model.trees, keys)
    added = row_values(portable.mul(model.leaves, 1), leaf, backend)

    def add(total: Array, round_: tuple[Array, Array]) -> tuple[Array, Array]:
        total = jnp.where(round_[1], total + round_[0], total)
        return total, total

    start = lax.full_like(added, 0, shape=added.shape[1:]) + traversal.start_sums(model, keys.shape[0])
    used = traversal.rounds_between(model, 0, model.num_rounds)
    return lax.scan(add, start, (added, used), unroll=_STAGES_AT_ONCE)[1]
