"""Checksums of the model and the rows that a state's running sums stand for.

A caller can swap the model of a state, and `jax.tree.map` can cut or reorder a data set while its fingerprint stays.
Only the arrays themselves show that. No file holds these values, so they may change between releases.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import collectives, floats, hashing
from hessboost_jax._numerics.pytrees import Replaceable, pytree
from hessboost_jax._programs.program import program
from hessboost_jax._sharding.part import Part, total_rows
from pallas_kernels.forest.xla import take
from pallas_kernels.sparse_rows import SparseRows

UNKNOWN = np.uint32(0)
"""The checksum of rows that a state has not seen yet. All others are odd."""
SAMPLE_ROWS = 4096
_BLOCK_CELLS = 1 << 23


@pytree
class Checksums(Replaceable):
    """Each is a uint32, equal on any mesh.

    Attributes:
        model: `of_model`.
        sample: `of_sample`, which is cheap enough for every step.
        rows: `of_rows`.
    """

    model: Array
    sample: Array
    rows: Array


def of_run(model: Model, data: Dataset) -> Checksums:
    """The checksums of a new state."""
    return Checksums(model=of_model(model), sample=of_sample(data), rows=of_rows(data))


def _cells(table: Array, seeds: Array) -> Array:
    """A hash of each cell, by its value, its place in the last axis and the seed of its row."""
    place = lax.broadcasted_iota(jnp.uint32, table.shape, table.ndim - 1)
    return hashing.mix(table.astype(jnp.uint32) ^ (seeds[..., None] + place * np.uint32(0x9E3779B9)))


def _of_table(table: Array, seed: int) -> Array:
    return _cells(table, hashing.draw(seed, jnp.arange(len(table), dtype=jnp.uint32))).sum(dtype=jnp.uint32)


@program()
def of_model(model: Model) -> Array:
    """Of all that decides the margins, whatever the capacity of the buffer."""
    trees, shape = model.trees, model.leaves.shape[:3]
    # The arrays are folded node by node, so that one pass and one reduction serve them all.
    rounds, tree, node = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(3))
    value = hashing.mix((rounds * np.uint32(shape[1]) + tree) * np.uint32(shape[2]) + node)
    splits = jnp.zeros(trees.feature.shape, jnp.uint32)
    for field in (trees.feature, trees.threshold, trees.missing_left, trees.left, trees.right):
        splits = splits * np.uint32(0x01000193) + field.astype(jnp.uint32)
    if trees.categories is not None:
        splits = _cells(trees.categories, splits).sum(-1, jnp.uint32)
    sizes = (trees.num_leaves + (trees.depth << 16)).astype(jnp.uint32)[..., None]
    value = hashing.mix(hashing.mix(value + sizes) ^ jnp.pad(splits, ((0, 0), (0, 0), (0, 1))))
    cells = _cells(floats.to_bits(model.leaves), value)
    total = jnp.where((rounds < model.num_rounds.astype(jnp.uint32))[..., None], cells, 0).sum(dtype=jnp.uint32)
    total += _of_table(model.base[None], int(model.averaged))
    return total if model.levels is None else total + _of_table(model.levels, 2)


def of_terms(model: Model, bins: Bins) -> Array:
    """Of all that a `Lookup` depends on: the bins, the model's levels, and what the keys of each stand for."""
    total = jnp.asarray(hashing.draw(model.schema.tag, bins.schema.tag))
    for seed, table in enumerate(jax.tree.leaves((bins, model.levels))):
        total += _of_table(table, seed)
    return total


def of_lookup(model: Model, bins: Bins, first_walkable: Array) -> Array:
    """uint32[2], for `Lookup.source`: `of_terms`, and `of_model` for the rounds that a given margin stands for."""
    return jnp.stack([of_terms(model, bins), of_model(model.replace(num_rounds=first_walkable))])


def _share(words: Array, ids: Array, counted: Array) -> Array:
    return jnp.where(counted[:, None], _cells(words, hashing.draw(0, ids)), 0).sum(dtype=jnp.uint32)


def _with_bins(share: Array, data: Dataset) -> Array:
    total = collectives.psum(share, data.axis)
    for seed, table in enumerate(jax.tree.leaves(data.bins), 1):
        total += _of_table(table, seed)
    return total | np.uint32(1)


def of_sample(data: Dataset) -> Array:
    """Of the bins, and of `SAMPLE_ROWS` binned rows at even distances from the first to the last."""
    rows = total_rows(data)
    if rows <= SAMPLE_ROWS or isinstance(data.words, SparseRows):
        return of_rows(data)
    ids, own = jnp.asarray(np.linspace(0, rows - 1, SAMPLE_ROWS).astype(np.int32)), data.row_ids
    scattered = isinstance(data, Part) and data.placement.ids is not None
    slots = jnp.searchsorted(own, ids, method="scan_unrolled") if scattered else ids - own[0]
    slots = jnp.clip(slots, 0, data.num_rows - 1).astype(jnp.int32)
    words = take(data.words, slots[:, None], jnp.arange(data.words.shape[1], dtype=jnp.int32)[None])
    here = take(own, slots) == ids if scattered else own[0] + slots == ids
    return _with_bins(_share(words, ids, here), data)


def of_rows(data: Dataset) -> Array:
    """Of the bins and all binned rows."""
    if isinstance(data.words, SparseRows):  # Only `fit` makes them, and no caller can reach them there.
        return data.fingerprint
    slots, own = data.num_rows, data.row_ids
    # In blocks, as the CPU's compiler would store the hash of every cell before adding them up.
    size = max(1, _BLOCK_CELLS // max(1, data.words.shape[1]))
    blocks = slots // size

    def share(words: Array, ids: Array) -> Array:
        return _share(words, ids, ids < total_rows(data))

    def add(number: Array, total: Array) -> Array:
        return total + share(*(lax.dynamic_slice_in_dim(x, number * size, size) for x in (data.words, own)))

    total = share(data.words[blocks * size :], own[blocks * size :])
    return _with_bins(lax.fori_loop(np.int32(0), np.int32(blocks), add, total) if blocks else total, data)
