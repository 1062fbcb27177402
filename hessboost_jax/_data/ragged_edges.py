"""The edges of all features end to end. In a wide sparse table, nearly all of `Bins.edges` would be padding.

They stand in for `Bins.edges` and `Lookup.edges` while `fit` keeps a matrix sparse, and no caller ever sees them. The
functions here take either form.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._numerics import keys
from pallas_kernels.forest.xla import take

_PLACE_BITS = 16
"""A feature has fewer than 2**16 edges."""


class RaggedEdges(NamedTuple):
    """Both arrays have two axes, like every table that a checksum reads.

    Attributes:
        table: int32[1, entries]: each feature's edges, and then one `BEYOND`.
        spans: int32[features, 2]: the places of a feature's first entry and of its last.
    """

    table: Any
    spans: Any


def from_pairs(owner: np.ndarray, edge: np.ndarray, features: int) -> RaggedEdges:
    """NumPy arrays, from each edge with its feature. The edges of one feature come in rising order."""
    counts, order = np.bincount(owner, minlength=features), np.argsort(owner, kind="stable")
    table, last = np.full((1, len(edge) + features), keys.BEYOND), np.cumsum(counts + 1) - 1
    # Each earlier feature has added its `BEYOND`.
    table[0, np.arange(len(edge)) + owner[order]] = edge[order]
    return RaggedEdges(table, np.stack([last - counts, last], 1).astype(np.int32))


def to_pairs(edges: Array | RaggedEdges) -> tuple[np.ndarray, np.ndarray]:
    """The reverse, by feature and on the host."""
    table, counts = np.asarray(edges.table if isinstance(edges, RaggedEdges) else edges), edge_counts(edges)
    return np.repeat(np.arange(len(counts)), counts), table[table != keys.BEYOND]


def edge_counts(edges: Array | RaggedEdges) -> np.ndarray:
    """How many edges each feature has, on the host."""
    if isinstance(edges, RaggedEdges):
        return np.diff(edges.spans)[:, 0]
    return np.count_nonzero(np.asarray(edges) != keys.BEYOND, axis=1)


def padded(edges: RaggedEdges, width: int) -> np.ndarray:
    """int32[features, width], as `Bins.edges`."""
    table = np.full((len(edges.spans), width), keys.BEYOND)
    table[np.arange(width)[None] < edge_counts(edges)[:, None]] = to_pairs(edges)[1]
    return table


def edge_at(edges: Array | RaggedEdges, feature: Array, place: Array) -> Array:
    """A feature's edge at any place: its first before that, and `BEYOND` after its last."""
    if not isinstance(edges, RaggedEdges):
        return take(edges, feature, jnp.clip(place, 0, edges.shape[1] - 1))
    first, last = (take(edges.spans[:, end], feature) for end in range(2))
    return take(edges.table[0], jnp.clip(first + place, first, last))


def count_below(edges: Array | RaggedEdges, feature: Array, key: Array) -> Array:
    """How many of its feature's edges are below each key."""
    if not isinstance(edges, RaggedEdges):
        return keys.count_below(edges, feature, key)

    def search(number: Array, count: Array) -> Array:
        probe = count + (np.int32(1 << _PLACE_BITS - 1) >> number)
        return jnp.where(edge_at(edges, feature, probe - 1) < key, probe, count)

    return lax.fori_loop(np.int32(0), np.int32(_PLACE_BITS), search, jnp.zeros_like(key))
