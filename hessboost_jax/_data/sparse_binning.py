"""From a sparse matrix to `SparseRows`, on the host. A feature's usual bin is that of 0."""

import zlib

import numpy as np

from hessboost_jax._data import ragged_edges
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.schema import column_keys, float_keys, host_level_numbers, narrow
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import keys
from pallas_kernels.sparse_rows import SparseRows


def _bins_of(bins: Bins, starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The bin of each value. Feature f has those from `starts[f]` up to `starts[f + 1]`."""
    schema, lengths = bins.schema, np.diff(starts)
    key = float_keys(narrow(values), schema.missing)
    for feature in schema.tables:
        own = slice(starts[feature], starts[feature + 1])
        key[own] = column_keys(schema, feature, values[own])
    # With its feature in the high half of every key, one sorted table serves all the features.
    high, (owner, edge) = np.arange(len(lengths), dtype=np.int64) << 32, ragged_edges.to_pairs(bins.edges)
    table, wanted = high[owner] + edge, np.repeat(high, lengths)
    wanted += key
    found = np.searchsorted(table, wanted).astype(np.int32)
    found -= np.repeat(np.searchsorted(table, high + keys.MISSING).astype(np.int32) - 1, lengths)
    found[key == keys.MISSING] = 0
    for feature, levels in zip(schema.categorical, np.asarray(bins.levels) if schema.categorical else (), strict=True):
        own = slice(starts[feature], starts[feature + 1])
        found[own] = host_level_numbers(levels, key[own])
    return found


def bin_counts(bins: Bins) -> np.ndarray:
    """Each feature's bins, with the one for missing values."""
    counts = ragged_edges.edge_counts(bins.edges) + 2
    if bins.levels is not None:
        counts[list(bins.schema.categorical)] = np.count_nonzero(np.asarray(bins.levels) != keys.BEYOND, axis=1) + 1
    return counts


def bin_sparse(bins: Bins, x: Sparse) -> SparseRows:
    """NumPy arrays. Equal tables give equal ones, whether or not they store their zeros."""
    matrix, features = x.matrix.tocsc(), x.shape[1]
    usual = _bins_of(bins, np.arange(features + 1), np.zeros(features, x.dtype))
    # As a matrix of differences from the usual bin, SciPy can drop the entries that have none, and transpose it.
    matrix.data = _bins_of(bins, matrix.indptr, matrix.data) - np.repeat(usual, np.diff(matrix.indptr))
    matrix.eliminate_zeros()
    first_cells, lengths = np.cumsum([0, *bin_counts(bins)], dtype=np.int32), np.diff(matrix.indptr)
    matrix.data += np.repeat(usual, lengths)
    entries = np.stack([matrix.indices, matrix.data], 1, dtype=np.int32)
    table = np.stack([matrix.indptr, first_cells, np.append(usual, 0)], 1, dtype=np.int32)
    matrix.data += np.repeat(first_cells[:-1], lengths)
    by_row = matrix.tocsr()
    return SparseRows(by_row.indptr.astype(np.int32), by_row.data, table, entries)  # type: ignore[arg-type]


def hash_entries(rows: SparseRows) -> np.uint32:
    """A fingerprint that tells sparse rows from each other. It is not that of the same rows when packed."""
    return np.uint32(zlib.crc32(np.asarray(rows.cells).data, zlib.crc32(np.asarray(rows.row_starts).data)) | 1)
