"""Binned rows that store only each feature's unusual bins, so that time and memory follow a sparse matrix's values.

The cpu backend takes them wherever it takes packed `words`, except in the single operations. On CUDA, `routing` takes
them, and `ragged` has their histograms. The other backends cannot train on them.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

COMMON_CELLS = 4095
"""With a node's total, their sums take 32 KiB of a block's shared memory."""


class CommonCells(NamedTuple):
    """The cells with the most entries, which a kernel sums in shared memory. No result depends on which they are.

    Attributes:
        cells: int32[COMMON_CELLS]. It may end in padding.
        places: int32[cells of a ragged histogram], each one's place in that list, or -1.
    """

    cells: Array
    places: Array


class SparseRows(NamedTuple):
    """The entries by row, and for the cpu backend by feature too. Either list may end in padding.

    A histogram has a cell for each bin of each feature, end to end.

    Attributes:
        row_starts: int32[rows + 1], where each row's entries begin in `cells`.
        cells: int32[entries], each entry's cell. A row's cells rise.
        features: int32[features + 1, 3]: how many entries the earlier features have, its first cell, its usual bin.
        entries: int32[entries, 2], each entry's row and bin, by feature. A feature's rows rise. None on CUDA.
        common: None on the CPU.
    """

    row_starts: Array
    cells: Array
    features: Array
    entries: Array | None = None
    common: CommonCells | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of packed rows without any words."""
        return (*self.row_starts.shape[:-1], self.row_starts.shape[-1] - 1, 0)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def bin_counts(self) -> Array:
        """int32[features], with the bin of missing values."""
        return self.features[1:, 1] - self.features[:-1, 1]


def ragged_cells(words: Array | SparseRows) -> int:
    """The cells of a ragged histogram of these rows; 0 unless they are sparse and for CUDA."""
    return len(words.common.places) if isinstance(words, SparseRows) and words.common else 0


def as_arguments(words: Array | SparseRows) -> tuple[Any, ...]:
    """Packed rows and then sparse ones, as the C++ takes them: those that are not given have no entries."""
    if isinstance(words, SparseRows):
        return np.zeros(words.shape, np.int32), words.row_starts, words.cells, words.features, words.entries
    return words, *(np.zeros(shape, np.int32) for shape in (0, 0, (0, 3), (0, 2)))
