"""`shard`, and the data set that it returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from hessboost_jax._data import row_arrays
from hessboost_jax._data.binning import hash_table, is_marked
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.queries import find_queries
from hessboost_jax._numerics import hashing
from hessboost_jax._numerics.pytrees import is_traced, off_mesh
from hessboost_jax._settings import checks
from hessboost_jax._sharding import ownership
from hessboost_jax._sharding.meshes import EVERYWHERE
from hessboost_jax._sharding.ownership import ShardOwnership
from hessboost_jax._sharding.part import Part
from hessboost_jax._sharding.placement import Placement, to_rows, to_slots, to_whole
from hessboost_jax._sharding.processes import ProcessGroup, digest, is_local, processes_on
from hessboost_jax._sharding.queries import exchangeable_ids, local_queries, number_queries
from hessboost_jax._typing import ArrayLike, PyTree

_COLUMNS = ("y", "weight", "offset", "margin")


def _column(name: str) -> Any:
    def read(self: "Sharded") -> Any:
        value = getattr(self.slots, name) if name != "weight" or self.slots.weighted else None
        return None if value is None else to_rows(self.placement, value)

    return property(read)


@jax.tree_util.register_pytree_node_class
class Sharded(Dataset):
    """A data set on a mesh. Made by `shard`. Its columns read as all rows, in the caller's order.

    `queries` are each device's own, end to end.
    """

    slots: Part
    words, y, weight, offset, margin = map(_column, ("words", *_COLUMNS))
    bins = property(lambda self: self.slots.bins)  # type: ignore[assignment]
    queries = property(lambda self: self.slots.queries)  # type: ignore[assignment]
    fingerprint = property(lambda self: self.slots.fingerprint)  # type: ignore[assignment]

    def __init__(self, slots: Part) -> None:
        vars(self)["slots"] = slots

    def tree_flatten(self) -> tuple[tuple[Part], None]:
        return (self.slots,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Part]) -> "Sharded":
        return cls(*children)

    @property
    def placement(self) -> Placement:
        return self.slots.placement

    @property
    def num_rows(self) -> int:
        return self.placement.rows

    def replace(self, **changes: Any) -> Dataset:
        """As `Dataset.replace`. With several processes, give arrays of this process's rows, or global ones."""
        if is_traced(self) or not is_local(changes):
            return _replace_whole(self, changes)
        processes = processes_on("replace", self.placement.mesh)
        owners, ids = _holdings(processes, self.placement)
        if processes.joint and "group" not in changes and all(processes.gather(_has_rows(changes, self.num_rows))):
            return _replace_whole(self, changes)
        with processes.checking():
            own = _own_data(self, ids, whole="group" in changes).replace(**changes)
        if "group" in changes:
            return shard(own, self.placement.mesh, axis=self.placement.axis, row_ids=np.sort(np.concatenate(ids)))
        processes.agree(**_forms(own), changes=sorted(changes))
        sent = ownership.send(owners, self.placement, _places(ids), {name: _filled(own, name) for name in changes})
        return Sharded(dataclasses.replace(self.slots, **sent, weighted=own.weight is not None))

    def take(self, index: ArrayLike) -> Dataset:
        """Raises, as the rows would have to move between devices."""
        raise ValueError(
            "take cannot move rows between devices. Take them from the data set that was given to shard, and shard the "
            "result; or keep all rows, and give the others weight 0 with replace."
        )

    def __repr__(self) -> str:
        return (
            f"Dataset(features={self.bins.schema.num_features}, rows={self.num_rows}, shards={self.placement.shards})"
        )


def shard(
    data: Dataset, mesh: Mesh, *, axis: str | Sequence[str] | None = None, row_ids: ArrayLike | None = None
) -> Dataset:
    """Divides the rows between the devices of `mesh`. Training on the result gives the bits of training on `data`.

    Any number of rows will do, and each query stays on one device.

    Args:
        data: From `dataset`. If `mesh` has devices of several processes, each gives only its own rows, in the bins from
            `fit_joint_bins`.
        mesh: A `jax.sharding.Mesh`.
        axis: The mesh axes to divide the rows over; by default all. Along the others, which a sweep can take, the rows
            are repeated.
        row_ids: With several processes, the rising numbers of this one's rows in the whole data set. By default the
            rows of process 0 come first, then those of process 1, and so on.

    Returns:
        A data set for `init`, `train`, `train_step` and `update`. Its columns read as all rows, in the given order.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
        >>> sharded = hb.shard(data, mesh)
        >>> sharded.num_rows, np.array_equal(sharded.y, y)
        (200, True)
    """
    checks.instance("data", data, Dataset)
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {type(mesh).__name__}.")
    if is_traced(data):
        raise TypeError("shard moves rows on the host. Call it outside jit and vmap; its result can be passed in.")
    processes = processes_on("shard", mesh)
    with processes.checking():
        names = _axis_names(mesh, axis)
        owners = ownership.find_owners(processes, mesh, names)
        if stored(data).words.ndim != 2:
            raise ValueError("data is a stack of data sets. Shard one, and call its replace under jax.vmap.")
        if isinstance(data, Sharded):
            held = _holdings(processes_on("shard", data.placement.mesh), data.placement)[1]
            data, row_ids = _own_data(data, held, whole=True), np.sort(np.concatenate(held))
        given = ownership.check_ids(row_ids, data.num_rows)
        query_names = exchangeable_ids(data.queries) if processes.joint and data.queries is not None else None
        host = jax.device_get(data)
    devices = [device.id for device in mesh.devices.flat]
    processes.agree(mesh=str(dict(mesh.shape)), devices=devices, axis=names, **_forms(host), **_bins(host))
    content = digest(*jax.tree.leaves(host), "" if query_names is None else query_names) if processes.joint else ""
    ids, total = ownership.number_rows(owners, given, host.num_rows, content)
    rows = ownership.divide_rows(owners, host.num_rows, None if host.queries is None else host.queries.of_row)
    placement = ownership.place(owners, mesh, names, [ids[own] for own in rows], total)

    arrays = {name: _filled(host, name) for name in ("words", *_COLUMNS)} | {"query_ids": None}
    queries = None
    if host.queries is not None:
        of_row = host.queries.of_row
        arrays["query_ids"] = of_row if query_names is None else number_queries(owners, query_names)[of_row]
        queries = local_queries(owners, placement, [of_row[own] for own in rows], host.queries.width)
    fingerprint = _joint_fingerprint(owners, host, ids) if processes.joint else host.fingerprint
    return Sharded(
        Part(
            **ownership.send(owners, placement, rows, arrays),
            # These stay free of the mesh, so that dataset(data.bins, ...) is a local computation.
            **jax.tree.map(jnp.asarray, {"bins": host.bins, "fingerprint": fingerprint}),
            queries=queries,
            placement=placement,
            weighted=host.weight is not None,
        )
    )


def placement_of(data: Dataset) -> Placement | None:
    """Where the rows of `data` lie; None if it is not sharded."""
    return data.placement if isinstance(data, Sharded) else None


def specs_of(data: Dataset) -> PyTree:
    """How the arrays of `stored(data)` are divided over a mesh."""
    return data.slots.specs() if isinstance(data, Sharded) else EVERYWHERE


def processes_of(call: str, data: Dataset) -> ProcessGroup:
    """The processes that hold the rows of `data`, for the public function `call`."""
    return processes_on(call, data.placement.mesh) if isinstance(data, Sharded) else ProcessGroup(call, joint=False)


def usable_with(data: Dataset, tree: PyTree) -> PyTree:
    """`tree` for a call that also takes `data`: off any mesh, unless `data` is on one."""
    return tree if isinstance(data, Sharded) else off_mesh(tree)


def check_same_mesh(data: Dataset, valid: Dataset) -> None:
    """Raises unless a validation set can be scored on the devices that train on `data`."""
    ours, theirs = placement_of(data), placement_of(valid)
    if ours is None and theirs is not None:
        raise ValueError("it is sharded, but the training set is not.")
    if ours is not None and theirs is None and ours.mesh.is_multi_process:
        raise ValueError("it must be sharded like the training set, so that all processes see the same scores.")
    if ours is not None and theirs is not None and (theirs.mesh != ours.mesh or not {*theirs.axis} <= {*ours.axis}):
        raise ValueError("it is sharded over another mesh or other axes than the training set.")


def stored(data: Dataset) -> Dataset:
    """The arrays as they lie on the devices."""
    return data.slots if isinstance(data, Sharded) else data


def checkable(data: Dataset) -> Dataset:
    """`data` for checks on the host: with its columns in the caller's order if they can be read, else as slots."""
    if not isinstance(data, Sharded) or not is_local(data):
        return stored(data)
    ids = _holdings(ProcessGroup("", joint=False), data.placement)[1]
    return dataclasses.replace(_own_data(data, ids, whole=False), queries=data.slots.queries)


def given_rows(data: Dataset, value: Any) -> int:
    """The rows that a caller's per-row array must have: all, or with several processes perhaps only this one's."""
    if not isinstance(data, Sharded) or not data.placement.mesh.is_multi_process or _has_rows(value, data.num_rows):
        return data.num_rows
    if is_traced(data) or not is_local(value):
        return data.num_rows
    return sum(map(len, _holdings(processes_on("", data.placement.mesh), data.placement)[1]))


def checked_margin(data: Dataset, margin: Any) -> Array:
    """`row_arrays.finite` for raw predictions that have `given_rows`."""
    margin = usable_with(data, margin)
    rows = given_rows(data, margin)
    if not is_traced(margin) and not is_local(margin):
        return jax.jit(row_arrays.finite, static_argnums=(0, 2))("margin", margin, rows, None)
    if rows != data.num_rows:
        assert isinstance(data, Sharded)
        data = _own_data(data, _holdings(processes_on("", data.placement.mesh), data.placement)[1], whole=False)
    return row_arrays.finite("margin", margin, rows, _whole_weight(data) if isinstance(data, Sharded) else data.weight)


def into_slots(data: Dataset, value: Any) -> Any:
    """An array that has `given_rows`, in the order of `stored(data)`."""
    if not isinstance(data, Sharded) or value is None:
        return value
    if len(value) == data.num_rows:
        return to_slots(data.placement, value)
    owners, ids = _holdings(processes_on("", data.placement.mesh), data.placement)
    return ownership.send(owners, data.placement, _places(ids), value)


def _axis_names(mesh: Mesh, axis: Any) -> tuple[str, ...]:
    names = mesh.axis_names if axis is None else (axis,) if isinstance(axis, str) else checks.sequence("axis", axis)
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(f"axis must name distinct axes of the mesh, which has {mesh.axis_names}; got {axis!r}.")
    return tuple(name for name in mesh.axis_names if name in names)


def _has_rows(tree: Any, rows: int) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))
    return bool(leaves) and all(np.shape(leaf)[:1] == (rows,) for leaf in leaves)


def _filled(data: Dataset, name: str) -> Any:
    value = getattr(data, name)
    return np.ones(data.num_rows, np.float32) if value is None and name == "weight" else value


def _forms(data: Dataset) -> dict[str, Any]:
    """What must be the same about the columns in every process."""

    def form(x: Any) -> str:
        return f"{x.dtype}[{', '.join(['rows', *map(str, x.shape[1:])])}]"

    forms = {name: jax.tree.map(form, getattr(data, name)) for name in _COLUMNS}
    return forms | {"group": None if data.queries is None else "given"}


def _bins(data: Dataset) -> dict[str, Any]:
    bins = data.bins
    return {"X": bins.schema, "the bins (see fit_joint_bins)": digest(repr(bins.layout), *jax.tree.leaves(bins))}


def _holdings(processes: ProcessGroup, placement: Placement) -> tuple[ShardOwnership, list[np.ndarray]]:
    owners = ownership.find_owners(processes, placement.mesh, placement.axis)
    return owners, ownership.held_ids(owners, placement)


def _places(ids: list[np.ndarray]) -> list[np.ndarray]:
    """Each shard's rows, as places among this process's."""
    own = np.sort(np.concatenate(ids))
    return [np.searchsorted(own, each) for each in ids]


def _own_data(data: Sharded, ids: list[np.ndarray], *, whole: bool) -> Dataset:
    """This process's rows on the host. Unless `whole`, the binned rows are only a shape and there are no queries."""
    slots, rows = data.slots, sum(map(len, ids))
    fields = ownership.fetch(ids, {name: getattr(slots, name) for name in _COLUMNS})
    fields["weight"] = fields["weight"] if slots.weighted else None
    fields["words"] = jax.ShapeDtypeStruct((rows, slots.words.shape[1]), jnp.int32)
    fields["queries"] = None
    if whole:
        fields["words"], group = ownership.fetch(ids, (slots.words, slots.query_ids))
        fields["queries"] = None if group is None else find_queries(group, rows)
    return Dataset(**fields, bins=slots.bins, fingerprint=slots.fingerprint)


def _replace_whole(data: Sharded, changes: dict[str, Any]) -> Sharded:
    """`replace` with arrays of all rows, on the devices."""
    for name in changes.keys() - set(_COLUMNS):
        if name == "group":
            raise TypeError(
                "A new group moves rows between devices. Replace it outside jit and vmap, with host arrays."
            )
        raise TypeError(f"replace takes {', '.join(_COLUMNS)}, group; got {name!r}.{checks.suggestion(name, _COLUMNS)}")
    unreadable = any(not is_traced(x) and not is_local(x) for x in jax.tree.leaves(changes))
    sent = (_traced_columns if unreadable else _columns)(data, changes)
    weighted = changes["weight"] is not None if "weight" in changes else data.slots.weighted
    return Sharded(dataclasses.replace(data.slots, **sent, weighted=weighted))


def _whole_weight(data: Sharded) -> Array | None:
    """The weights for the checks of another column, which read them only if they are not traced."""
    if not data.slots.weighted:
        return None
    return data.slots.weight if is_traced(data.slots.weight) else to_whole(data.placement, data.slots.weight)


def _columns(data: Sharded, changes: dict[str, Any]) -> dict[str, Any]:
    rows, result = data.num_rows, {}
    weight = row_arrays.weights(changes["weight"], rows) if "weight" in changes else _whole_weight(data)
    for name, value in changes.items():
        if name == "weight":
            result[name] = jnp.ones(rows, jnp.float32) if weight is None else weight
        elif name == "y":
            result[name] = row_arrays.labels(value, rows, weight)
        else:
            result[name] = None if value is None else row_arrays.finite(name, value, rows, weight)
    return to_slots(data.placement, result)


_traced_columns = jax.jit(_columns)


@jax.jit
def _hash_rows(words: Array, ids: Array) -> Array:
    """These rows' share of `hash_table`."""
    column = hashing.mix(jnp.arange(words.shape[1], dtype=jnp.uint32))
    return hashing.draw(hashing.draw(column[None], ids[:, None]), words).sum(dtype=jnp.uint32)


def _joint_fingerprint(owners: ShardOwnership, data: Dataset, ids: np.ndarray) -> np.uint32:
    """The fingerprint that one process would have found for all the rows."""
    shares = owners.processes.gather([int(_hash_rows(data.words, ids)), int(data.fingerprint)])
    value = np.uint32(sum(share for share, _ in owners.distinct(shares)) % 2**32)
    for table in jax.tree.leaves(data.bins):
        value = hashing.draw(value, np.asarray(hash_table(table)))
    return next((np.uint32(own) for _, own in shares if is_marked(np.uint32(own))), value | np.uint32(1))
