"""The two steps that keep a book, in XLA, for one member. `book_kernels` has the same for all members."""

import jax.numpy as jnp
from jax import Array

from hessboost_jax._grower import frontier as books
from hessboost_jax._grower import order
from hessboost_jax._grower.best_split import SplitInfo
from hessboost_jax._grower.frontier import NO_GAIN_BITS, SIDES, Children, Features, Frontier, write_pairs
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.order import OUT
from hessboost_jax._grower.plan import Plan, TreeParams
from pallas_kernels.routing import Wave


def sprout(plan: Plan, frontier: Frontier, params: TreeParams, listed: Array, rows: Array) -> Children:
    """The fresh nodes, once routing has counted their rows."""
    fresh, width = books.children(plan, frontier, listed, rows), plan.search_width
    slot = frontier.first + jnp.arange(plan.width, dtype=jnp.int32)
    left, right = (Nodes(*(field[:, side] for field in fresh)) for side in (0, 1))
    run, pair = books.request(left, right, frontier.searchable, slot)
    placed = fresh._replace(slot=jnp.where(pair[2][:, None] == SIDES, slot[:, None], fresh.slot))
    rule = jnp.broadcast_arrays(*books.rule_of(fresh, params.rule))
    return Children(placed.matrix(), *(jnp.stack(parts, -1)[:width] for parts in (run, pair, rule)))


def settle(plan: Plan, frontier: Frontier, params: TreeParams, fresh: Array, best: SplitInfo) -> tuple[Frontier, Wave]:
    """Puts the fresh nodes in the table and in the order, with their best splits, and picks the next wave."""
    return _pick(plan, _record(plan, frontier, params, fresh, best), params)


def _record(plan: Plan, frontier: Frontier, params: TreeParams, fresh: Array, best: SplitInfo) -> Frontier:
    width = plan.search_width
    real = frontier.searchable[:width, None] & ((frontier.first > 0) | (SIDES == 0))
    nodes = Nodes.of(fresh[:width])._replace(
        gain=jnp.where(real, best.gain, NO_GAIN_BITS), feature=best.feature, cut=best.cut, middle=best.middle
    )
    if plan.depthwise:
        rank, new_rank = frontier.rank, order.append(frontier.rank, nodes.gain.ravel() > 0)
    else:
        known = Nodes.of(frontier.table)
        rank, new_rank = order.insert(frontier.rank, known.gain, known.parent, nodes.gain.ravel(), nodes.parent.ravel())
    rank = write_pairs(rank, frontier.first, new_rank.reshape(width, 2))
    return frontier._replace(
        table=write_pairs(frontier.table, frontier.first, jnp.concatenate([nodes.matrix(), fresh[width:]])),
        rank=jnp.where(rank < params.max_leaves - 1, rank, OUT),
    )


def _pick(plan: Plan, frontier: Frontier, params: TreeParams) -> tuple[Frontier, Wave]:
    first, waiting = frontier.first + frontier.made, (frontier.rank < OUT) & (frontier.child == 0)
    most = books.most_splits(plan, first, jnp.where(waiting, frontier.rank, plan.leaves).min())
    place, picked = order.pick(waiting, frontier.rank, plan.width, most)
    used, picked = picked >= 0, jnp.maximum(picked, 0)
    parents = frontier.table[picked]
    nodes = Nodes.of(parents)
    searchable = used & books.may_go_on(nodes, frontier.rank[picked], params.max_depth, params.max_leaves)
    rules = books.split_rules(Features.of(plan), nodes, searchable)
    splits = jnp.stack([*rules, nodes.begin, jnp.where(used, nodes.size, 0)], -1)
    frontier = frontier._replace(
        child=jnp.where(place >= 0, 2 * (first + place), frontier.child),
        parents=parents,
        numbers=picked,
        searchable=searchable,
        first=first,
        made=used.sum(dtype=jnp.int32),
        busy=searchable.any() | (waiting & (place < 0)).any(),
    )
    return frontier, Wave(splits, None, place, 2 * first)
