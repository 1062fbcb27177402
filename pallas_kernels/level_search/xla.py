"""The search of a level in XLA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.feature_search import Features, SearchRules
from pallas_kernels.feature_search.xla import feature_histogram, side_by_side, with_other_features
from pallas_kernels.feature_search.xla_subsets import best_subset, node_gains
from pallas_kernels.frontier import Children
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.level_search import Level, best_level_cuts, sum_level
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import Score, Sums, as_sums
from pallas_kernels.split_search.xla import subtract


def search_level(
    histograms: Array, pairs: Array, constraints: Array, columns: Array, bonus: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package."""

    def narrow(cells: Array) -> Sums:
        return as_sums(cells[:, :, : len(columns)], outputs)

    def member(children: Array, last: Array, limits: Array, live: Array, bonus: Array) -> tuple[Array, Array]:
        nodes = jax.vmap(jax.vmap(narrow))(children)
        return best_level_cuts(nodes, narrow(-last), limits, live, columns[None], bonus, score)

    histograms, children = subtract(histograms, pairs)
    gain, cut = over_members(member)(children, histograms[:, -1], constraints, pairs[..., 0] >= 0, bonus)
    return histograms, gain, cut


def search_level_features(
    features: Features,
    rules: SearchRules,
    histograms: Array,
    children: Children,
    narrow: tuple[Array, Array],
    columns: Array,
    level_counts: Array | None,
    level: Level,
    bonus: Array | None,
    found: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Array | None]:
    """See the package. `found` has the results of `best_level_subsets`, if kernels have searched the categories."""

    def member(histograms: Array, children: Children, narrow: Any, level: Level, bonus: Array, found: Any) -> Any:
        limits, live = children.constraints, children.pairs[:, 0] >= 0
        slots = Nodes.of(children.nodes[: len(live)]).slot

        def level_and_whole(read: Any) -> tuple[Sums, Sums]:
            by_node = jax.vmap(jax.vmap(lambda slot: as_sums(read(slot), rules.outputs)))(slots)
            return by_node, as_sums(-read(len(histograms) - 1), rules.outputs)

        def cuts(group: np.ndarray, size: int) -> tuple[Array, Array]:
            cells = level_and_whole(lambda slot: side_by_side(features, histograms, slot, group, size))
            return best_level_cuts(*cells, limits, live, columns[None, group], bonus, rules.score)

        def subset(feature: Array, size: int, levels: Array) -> tuple[Array, Array, Array]:
            if found is not None:
                place = jnp.asarray(features.places)[feature]
                words = jnp.asarray(features.word_ranges())[feature, 0] + jnp.arange(size // 32, dtype=jnp.int32)
                return found[0][place], levels > level.settings.max_one_hot, found[1][words]
            by_node, whole = level_and_whole(lambda slot: feature_histogram(features, histograms, slot, feature, size))

            def gains(*candidates: Any) -> Array:
                def in_node(cells: Sums, own: Array) -> Array:
                    return node_gains(rules, cells, list(own))(*candidates)

                return sum_level(jax.vmap(jax.vmap(in_node))(by_node, limits), live)

            draw = None if level.draws is None else level.draws[feature]
            return best_subset(rules, level.settings, whole, level.limits, level.rows, levels, draw, gains)

        return with_other_features(features, level_counts, narrow, cuts, subset)

    return over_members(member)(histograms, children, narrow, level, bonus, found)
