"""Each device's queries, in arrays of one shape."""

import numpy as np
from jax import Array

from hessboost_jax._data.queries import Queries, lay_tiles
from hessboost_jax._sharding.ownership import ShardOwnership, assemble
from hessboost_jax._sharding.placement import Placement

_KINDS = {"b": "numbers", "i": "numbers", "u": "numbers", "f": "numbers", "U": "strings", "S": "bytes"}


def exchangeable_ids(queries: Queries) -> np.ndarray:
    """The queries' sorted ids, in a type that can go to other processes and be compared with theirs."""
    if queries.ids is None:
        raise ValueError(
            "These queries have lost their ids, which several processes need. Give shard the data set as dataset or "
            "replace returned it, without passing it through a JAX function."
        )
    ids = queries.ids
    if ids.dtype.kind in "mM":
        return ids
    values = ids.tolist()
    if isinstance(values[0], str | bytes):
        return np.array(values)
    if not -(2**63) <= values[0] <= values[-1] < 2**63:
        raise ValueError("With several processes, group must hold strings, or integers that fit int64.")
    return np.array(values, np.int64)


def number_queries(owners: ShardOwnership, ids: np.ndarray) -> np.ndarray:
    """The number of each of this process's queries in the whole data set."""
    owners.processes.agree(group=_KINDS.get(ids.dtype.kind, ids.dtype.name))
    parts = owners.distinct(owners.processes.gather_arrays(ids=ids))
    every, counts = np.unique(np.concatenate([part["ids"] for part in parts]), return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"Query {every[counts.argmax()].item()!r} has rows in several processes. A query must be loaded whole by "
            "one process, and queries of different processes need different ids."
        )
    return np.searchsorted(every, ids).astype(np.int32)


def local_queries(owners: ShardOwnership, placement: Placement, of_rows: list[np.ndarray], width: int) -> Queries:
    """The queries of each shard, whose rows belong to the queries `of_rows`, end to end.

    The last query of a shard is empty. Padding rows and padding tiles belong to it, so no slot holds a padding row.
    """
    width = min(owners.processes.gather(width))
    numbered = [np.unique(of_row, return_inverse=True, return_counts=True)[1:] for of_row in of_rows]
    laid = [lay_tiles(sizes, width) for _, sizes in numbered]
    shapes = [[len(arrays["bounds"]), len(arrays["place"]), *beyond] for arrays, beyond in laid]
    shapes = [shape for each in owners.processes.gather(shapes) for shape in each]
    count, tiles, *beyond = (max(shape[k] for shape in shapes if k < len(shape)) for k in range(max(map(len, shapes))))

    def padded(arrays: list[np.ndarray], size: int, value: int | None) -> Array:
        blocks = [np.append(x, np.full(size - len(x), x[-1] if value is None else value)) for x in arrays]
        return assemble(owners, placement, [block.astype(np.int32) for block in blocks])

    return Queries(
        of_row=padded([of_row for of_row, _ in numbered], placement.size, count - 1),
        bounds=padded([arrays["bounds"] for arrays, _ in laid], count + 1, None),
        of_tile=padded([arrays["of_tile"] for arrays, _ in laid], tiles, count - 1),
        place=padded([arrays["place"] for arrays, _ in laid], tiles, 0),
        width=width,
        tiles_beyond=tuple(beyond),
    )
