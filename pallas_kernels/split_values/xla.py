"""The values of the best splits in XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.feature_search import Features
from pallas_kernels.feature_search.xla import feature_histogram
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import as_sums
from pallas_kernels.split_values import Formula, goes_left


def split_values(features: Features, histograms: Array, children: Children, best: SplitInfo, formula: Formula) -> Any:
    """See the package."""
    read = functools.partial(feature_histogram, features)
    return values_from(read, int(features.sizes.max()), histograms, children, best, formula)


def values_from(
    read: Callable[..., Array], size: int, histograms: Array, children: Children, best: SplitInfo, formula: Formula
) -> Any:
    """For histograms of any form. `read` is as `feature_histogram` without its first argument."""

    def in_node(histograms: Array, slot: Array, limits: Array, feature: Array, cut: Array) -> Any:
        cells = read(histograms, slot, feature, size)
        left = jnp.where(goes_left(jnp.arange(size, dtype=jnp.int32), cut)[None, :, None], cells, 0)
        return formula(as_sums(left.sum(1, jnp.int32), 1), as_sums(cells.sum(1, jnp.int32), 1), list(limits))

    def member(histograms: Array, *by_node: Array) -> Any:
        return jax.vmap(jax.vmap(functools.partial(in_node, histograms)))(*by_node)

    slots = Nodes.of(children.nodes[:, : children.pairs.shape[1]]).slot
    return over_members(member)(histograms, slots, children.constraints, best.feature, best.cut)
