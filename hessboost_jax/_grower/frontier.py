"""The initial frontier, and what a child inherits from its parent's split.

The rules work element by element, on arrays or on one thread's scalars. `pallas_kernels.frontier` applies them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._grower.gain import SplitConstraints
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._numerics import floats, hashing
from pallas_kernels.frontier import Frontier, NodeRules
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.frontier.order import UNRANKED
from pallas_kernels.routing import make_rule
from pallas_kernels.split_search import last_left_bin, missing_goes_left


class _FeatureTables(NamedTuple):
    """Int32 tables by feature. Each is None where it would say the same of all, which keeps its code out of kernels."""

    fields: Any
    is_categorical: Any
    signs: Any

    def categorical(self, feature: Array) -> Array:
        return jnp.zeros_like(feature, bool) if self.is_categorical is None else self.is_categorical[feature] == 1


def initial_frontier(plan: Plan, params: TreeParams, rows: Array) -> Frontier:
    """The frontier of a tree with this many active rows, as if a wave had just split a node at depth -1.

    Nodes are stored in sibling pairs, so the root has a dummy sibling, and the first wave needs no code of its own.
    """
    zero = jnp.zeros(plan.width, jnp.int32)
    above_root = Nodes(*[zero] * len(Nodes._fields))._replace(
        owner=zero - 1,
        depth=zero - 1,
        slot=zero + plan.histograms_shape[0] - 1,
        low=floats.to_bits(params.constraints.low),
        high=floats.to_bits(params.constraints.high),
    )
    can_grow = (params.max_leaves > 1) & (rows > 0)
    return Frontier(
        table=jnp.zeros((plan.nodes, len(above_root)), jnp.int32),
        rank=jnp.full(plan.nodes, UNRANKED),
        child=jnp.zeros(plan.nodes, jnp.int32),
        parents=above_root.matrix(),
        parent_ids=zero + 1,
        searchable=(jnp.arange(plan.width) == 0) & can_grow,
        first_pair=jnp.int32(0),
        new_pairs=jnp.int32(1),
        can_grow=can_grow,
        categories=jnp.zeros((plan.nodes, plan.category_words), jnp.int32) if plan.category_words else None,
    )


def _child(
    tables: _FeatureTables, parent: Nodes, parent_id: Array, side: Any, local_count: Array, global_count: Array
) -> Nodes:
    right, below_root, low, high = side == 1, parent.depth >= 0, parent.low, parent.high
    if tables.signs is not None:
        # A monotone split divides the range of leaf values at `middle`, so no later leaf can cross to the other side.
        sign = jnp.where(below_root, tables.signs[parent.feature], 0)
        low = jnp.where((sign != 0) & ((sign > 0) == right), parent.middle, low)
        high = jnp.where((sign != 0) & ((sign > 0) != right), parent.middle, high)
    return parent._replace(
        parent=parent_id,
        owner=jnp.where(right, parent_id, parent.owner),
        path=jnp.where(below_root, hashing.draw(parent.path.astype(jnp.uint32), side).astype(jnp.int32), 0),
        depth=parent.depth + 1,
        begin=jnp.where(right, parent.begin + parent.local_count - local_count, parent.begin),
        local_count=local_count,
        global_count=global_count,
        low=low,
        high=high,
        uses_cat_l2=jnp.where(tables.categorical(parent.feature), last_left_bin(parent.cut), 0),
    )


def _constraints(node: Nodes, root: SplitConstraints) -> list[Array]:
    """Settings in rows become shares of the node. Unless rows are counted, its Hessian then stands for them."""
    rows = jnp.maximum(node.global_count, 1)
    low, high = floats.from_bits(node.low), floats.from_bits(node.high)
    own = root._replace(min_share=floats.div(root.min_share, rows), low=low, high=high)
    if root.smoothing is not None:
        share = floats.div(root.smoothing, floats.as_float(rows) + root.smoothing)
        own = own._replace(
            smoothing=floats.div(root.smoothing, rows),
            parent_value=floats.from_bits(node.value),
            parent_share=jnp.where(node.depth > 0, share, np.float32(0)),
        )
    return jax.tree.leaves(own)


def _routing(tables: _FeatureTables, node: Nodes, listed: Array) -> tuple[Array, Array]:
    field = 2 * node.feature if tables.fields is None else tables.fields[node.feature]
    rule = make_rule(last_left_bin(node.cut), missing_goes_left(node.cut), tables.categorical(node.feature), listed)
    return field, rule


def node_rules(plan: Plan) -> NodeRules:
    """The rules for this plan's features."""
    layout = plan.layout
    columns = (layout.fields, layout.is_categorical, plan.signs)
    reordered = layout.packing.wide and not plan.cells
    needed = (reordered, layout.categorical, plan.split_gain.monotone and not plan.symmetric)
    tables = (jnp.asarray(x, jnp.int32) if need else None for x, need in zip(columns, needed, strict=True))
    return NodeRules(_FeatureTables(*tables), _child, _constraints, _routing)
