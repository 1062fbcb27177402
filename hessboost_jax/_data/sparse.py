"""SciPy's sparse matrices. An entry that is not stored is 0, and only a block of rows is ever made dense."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._programs.program import program
from hessboost_jax._programs.threads import in_threads, threads_for
from pallas_kernels.runtime.metal import set_at

T = TypeVar("T")

_CELLS_PER_VALUE = 32
"""Padded and with their places, a denser block's stored values could take more bytes than its cells."""
_FEWEST_VALUES = 1 << 12
_PART_VALUES = 1 << 18
"""The arrays of a pass over so many values stay in the cache."""


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A checked CSR matrix without duplicates."""

    matrix: Any
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "Sparse":
        return Sparse(self.matrix[rows])

    @property
    def is_thin(self) -> bool:
        """Whether the stored values are quicker to send to a device than the cells."""
        return _CELLS_PER_VALUE * max(self.matrix.nnz, _FEWEST_VALUES) <= self.shape[0] * self.shape[1]

    def in_parts(self, function: Callable[[np.ndarray, np.ndarray, np.ndarray], T]) -> Iterator[T]:
        """`function(row starts, features, values)` for some whole rows at a time, in order and on the host's cores."""
        matrix = self.matrix
        cuts = np.searchsorted(matrix.indptr, np.arange(_PART_VALUES, matrix.nnz, _PART_VALUES))

        def call(rows: tuple[int, int]) -> T:
            starts = matrix.indptr[rows[0] : rows[1] + 1]
            own = slice(starts[0], starts[-1])
            # NumPy would widen the features anew each time that they index an array.
            return function(starts - starts[0], matrix.indices[own].astype(np.intp), matrix.data[own])

        return in_threads(call, itertools.pairwise([0, *np.unique([*cuts, len(self)])]), threads_for(matrix.nnz))

    def on_device(self, rows: int) -> Array:
        """float32[rows, features], made dense on the device. The rows after the last are missing."""
        (own, features), matrix = self.shape, self.matrix
        places = np.repeat(np.arange(own, dtype=np.int32) * features, np.diff(matrix.indptr)) + matrix.indices
        # Up to a power of four, so that most blocks share a program. The spare places are out of bounds.
        spare = (0, 4 ** -(-(max(matrix.nnz, _FEWEST_VALUES) - 1).bit_length() // 2) - matrix.nnz)
        places = np.pad(places.astype(np.int32), spare, constant_values=rows * features)
        return _dense(places, np.pad(narrow(matrix.data), spare), np.int32(own), (rows, features))

    def sample(self, picked: Any, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each column's stored values in the `picked` rows with their `counts`, and one 0 that counts for the rest."""
        matrix, total = self.matrix[picked].tocsc(), counts.sum()
        for first, stop in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True):
            stored = counts[matrix.indices[first:stop]]
            yield (
                np.append(matrix.data[first:stop], np.zeros(1, self.dtype)),
                np.append(stored, np.int32(total - stored.sum())),
            )


@program(static=(3,))
def _dense(places: Array, values: Array, rows: Array, shape: tuple[int, int]) -> Array:
    blank = jnp.where(lax.broadcasted_iota(jnp.int32, shape, 0) < rows, np.float32(0), np.float32("nan"))
    return set_at(blank.ravel(), values, places).reshape(shape)


def is_sparse(value: Any) -> bool:
    """Whether `value` is SciPy's; if so, SciPy has been imported already."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def read_sparse(matrix: Any) -> Sparse | np.ndarray:
    """A sparse matrix of any format, which is not changed. A single row becomes dense."""
    numeric_array("X", np.zeros(0, matrix.dtype))
    if matrix.ndim == 1:
        return matrix.toarray()
    if matrix.ndim != 2:
        raise ValueError(f"A sparse X must have shape [rows, features]; got {matrix.shape}.")
    if hasattr(matrix, "check_format"):
        # SciPy's own loops trust the indices.
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"X is not a valid sparse matrix: {error}") from None
    matrix = matrix.tocsr()
    # SciPy remembers that a matrix was in order, even if its indices have been edited since. A new one looks again.
    matrix = type(matrix)((matrix.data, matrix.indices, matrix.indptr), matrix.shape)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return Sparse(matrix)
