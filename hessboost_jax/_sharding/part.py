"""One device's part of a data set, and the few things that need more than a sum over the other parts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._data.dataset import Dataset, Masked
from hessboost_jax._numerics import collectives
from hessboost_jax._numerics.pytrees import pytree, static
from hessboost_jax._sharding.meshes import EVERYWHERE
from hessboost_jax._sharding.placement import Placement


@pytree
class Part(Dataset):
    """A data set whose rows are slots: one device's under `shard_map`, and all devices' end to end outside it.

    Padding has weight 0, so `weight` is never None. `queries` are each device's own, and `fingerprint` is the whole's.

    Attributes:
        query_ids: int32[slots], each row's query as the whole data set numbers them; or None.
        weighted: Whether the caller gave weights.
    """

    placement: Placement
    query_ids: Array | None
    weighted: bool = static()

    @property
    def axis(self) -> tuple[str, ...] | None:
        return self.placement.axis or None

    @property
    def row_ids(self) -> Array:
        return self.placement.own_ids()

    def specs(self) -> "Part":
        """How each array is divided."""
        specs = jax.tree.map(lambda _: self.placement.spec(), self)
        vars(specs).update(bins=EVERYWHERE, fingerprint=EVERYWHERE)
        return specs


def total_rows(data: Dataset) -> int:
    """The rows of the whole data set."""
    return data.placement.rows if isinstance(data, Part) else data.num_rows


def is_weighted(data: Dataset) -> bool:
    """Whether the caller gave weights."""
    return data.weighted if isinstance(data, Part) else data.weight is not None and not isinstance(data, Masked)


def query_ids(data: Dataset) -> Array:
    """int32[rows], the numbers from which random draws for queries are hashed."""
    assert data.queries is not None
    return data.query_ids if isinstance(data, Part) and data.query_ids is not None else data.queries.of_row


def all_rows(data: Dataset, tree: Any) -> Any:
    """Per-row arrays of the whole data set, for a user's function that couples rows."""
    return jax.tree.map(data.placement.collect, tree) if isinstance(data, Part) else tree


def own_rows(data: Dataset, tree: Any) -> Any:
    """The reverse of `all_rows`."""
    return jax.tree.map(data.placement.pick, tree) if isinstance(data, Part) else tree


def first_of_all(data: Dataset, first: Array, counts: Array, tree: Any) -> Any:
    """One row of each array: the lowest that `counts` on any device. On this one, that is row `first`, if any is."""
    row = jax.tree.map(lambda x: x[first], tree)
    if data.axis is None:
        return row
    found = counts[first]
    number = jnp.where(found, data.row_ids[first], total_rows(data))
    mine = found & (number == collectives.pmin(number, data.axis))
    bits = jax.tree.map(lambda x: jnp.where(mine, lax.bitcast_convert_type(x, jnp.int32), 0), row)
    return jax.tree.map(lambda x, like: lax.bitcast_convert_type(x, like.dtype), collectives.psum(bits, data.axis), row)
