"""Grows trees from integer gradients, on the backend of the platform that the call is lowered for."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax._grower import native
from hessboost_jax._grower.frontier import node_rules
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._grower.tree import BinnedTree, read_frontier
from hessboost_jax._grower.waves import run_waves
from hessboost_jax._numerics import floats, sums
from hessboost_jax._numerics.collectives import psum
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.routing import Splits
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members, over_members
from pallas_kernels.sparse_rows import SparseRows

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


class GrownTree(NamedTuple):
    """A tree, each row's leaf, and float32[2, outputs, leaves]: the sums of the unrounded gradients and Hessians."""

    tree: BinnedTree
    leaf: Array
    leaf_totals: Array


def _in_one_call(plan: Plan, backend: backends.Backend) -> bool:
    """Sharded rows need a sum over the devices between the operations."""
    return backend.name == "cpu" and plan.axis is None


def _by_waves(
    plan: Plan, backend: backends.Backend, binned: BinnedRows, inputs: TreeInputs
) -> tuple[BinnedTree, Array]:
    frontier, partition = run_waves(plan, backend, binned, inputs.values, inputs.active, inputs.params)
    tree, leaf_of = over_members(functools.partial(read_frontier, plan))(frontier)
    rules = node_rules(plan)
    field, rule = rules.routing(rules.tables, Nodes.of(frontier.table), frontier.child > 0)
    node = backend.locate(partition, binned.words, Splits(frontier.child, field, rule, frontier.categories))
    return tree, jnp.take_along_axis(leaf_of, node, 1, mode="promise_in_bounds")


def grow_with(plan: Plan, backend: backends.Backend, binned: BinnedRows, inputs: TreeInputs) -> GrownTree:
    """Grows all members at once, with this backend and the plan's width."""
    if _in_one_call(plan, backend):
        tree, leaf = native.grow_trees(plan, binned, inputs.values, inputs.active, inputs.params)
    else:
        tree, leaf = _by_waves(plan, backend, binned, inputs)
    # Leaf values come from the unrounded gradients, summed as integer digits so that the order does not matter.
    factors = floats.power_of_two(-inputs.powers)
    parts = backend.leaf_sums(leaf, inputs.grad, inputs.hess, factors, sums.scaled_digits, plan.leaves)
    digits = sums.join([parts[..., digit, :] for digit in range(3)], axis=2)
    if plan.axis is not None:
        # Each device's digits are in range, but their sums are not, so the carries are taken again.
        lead, *rest = psum(jnp.stack(digits), plan.axis)
        carry, *rest = sums.join([digit[..., None] for digit in rest])
        digits = [lead + carry, *rest]
    # The totals are in units of the last of two 16-bit digits of the fraction.
    totals = sums.to_float(digits)
    return GrownTree(tree, leaf, floats.scale(totals, inputs.powers[..., None] - 32).swapaxes(1, 2))


def check_histograms(cells: int) -> None:
    """Refuses a tree whose histograms have too many int32 `cells`."""
    if cells > MAX_HISTOGRAM_CELLS:
        raise ValueError(
            f"One tree's histograms would take {cells / 2**28:.2f} GiB, but must take under 8. "
            "Lower max_leaves, max_depth or max_bins, or use fewer features."
        )


@dataclasses.dataclass(frozen=True)
class _Grow:
    """`grow` once the platform is known. It is a dataclass so that equal plans share a compiled program."""

    plan: Plan

    def __call__(self, target: Target, binned: BinnedRows, inputs: TreeInputs) -> GrownTree:
        backend, plan, members = backends.choose(self.plan.config.backend, target), self.plan, len(inputs.active)
        widened = dataclasses.replace(plan, width=plan.parallel_width)
        if plan.symmetric:
            plan = dataclasses.replace(plan, width=plan.leaves // 2)
            if backend.parallel and plan.width > widened.width:
                backend = backends.load("xla", target.platform)
        elif backend.parallel and widened.histogram_cells <= MAX_HISTOGRAM_CELLS:
            plan = widened
        if plan.cells or not isinstance(binned.words, SparseRows):
            check_histograms(plan.histogram_cells)
        if _in_one_call(plan, backend):
            return grow_with(plan, backend, binned, inputs)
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

    def array(*shape: int, dtype: type = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    size = plan.leaves
    fields: dict[str, Any] = {name: array(size - 1) for name in ("feature", "cut", "left", "right")} | {
        "gain": array(size - 1, dtype=jnp.float32),
        "categories": array(size - 1, plan.category_words) if plan.category_words else None,
        "leaf_rows": array(size),
        "low": array(size, dtype=jnp.float32),
        "high": array(size, dtype=jnp.float32),
        "uses_cat_l2": array(size),
        "num_leaves": array(),
        "depth": array(),
    }
    result = GrownTree(
        BinnedTree(**fields), array(binned.words.shape[0]), array(2, plan.outputs, size, dtype=jnp.float32)
    )
    return call_members(_Grow(plan), binned, inputs, result)
