"""The queries of a ranking data set, laid out in tiles.

A query takes as many tiles as its rows need, and a tile holds consecutive ranks of one query. So work follows the rows,
however long the longest query is. Arrays with a value for each rank have shape [width, tiles]: the *slots*.
"""

import numbers
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data import row_arrays
from hessboost_jax._numerics.pytrees import is_traced, pytree, static
from hessboost_jax._programs.program import to_device

_WIDTHS = (32, 16, 8, 4, 2)
_MOST_SLOTS_PER_ROW = 1.2


@pytree
class Queries:
    """Which rows belong together. It depends on the query ids alone, not on labels or weights.

    Attributes:
        of_row: int32[rows], each row's query, numbered from 0 in the sorted order of the ids.
        bounds: int32[queries + 1], where each query starts once the rows are sorted by query.
        of_tile: int32[tiles], each tile's query. Longer queries come first.
        place: int32[tiles], how many tiles of the same query come before each.
        width: Ranks per tile, a power of two. No result depends on it.
        tiles_beyond: Entry k counts the tiles of the queries with more than 2**k rows. It ends before the first 0.
        ids: The sorted ids on the host, which processes compare. They do not pass through JAX functions.
    """

    of_row: Array
    bounds: Array
    of_tile: Array
    place: Array
    width: int = static()
    tiles_beyond: tuple[int, ...] = static()
    ids: ClassVar[np.ndarray | None] = None

    @property
    def count(self) -> int:
        return self.bounds.shape[-1] - 1

    @property
    def longest(self) -> int:
        """The rows of the longest query, rounded up to a power of two."""
        return 1 << len(self.tiles_beyond)


def find_queries(group: Any, rows: int) -> Queries:
    """The queries of `group`, one id per row."""
    _, of_row, sizes = np.unique(_ids(group, rows), return_inverse=True, return_counts=True)
    width = next((w for w in _WIDTHS if rows + (-sizes % w).sum() <= _MOST_SLOTS_PER_ROW * rows), _WIDTHS[-1])
    arrays, beyond = lay_tiles(sizes, width)
    queries = Queries(
        **{name: to_device(array.astype(np.int32)) for name, array in (arrays | {"of_row": of_row}).items()},
        width=width,
        tiles_beyond=beyond,
    )
    some_row = np.empty(len(sizes), np.intp)
    some_row[of_row] = np.arange(rows)
    vars(queries)["ids"] = _as_array(group)[some_row]
    return queries


def lay_tiles(sizes: np.ndarray, width: int) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """`bounds`, `of_tile` and `place` for queries of these sizes; and `tiles_beyond`."""
    longest_first = np.argsort(-sizes, kind="stable")
    tiles = -(-sizes[longest_first] // width)
    arrays = {
        "bounds": np.append(0, np.cumsum(sizes)),
        "of_tile": np.repeat(longest_first, tiles),
        "place": np.arange(tiles.sum()) - np.repeat(np.cumsum(tiles) - tiles, tiles),
    }
    doublings = int(sizes.max(initial=1) - 1).bit_length()
    return arrays, tuple(int(tiles[: np.sum(sizes > 1 << k)].sum()) for k in range(doublings))


def _as_array(group: Any) -> np.ndarray:
    # NumPy would turn a list of mixed types into strings, or into floats that blur long ids.
    return np.asarray(group, object if isinstance(group, list | tuple) else None)


def _ids(group: Any, rows: int) -> np.ndarray:
    """`group` as an array in which two entries are equal only if the ids were."""
    if is_traced(group):
        raise TypeError(
            "group is traced, but the sizes of the queries fix shapes. Make the data set outside jit and vmap, or "
            "close over a NumPy array. To leave queries out of a fold, give their rows weight 0."
        )
    ids = _as_array(group)
    if ids.shape != (rows,):
        raise ValueError(
            f"group must have one query id for each of the {rows} rows; got shape {ids.shape}.{_sizes_hint(ids, rows)}"
        )
    if isinstance(group, np.ma.MaskedArray):
        row_arrays.refuse_rows("group", np.full(rows, "masked"), ~np.ma.getmaskarray(group), "known for every row")
    if ids.dtype == object:
        return _object_ids(ids)
    if jnp.issubdtype(ids.dtype, jnp.floating):
        _check_floats(ids, jnp.finfo(ids.dtype).nmant + 1)
    elif ids.dtype.kind in "mM":
        row_arrays.refuse_rows("group", ids, ~np.isnat(ids), "known for every row")
    elif ids.dtype.kind not in "biuSUT":
        raise TypeError(f"group must hold integers or strings; got dtype {ids.dtype}.")
    return ids


def _sizes_hint(ids: np.ndarray, rows: int) -> str:
    if ids.ndim != 1 or not all(isinstance(size, numbers.Real) for size in ids) or ids.sum() != rows:
        return ""
    return " These look like the sizes of the queries; pass np.repeat(np.arange(len(sizes)), sizes)."


def _check_floats(ids: np.ndarray, bits: int) -> None:
    row_arrays.refuse_rows("group", ids, np.isfinite(ids) & (np.floor(ids) == ids), "a whole number")
    rule = f"of an integer type if it reaches 2**{bits}, where {ids.dtype} merges neighbouring ids"
    row_arrays.refuse_rows("group", ids, np.abs(ids) < 2.0**bits, rule)


def _object_ids(ids: np.ndarray) -> np.ndarray:
    """Numbers Python objects in their sorted order, if all are strings or all are whole numbers."""
    kind = next((kind for kind in (str, bytes) if isinstance(ids[0], kind)), numbers.Real)
    good = np.array([isinstance(each, kind) for each in ids])
    row_arrays.refuse_rows("group", ids, good, "all strings or all whole numbers")
    if kind is numbers.Real:
        _check_floats(np.array([0.0 if isinstance(each, numbers.Integral) else float(each) for each in ids]), 53)
    values = [int(each) for each in ids] if kind is numbers.Real else ids.tolist()
    number = {value: index for index, value in enumerate(sorted(set(values)))}
    return np.array([number[value] for value in values])
