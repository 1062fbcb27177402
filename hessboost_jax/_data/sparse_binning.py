"""From a sparse matrix to `SparseRows`, on the host. A feature's usual bin is that of 0."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from hessboost_jax._data import ragged_edges
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.schema import column_keys, float_keys, host_level_numbers, narrow
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import keys
from pallas_kernels.sparse_rows import COMMON_CELLS, CommonCells, SparseRows


def _binner(bins: Bins) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from values and their features, in any order, to their bins."""
    schema, (owner, edge) = bins.schema, ragged_edges.to_pairs(bins.edges)
    # With its feature in the high half of every key, one sorted table serves all the features.
    high = np.arange(schema.num_features, dtype=np.int64) << 32
    table, shift = high[owner] + edge, (schema.num_features >> 16).bit_length()
    before = np.searchsorted(table, high + keys.MISSING).astype(np.int32) - 1
    levels = dict(zip(schema.categorical, np.asarray(bins.levels) if schema.categorical else (), strict=True))
    is_special = np.isin(np.arange(schema.num_features), [*schema.tables, *levels])

    def bins_of(feature: np.ndarray, values: np.ndarray) -> np.ndarray:
        key, special = float_keys(narrow(values), schema.missing), np.flatnonzero(is_special[feature])
        special = special[np.argsort(feature[special])]
        features, starts = np.unique(feature[special], return_index=True)
        places = dict(zip(features.tolist(), np.split(special, starts)[1:], strict=True))
        for each in places.keys() & schema.tables.keys():
            key[places[each]] = column_keys(schema, each, values[places[each]])
        # Searches of neighbouring features find the table in the cache, and NumPy sorts 16 bits in linear time.
        order, found = np.argsort((feature >> shift).astype(np.uint16), kind="stable"), np.empty(len(key), np.int32)
        found[order] = np.searchsorted(table, (high[feature] + key)[order])
        found -= before[feature]
        found[key == keys.MISSING] = 0
        for each in places.keys() & levels.keys():
            found[places[each]] = host_level_numbers(levels[each], key[places[each]])
        return found

    return bins_of


def bin_counts(bins: Bins) -> np.ndarray:
    """Each feature's bins, with the one for missing values."""
    counts = ragged_edges.edge_counts(bins.edges) + 2
    if bins.levels is not None:
        counts[list(bins.schema.categorical)] = np.count_nonzero(np.asarray(bins.levels) != keys.BEYOND, axis=1) + 1
    return counts


def bin_sparse(bins: Bins, x: Sparse, for_cuda: bool) -> SparseRows:
    """NumPy arrays. Equal tables give equal ones, whether or not they store their zeros."""
    features, bins_of = x.shape[1], _binner(bins)
    usual = bins_of(np.arange(features), np.zeros(features, x.dtype))
    first_cells = np.cumsum([0, *bin_counts(bins)], dtype=np.int32)

    def bin_part(starts: np.ndarray, feature: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's count of unusual bins, and their cells."""
        found = bins_of(feature, values)
        dropped = np.flatnonzero(found == usual[feature])
        return np.diff(starts - np.searchsorted(dropped, starts)), np.delete(found + first_cells[feature], dropped)

    lengths, cells = map(np.concatenate, zip(*x.in_parts(bin_part), strict=True))
    row_starts, counts = np.append(0, np.cumsum(lengths)).astype(np.int32), np.bincount(cells, None, first_cells[-1])
    earlier = np.append(0, np.cumsum(counts))[first_cells]
    rows: Any = row_starts, cells, np.stack([earlier, first_cells, np.append(usual, 0)], 1, dtype=np.int32)
    if for_cuda:
        return SparseRows(*rows)._replace(common=_common_cells(counts))
    return SparseRows(*rows)._replace(entries=_by_feature(type(x.matrix), row_starts, cells, first_cells))


def _by_feature(csr: Any, row_starts: np.ndarray, cells: np.ndarray, first_cells: np.ndarray) -> Any:
    """`SparseRows.entries`. SciPy transposes them, as a matrix of the class `csr`."""
    features = len(first_cells) - 1
    feature = np.repeat(np.arange(features, dtype=np.int32), np.diff(first_cells))[cells]
    matrix = csr((cells - first_cells[feature], feature, row_starts), (len(row_starts) - 1, features)).tocsc()
    return np.stack([matrix.indices, matrix.data], 1, dtype=np.int32)


def _common_cells(counts: np.ndarray) -> CommonCells:
    """From each cell's count of entries. They rise, so that neighbouring threads add to nearby cells."""
    common: Any = np.sort(np.argsort(-counts, kind="stable")[:COMMON_CELLS]).astype(np.int32)
    # One more cell is for a node's total.
    places: Any = np.full(len(counts) + 1, -1, np.int32)
    places[common] = np.arange(len(common))
    return CommonCells(np.resize(common, COMMON_CELLS), places)  # type: ignore[arg-type]


def hash_entries(rows: SparseRows) -> np.uint32:
    """A fingerprint that tells sparse rows from each other. It is not that of the same rows when packed."""
    return np.uint32(zlib.crc32(np.asarray(rows.cells).data, zlib.crc32(np.asarray(rows.row_starts).data)) | 1)
