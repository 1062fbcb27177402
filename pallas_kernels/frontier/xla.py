"""The frontier in XLA."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.frontier import (
    SIDES,
    Children,
    Frontier,
    NodeRules,
    Sizes,
    SplitInfo,
    children_may_split,
    new_nodes,
    order,
    plan_histograms,
    wave_limit,
    write_pairs,
)
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.frontier.order import UNRANKED
from pallas_kernels.routing import Wave
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import NO_GAIN_BITS


def make_children(
    sizes: Sizes, rules: NodeRules, frontier: Frontier, root: Any, local_counts: Array, global_counts: Array
) -> Children:
    """See the package."""
    return over_members(functools.partial(_children, sizes, rules))(frontier, root, local_counts, global_counts)


def _children(sizes: Sizes, rules: NodeRules, frontier: Frontier, root: Any, *counts: Array) -> Children:
    nodes = new_nodes(rules, frontier, *counts)
    slot = frontier.first_pair + jnp.arange(sizes.width, dtype=jnp.int32)
    left, right = (Nodes(*(field[:, side] for field in nodes)) for side in (0, 1))
    row_range, pair = plan_histograms(left, right, frontier.searchable, slot)
    placed = nodes._replace(slot=jnp.where(pair.smaller_side[:, None] == SIDES, slot[:, None], nodes.slot))
    constraints = jnp.broadcast_arrays(*rules.constraints(nodes, root))
    searched = (jnp.stack(parts, -1)[: sizes.search_width] for parts in (row_range, pair, constraints))
    return Children(placed.matrix(), *searched)


def rank_and_select(
    sizes: Sizes, rules: NodeRules, frontier: Frontier, size_limits: tuple[Array, Array], nodes: Array, best: SplitInfo
) -> tuple[Frontier, Wave]:
    """See the package."""

    def member(
        frontier: Frontier, size_limits: tuple[Array, Array], nodes: Array, best: SplitInfo
    ) -> tuple[Frontier, Wave]:
        max_depth, max_leaves = size_limits
        return _select(sizes, rules, _rank(sizes, frontier, max_leaves, nodes, best), max_depth, max_leaves)

    return over_members(member)(frontier, size_limits, nodes, best)


def _rank(sizes: Sizes, frontier: Frontier, max_leaves: Array, matrix: Array, best: SplitInfo) -> Frontier:
    """Puts the new nodes in the table and in the order, with their best splits."""
    width, first_pair = sizes.search_width, frontier.first_pair
    # The root's dummy sibling is never split.
    real = frontier.searchable[:width, None] & ((first_pair > 0) | (SIDES == 0))
    nodes = Nodes.of(matrix[:width])._replace(**best._replace(gain=jnp.where(real, best.gain, NO_GAIN_BITS)).fields())
    if sizes.depthwise:
        rank, new_rank = frontier.rank, order.append(frontier.rank, nodes.gain.ravel() > 0)
    else:
        old = Nodes.of(frontier.table)
        rank, new_rank = order.insert(frontier.rank, old.gain, old.parent, nodes.gain.ravel(), nodes.parent.ravel())
    rank = write_pairs(rank, first_pair, new_rank.reshape(width, 2))
    if frontier.categories is not None and best.categories is not None:
        frontier = frontier._replace(categories=write_pairs(frontier.categories, first_pair, best.categories))
    return frontier._replace(
        table=write_pairs(frontier.table, first_pair, jnp.concatenate([nodes.matrix(), matrix[width:]])),
        rank=jnp.where(rank < max_leaves - 1, rank, UNRANKED),
    )


def _select(
    sizes: Sizes, rules: NodeRules, frontier: Frontier, max_depth: Array, max_leaves: Array
) -> tuple[Frontier, Wave]:
    """Takes the first few ranked nodes that are not split yet as the next wave."""
    first_pair, waiting = frontier.first_pair + frontier.new_pairs, (frontier.rank < UNRANKED) & (frontier.child == 0)
    limit = wave_limit(sizes, first_pair, jnp.where(waiting, frontier.rank, sizes.leaves).min())
    place, picked = order.pick(waiting, frontier.rank, sizes.width, limit)
    used, picked = picked >= 0, jnp.maximum(picked, 0)
    parents = frontier.table[picked]
    nodes = Nodes.of(parents)
    searchable = used & children_may_split(nodes, frontier.rank[picked], max_depth, max_leaves)
    field, rule = rules.routing(rules.tables, nodes, searchable)
    splits = jnp.stack([field, rule, nodes.begin, jnp.where(used, nodes.local_count, 0)], -1)
    frontier = frontier._replace(
        child=jnp.where(place >= 0, 2 * (first_pair + place), frontier.child),
        parents=parents,
        parent_ids=picked,
        searchable=searchable,
        first_pair=first_pair,
        new_pairs=used.sum(dtype=jnp.int32),
        can_grow=searchable.any() | (waiting & (place < 0)).any(),
    )
    categories = None if frontier.categories is None else frontier.categories[picked]
    return frontier, Wave(splits, categories, place, 2 * first_pair)
