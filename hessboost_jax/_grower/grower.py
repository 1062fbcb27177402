"""Grows trees from integer gradients, on the backend of the platform that the call is lowered for."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax._grower.frontier import node_rules
from hessboost_jax._grower.plan import Plan, TreeParams
from hessboost_jax._grower.waves import BinnedRows, NodeExtras, run_waves
from hessboost_jax._numerics import floats, sums
from hessboost_jax._numerics.collectives import psum
from pallas_kernels.frontier import Frontier
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.frontier.order import UNRANKED
from pallas_kernels.routing import Splits
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members, over_members

MAX_HISTOGRAM_CELLS = 1 << 31
BATCH_CELLS = 1 << 30
"""Members are grown together while their histograms hold no more cells than this."""
MAX_BATCH = 4096


class TreeInputs(NamedTuple):
    """One tree's input.

    Attributes:
        values: int32[limbs * outputs, rows, 2].
        active: bool[rows], the rows that take part.
        grad: float32[outputs, rows], to be summed by leaf.
        hess: The same.
        powers: int32[outputs, 2], as in `Quantised`.
    """

    values: Array
    active: Array
    grad: Array
    hess: Array
    powers: Array
    params: TreeParams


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


class GrownTree(NamedTuple):
    """A tree, each row's leaf, and float32[2, outputs, leaves]: the sums of the unrounded gradients and Hessians."""

    tree: BinnedTree
    leaf: Array
    leaf_totals: Array


def _read_frontier(plan: Plan, frontier: Frontier, extras: NodeExtras) -> tuple[BinnedTree, Array]:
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
    categories = None if extras.categories is None else jnp.where(gain[:, None] > 0, extras.categories[node], 0)
    gain, low, high = map(floats.from_bits, (gain, low, high))
    return BinnedTree(
        feature, cut, left, right, gain, categories, rows, low, high, uses_cat_l2, splits + 1, depth.max()
    ), leaf_of


def _digits(values: Array, factor: Array) -> list[Array]:
    return sums.digits(floats.mul(values, factor), 3)


def grow_with(plan: Plan, backend: backends.Backend, binned: BinnedRows, inputs: TreeInputs) -> GrownTree:
    """Grows all members at once, with this backend and the plan's width."""
    frontier, extras, partition = run_waves(plan, backend, binned, inputs.values, inputs.active, inputs.params)
    tree, leaf_of = over_members(functools.partial(_read_frontier, plan))(frontier, extras)
    rules = node_rules(plan)
    field, rule = rules.routing(rules.tables, Nodes.of(frontier.table), frontier.child > 0)
    node = backend.locate(partition, binned.words, Splits(frontier.child, field, rule, extras.categories))
    leaf = jnp.take_along_axis(leaf_of, node, 1, mode="promise_in_bounds")
    # Leaf values come from the unrounded gradients, summed as integer digits so that the order does not matter.
    factors = floats.power_of_two(-inputs.powers)
    parts = backend.leaf_sums(leaf, inputs.grad, inputs.hess, factors, _digits, plan.leaves)
    digits = sums.join([parts[..., digit, :] for digit in range(3)], axis=2)
    if plan.axis is not None:
        # Each device's digits are in range, but their sums are not, so the carries are taken again.
        lead, *rest = psum(jnp.stack(digits), plan.axis)
        carry, *rest = sums.join([digit[..., None] for digit in rest])
        digits = [lead + carry, *rest]
    # The totals are in units of the last of two 16-bit digits of the fraction.
    totals = sums.to_float(digits)
    return GrownTree(tree, leaf, floats.scale(totals, inputs.powers[..., None] - 32).swapaxes(1, 2))


@dataclasses.dataclass(frozen=True)
class _Grow:
    """`grow` once the platform is known. It is a dataclass so that equal plans share a compiled program."""

    plan: Plan

    def __call__(self, target: Target, binned: BinnedRows, inputs: TreeInputs) -> GrownTree:
        backend, plan, members = backends.choose(self.plan.config.backend, target), self.plan, len(inputs.active)
        widened = dataclasses.replace(plan, width=plan.parallel_width)
        if backend.parallel and widened.histogram_cells <= MAX_HISTOGRAM_CELLS:
            plan = widened
        if plan.histogram_cells > MAX_HISTOGRAM_CELLS:
            raise ValueError(
                f"One tree's histograms would take {plan.histogram_cells / 2**28:.2f} GiB, but must take under 8. "
                "Lower max_leaves, max_depth or max_bins, or use fewer features."
            )
        most = min(BATCH_CELLS // plan.histogram_cells, MAX_BATCH // plan.outputs) if backend.parallel else 1
        batches = -(-members // max(most, 1))
        size = -(-members // batches)

        def to_batches(x: Array) -> Array:
            # Padding members have no active rows.
            return jnp.pad(x, [(0, batches * size - members)] + [(0, 0)] * (x.ndim - 1)).reshape(
                batches, size, *x.shape[1:]
            )

        grown = over_members(
            functools.partial(backend.adapt(functools.partial(grow_with, plan, backend)), binned), in_turn=True
        )(jax.tree.map(to_batches, inputs))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:members], grown)


def grow(plan: Plan, binned: BinnedRows, inputs: TreeInputs) -> GrownTree:
    """Grows a tree for each of `inputs`, which have a leading axis. `vmap` adds to that axis."""

    def array(*shape: int, dtype: type = jnp.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    size = plan.leaves
    fields = {name: array(size - 1) for name in ("feature", "cut", "left", "right")} | {
        "gain": array(size - 1, dtype=jnp.float32),
        "categories": array(size - 1, plan.category_words) if plan.category_words else None,
        "leaf_rows": array(size),
        "low": array(size, dtype=jnp.float32),
        "high": array(size, dtype=jnp.float32),
        "uses_cat_l2": array(size),
        "num_leaves": array(),
        "depth": array(),
    }
    result = GrownTree(BinnedTree(**fields), array(len(binned.words)), array(2, plan.outputs, size, dtype=jnp.float32))  # type: ignore[arg-type]
    return call_members(_Grow(plan), binned, inputs, result)
