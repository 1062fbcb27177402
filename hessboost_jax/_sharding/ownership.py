"""Which of a process's rows go to which device. It runs on the host."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from hessboost_jax._data import row_arrays
from hessboost_jax._data.schema import numeric_array
from hessboost_jax._numerics import hashing, sums
from hessboost_jax._sharding.placement import Placement
from hessboost_jax._sharding.processes import ProcessGroup, digest


class ShardOwnership(NamedTuple):
    """How the processes share the shards.

    Attributes:
        shards: The numbers of this process's shards, in order.
        leaders: For each process, the first one that holds the same shards.
    """

    processes: ProcessGroup
    shards: list[int]
    leaders: list[int]

    def distinct(self, values: list[Any]) -> list[Any]:
        """Of one value for each process, one for each set of shards."""
        return [values[rank] for rank in sorted(set(self.leaders))]


def find_owners(processes: ProcessGroup, mesh: Mesh, axis: tuple[str, ...]) -> ShardOwnership:
    """Raises unless any two processes hold the same shards, or none in common."""
    owners = np.vectorize(lambda device: device.process_index)(mesh.devices)
    owners = np.moveaxis(owners, [mesh.axis_names.index(name) for name in axis], range(len(axis)))
    owners = owners.reshape(int(np.prod(owners.shape[: len(axis)])), -1)
    ranks = range(jax.process_count()) if processes.joint else [jax.process_index()]
    held = [np.flatnonzero((owners == rank).any(1)).tolist() for rank in ranks]
    if not all(held):
        raise ValueError("mesh must have devices of every process, or only of this one.")
    if any(a != b and set(a) & set(b) for a, b in itertools.combinations(held, 2)):
        raise ValueError(
            f"On this mesh, two processes would share some of their rows but not all. Order the devices so that each "
            f"process has a block of {axis}, as jax.make_mesh does."
        )
    return ShardOwnership(processes, held[processes.rank], [held.index(shards) for shards in held])


def check_ids(row_ids: Any, rows: int) -> np.ndarray | None:
    """`row_ids` as a rising int32[rows]."""
    if row_ids is None:
        return None
    ids = np.asarray(numeric_array("row_ids", row_ids))
    if ids.dtype.kind not in "iu" or ids.shape != (rows,):
        raise ValueError(
            f"row_ids must have an integer for each of this process's {rows} rows; got {ids.dtype}{list(ids.shape)}."
        )
    row_arrays.refuse_rows("row_ids", ids, (ids >= 0) & (ids < sums.MAX_ROWS), f"from 0 to {sums.MAX_ROWS - 1:,}")
    row_arrays.refuse_rows("row_ids", ids, np.append(True, ids[1:] > ids[:-1]), "rising, so sort the rows by them")
    return ids.astype(np.int32)


def _checksum(ids: np.ndarray) -> int:
    return int(hashing.draw(np.uint32(0), ids).sum(dtype=np.uint64))


def number_rows(owners: ShardOwnership, ids: np.ndarray | None, rows: int, content: str) -> tuple[np.ndarray, int]:
    """The numbers of this process's rows, whose digest is `content`, in the whole data set; and its size."""
    processes = owners.processes
    processes.agree(row_ids="None" if ids is None else "given")
    counts, contents = zip(*processes.gather([rows, content + ("" if ids is None else digest(ids))]), strict=True)
    for rank, leader in enumerate(owners.leaders):
        if contents[rank] != contents[leader]:
            raise ValueError(
                f"Processes {leader} and {rank} hold the same shards on this mesh, so they need the same rows."
            )
    if len(set(owners.distinct(list(contents)))) == 1 < len(set(owners.leaders)):
        raise ValueError(
            f"Every process gave {processes.call} the same rows, so each row would count several times. Give each "
            "process only its own rows."
        )
    total = sum(owners.distinct(list(counts)))
    if total > sums.MAX_ROWS:
        raise ValueError(f"The processes have {total:,} rows, but the integer sums hold at most {sums.MAX_ROWS:,}.")
    first = sum(counts[rank] for rank in set(owners.leaders) if rank < owners.leaders[processes.rank])
    by_rank = np.arange(first, first + rows, dtype=np.int32)
    if ids is None:
        return by_rank, total
    if sum(owners.distinct(processes.gather(_checksum(ids) - _checksum(by_rank)))):
        raise ValueError(f"The row_ids of all processes together must hold each number from 0 to {total - 1} once.")
    return ids, total


def divide_rows(owners: ShardOwnership, rows: int, of_row: np.ndarray | None) -> list[np.ndarray]:
    """The rows of each of this process's shards, in order. `of_row` has each row's query."""
    count = len(owners.shards)
    if of_row is None or count == 1:
        return np.split(np.arange(rows), np.arange(1, count) * -(-rows // count))
    # Dealing the queries back and forth, longest first, evens out both the rows and the pairs.
    # Queries are dealt from the largest down, forwards and then backwards over the shards, which evens out the rows.
    dealt = np.argsort(np.argsort(-np.bincount(of_row), kind="stable")) % (2 * count)
    shard = np.minimum(dealt, 2 * count - 1 - dealt)[of_row]
    return [np.flatnonzero(shard == number) for number in range(count)]


def place(owners: ShardOwnership, mesh: Mesh, axis: tuple[str, ...], ids: list[np.ndarray], total: int) -> Placement:
    """The placement in which this process's shards hold the rows `ids`."""
    size = max(owners.processes.gather(max(map(len, ids))))
    in_order = all(
        np.array_equal(own, np.arange(shard * size, min((shard + 1) * size, total)))
        for shard, own in zip(owners.shards, ids, strict=True)
    )
    placement = Placement(ids=None, mesh=mesh, axis=axis, rows=total, size=size, digest="")
    if all(owners.processes.gather(in_order)):
        return placement
    padded = [np.pad(own, (0, size - len(own)), constant_values=total) for own in ids]
    return placement.replace(
        ids=assemble(owners, placement, padded), digest=digest(*owners.processes.gather(digest(*padded)))
    )


def assemble(owners: ShardOwnership, placement: Placement, blocks: list[np.ndarray]) -> jax.Array:
    """One sharded array from this process's blocks, which have the same shape in every shard."""
    size, by_shard = len(blocks[0]), dict(zip(owners.shards, blocks, strict=True))
    return jax.make_array_from_callback(
        (placement.shards * size, *blocks[0].shape[1:]),
        NamedSharding(placement.mesh, placement.spec()),
        lambda index: by_shard[(index[0].start or 0) // size if index else 0],
    )


def send(owners: ShardOwnership, placement: Placement, rows: list[np.ndarray], tree: Any) -> Any:
    """Arrays of this process's rows as sharded arrays of slots. `rows` are each shard's."""

    def send_one(x: Any) -> jax.Array:
        host = np.asarray(x)
        others = [(0, 0)] * (host.ndim - 1)
        return assemble(
            owners, placement, [np.pad(host[own], [(0, placement.size - len(own)), *others]) for own in rows]
        )

    return jax.tree.map(send_one, tree)


def blocks_of(x: jax.Array) -> list[np.ndarray]:
    """The reverse of `assemble`."""
    shards: list[Any] = list(x.addressable_shards)
    blocks = {shard.index[0].start or 0: shard.data for shard in shards}
    return [np.asarray(blocks[start]) for start in sorted(blocks)]


def held_ids(owners: ShardOwnership, placement: Placement) -> list[np.ndarray]:
    """The rows of the whole data set that each of this process's shards holds."""
    size = placement.size
    slots = [np.arange(shard * size, (shard + 1) * size, dtype=np.int32) for shard in owners.shards]
    return [ids[ids < placement.rows] for ids in (slots if placement.ids is None else blocks_of(placement.ids))]


def fetch(ids: list[np.ndarray], tree: Any) -> Any:
    """The reverse of `send`, given `held_ids`."""
    order = np.argsort(np.concatenate(ids), kind="stable")

    def fetch_one(x: jax.Array) -> np.ndarray:
        return np.concatenate([block[: len(own)] for block, own in zip(blocks_of(x), ids, strict=True)])[order]

    return jax.tree.map(fetch_one, tree)
