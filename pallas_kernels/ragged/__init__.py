"""CUDA kernels for `SparseRows`, whose histograms are ragged: a feature has as many cells as it has bins.

    histogram.accumulate(launch, histograms, rows, values, order, row_ranges) -> histograms
    histogram.spread(launch, windowed, histograms, rows, slots, first_windows) -> windowed
    search.search(launch, rows, histograms, pairs, constraints, columns, score, 1, only, bins) -> histograms, gain, cut
    lookup.bins_of(launch, rows, feature) -> int32[rows]

histograms: int32[members, slots, pairs, cells, 2]. Only stored entries are added, so a feature's usual bin stays 0.
    The last cell has the node's total, and whoever reads a feature gives its usual bin what the others leave of that.
    All this is linear, so a sibling's histogram is still found by subtraction.

`accumulate` and `search` are otherwise as in the packages `histogram` and `split_search`, whose XLA versions on the
same rows, packed, are their references. Here the columns are all the features, in order and of any number of bins.

`spread` writes the histogram in each slot k to `slots[member, k]` of 256-bin windows that hold zeros, unless that is
negative. It serves the searches that read only windows. `first_windows` has each feature's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.forest.xla import take
from pallas_kernels.sparse_rows import SparseRows


def feature_histogram(rows: SparseRows, histograms: Array, slot: Array, feature: Array | int, size: int) -> Array:
    """int32[pairs, size, 2]: one feature's histogram in one member's slot, with its usual bin, padded with zeros."""
    (_, first, usual), bins = rows.features[feature], jnp.arange(size, dtype=jnp.int32)
    cells = histograms.at[slot, :, first + bins].get(mode="clip").swapaxes(0, 1)
    cells = jnp.where((first + bins < rows.features[feature + 1, 1])[None, :, None], cells, 0)
    rest = histograms[slot, :, -1] - cells.sum(1, jnp.int32)
    return jnp.where((bins == usual)[None, :, None], rest[:, None], cells)


class Bisection(NamedTuple):
    """The search of a row's entries for a feature's bin. It works on arrays, and on a thread's scalars.

    Attributes:
        low: The first entry that could still be the feature's.
        high: The one after the last.
        found: The usual bin, until the feature's entry is met.
    """

    low: Array
    high: Array
    found: Array

    def step(self, first_cell: Array, stop_cell: Array, cell_at: Callable[[Array, Array], Array]) -> "Bisection":
        """Halves the entries that are left. `cell_at(entry, wanted)` reads one."""
        middle, is_open = self.low + ((self.high - self.low) >> 1), self.low < self.high
        cell = cell_at(middle, is_open)
        may_follow, may_precede = is_open & (cell < stop_cell), is_open & (cell >= first_cell)
        # The feature's own cell moves both ends, which then cross.
        return Bisection(
            jnp.where(may_follow, middle + 1, self.low),
            jnp.where(may_precede, middle, self.high),
            jnp.where(may_follow & may_precede, cell - first_cell, self.found),
        )


def bins_of(rows: SparseRows, feature: Array) -> Array:
    """int32[rows]: each row's bin in a feature of its own. This is the XLA version."""
    first, stop, usual = (take(rows.features[:, k], feature + later) for k, later in ((1, 0), (1, 1), (2, 0)))

    def cell_at(entry: Array, wanted: Any) -> Array:
        return take(rows.cells, jnp.where(wanted, entry, 0))

    start = Bisection(rows.row_starts[:-1], rows.row_starts[1:], usual)
    return lax.while_loop(
        lambda now: (now.low < now.high).any(), lambda now: now.step(first, stop, cell_at), start
    ).found
