"""The grower's account of one tree, and the rules for its entries that XLA and the kernels share.

The functions of nodes work element by element, on arrays or on one thread's scalars.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower.gain import NO_GAIN, SplitConstraints
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.order import OUT
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._numerics import floats, hashing
from pallas_kernels.routing import make_rule

NO_GAIN_BITS = NO_GAIN.view(np.int32)
SIDES = np.arange(2, dtype=np.int32)[None]


class Frontier(NamedTuple):
    """One member's nodes.

    Attributes:
        table: int32[nodes, fields of Nodes]. The last wave's children, the fresh nodes, are not in it yet.
        rank: int32[nodes]. See `order`.
        child: int32[nodes], the left child of a node whose split has been applied, else 0.
        parents: int32[width, fields], the nodes that the last wave split.
        numbers: int32[width], their numbers.
        searchable: bool[width], those whose children the limits would let split.
        first: The number of the first fresh pair.
        made: How many pairs are fresh.
        busy: Whether another wave could change the tree.
    """

    table: Array
    rank: Array
    child: Array
    parents: Array
    numbers: Array
    searchable: Array
    first: Array
    made: Array
    busy: Array


class Children(NamedTuple):
    """The fresh nodes, int32[width, 2, fields], and what the histogram and the search are asked about them."""

    nodes: Array
    runs: Array
    pairs: Array
    rules: Array


class Features(NamedTuple):
    """Int32 tables by feature. Each is None where it would say the same of all."""

    fields: Any
    is_categorical: Any
    signs: Any

    @classmethod
    def of(cls, plan: Plan) -> "Features":
        layout = plan.layout
        tables = (layout.fields, layout.is_categorical, plan.signs)
        needed = (layout.packing.wide, layout.categorical, plan.scorer.monotone)
        return cls(*(jnp.asarray(x, jnp.int32) if need else None for x, need in zip(tables, needed, strict=True)))

    def categorical(self, feature: Array) -> Array:
        return jnp.zeros_like(feature, bool) if self.is_categorical is None else self.is_categorical[feature] == 1


def initial_frontier(plan: Plan, params: TreeParams, rows: Array) -> Frontier:
    """The book before the first wave. The root and the blank are the children of a node at depth -1."""
    zero = jnp.zeros(plan.width, jnp.int32)
    origin = Nodes(*[zero] * len(Nodes._fields))._replace(
        owner=zero - 1,
        depth=zero - 1,
        slot=zero + plan.histograms_shape[0] - 1,
        low=floats.to_bits(params.rule.low),
        high=floats.to_bits(params.rule.high),
    )
    busy = (params.max_leaves > 1) & (rows > 0)
    return Frontier(
        table=jnp.zeros((plan.nodes, len(origin)), jnp.int32),
        rank=jnp.full(plan.nodes, OUT),
        child=jnp.zeros(plan.nodes, jnp.int32),
        parents=origin.matrix(),
        numbers=zero + 1,
        searchable=(jnp.arange(plan.width) == 0) & busy,
        first=jnp.int32(0),
        made=jnp.int32(1),
        busy=busy,
    )


def write_pairs(array: Array, first: Array, pairs: Array) -> Array:
    """`array` by node, with [pairs, 2, ...] from pair `first` on."""
    return lax.dynamic_update_slice_in_dim(array, lax.collapse(pairs, 0, 2), 2 * first, 0)


def child_of(features: Features, parent: Nodes, number: Array, side: Any, listed: Array, rows: Array) -> Nodes:
    """A child with `listed` rows on this device and `rows` on all."""
    right, real, low, high = side == 1, parent.depth >= 0, parent.low, parent.high
    if features.signs is not None:
        sign = jnp.where(real, features.signs[parent.feature], 0)
        low = jnp.where((sign != 0) & ((sign > 0) == right), parent.middle, low)
        high = jnp.where((sign != 0) & ((sign > 0) != right), parent.middle, high)
    return parent._replace(
        parent=number,
        owner=jnp.where(right, number, parent.owner),
        path=jnp.where(real, hashing.draw(parent.path.astype(jnp.uint32), side).astype(jnp.int32), 0),
        depth=parent.depth + 1,
        begin=jnp.where(right, parent.begin + parent.size - listed, parent.begin),
        size=listed,
        rows=rows,
        low=low,
        high=high,
        after_sort=jnp.where(features.categorical(parent.feature), parent.cut >> 1, 0),
    )


def children(plan: Plan, frontier: Frontier, listed: Array, rows: Array) -> Nodes:
    """The fresh nodes, from their counts [width, 2]."""
    parents = Nodes(*(field[:, None] for field in Nodes.of(frontier.parents)))
    nodes = child_of(Features.of(plan), parents, frontier.numbers[:, None], SIDES, listed, rows)
    return Nodes(*jnp.broadcast_arrays(*nodes))


def request(left: Nodes, right: Nodes, wanted: Array, slot: Array) -> tuple[list[Array], list[Array]]:
    """A pair's run for the histogram, and its entry for the search. The smaller child, or the root, takes `slot`."""
    is_right = right.rows < left.rows
    begin, size = jnp.where(is_right, right.begin, left.begin), jnp.where(is_right, right.size, left.size)
    return [begin, jnp.where(wanted, size, 0), slot], [
        jnp.where(wanted, slot, -1),
        left.slot,
        is_right.astype(jnp.int32),
    ]


def rule_of(node: Nodes, root: SplitConstraints) -> SplitConstraints:
    """A node's rule, from `TreeParams.rule`."""
    share = floats.div(root.min_share, jnp.maximum(node.rows, 1))
    return root._replace(min_share=share, low=floats.from_bits(node.low), high=floats.from_bits(node.high))


def most_splits(plan: Plan, first: Array, least_waiting: Array) -> Array:
    """How many nodes a wave may split, given its first pair and the least rank that waits, or `plan.leaves`."""
    if not plan.speculative:
        return jnp.int32(plan.width)
    # The first waiting node is sure to be kept. Leave room for every later split to be made one at a time.
    return jnp.minimum(plan.width, plan.max_splits + 2 - first - (plan.leaves - 1 - least_waiting))


def may_go_on(node: Nodes, rank: Array, max_depth: Array, max_leaves: Array) -> Array:
    """Whether the limits would let this node's children split."""
    return (node.depth + 1 < max_depth) & (rank + 2 < max_leaves)


def split_rules(features: Features, node: Nodes, listed: Array) -> tuple[Array, Array]:
    """The routing's field and rule for a node's split."""
    field = 2 * node.feature if features.fields is None else features.fields[node.feature]
    return field, make_rule(node.cut >> 1, node.cut & 1, features.categorical(node.feature), listed)
