"""The frontier as two kernels, with a block for each member. XLA would launch some thirty of its own a wave."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.frontier import (
    Children,
    Frontier,
    NodeRules,
    Sizes,
    SplitInfo,
    children_may_split,
    plan_histograms,
    wave_limit,
    xla,
)
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.frontier.order import UNRANKED
from pallas_kernels.routing import Wave
from pallas_kernels.runtime.simt import BLOCK_SIZES, Launcher, block_size, teamwork, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.split_search import NO_GAIN_BITS

_FIELDS = len(Nodes._fields)
_GAIN, _PARENT = map(Nodes._fields.index, ("gain", "parent"))


def _integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _read(matrix: Any, *index: Any) -> Nodes:
    return Nodes(*(matrix[*index, k] for k in range(_FIELDS)))


def _write(matrix: Any, index: tuple[Any, ...], values: Any) -> None:
    for k, value in enumerate(values):
        matrix[*index, k] = value


def make_children(
    launch: Launcher,
    sizes: Sizes,
    rules: NodeRules,
    frontier: Frontier,
    root: Any,
    local_counts: Array,
    global_counts: Array,
) -> Children:
    """See the package. A thread takes a pair."""

    def make_children(frontier: Any, tables: Any, root: Any, counts: tuple[Memory, Memory], out: Any) -> None:
        member, pair = thread.block(0), thread.number()

        @thread.when(pair < sizes.width)
        def make_pair() -> None:
            parent, parent_id = _read(frontier.parents, member, pair), frontier.parent_ids[member, pair]
            wanted, slot = frontier.searchable[member, pair], frontier.first_pair[member] + pair
            own_root = jax.tree.map(lambda numbers: numbers[member], root)
            left, right = (
                rules.child(tables, parent, parent_id, jnp.int32(side), *(x[member, pair, side] for x in counts))
                for side in (0, 1)
            )
            row_range, siblings = plan_histograms(left, right, wanted, slot)
            for side, node in enumerate((left, right)):
                placed = node._replace(slot=jnp.where(siblings.smaller_side == side, slot, node.slot))
                _write(out.nodes, (member, pair, side), placed)

            @thread.when(pair < sizes.search_width)
            def plan_search() -> None:
                _write(out.row_ranges, (member, pair), row_range)
                _write(out.pairs, (member, pair), siblings)
                for side, node in enumerate((left, right)):
                    _write(out.constraints, (member, pair, side), rules.constraints(node, own_root))

    members, width = len(local_counts), sizes.search_width
    constraints: Any = jax.ShapeDtypeStruct((members, width, 2, len(jax.tree.leaves(root))), jnp.float32)
    triples = _integers(members, width, 3)
    result = Children(_integers(members, sizes.width, 2, _FIELDS), triples, triples, constraints)
    needed = frontier._replace(table=None, rank=None, child=None, categories=None)  # type: ignore[arg-type]
    reads = needed, rules.tables, root, (local_counts, global_counts)
    return launch(make_children, (members,), block_size(sizes.width), reads=reads, makes=[result])[0]


def _best_first_rank(
    sizes: Sizes, threads: int, frontier: Any, old: Array, known: Array, gain: Array, parent: Array
) -> Array:
    """As `order.insert`, the rank of this thread's new node. `old` is the node whose rank is the thread's number."""
    member, own, count = thread.block(0), thread.number(), 2 * sizes.search_width
    # Each holds (gain, the parent's rank): of the old nodes by rank, and of the new ones.
    ranked, new = thread.shared(threads, 2), thread.shared(threads, 2)
    gaps, ahead = thread.shared(threads), thread.shared(threads)
    old_gain, old_parent = (frontier.table.load((member, old, k), old >= 0) for k in (_GAIN, _PARENT))
    ranked.store((own, 0), old_gain, frontier.rank[member, old_parent])
    new.store((own, 0), gain, frontier.rank.load((member, parent), gain > 0, UNRANKED))
    gaps[own], ahead[own] = jnp.where(gain > 0, known, UNRANKED), 0
    thread.barrier()

    # There are more threads than new nodes, so several share each node's comparisons and merge them by atomics.
    (helper, node), team = thread.divmod_(own, count), threads // count
    (mine, after), helps = new.load_many((node, 0), 2), helper < team

    def first_beaten(rank: Array, gap: Array) -> Array:
        theirs, their_parent = ranked.load_many((rank, 0), 2)
        beats = (mine > theirs) | ((mine == theirs) & (after < their_parent))
        return jnp.where(beats, jnp.minimum(gap, rank), gap)

    # A node's gap is the rank of the first old node after its parent that it beats.
    gaps.lower_to(node, thread.loop(after + 1 + helper, known, first_beaten, jnp.int32(UNRANKED), team), helps)
    thread.barrier()
    gap = gaps[node]

    def count_ahead(other: Array, total: Array) -> Array:
        theirs, their_gap = new[other, 0], gaps[other]
        wins = (theirs > mine) | ((theirs == mine) & (other < node))
        return total + ((their_gap < gap) | ((their_gap == gap) & wins)).astype(jnp.int32)

    ahead.add(node, thread.loop(helper, jnp.where(mine > 0, count, 0), count_ahead, jnp.int32(0), team), helps)
    thread.barrier()
    return gaps[own] + ahead[own]


def _rank(
    sizes: Sizes, threads: int, frontier: Any, nodes: Any, best: Any, first_pair: Array, wave: Any
) -> tuple[Array, Array]:
    """Writes the new nodes. Returns the nodes, or -1, whose rank was and is this thread's number, limits aside."""
    member, own = thread.block(0), thread.number()
    old_by_rank, new_by_rank = thread.shared(threads), thread.shared(threads)
    old_by_rank[own], new_by_rank[own] = -1, -1
    pair, side = jnp.minimum(own >> 1, sizes.width - 1), own & 1
    node, searched = _read(nodes, member, pair, side), own < 2 * sizes.search_width
    # The root's dummy sibling is never split.
    real = searched & frontier.searchable[member, pair] & ((first_pair > 0) | (side == 0))
    split = {name: field.load((member, pair, side), searched) for name, field in best.fields().items()}
    node = node._replace(**split | {"gain": jnp.where(real, split["gain"], NO_GAIN_BITS)})
    thread.when(own < 2 * sizes.width)(lambda: _write(frontier.table, (member, 2 * first_pair + own), node))
    thread.barrier()

    for node_id in (own + k for k in range(0, sizes.nodes, threads)):
        rank = frontier.rank.load((member, node_id), node_id < sizes.nodes, UNRANKED)
        old_by_rank.store(rank, node_id, mask=rank < UNRANKED)
        wave.place.store((member, node_id), -1, mask=node_id < sizes.nodes)
    thread.barrier()
    old = old_by_rank[own]
    known = teamwork.count_before(old >= 0, threads)[1]
    if sizes.depthwise:
        rank = known + teamwork.count_before(node.gain > 0, threads)[0]
    else:
        rank = _best_first_rank(sizes, threads, frontier, old, known, node.gain, node.parent)
    new_by_rank.store(rank, 2 * first_pair + own, mask=(node.gain > 0) & (rank < threads))
    thread.barrier()
    # The old nodes fill the other ranks, in their order.
    is_free = new_by_rank[own] < 0
    old_rank = own if sizes.depthwise else teamwork.count_before(is_free, threads)[0]
    return old, jnp.where(is_free, old_by_rank[old_rank], new_by_rank[own])


def _copy_bit_sets(count: Array, words: int, threads: int, copy: Callable[[Array, Array], None]) -> None:
    """Shares `copy(bit set, word)` between the block's threads."""
    thread.loop(thread.number(), count * words, lambda at, _: copy(*thread.divmod_(at, words)), None, threads)


def rank_and_select(
    launch: Launcher,
    sizes: Sizes,
    rules: NodeRules,
    frontier: Frontier,
    size_limits: tuple[Array, Array],
    nodes: Array,
    best: SplitInfo,
) -> tuple[Frontier, Wave]:
    """See the package. A thread takes a new node, then a rank, then a place in the next wave.

    A tree with more leaves than a block has threads takes the XLA version.
    """
    if sizes.leaves > BLOCK_SIZES[-1]:
        return xla.rank_and_select(sizes, rules, frontier, size_limits, nodes, best)
    # Best-first ranking gives each new node four threads or more.
    threads = block_size(max(sizes.leaves, (2 if sizes.depthwise else 8) * sizes.width))
    words = 0 if frontier.categories is None else frontier.categories.shape[-1]

    def rank_and_select(tables: Any, size_limits: Any, nodes: Memory, best: Any, frontier: Any, wave: Any) -> None:
        member, own, selected = thread.block(0), thread.number(), thread.shared(threads, 2)
        max_depth, max_leaves = (limit[member] for limit in size_limits)
        first_pair, new_pairs = frontier.first_pair[member], frontier.new_pairs[member]

        def keep_word(new: Array, word: Array) -> None:
            frontier.categories[member, 2 * first_pair + new, word] = best.categories[member, new >> 1, new & 1, word]

        def list_word(place: Array, word: Array) -> None:
            wave.categories[member, place, word] = frontier.categories[member, selected[place, 0], word]

        if words:
            # The barriers of the ranking come between this and `list_word`.
            _copy_bit_sets(2 * jnp.minimum(new_pairs, sizes.search_width), words, threads, keep_word)
        old, node = _rank(sizes, threads, frontier, nodes, best, first_pair, wave)
        frontier.rank.store((member, old), UNRANKED, mask=old >= 0)
        ranked, first_pair = (node >= 0) & (own < max_leaves - 1), first_pair + new_pairs
        waiting = ranked & (frontier.child.load((member, node), ranked) == 0)
        # The barrier in this count also puts every clearing of an old rank before the new ranks below.
        place, count = teamwork.count_before(waiting, threads)
        frontier.rank.store((member, node), own, mask=ranked)
        selected.store((place, 0), node, own, mask=waiting)
        thread.barrier()

        new_pairs = jnp.clip(wave_limit(sizes, first_pair, selected.load((0, 1), count > 0, sizes.leaves)), 0, count)
        used = own < new_pairs
        parent_id, rank = selected.load_many((own, 0), 2, used)
        parent = _read(frontier.table, member, parent_id)
        searchable = used & children_may_split(parent, rank, max_depth, max_leaves)
        frontier.child.store((member, parent_id), 2 * (first_pair + own), mask=used)
        wave.place.store((member, parent_id), own, mask=used)
        if words:
            _copy_bit_sets(new_pairs, words, threads, list_word)

        @thread.when(own < sizes.width)
        def list_split() -> None:
            _write(frontier.parents, (member, own), parent)
            frontier.parent_ids[member, own], frontier.searchable[member, own] = parent_id, searchable
            field, rule = rules.routing(tables, parent, searchable)
            wave.splits.store((member, own, 0), field, rule, parent.begin, jnp.where(used, parent.local_count, 0))

        can_grow = (teamwork.count_before(searchable, threads)[1] > 0) | (count > new_pairs)
        for memory, value in (
            (frontier.first_pair, first_pair),
            (frontier.new_pairs, new_pairs),
            (frontier.can_grow, can_grow),
            (wave.first_child, 2 * first_pair),
        ):
            memory.store(member, value, mask=own == 0)

    members = len(nodes)
    categories = _integers(members, sizes.width, words) if words else None
    wave = Wave(_integers(members, sizes.width, 4), categories, _integers(members, sizes.nodes), _integers(members))
    reads = rules.tables, size_limits, nodes, best
    frontier, wave = launch(rank_and_select, (members,), threads, reads=reads, updates=[frontier], makes=[wave])
    return frontier, wave
