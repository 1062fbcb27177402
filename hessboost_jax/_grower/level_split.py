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
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.level_search import Level
from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import NO_GAIN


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


def _level(plan: Plan, binned: BinnedRows, params: TreeParams, children: Children) -> tuple[Level, Array | None]:
    """One member's `level` and `bonus`, as `search_level_features` takes them."""
    nodes, live = Nodes.of(children.nodes[: plan.search_width]), children.pairs[:, 0] >= 0
    # The root's dummy sibling repeats the root's count.
    rows = jnp.where(live[:, None], nodes.global_count, 0).sum(dtype=jnp.int32)
    rows = jnp.where(nodes.depth[0, 0] == 0, nodes.global_count[0, 0], rows)
    draws, bonus = _chance(plan, params, children)[0] if plan.config.extra_trees else None, None
    for size, group in plan.features.groups(categorical=False).items():
        if size > WINDOW:
            bonus = _bonus(plan, binned, group, size, params, children)
    return Level(params.categories, params.constraints, rows, draws), bonus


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
        level, bonus = over_members(functools.partial(_level, plan, binned))(params, children)
        given = plan.features, plan.search_rules, histograms, children, (gains, cuts), jnp.asarray(plan.signs)
        gains, cuts, words = backend.search_level_features(*given, binned.level_counts, level, bonus)
    merits = over_members(functools.partial(_merits, plan))(params, children, gains)

    def as_pair(x: Array) -> Array:
        return jnp.broadcast_to(x[:, None, None], (len(x), 1, 2, x.shape[1]))

    first = None if allowed is None else allowed[:, :1]
    subsets = None if words is None else Subsets(as_pair(words), plan.features.word_ranges())
    best = backend.best_feature(
        SAMPLER, params.features, children.nodes, as_pair(merits), as_pair(cuts), first, subsets
    )
    return histograms, over_members(functools.partial(_for_every_node, plan))(children, best, gains)
