"""From the histograms of a wave's new nodes to each one's best split."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._grower import random_cuts
from hessboost_jax._grower.feature_sampling import SAMPLER
from hessboost_jax._grower.gain import SplitConstraints, SplitGain
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._numerics import floats
from pallas_kernels.feature_search import Chance
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import Sums


def _chance(plan: Plan, binned: BinnedRows, seed: Array, nodes: Array) -> Chance:
    """For one member's extra tree, each feature's draw in each new node, and the cut that it picks."""

    def in_node(path: Array) -> Chance:
        draws = random_cuts.feature_draws(seed, path, plan.layout.num_features)
        return Chance(draws, random_cuts.random_cut(draws, binned.value_bins))

    return jax.vmap(jax.vmap(in_node))(Nodes.of(nodes[: plan.search_width]).path)


def _values(split_gain: SplitGain, left: Sums, total: Sums, limits: Sequence[Array]) -> dict[str, Array]:
    """The fields of `Nodes` that only monotone constraints and path smoothing need."""
    constraints, values = SplitConstraints(*limits), {}
    if split_gain.monotone:
        # The mean of the two leaf values bounds each side's later leaves in a monotone feature.
        left_value, right_value = split_gain.values(left, total, constraints)
        values["middle"] = jnp.clip(floats.mul(left_value + right_value, 0.5), constraints.low, constraints.high)
    if constraints.smoothing is not None:
        values["value"] = split_gain.smoothed_value(total, constraints)
    return {name: floats.to_bits(floats.flush(value)) for name, value in values.items()}


def _columns(plan: Plan) -> np.ndarray:
    """The feature in each column of `Backend.search`."""
    return np.arange(plan.layout.num_features) if plan.ragged else plan.features.narrow


def searched_bins(plan: Plan, binned: BinnedRows, params: TreeParams) -> Array:
    """int32[members, columns]: the bins in use in each column; or 0 if the tree did not sample it."""
    layout = plan.layout
    bins = jnp.where(layout.is_categorical, np.array(layout.sizes, np.int32), 1 + binned.value_bins)
    bins = jnp.where(params.features.in_tree, bins[None], 0)
    return bins[:, _columns(plan)] if layout.packing.wide else bins


def best_splits(
    plan: Plan,
    backend: Backend,
    binned: BinnedRows,
    histograms: Array,
    params: TreeParams,
    children: Children,
    allowed: Array | None,
    bins: Array,
) -> tuple[Array, SplitInfo]:
    """Searches the new nodes of all members, once the smaller siblings' histograms are built.

    `allowed` is bool[members, search_width, 2, features], from interaction constraints; or None. `bins` is from
    `searched_bins`.

    Returns:
        The histograms, with the larger siblings' too; and each node's best split.
    """
    features, columns = plan.features, _columns(plan)
    chance, only, subsets = None, None, None
    if plan.config.extra_trees:
        chance = over_members(functools.partial(_chance, plan, binned))(params.features.seed, children.nodes)
        only = chance.only[..., columns] if plan.layout.packing.wide else chance.only
    signs = jnp.asarray(plan.signs[columns])
    histograms, gains, cuts = backend.search(
        histograms, children.pairs, children.constraints, signs, plan.split_gain, plan.outputs, only, bins
    )
    if len(features.others) and not plan.ragged:
        given = (gains, cuts), jnp.asarray(plan.signs), binned.level_counts, params.categories, chance
        gains, cuts, subsets = backend.search_features(features, plan.search_rules, histograms, children, *given)
    best = backend.best_feature(SAMPLER, params.features, children.nodes, gains, cuts, allowed, subsets)
    if plan.split_gain.monotone or params.constraints.smoothing is not None:
        formula = functools.partial(_values, plan.split_gain)
        best = best._replace(**backend.split_values(features, histograms, children, best, formula))
    return histograms, best
