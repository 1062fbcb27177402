"""The record of each node of a growing tree."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Nodes(NamedTuple):
    """Int32 fields of some nodes. They are stored as the columns of one matrix, which a GPU reads or writes at once.

    Attributes:
        parent: The root's is node 1, its dummy sibling.
        owner: The nearest ancestor that has this node on its right, or -1. A leaf is numbered after its owner.
        path: A hash of the turns from the root.
        begin: Where the node's range of the row partition starts.
        local_count: The length of that range.
        global_count: The active rows in the node, on all devices.
        slot: The node's histogram; its parent's until it has been searched.
        low: The bits of the least value of a leaf under it.
        high: The bits of the greatest.
        uses_cat_l2: 1 if the parent's split is of sorted categories, whose leaves are penalised more.
        gain: The bits of its best split's gain; negative if it has none.
        feature: That split's feature.
        cut: Its cut, from `make_cut`. A categorical split has no bin, so that place holds its children's `uses_cat_l2`.
        middle: The bits of the mean of its two leaf values, where a monotone constraint needs it.
        value: The bits of its smoothed value, where that is needed; its parent's until it has been searched.
    """

    parent: Array
    owner: Array
    path: Array
    depth: Array
    begin: Array
    local_count: Array
    global_count: Array
    slot: Array
    low: Array
    high: Array
    uses_cat_l2: Array
    gain: Array
    feature: Array
    cut: Array
    middle: Array
    value: Array

    def matrix(self) -> Array:
        """int32[..., fields]."""
        return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(field, jnp.int32) for field in self)), -1)

    @classmethod
    def of(cls, matrix: Array) -> "Nodes":
        return cls(*(matrix[..., k] for k in range(len(cls._fields))))
