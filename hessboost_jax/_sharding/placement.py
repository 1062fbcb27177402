"""Where each row lies on a mesh.

Every device has the same number of *slots*. Its rows come first, in the caller's order, and the rest is padding.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from hessboost_jax._numerics.pytrees import Replaceable, pytree, static
from hessboost_jax._sharding.meshes import EVERYWHERE, on_each_device


@pytree
class Placement(Replaceable):
    """The rows in the slots.

    Attributes:
        ids: int32[slots], each slot's row, and `rows` or more in padding. None if slot i holds row i.
        axis: The mesh axes that the rows are divided over. Along the others they are repeated.
        rows: The rows of the whole data set.
        size: The slots of one device.
        digest: Of `ids`, so that two placements can be compared while tracing.
    """

    ids: Array | None
    mesh: Mesh = static()
    axis: tuple[str, ...] = static()
    rows: int = static()
    size: int = static()
    digest: str = static()

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axis)

    @property
    def is_identity(self) -> bool:
        """Whether the slots are just the rows."""
        return self.ids is None and self.shards * self.size == self.rows

    def spec(self, dimension: int = 0) -> PartitionSpec:
        """For an array that has slots in this dimension."""
        return PartitionSpec(*[None] * dimension, self.axis or None)

    def matches(self, other: "Placement | None") -> bool:
        names = "mesh", "axis", "rows", "size", "digest"
        return other is not None and all(getattr(self, name) == getattr(other, name) for name in names)

    def own_ids(self) -> Array:
        """On one device: the row in each of its slots."""
        if self.ids is not None:
            return self.ids
        return jnp.arange(self.size, dtype=jnp.int32) + (lax.axis_index(self.axis) * self.size if self.axis else 0)

    def collect(self, x: Array, dimension: int = 0) -> Array:
        """On one device: all rows in the caller's order, from each device's slots."""
        x = lax.all_gather(x, self.axis, axis=dimension, tiled=True) if self.axis else x
        if self.ids is None:
            return lax.slice_in_dim(x, 0, self.rows, axis=dimension)
        ids = lax.all_gather(self.ids, self.axis, tiled=True)
        slots = jnp.zeros(self.rows, jnp.int32).at[ids].set(jnp.arange(len(ids), dtype=jnp.int32), mode="drop")
        return jnp.take(x, slots, dimension, mode="clip")

    def pick(self, x: Array, dimension: int = 0) -> Array:
        """On one device: its slots, with zeros in the padding, from all rows."""
        return jnp.take(x, self.own_ids(), dimension, mode="fill", fill_value=0)


def to_rows(placement: Placement, tree: Any, dimension: int = 0) -> Any:
    """Sharded arrays in the caller's order. They stay divided if the slots are just the rows."""
    return tree if placement.is_identity else to_whole(placement, tree, dimension)


@functools.partial(jax.jit, static_argnums=2)
def to_whole(placement: Placement, tree: Any, dimension: int = 0) -> Any:
    """Sharded arrays in the caller's order, whole on every device."""
    stacked = 0 if placement.ids is None else placement.ids.ndim - 1

    def collect(placement: Placement, tree: Any) -> Any:
        # A stack of states holds a stack of equal placements.
        placement = jax.tree.map(lambda ids: ids[(0,) * stacked], placement)
        return jax.tree.map(lambda x: placement.collect(x, dimension), tree)

    specs = placement.spec(stacked), placement.spec(dimension)
    return on_each_device(collect, placement.mesh, specs, EVERYWHERE, placement, tree)


@functools.partial(jax.jit, static_argnums=2)
def to_slots(placement: Placement, tree: Any, dimension: int = 0) -> Any:
    """The reverse of `to_rows`."""
    spec = placement.spec(dimension)
    if placement.is_identity:
        return on_each_device(lambda tree: tree, placement.mesh, (spec,), spec, tree)

    def pick(placement: Placement, tree: Any) -> Any:
        return jax.tree.map(lambda x: placement.pick(x, dimension), tree)

    return on_each_device(pick, placement.mesh, (placement.spec(), EVERYWHERE), spec, placement, tree)
