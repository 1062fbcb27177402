"""The histograms of sparse rows on CUDA. The kernels are imported late, as only a run that has them comes here."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._grower.plan import Plan
from pallas_kernels import ragged
from pallas_kernels.feature_search import Features
from pallas_kernels.frontier import Children
from pallas_kernels.runtime.backends import Backend
from pallas_kernels.split_values.xla import values_from


def with_smaller_children(
    plan: Plan, backend: Backend, rows: Any, values: Array, order: Array, histograms: Array, children: Children
) -> Array:
    """`histograms`, with those of the wave's smaller children."""
    from pallas_kernels.ragged.histogram import accumulate, spread

    assert backend.launch is not None
    if plan.ragged:
        return accumulate(backend.launch, histograms, rows, values, order, children.row_ranges)
    slots = children.pairs[..., 0]
    in_order = children.row_ranges.at[..., 2].set(lax.broadcasted_iota(jnp.int32, slots.shape, 1))
    empty = jnp.zeros((*slots.shape, histograms.shape[2], plan.cells, 2), jnp.int32)
    own = accumulate(backend.launch, empty, rows, values, order, in_order)
    return spread(backend.launch, histograms, own, rows, slots, plan.layout.first_windows)


def with_ragged_search(plan: Plan, backend: Backend, rows: Any) -> Backend:
    """The backend, with the operations that read histograms replaced by those for ragged ones."""
    from pallas_kernels.ragged.search import search

    def split_values(_: Features, *arguments: Any) -> Any:
        return values_from(functools.partial(ragged.feature_histogram, rows), max(plan.layout.sizes), *arguments)

    assert backend.launch is not None
    return backend._replace(search=functools.partial(search, backend.launch, rows), split_values=split_values)
