"""The histograms of sparse rows on CUDA. The kernels are imported late, as only a run that has them comes here."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from hessboost_jax._grower.plan import Plan
from pallas_kernels.frontier import Children
from pallas_kernels.runtime.backends import Backend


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


def ragged_search(backend: Backend, rows: Any) -> Callable[..., Any]:
    """What stands in for `backend.search` if the histograms are ragged."""
    from pallas_kernels.ragged.search import search

    assert backend.launch is not None
    return functools.partial(search, backend.launch, rows)
