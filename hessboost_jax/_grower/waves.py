"""The loop that grows trees, one wave of splits at a time.

A wave builds the histograms of the last wave's smaller children, finds the best split of each child, ranks them among
the nodes that wait, picks the first few, and routes their rows. Every array has a leading axis of members.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._grower import best_split, frontier_xla
from hessboost_jax._grower import frontier as books
from hessboost_jax._grower.frontier import Children, Frontier, write_pairs
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.plan import Plan, TreeParams
from pallas_kernels.routing import RowPartition
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members


class BinnedRows(NamedTuple):
    """The rows that all members share.

    Attributes:
        words: As in `Dataset`.
        columns: See `Packing.by_column`.
        level_counts: int32[categorical features], or None.
    """

    words: Array
    columns: Array | None
    level_counts: Array | None


class NodeExtras(NamedTuple):
    """What only some plans keep of each node.

    Attributes:
        categories: int32[nodes, words], or None.
        sets: bool[nodes, sets], the interaction sets that hold every feature on the node's path; or None.
    """

    categories: Array | None
    sets: Array | None


class _Growth(NamedTuple):
    """`listed` is int32[width, 2], the length of each fresh node's run; `counts` its active rows on all devices."""

    frontier: Frontier
    extras: NodeExtras
    rows: RowPartition
    histograms: Array
    listed: Array
    counts: Array


def _each(function: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
    return over_members(functools.partial(function, *shared))


def _choose(
    plan: Plan, level_counts: Array | None, now: _Growth, params: TreeParams, fresh: Children, gain: Array, cut: Array
) -> tuple[best_split.SplitInfo, NodeExtras]:
    """One member's best splits."""
    frontier, nodes, sets = now.frontier, Nodes.of(fresh.nodes[: plan.search_width]), None
    if now.extras.sets is not None and plan.sets is not None:
        holds = jnp.asarray(plan.sets.T)[Nodes.of(frontier.table).feature[nodes.parent]]
        sets = now.extras.sets[nodes.parent] & (holds | (frontier.first == 0))
    choose = functools.partial(best_split.choose, plan, now.histograms, level_counts, params)
    best = jax.vmap(jax.vmap(choose))(nodes, sets, fresh.rules, gain, cut)
    return best, jax.tree.map(
        lambda old, new: write_pairs(old, frontier.first, new), now.extras, NodeExtras(best.categories, sets)
    )


def _steps(plan: Plan, backend: Backend, level_counts: Array | None) -> tuple[Callable[..., Any], ...]:
    """`sprout`, `choose` and `settle`, as kernels where those can serve."""
    sprout, settle = _each(frontier_xla.sprout, plan), _each(frontier_xla.settle, plan)
    choose, launch = _each(_choose, plan, level_counts), backend.launch
    if launch is None:
        return sprout, choose, settle
    from hessboost_jax._grower import choice_kernel, frontier_kernels

    def choose_by_kernel(
        now: _Growth, params: TreeParams, fresh: Children, *found: Array
    ) -> tuple[best_split.SplitInfo, NodeExtras]:
        return choice_kernel.choose(launch, params, fresh.nodes, *found), now.extras

    return (
        functools.partial(frontier_kernels.sprout, launch, plan),
        choose_by_kernel if choice_kernel.suits(plan) else choose,
        functools.partial(frontier_kernels.settle, launch, plan)
        if plan.leaves <= frontier_kernels.MAX_LEAVES
        else settle,
    )


def _add_devices(plan: Plan, histograms: Array, slots: Array) -> Array:
    """Sums these slots [members, pairs] over the devices. A negative one is left alone."""
    member = jnp.arange(len(histograms), dtype=jnp.int32)[:, None]
    totals = plan.psum(histograms[member, jnp.maximum(slots, 0)])
    return histograms.at[member, jnp.where(slots >= 0, slots, histograms.shape[1])].set(totals, mode="drop")


def _begin(plan: Plan, backend: Backend, active: Array, params: TreeParams) -> _Growth:
    (members, length), count = active.shape, plan.psum(active.sum(1, dtype=jnp.int32))
    extras = NodeExtras(
        jnp.zeros((members, plan.nodes, plan.category_words), jnp.int32) if plan.category_words else None,
        None if plan.sets is None else jnp.ones((members, plan.nodes, len(plan.sets)), bool),
    )
    listed = jnp.full((members, plan.width, 2), length, jnp.int32)
    return _Growth(
        frontier=_each(books.initial_frontier, plan)(params, count),
        extras=extras,
        rows=backend.start(active, plan.nodes),
        histograms=jnp.zeros((members, *plan.histograms_shape), jnp.int32),
        listed=listed,
        counts=jnp.broadcast_to(count[:, None, None], listed.shape),
    )


def _close(plan: Plan, frontier: Frontier, listed: Array, counts: Array) -> Frontier:
    return frontier._replace(
        table=write_pairs(frontier.table, frontier.first, books.children(plan, frontier, listed, counts).matrix())
    )


def run_waves(
    plan: Plan, backend: Backend, binned: BinnedRows, values: Array, active: Array, params: TreeParams
) -> tuple[Frontier, NodeExtras, RowPartition]:
    """Grows a tree for each member. Returns the books, with every node in the table, and where the rows are."""
    packing, words = plan.layout.packing, binned.words
    signs = jnp.asarray(plan.signs[plan.layout.features[: packing.narrow]])
    sprout, choose, settle = _steps(plan, backend, binned.level_counts)

    def wave(now: _Growth) -> _Growth:
        fresh, levels = sprout(now.frontier, params, now.listed, now.counts), plan.precision.levels or None
        histograms = backend.accumulate(now.histograms, words, values, now.rows.order, fresh.runs, packing, levels)
        if plan.axis is not None:
            histograms = _add_devices(plan, histograms, fresh.pairs[..., 0])
        histograms, gain, cut = backend.search(histograms, fresh.pairs, fresh.rules, signs, plan.scorer, plan.outputs)
        best, extras = choose(now._replace(histograms=histograms), params, fresh, gain, cut)
        frontier, splits = settle(now.frontier, params, fresh.nodes, best)
        if extras.categories is not None:
            splits = splits._replace(
                categories=over_members(lambda bits, at: bits[at])(extras.categories, frontier.numbers)
            )
        rows, listed = backend.route(now.rows, words, splits, binned.columns)
        return _Growth(frontier, extras, rows, histograms, listed, plan.psum(listed))

    end = _begin(plan, backend, active, params)
    if plan.by_levels:
        end = lax.fori_loop(0, plan.depth, lambda _, now: wave(now), end)
    else:
        end = lax.while_loop(lambda now: now.frontier.busy.any(), wave, end)
    return _each(_close, plan)(end.frontier, end.listed, end.counts), end.extras, end.rows
