"""The one split that all the nodes of a level take in a symmetric tree.

It has the highest gain summed over the level, with noise. The candidates of a categorical feature come from the level's
summed histogram, which is the root's, so its levels keep one order in the whole tree.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._grower import random_cuts
from hessboost_jax._grower.feature_sampling import SAMPLER
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._numerics import floats
from pallas_kernels.best_feature import Subsets
from pallas_kernels.feature_search.xla import feature_histogram, side_by_side, with_other_features
from pallas_kernels.feature_search.xla_subsets import best_subset, node_gains
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.level_search import best_level_cuts, sum_level
from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import NO_GAIN, Sums, as_sums


def _chance(plan: Plan, params: TreeParams, children: Children) -> tuple[Array, Any]:
    """Each feature's draw in this level, and `noise(draws, bins)`."""
    assert params.level is not None
    first = Nodes.of(children.nodes[0, 0])
    draws = random_cuts.feature_draws(params.features.seed, first.path, plan.layout.num_features)
    return draws, functools.partial(random_cuts.noise, params.level.noise, first.depth)


def _bonus(
    plan: Plan, binned: BinnedRows, features: np.ndarray, size: int, params: TreeParams, children: Children
) -> Array:
    """float32[size, features], as `search_level` takes it."""
    (draws, noise), bins = _chance(plan, params, children), jnp.arange(size, dtype=jnp.int32)[:, None]
    draws, most = draws[None, features], binned.value_bins[None, features]
    tried = bins == random_cuts.random_cut(draws, most) if plan.config.extra_trees else (bins >= 1) & (bins <= most)
    return jnp.where(tried, noise(draws, bins), np.float32(-1))


def _subset_arguments(plan: Plan, params: TreeParams, children: Children) -> tuple[Any, Any, Array, Array | None]:
    """One member's settings for categories, its limits, the rows of its level, and an extra tree's draws."""
    nodes, live = Nodes.of(children.nodes[: plan.search_width]), children.pairs[:, 0] >= 0
    # The root's dummy sibling repeats the root's count.
    rows = jnp.where(live[:, None], nodes.global_count, 0).sum(dtype=jnp.int32)
    rows = jnp.where(nodes.depth[0, 0] == 0, nodes.global_count[0, 0], rows)
    draws = _chance(plan, params, children)[0] if plan.config.extra_trees else None
    return params.categories, params.constraints, rows, draws


def _subsets_by_kernel(
    plan: Plan, backend: Backend, binned: BinnedRows, histograms: Array, params: TreeParams, children: Children
) -> tuple[Array, Array] | None:
    """The results of `best_level_subsets`, where that serves."""
    if backend.launch is None or plan.outputs > 1 or binned.level_counts is None or not plan.layout.categorical:
        return None
    from pallas_kernels.level_search.cuda_subsets import Level, best_level_subsets

    level = Level(*over_members(functools.partial(_subset_arguments, plan))(params, children))
    given = plan.features, plan.search_rules, histograms, children, binned.level_counts, level
    return best_level_subsets(backend.launch, *given)


def _by_feature(
    plan: Plan, binned: BinnedRows, histograms: Array, params: TreeParams, children: Children, narrow: Any, found: Any
) -> tuple[Array, Array, Array | None]:
    """`with_other_features` for one member's level. `found` is from `_subsets_by_kernel`."""
    rules, limits, live = plan.search_rules, children.constraints, children.pairs[:, 0] >= 0
    nodes, last = Nodes.of(children.nodes[: plan.search_width]), len(histograms) - 1

    def level_and_whole(read: Any) -> tuple[Sums, Sums]:
        by_node = jax.vmap(jax.vmap(lambda slot: as_sums(read(slot), plan.outputs)))(nodes.slot)
        return by_node, as_sums(-read(last), plan.outputs)

    def cuts(features: np.ndarray, size: int) -> tuple[Array, Array]:
        cells = level_and_whole(lambda slot: side_by_side(plan.features, histograms, slot, features, size))
        signs, bonus = jnp.asarray(plan.signs[None, features]), _bonus(plan, binned, features, size, params, children)
        return best_level_cuts(*cells, limits, live, signs, bonus, rules.score)

    def subset(feature: Array, size: int, levels: Array) -> tuple[Array, Array, Array]:
        settings, root, rows, draws = _subset_arguments(plan, params, children)
        if found is not None:
            place = jnp.asarray(plan.features.places)[feature]
            words = jnp.asarray(plan.features.word_ranges())[feature, 0] + jnp.arange(size // 32, dtype=jnp.int32)
            return found[0][place], levels > settings.max_one_hot, found[1][words]
        by_node, whole = level_and_whole(lambda slot: feature_histogram(plan.features, histograms, slot, feature, size))

        def gains(*candidates: Any) -> Array:
            def in_node(cells: Sums, own: Array) -> Array:
                return node_gains(rules, cells, list(own))(*candidates)

            return sum_level(jax.vmap(jax.vmap(in_node))(by_node, limits), live)

        return best_subset(rules, settings, whole, root, rows, levels, None if draws is None else draws[feature], gains)

    return with_other_features(plan.features, binned.level_counts, narrow, cuts, subset)


def _merits(plan: Plan, params: TreeParams, children: Children, gains: Array) -> Array:
    """What features are compared by."""
    assert params.level is not None
    draws, noise = _chance(plan, params, children)
    return jnp.where(gains > params.level.min_gain, gains + noise(draws, 0), NO_GAIN)


def _for_every_node(plan: Plan, children: Children, best: SplitInfo, gains: Array) -> SplitInfo:
    """The nodes share the level's gain equally."""
    merit, feature, cut = (field[0, 0] for field in best[:3])
    gain = floats.scale(gains[feature], -Nodes.of(children.nodes[0, 0]).depth)
    gain = jnp.where(merit > 0, floats.to_bits(jnp.maximum(gain, floats.TINY)), merit)
    level = SplitInfo(gain, feature, cut, categories=None if best.categories is None else best.categories[0, 0])
    return jax.tree.map(lambda field: jnp.broadcast_to(field, (plan.search_width, 2, *field.shape)), level)


def level_splits(
    plan: Plan,
    backend: Backend,
    binned: BinnedRows,
    histograms: Array,
    params: TreeParams,
    children: Children,
    allowed: Array | None,
) -> tuple[Array, SplitInfo]:
    """As `best_splits`, with one split for all of a member's new nodes. The leftmost node samples the features."""
    narrow, words = plan.features.narrow, None
    bonus = over_members(functools.partial(_bonus, plan, binned, narrow, WINDOW))(params, children)
    signs = jnp.asarray(plan.signs[narrow])
    histograms, gains, cuts = backend.search_level(
        histograms, children.pairs, children.constraints, signs, bonus, plan.split_gain, plan.outputs
    )
    if len(plan.features.others):
        by_feature = over_members(functools.partial(_by_feature, plan, binned))
        found = _subsets_by_kernel(plan, backend, binned, histograms, params, children)
        gains, cuts, words = by_feature(histograms, params, children, (gains, cuts), found)
    merits = over_members(functools.partial(_merits, plan))(params, children, gains)

    def as_pair(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None, None], (len(x), 1, 2, x.shape[1]))

    first = None if allowed is None else allowed[:, :1]
    subsets = None if words is None else Subsets(as_pair(words), plan.features.word_ranges())
    best = backend.best_feature(
        SAMPLER, params.features, children.nodes, as_pair(merits), as_pair(cuts), first, subsets
    )
    return histograms, over_members(functools.partial(_for_every_node, plan))(children, best, gains)
