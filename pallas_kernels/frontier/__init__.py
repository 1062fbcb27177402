"""The frontier of a growing tree: its leaves, each with its best split, ranked in the order that they would be split.

    make_children(sizes, rules, frontier, root, local_counts, global_counts) -> Children
    rank_and_select(sizes, rules, frontier, size_limits, new_nodes, best) -> (Frontier, Wave)

`make_children` writes the records of the nodes that the last wave made, and plans their histograms. Once their best
splits are known, `rank_and_select` puts them in the frontier and selects the nodes that the next wave splits. Every
array has a leading axis of members.

root: A pytree of float32[members], the root's constraints. `rules.constraints` makes a number from each.
local_counts: int32[members, width, 2], each new node's active rows on this device, as routing counted them.
global_counts: The same on all devices.
size_limits: (max_depth, max_leaves), each int32[members]. They may lower what `sizes` has room for.
new_nodes: `Children.nodes`.
best: A `SplitInfo` of int32[members, search_width, 2].

The functions below work element by element, so XLA's arrays and a kernel's scalars share them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.frontier.nodes import Nodes

SIDES = np.arange(2, dtype=np.int32)[None]
"""Left and right, to broadcast against [pairs, 2]."""


class Sizes(NamedTuple):
    """The static shape of growing one tree.

    Attributes:
        leaves: The most leaves.
        width: The most nodes that a wave splits.
        search_width: The most pairs of a wave that are not too deep to be searched.
        max_splits: Splits that can be applied, whether the tree keeps them or not.
        nodes: Room for nodes.
        depthwise: Whether nodes are ranked by depth, and not best-first.
    """

    leaves: int
    width: int
    search_width: int
    max_splits: int
    nodes: int
    depthwise: bool


class NodeRules(NamedTuple):
    """What the caller knows of splits. Each function must be able to run inside a kernel.

    Attributes:
        tables: A pytree of arrays that `child` and `routing` index.
        child: `child(tables, parent, parent_id, side, local_count, global_count)`, a child's record.
        constraints: `constraints(node, root)`, the numbers that the split search's `score` gets for this node.
        routing: `routing(tables, node, listed)`, the field and the rule that apply the node's split.
    """

    tables: Any
    child: Callable[..., Nodes]
    constraints: Callable[[Nodes, Any], Sequence[Array]]
    routing: Callable[[Any, Nodes, Array], tuple[Array, Array]]


class Frontier(NamedTuple):
    """One member's nodes. They are stored in sibling pairs: pair p is nodes 2p and 2p + 1.

    Attributes:
        table: int32[nodes, fields of Nodes]. The last wave's children, the new nodes, are not in it yet.
        rank: int32[nodes], each node's turn to be split. See `order`.
        child: int32[nodes], the left child of a node whose split has been applied, else 0.
        parents: int32[width, fields], the nodes that the last wave split.
        parent_ids: int32[width], their places in the table.
        searchable: bool[width], those whose children the limits would let split.
        first_pair: The first new pair.
        new_pairs: How many pairs are new.
        can_grow: Whether another wave could change the tree.
        categories: int32[nodes, words], the bit set of the levels that each node's best split sends left; or None.
    """

    table: Array
    rank: Array
    child: Array
    parents: Array
    parent_ids: Array
    searchable: Array
    first_pair: Array
    new_pairs: Array
    can_grow: Array
    categories: Array | None


class Children(NamedTuple):
    """The new nodes, int32[width, 2, fields], and the arguments of the histogram and of the split search for them."""

    nodes: Array
    row_ranges: Array
    pairs: Array
    constraints: Array


class SplitInfo(NamedTuple):
    """The fields of `Nodes` that the search fills, and `Frontier.categories`. Those that nothing needs are None."""

    gain: Array
    feature: Array
    cut: Array
    middle: Array | None = None
    value: Array | None = None
    categories: Array | None = None

    def fields(self) -> dict[str, Any]:
        """Those of `Nodes`."""
        return {name: value for name, value in self._asdict().items() if value is not None and name in Nodes._fields}


class RowRange(NamedTuple):
    """An entry of the histogram's `row_ranges`."""

    begin: Array
    size: Array
    slot: Array


class SiblingPair(NamedTuple):
    """An entry of the split search's `pairs`."""

    smaller_slot: Array
    parent_slot: Array
    smaller_side: Array


def plan_histograms(left: Nodes, right: Nodes, wanted: Array, slot: Array) -> tuple[RowRange, SiblingPair]:
    """The subtraction trick: build the smaller sibling's histogram in `slot`; the larger's is the parent's minus that.

    Counts over all devices decide, so that every device builds the same sibling. The root ties with its dummy sibling.
    """
    is_right = right.global_count < left.global_count
    begin, size = jnp.where(is_right, right.begin, left.begin), jnp.where(is_right, right.local_count, left.local_count)
    return (
        RowRange(begin, jnp.where(wanted, size, 0), slot),
        SiblingPair(jnp.where(wanted, slot, -1), left.slot, is_right.astype(jnp.int32)),
    )


def wave_limit(sizes: Sizes, first_pair: Array, least_waiting: Array) -> Array:
    """How many nodes a wave may split, given its first pair and the least rank that waits, or `sizes.leaves`."""
    if sizes.max_splits == sizes.leaves - 1:
        return jnp.int32(sizes.width)
    # Only the first waiting node is sure to be kept. Leave room for every later split to be made one at a time.
    return jnp.minimum(sizes.width, sizes.max_splits + 2 - first_pair - (sizes.leaves - 1 - least_waiting))


def children_may_split(node: Nodes, rank: Array, max_depth: Array, max_leaves: Array) -> Array:
    """Whether the limits would let this node's children split. If not, they need no histograms."""
    return (node.depth + 1 < max_depth) & (rank + 2 < max_leaves)


def new_nodes(rules: NodeRules, frontier: Frontier, local_counts: Array, global_counts: Array) -> Nodes:
    """One member's new nodes, from their counts [width, 2]."""
    parents = Nodes(*(field[:, None] for field in Nodes.of(frontier.parents)))
    nodes = rules.child(rules.tables, parents, frontier.parent_ids[:, None], SIDES, local_counts, global_counts)
    return Nodes(*jnp.broadcast_arrays(*nodes))


def write_pairs(array: Array, first_pair: Array, pairs: Array) -> Array:
    """`array` by node, with [pairs, 2, ...] written from `first_pair` on."""
    return lax.dynamic_update_slice_in_dim(array, lax.collapse(pairs, 0, 2), 2 * first_pair, 0)
