"""Binned rows that store only each feature's unusual bins, so that time and memory follow a sparse matrix's values.

Only the cpu backend reads them. It takes them wherever it takes packed `words`, except in the single operations.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array


class SparseRows(NamedTuple):
    """The same entries twice: by row for histograms, and by feature for routing. Either list may end in padding.

    A histogram has a cell for each bin of each feature, end to end.

    Attributes:
        row_starts: int32[rows + 1], where each row's entries begin in `cells`.
        cells: int32[entries], each entry's cell.
        features: int32[features + 1, 3]: where a feature's entries begin in `entries`, its first cell, its usual bin.
        entries: int32[entries, 2], each entry's row and bin. A feature's rows rise.
    """

    row_starts: Array
    cells: Array
    features: Array
    entries: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """That of packed rows without any words."""
        return (*self.row_starts.shape[:-1], self.row_starts.shape[-1] - 1, 0)

    @property
    def ndim(self) -> int:
        return len(self.shape)


def as_arguments(words: Array | SparseRows) -> tuple[Any, ...]:
    """Packed rows and then sparse ones, as the C++ takes them: those that are not given have no entries."""
    if isinstance(words, SparseRows):
        return np.zeros(words.shape, np.int32), *words
    return words, *(np.zeros(shape, np.int32) for shape in (0, 0, (0, 3), (0, 2)))
