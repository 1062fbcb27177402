"""A grown tree in terms of bins, and how it is read from the last frontier."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from hessboost_jax._grower.plan import Plan
from hessboost_jax._numerics import floats
from pallas_kernels.frontier import Frontier
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.frontier.order import UNRANKED


class BinnedTree(NamedTuple):
    """A grown tree in terms of bins. Splits and leaves are numbered as in `Trees`, and unused entries are zero.

    Attributes:
        cut: As in `Nodes`, like `uses_cat_l2`.
        gain: float32, in the tree's units, like `low` and `high`, the bounds of each leaf.
    """

    feature: Array
    cut: Array
    left: Array
    right: Array
    gain: Array
    categories: Array | None
    leaf_rows: Array
    low: Array
    high: Array
    uses_cat_l2: Array
    num_leaves: Array
    depth: Array


def read_frontier(plan: Plan, frontier: Frontier) -> tuple[BinnedTree, Array]:
    """The tree that the ranks describe, and the leaf that each node lies in."""
    nodes, number, kept = Nodes.of(frontier.table), jnp.arange(plan.nodes, dtype=jnp.int32), frontier.rank < UNRANKED
    owner = nodes.owner
    if plan.speculative:
        # A node below a discarded split belongs to its nearest owner that was kept. Each step doubles the reach.
        for _ in range(plan.depth.bit_length()):
            owner = jnp.where((owner < 0) | kept[owner], owner, owner[owner])
    leaf_of = jnp.where(owner < 0, 0, jnp.minimum(frontier.rank[owner] + 1, plan.leaves - 1))
    splits = kept.sum(dtype=jnp.int32)
    made = number < 2 * (frontier.first_pair + frontier.new_pairs)
    is_leaf = made & ~kept & (kept[nodes.parent] | (number == 0))

    def gather(place: Array, size: int, *fields: Array) -> list[Array]:
        """Each field by `place`, with zeros where no node has that place."""
        matrix = jnp.zeros((size, len(fields)), jnp.int32).at[place].set(jnp.stack(fields, 1), mode="drop")
        return list(matrix.T)

    target = jnp.where(kept, frontier.rank, ~leaf_of)
    feature, cut, left, right, gain, node = gather(
        frontier.rank,
        plan.leaves - 1,
        nodes.feature,
        nodes.cut,
        target[frontier.child],
        target[frontier.child + 1],
        nodes.gain,
        number,
    )
    rows, low, high, uses_cat_l2, depth = gather(
        jnp.where(is_leaf, leaf_of, UNRANKED),
        plan.leaves,
        nodes.global_count,
        nodes.low,
        nodes.high,
        nodes.uses_cat_l2,
        nodes.depth,
    )
    categories = None if frontier.categories is None else jnp.where(gain[:, None] > 0, frontier.categories[node], 0)
    gain, low, high = map(floats.from_bits, (gain, low, high))
    return BinnedTree(
        feature, cut, left, right, gain, categories, rows, low, high, uses_cat_l2, splits + 1, depth.max()
    ), leaf_of
