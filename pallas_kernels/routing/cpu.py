"""Routing in C++."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import native
from pallas_kernels.routing import RowPartition, Splits, Wave, list_active


def start(active: Array, nodes: int) -> RowPartition:
    """See the package. Nothing is private."""
    return RowPartition(list_active(active), jnp.zeros((len(active), 0), jnp.int32))


def route(rows: RowPartition, words: Array, wave: Wave, columns: Array | None = None) -> tuple[RowPartition, Array]:
    """See the package."""
    places, columns = wave.splits.shape[:2], native.or_empty(columns, 0, dtype=np.uint8)
    results, sets = (
        (native.shaped(*rows.order.shape), native.shaped(*places, 2)),
        native.or_empty(wave.categories, *places),
    )
    order, counts = native.call("route", results, rows.order, words, columns, wave.splits, sets, updates={0: 0})
    return rows._replace(order=order), counts


def locate(rows: RowPartition, words: Array, splits: Splits) -> Array:
    """See the package."""
    sets = native.or_empty(splits.categories, *splits.child.shape)
    return native.call("locate", native.shaped(*rows.order.shape), words, splits.child, splits.field, splits.rule, sets)
