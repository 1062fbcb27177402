"""The loop that grows trees, one wave of splits at a time.

A wave builds the histograms of the last wave's smaller children, finds the best split of each child, ranks them in the
frontier, selects its first few nodes, and partitions their rows. Every array has a leading axis of members.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._grower import sparse_histograms
from hessboost_jax._grower.best_split import best_splits, searched_bins
from hessboost_jax._grower.frontier import initial_frontier, node_rules
from hessboost_jax._grower.level_split import level_splits
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._numerics.collectives import psum
from hessboost_jax._programs.memory import spare_bytes
from pallas_kernels.frontier import Children, Frontier, NodeRules, new_nodes, write_pairs
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.routing import RowPartition
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members

_WAVES_PER_CHECK = 3
"""A GPU idles while the host reads whether a tree can still grow. A wave too many changes nothing, and costs little."""


class _Growth(NamedTuple):
    """The loop's carry. The counts are int32[width, 2]: each new node's active rows on this device, and on all.

    `interaction_sets` is bool[nodes, sets], those that hold every feature on a node's path; or None.
    """

    frontier: Frontier
    interaction_sets: Array | None
    partition: RowPartition
    histograms: Array
    local_counts: Array
    global_counts: Array


def _interaction_sets(plan: Plan, frontier: Frontier, known: Array, nodes: Array) -> Array:
    """bool[search_width, 2, sets]: the parent's sets that also hold the feature of its split. The root has them all."""
    assert plan.interaction_sets is not None
    parent = Nodes.of(nodes[: plan.search_width]).parent
    holds = jnp.asarray(plan.interaction_sets.T)[Nodes.of(frontier.table).feature[parent]]
    return known[parent] & (holds | (frontier.first_pair == 0))


def _for_sampled_columns(plan: Plan, backend: Backend, binned: BinnedRows, params: TreeParams) -> Backend:
    """The backend, whose histogram leaves out the columns that these trees did not sample, where that pays."""
    if backend.launch is None or not binned.words.shape[1]:
        return backend
    from pallas_kernels.histogram import column_sample

    narrow, in_tree = plan.features.narrow, params.features.in_tree
    if not (room := column_sample.room_for(len(in_tree), len(binned.words), len(narrow), spare_bytes())):
        return backend
    sample = column_sample.take_columns(backend.launch, binned.words, binned.columns, in_tree[:, narrow], room)
    return backend._replace(accumulate=functools.partial(backend.accumulate, sample=sample))


def _with_smaller_children(
    plan: Plan, backend: Backend, words: Array, values: Array, now: _Growth, children: Children
) -> Array:
    """The histograms, with those of the wave's smaller children, summed over all devices."""

    def accumulate(histograms: Array, row_ranges: Array) -> Array:
        packing, packed_levels = plan.layout.packing, plan.precision.packed_levels or None
        return backend.accumulate(histograms, words, values, now.partition.order, row_ranges, packing, packed_levels)

    if plan.cells:
        order = now.partition.order
        return sparse_histograms.with_smaller_children(plan, backend, words, values, order, now.histograms, children)
    if plan.axis is None:
        return accumulate(now.histograms, children.row_ranges)
    slots = children.pairs[..., 0]
    in_order = children.row_ranges.at[..., 2].set(lax.broadcasted_iota(jnp.int32, slots.shape, 1))
    own = accumulate(jnp.zeros((*slots.shape, *now.histograms.shape[2:]), jnp.int32), in_order)
    return backend.store(now.histograms, psum(own, plan.axis), slots)


def _before_first_wave(plan: Plan, backend: Backend, active: Array, params: TreeParams) -> _Growth:
    (members, length), count = active.shape, psum(active.sum(1, dtype=jnp.int32), plan.axis)
    sets = plan.interaction_sets
    # The root's row range is the whole list, with gaps for inactive rows, so no pass is spent on compacting it.
    local_counts = jnp.full((members, plan.width, 2), length, jnp.int32)
    return _Growth(
        frontier=over_members(functools.partial(initial_frontier, plan))(params, count),
        interaction_sets=None if sets is None else jnp.ones((members, plan.nodes, len(sets)), bool),
        partition=backend.start(active, plan.nodes),
        histograms=jnp.zeros((members, *plan.histograms_shape), jnp.int32),
        local_counts=local_counts,
        global_counts=jnp.broadcast_to(count[:, None, None], local_counts.shape),
    )


def _with_last_children(rules: NodeRules, frontier: Frontier, *counts: Array) -> Frontier:
    """The last wave's children are leaves that were never searched, so they are not in the table yet."""
    nodes = new_nodes(rules, frontier, *counts)
    return frontier._replace(table=write_pairs(frontier.table, frontier.first_pair, nodes.matrix()))


def run_waves(
    plan: Plan, backend: Backend, binned: BinnedRows, values: Array, active: Array, params: TreeParams
) -> tuple[Frontier, RowPartition]:
    """Grows a tree for each member. Returns the frontiers, with every node in the table, and where the rows are."""
    rules, words, backend = node_rules(plan), binned.words, _for_sampled_columns(plan, backend, binned, params)
    bins = searched_bins(plan, binned, params)
    if plan.ragged:
        backend = sparse_histograms.with_ragged_search(plan, backend, words)

    def wave(now: _Growth) -> _Growth:
        frontier, counts = now.frontier, (now.local_counts, now.global_counts)
        children = backend.make_children(plan.sizes, rules, frontier, params.constraints, *counts)
        histograms = _with_smaller_children(plan, backend, words, values, now, children)

        known, allowed = now.interaction_sets, None
        if plan.interaction_sets is not None:
            sets = over_members(functools.partial(_interaction_sets, plan))(frontier, known, children.nodes)
            allowed = (sets[..., None] & plan.interaction_sets[None, None, None]).any(-2)
            known = over_members(write_pairs)(known, frontier.first_pair, sets)
        search = level_splits if plan.symmetric else functools.partial(best_splits, bins=bins)
        histograms, best = search(plan, backend, binned, histograms, params, children, allowed)

        size_limits = params.max_depth, params.max_leaves
        frontier, splits = backend.rank_and_select(plan.sizes, rules, frontier, size_limits, children.nodes, best)
        partition, local_counts = backend.route(now.partition, words, splits, binned.columns)
        return _Growth(frontier, known, partition, histograms, local_counts, psum(local_counts, plan.axis))

    def waves(count: int, now: _Growth) -> _Growth:
        return lax.fori_loop(0, count, lambda _, now: wave(now), now)

    end = _before_first_wave(plan, backend, active, params)
    if plan.by_depth:
        end = waves(plan.depth, end)
    else:
        turn = functools.partial(waves, _WAVES_PER_CHECK) if backend.parallel else wave
        end = lax.while_loop(lambda now: now.frontier.can_grow.any(), turn, end)
    finish = over_members(functools.partial(_with_last_children, rules))
    return finish(end.frontier, end.local_counts, end.global_counts), end.partition
