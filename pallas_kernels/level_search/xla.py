"""The search of a level in XLA."""

import jax
from jax import Array

from pallas_kernels.level_search import best_level_cuts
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
