"""The steps of `book_xla` as kernels, with a block for each member. XLA would launch some thirty of its own a wave."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax._grower import frontier as books
from hessboost_jax._grower.best_split import SplitInfo
from hessboost_jax._grower.frontier import NO_GAIN_BITS, Children, Features, Frontier
from hessboost_jax._grower.gain import SplitConstraints
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.order import OUT
from hessboost_jax._grower.plan import Plan, TreeParams
from pallas_kernels.routing import Wave
from pallas_kernels.runtime.simt import Launcher, block_size, teamwork, thread
from pallas_kernels.runtime.simt.thread import Memory

MAX_LEAVES = 1024
"""`settle` has a thread for each rank."""
_FIELDS = len(Nodes._fields)
_GAIN, _PARENT = map(Nodes._fields.index, ("gain", "parent"))


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _read(matrix: Any, *index: Any) -> Nodes:
    return Nodes(*(matrix[*index, k] for k in range(_FIELDS)))


def _write(matrix: Any, index: tuple[Any, ...], values: Any) -> None:
    for k, value in enumerate(values):
        matrix[*index, k] = value


def sprout(
    launch: Launcher, plan: Plan, frontier: Frontier, params: TreeParams, listed: Array, rows: Array
) -> Children:
    """A thread takes a pair."""

    def sprout_nodes(frontier: Any, features: Features, root: Any, counts: tuple[Memory, Memory], out: Any) -> None:
        member, pair = thread.block(0), thread.number()

        @thread.when(pair < plan.width)
        def make_pair() -> None:
            parent, number = _read(frontier.parents, member, pair), frontier.numbers[member, pair]
            wanted, slot = frontier.searchable[member, pair], frontier.first[member] + pair
            rule = SplitConstraints(*(numbers[member] for numbers in root))
            left, right = (
                books.child_of(features, parent, number, jnp.int32(side), *(x[member, pair, side] for x in counts))
                for side in (0, 1)
            )
            run, entry = books.request(left, right, wanted, slot)
            for side, node in enumerate((left, right)):
                _write(
                    out.nodes, (member, pair, side), node._replace(slot=jnp.where(entry[2] == side, slot, node.slot))
                )

            @thread.when(pair < plan.search_width)
            def ask() -> None:
                _write(out.runs, (member, pair), run)
                _write(out.pairs, (member, pair), entry)
                for side, node in enumerate((left, right)):
                    _write(out.rules, (member, pair, side), books.rule_of(node, rule))

    members, width = len(rows), plan.search_width
    rules = jax.ShapeDtypeStruct((members, width, 2, len(SplitConstraints._fields)), jnp.float32)
    result = Children._make([_integers(members, plan.width, 2, _FIELDS), *[_integers(members, width, 3)] * 2, rules])
    reads = frontier._replace(table=None, rank=None, child=None), Features.of(plan), params.rule, (listed, rows)  # type: ignore[arg-type]
    return launch(sprout_nodes, (members,), block_size(plan.width), reads=reads, makes=[result])[0]


def _ranks_by_gain(
    plan: Plan, threads: int, frontier: Any, old: Array, known: Array, gain: Array, parent: Array
) -> Array:
    """As `order.insert`, the rank of this thread's fresh node. `old` is the node whose rank is the thread's number."""
    member, own, count = thread.block(0), thread.number(), 2 * plan.search_width
    ranked, fresh, gaps, ahead = (
        thread.shared(threads, 2),
        thread.shared(threads, 2),
        *map(thread.shared, [threads] * 2),
    )
    old_gain, old_parent = (frontier.table.load((member, old, k), old >= 0) for k in (_GAIN, _PARENT))
    ranked.store((own, 0), old_gain, frontier.rank[member, old_parent])
    fresh.store((own, 0), gain, frontier.rank.load((member, parent), gain > 0, OUT))
    gaps[own], ahead[own] = jnp.where(gain > 0, known, OUT), 0
    thread.barrier()

    # Each fresh node has a team of threads, which share its comparisons.
    (helper, node), team = thread.divmod_(own, count), threads // count
    (mine, after), helps = fresh.load_many((node, 0), 2), helper < team

    def first_beaten(rank: Array, gap: Array) -> Array:
        theirs, their_parent = ranked.load_many((rank, 0), 2)
        beats = (mine > theirs) | ((mine == theirs) & (after < their_parent))
        return jnp.where(beats, jnp.minimum(gap, rank), gap)

    gaps.lower_to(node, thread.loop(after + 1 + helper, known, first_beaten, jnp.int32(OUT), team), helps)
    thread.barrier()
    gap = gaps[node]

    def count_ahead(other: Array, total: Array) -> Array:
        theirs, their_gap = fresh[other, 0], gaps[other]
        wins = (theirs > mine) | ((theirs == mine) & (other < node))
        return total + ((their_gap < gap) | ((their_gap == gap) & wins)).astype(jnp.int32)

    ahead.add(node, thread.loop(helper, jnp.where(mine > 0, count, 0), count_ahead, jnp.int32(0), team), helps)
    thread.barrier()
    return gaps[own] + ahead[own]


def _record(
    plan: Plan, threads: int, frontier: Any, fresh: Any, best: Any, first: Array, wave: Any
) -> tuple[Array, Array]:
    """Writes the fresh nodes. Returns the nodes, or -1, whose rank was and is this thread's number, limits aside."""
    member, own = thread.block(0), thread.number()
    was, new = thread.shared(threads), thread.shared(threads)
    was[own], new[own] = -1, -1
    pair, side = jnp.minimum(own >> 1, plan.width - 1), own & 1
    node, searched = _read(fresh, member, pair, side), own < 2 * plan.search_width
    real = searched & frontier.searchable[member, pair] & ((first > 0) | (side == 0))
    chosen = {name: getattr(best, name).load((member, pair, side), searched) for name in ("feature", "cut", "middle")}
    node = node._replace(gain=best.gain.load((member, pair, side), real, NO_GAIN_BITS), **chosen)
    thread.when(own < 2 * plan.width)(lambda: _write(frontier.table, (member, 2 * first + own), node))
    thread.barrier()

    for number in (own + k for k in range(0, plan.nodes, threads)):
        rank = frontier.rank.load((member, number), number < plan.nodes, OUT)
        was.store(rank, number, mask=rank < OUT)
        wave.place.store((member, number), -1, mask=number < plan.nodes)
    thread.barrier()
    old = was[own]
    known = teamwork.count_before(old >= 0, threads)[1]
    if plan.depthwise:
        rank = known + teamwork.count_before(node.gain > 0, threads)[0]
    else:
        rank = _ranks_by_gain(plan, threads, frontier, old, known, node.gain, node.parent)
    new.store(rank, 2 * first + own, mask=(node.gain > 0) & (rank < threads))
    thread.barrier()
    # The old nodes fill the other ranks, in their order.
    is_free = new[own] < 0
    return old, jnp.where(is_free, was[own if plan.depthwise else teamwork.count_before(is_free, threads)[0]], new[own])


def settle(
    launch: Launcher, plan: Plan, frontier: Frontier, params: TreeParams, fresh: Array, best: SplitInfo
) -> tuple[Frontier, Wave]:
    """A thread takes a fresh node, then a rank, then a place in the next wave."""
    threads = block_size(max(plan.leaves, (2 if plan.depthwise else 8) * plan.width))

    def settle_nodes(features: Features, bounds: Any, fresh: Memory, best: Any, frontier: Any, wave: Any) -> None:
        member, own, chosen = thread.block(0), thread.number(), thread.shared(threads, 2)
        (max_depth, max_leaves), first, made = (
            (x[member] for x in bounds),
            frontier.first[member],
            frontier.made[member],
        )
        old, node = _record(plan, threads, frontier, fresh, best, first, wave)
        frontier.rank.store((member, old), OUT, mask=old >= 0)
        ranked, first = (node >= 0) & (own < max_leaves - 1), first + made
        waiting = ranked & (frontier.child.load((member, node), ranked) == 0)
        place, count = teamwork.count_before(waiting, threads)
        frontier.rank.store((member, node), own, mask=ranked)
        chosen.store((place, 0), node, own, mask=waiting)
        thread.barrier()

        made = jnp.clip(books.most_splits(plan, first, chosen.load((0, 1), count > 0, plan.leaves)), 0, count)
        used = own < made
        number, rank = chosen.load_many((own, 0), 2, used)
        parent = _read(frontier.table, member, number)
        searchable = used & books.may_go_on(parent, rank, max_depth, max_leaves)
        frontier.child.store((member, number), 2 * (first + own), mask=used)
        wave.place.store((member, number), own, mask=used)

        @thread.when(own < plan.width)
        def list_split() -> None:
            _write(frontier.parents, (member, own), parent)
            frontier.numbers[member, own], frontier.searchable[member, own] = number, searchable
            rules = books.split_rules(features, parent, searchable)
            wave.splits.store((member, own, 0), *rules, parent.begin, jnp.where(used, parent.size, 0))

        busy = (teamwork.count_before(searchable, threads)[1] > 0) | (count > made)
        for memory, value in (
            (frontier.first, first),
            (frontier.made, made),
            (frontier.busy, busy),
            (wave.first_child, 2 * first),
        ):
            memory.store(member, value, mask=own == 0)

    members = len(fresh)
    wave = Wave(_integers(members, plan.width, 4), None, _integers(members, plan.nodes), _integers(members))  # type: ignore[arg-type]
    reads = Features.of(plan), (params.max_depth, params.max_leaves), fresh, best._replace(categories=None)
    frontier, wave = launch(settle_nodes, (members,), threads, reads=reads, updates=[frontier], makes=[wave])
    return frontier, wave
