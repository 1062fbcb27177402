"""A model's trees over binned rows, and a grown tree in the model's terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.ragged_edges import RaggedEdges, count_below, edge_at
from hessboost_jax._grower.tree import BinnedTree
from hessboost_jax._model import traversal
from hessboost_jax._model.merge import Lookup, look_up, real_levels
from hessboost_jax._model.model import Model
from hessboost_jax._numerics import floats, keys
from pallas_kernels import ragged
from pallas_kernels.forest import cpu
from pallas_kernels.forest.xla import Reader, gather_leaves, round_leaves, take
from pallas_kernels.packing import pack_bits, read_field, unpack_bits, word_of
from pallas_kernels.runtime import platform_choice
from pallas_kernels.sparse_rows import SparseRows
from pallas_kernels.split_search import last_left_bin, missing_goes_left


def _slots(bins: Bins) -> Array:
    """Each feature's place among the categorical ones; anything for the others."""
    return jnp.asarray(np.maximum(np.cumsum(bins.layout.is_categorical) - 1, 0).astype(np.int32))


def _bins_on_cuda(launch: Any, rows: SparseRows, feature: Array) -> Array:
    from pallas_kernels.ragged import lookup

    return lookup.bins_of(launch, rows, feature)


def read_bins(data: Dataset, lookup: Lookup | None) -> Reader:
    """A reader in which a bin stands for its highest key, or for its level."""
    layout, rows = data.bins.layout, jnp.arange(data.num_rows, dtype=jnp.int32)
    edges = data.bins.edges if lookup is None else lookup.edges

    def read(feature: Array) -> Array:
        if isinstance(data.words, SparseRows):
            bins = platform_choice.choose(None, ragged.bins_of, rows, data.words, feature, for_cuda=_bins_on_cuda)
        else:
            field = take(layout.fields, feature)
            bins = read_field(take(data.words, rows, word_of(field)), field)
        key = edge_at(edges, feature, bins - 1)
        if layout.categorical:
            level = bins
            if lookup is not None and (table := lookup.level_of_bin) is not None:
                level = take(table, take(_slots(data.bins), feature), jnp.minimum(bins, table.shape[1] - 1))
            key = jnp.where(take(layout.is_categorical, feature), level, key)
        return jnp.where(bins == 0, keys.MISSING, key)

    return Reader(read, data.num_rows, layout.is_categorical)


def _round_values(model: Model, reader: Reader, number: Array) -> Array:
    """float32[outputs, rows]: what one round adds."""
    trees, values = jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, number, keepdims=False), (model.trees, model.leaves)
    )
    return gather_leaves(floats.flush(values), round_leaves(trees, reader))


def _add_in_cpp(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, marked: Array) -> Array:
    layout, edges = data.bins.layout, data.bins.edges if lookup is None else lookup.edges
    table, spans = edges if isinstance(edges, RaggedEdges) else (edges, None)
    rows = data.words, layout.fields, table, spans, None if lookup is None else lookup.level_of_bin
    return cpu.add_binned_rounds(model.trees, model.leaves, marked, sums, *rows, layout.is_categorical)


def _add_in_turn(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, marked: Array) -> Array:
    reader, place = read_bins(data, lookup), jnp.cumsum(marked, dtype=jnp.int32)

    def add(done: Array, sums: Array) -> Array:
        return sums + _round_values(model, reader, (place <= done).sum(dtype=jnp.int32))

    return lax.fori_loop(np.int32(0), place[-1], add, sums)


def add_marked(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, marked: Array, backend: str) -> Array:
    """Adds the marked rounds to the `sums` of these rows in order, at no cost for the others."""
    return _either(backend, _add_in_cpp, _add_in_turn, model, data, lookup, sums, marked)


def add_last(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, wanted: Array, backend: str) -> Array:
    """Adds the model's last round if that is `wanted`. Unlike `add_marked`, it takes an accelerator no loop."""

    def in_cpp(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, wanted: Array) -> Array:
        last = traversal.rounds_between(model, model.num_rounds - 1, model.num_rounds)
        return _add_in_cpp(model, data, lookup, sums, last & wanted)

    def plain(model: Model, data: Dataset, lookup: Lookup | None, sums: Array, wanted: Array) -> Array:
        values = _round_values(model, read_bins(data, lookup), jnp.maximum(model.num_rounds - 1, 0))
        return jnp.where(wanted, sums + values, sums)

    return _either(backend, in_cpp, plain, model, data, lookup, sums, wanted)


def _either(backend: str, in_cpp: Callable[..., Array], plain: Callable[..., Array], *args: Any) -> Array:
    return platform_choice.choose(in_cpp, plain, args[3], *args, wanted=backend in ("auto", "cpu"))


def has_levels(model: Model, levels: Array | None) -> Array:
    """Whether the model numbers its levels as `levels` does, which has the same shape."""
    return jnp.asarray(True) if levels is None else jnp.all(levels == model.levels)


def walkable_rounds(model: Model, bins: Bins, lookup: Lookup | None) -> Array:
    """bool[max_rounds]: whether every split of a round sends all the values of a bin the same way."""
    trees, lookup = model.trees, lookup or look_up(bins.edges, bins.levels, model.levels)
    edge = edge_at(lookup.edges, trees.feature, count_below(lookup.edges, trees.feature, trees.threshold))
    whole = (edge == trees.threshold) | (trees.threshold == keys.BEYOND)
    if trees.categories is not None:
        assert lookup.bin_of_level is not None and model.levels is not None
        # Bin 0 holds the missing values, unknown levels, and the model's levels that the bins lack.
        pooled = pack_bits((lookup.bin_of_level == 0) & real_levels(model.levels))[_slots(bins)[trees.feature]]
        agree = (trees.categories & pooled == jnp.where(trees.missing_left[..., None], pooled, 0)).all(-1)
        whole = jnp.where(jnp.asarray(bins.layout.is_categorical)[trees.feature], agree, whole)
    unused = lax.broadcasted_iota(jnp.int32, whole.shape, 2) >= trees.num_leaves[..., None] - 1
    return (whole | unused).all((1, 2))


def origin_sums(model: Model, first_walkable: Array, margin: Array | None, rows: int) -> Array:
    """The sums before the first walkable round. `margin` has the raw predictions there, unless it is round 0."""
    start = traversal.start_sums(model, rows)
    if margin is None:
        return start
    given = floats.flush(model.head.by_output(margin))
    if model.averaged:
        given = floats.mul(portable.add(given, -floats.from_bits(model.base)[:, None]), first_walkable)
    return jnp.where(first_walkable == 0, start, given)


def walk(
    model: Model, data: Dataset, lookup: Lookup | None, first_walkable: Array, backend: str
) -> tuple[Array, Array]:
    """The sums of these rows before the first walkable round, which come from `data.margin`, and after the last."""
    origin = origin_sums(model, first_walkable, data.margin, data.num_rows)
    rounds = traversal.rounds_between(model, first_walkable, model.max_rounds)
    return origin, add_marked(model, data, lookup, origin, rounds, backend)


def split_terms(tree: BinnedTree, model: Model, bins: Bins, lookup: Lookup | None) -> dict[str, Array | None]:
    """The fields of `Trees` that say where rows go, from the same in terms of bins."""
    edges = bins.edges if lookup is None else lookup.edges
    numeric, categories = tree.gain > 0, tree.categories
    if categories is not None:
        assert model.levels is not None
        is_categorical, slot = jnp.asarray(bins.layout.is_categorical)[tree.feature], _slots(bins)[tree.feature]
        if lookup is not None and lookup.bin_of_level is not None:
            moved = jnp.take_along_axis(unpack_bits(categories), lookup.bin_of_level[slot], -1)
            categories = pack_bits(moved & real_levels(model.levels)[slot])
        numeric &= ~is_categorical
    threshold = edge_at(edges, tree.feature, last_left_bin(tree.cut) - 1)
    return {
        "threshold": jnp.where(numeric, threshold, 0),
        "missing_left": missing_goes_left(tree.cut) == 1,
        "categories": categories,
    }
