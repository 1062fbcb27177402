"""The search of categories and wide columns as one kernel. A block takes one feature of one node.

So all of a block's threads take the same branch for a kind of feature, and the branches may hold barriers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.best_feature import Subsets
from pallas_kernels.feature_search import CategoryParams, Chance, Features, SearchRules, xla
from pallas_kernels.feature_search.column import Column, add, best_in_block, threads_for
from pallas_kernels.feature_search.cuda_subsets import SubsetSearch, node_gain
from pallas_kernels.frontier import Children
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.split_search import Sums, make_cut
from pallas_kernels.split_search.segments import no_candidate, with_cut_after

_SLOT, _ROWS = map(Nodes._fields.index, ("slot", "global_count"))


def _best_cut(column: Column, before: Sums, total: Sums, score: Callable[..., Any], only: Array | None) -> list[Array]:
    """As `best_cuts`: the bits of the gain, and the cut."""
    missing = column.read(0)

    def try_bin(bin_: Array, cell: Sums, carry: tuple[Sums, list[Array]]) -> tuple[Sums, list[Array]]:
        present, tried = add(carry[0], cell), jnp.bool_(True) if only is None else bin_ == only
        return present, with_cut_after(bin_, present, missing, total, tried, score, carry[1])

    start = jax.tree.map(jnp.subtract, before, missing), no_candidate()
    return best_in_block(column.fold(try_bin, start)[1], column.threads)


def _tables(features: Features) -> tuple[Array, Array | None]:
    """For each searched feature, what its block reads of it; and each narrow numeric one's (column, feature)."""
    place = features.places
    by_feature = np.arange(len(place)), features.first_windows, features.sizes, place, *features.word_ranges().T
    numeric = np.flatnonzero(~features.is_categorical[features.narrow])
    # An array in a kernel cannot be empty.
    copied = jnp.asarray(np.stack([numeric, features.narrow[numeric]], 1), jnp.int32) if len(numeric) else None
    return jnp.asarray(np.stack(by_feature, 1)[features.others], jnp.int32), copied


def _copy_narrow(copied: Memory, narrow: Any, results: Any, node: tuple[Array, ...], threads: int) -> None:
    """Puts the results of `split_search` in their features' places, which spares XLA a gather."""

    def copy(entry: Array, _: None) -> None:
        column, feature = copied.load_many((entry, 0), 2)
        for source, target in zip(narrow, results, strict=True):
            target[*node, feature] = source[*node, column]

    thread.loop(thread.number(), copied.shape[0], copy, None, threads)


def search_features(
    launch: Launcher,
    features: Features,
    rules: SearchRules,
    histograms: Array,
    children: Children,
    narrow: tuple[Array, Array],
    columns: Array,
    level_counts: Array | None,
    settings: CategoryParams | None,
    chance: Chance | None = None,
) -> tuple[Array, Array, Subsets | None]:
    """See the package. Vector leaves take the XLA version, as a kernel would repeat its code for every output."""
    if rules.outputs > 1:
        arguments = histograms, children, narrow, columns, level_counts, settings, chance
        return xla.search_features(features, rules, *arguments)
    ranges, kinds = features.word_ranges(), set(features.is_categorical[features.others].tolist())
    threads = threads_for(features.sizes[features.others].max())

    def search_features(tables: Any, histograms: Memory, children: Any, inputs: Any, results: Any, words: Any) -> None:
        (searched, copied), (narrow, columns, level_counts, settings, chance) = tables, inputs
        entry, member, own = thread.block(0), thread.block(2), thread.number()
        node = member, thread.block(1) >> 1, thread.block(1) & 1
        # These loads come before the test of the pair, so that their latencies overlap.
        feature, window, size, place, first_word, word_count = (searched[entry, k] for k in range(6))
        slot, rows = children.nodes[*node, _SLOT], children.nodes[*node, _ROWS]

        def numeric(limits: list[Array], chance: Chance | None) -> list[Array]:
            column, number = Column.of(histograms, member, slot, window, size, threads), columns[feature]
            sums, only = column.sums(lambda _, cell: cell, column.zeros()), None if chance is None else chance.only
            return _best_cut(column, *sums, lambda *sides: rules.score(*sides, limits, number), only)

        def categorical(limits: list[Array], chance: Chance | None) -> list[Array]:
            levels, own_settings = level_counts[place], jax.tree.map(lambda each: each[member], settings)
            column = Column.of(histograms, member, slot, window, jnp.minimum(levels + 1, size), threads)
            bits, is_sorted = thread.shared(int(ranges[:, 1].max())), levels > own_settings.max_one_hot
            draw, score = None if chance is None else chance.draw, functools.partial(node_gain, rules, limits)
            gain = SubsetSearch.best(levels, word_count, rules, own_settings, column, limits, rows, draw, bits, score)
            thread.loop(own, word_count, lambda k, _: words.store((*node, first_word + k), bits[k]), None, threads)
            return [gain, make_cut(is_sorted.astype(jnp.int32), bits[0] & 1)]

        @thread.when(children.pairs[*node[:2], 0] >= 0)
        def search_feature() -> None:
            if copied is not None:
                thread.when(entry == 0)(functools.partial(_copy_narrow, copied, narrow, results, node, threads))
            limits = [children.constraints[*node, k] for k in range(children.constraints.shape[3])]
            given = limits, jax.tree.map(lambda each: each[*node, feature], chance)
            if len(kinds) == 2:
                gain, cut = lax.cond(place >= 0, categorical, numeric, *given)
            else:
                gain, cut = (categorical if True in kinds else numeric)(*given)
            for memory, value in zip(results, (lax.bitcast_convert_type(gain, jnp.float32), cut), strict=True):
                memory.store((*node, feature), value, mask=own == 0)

    (members, width, _), tables = children.pairs.shape, _tables(features)
    results = [jax.ShapeDtypeStruct((members, width, 2, len(ranges)), kind) for kind in (jnp.float32, jnp.int32)]
    words = jax.ShapeDtypeStruct((members, width, 2, int(ranges[:, 1].sum())), jnp.int32) if True in kinds else None
    inputs = None if tables[1] is None else narrow, columns, level_counts, settings, chance
    grid, reads = (len(features.others), 2 * width, members), (tables, histograms, children, inputs)
    (gains, cuts), words = launch(search_features, grid, threads, reads=reads, makes=[results, words])
    return gains, cuts, None if words is None else Subsets(words, ranges)
