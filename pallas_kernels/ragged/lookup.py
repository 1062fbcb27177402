"""A row's bin in one feature, by bisection of the row's entries."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.ragged import Bisection
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.sparse_rows import SparseRows

_THREADS = 256


def find_bins(rows: Any, row: Sequence[Array], feature: Sequence[Array], wanted: Sequence[Array]) -> list[Array]:
    """In a thread, the bins of a few rows. Their searches take their steps together, so that the loads overlap."""
    spans, start = [], []
    for own_row, own_feature, mask in zip(row, feature, wanted, strict=True):
        spans.append([rows.features.load((own_feature + k, 1), mask) for k in (0, 1)])
        low, high = (rows.row_starts.load(own_row + k, mask) for k in (0, 1))
        start.append(Bisection(low, high, rows.features.load((own_feature, 2), mask)))

    def any_open(searches: list[Bisection]) -> Array:
        return functools.reduce(operator.or_, (each.low < each.high for each in searches))

    def step(searches: list[Bisection]) -> list[Bisection]:
        return [each.step(first, stop, rows.cells.load) for each, (first, stop) in zip(searches, spans, strict=True)]

    return [each.found for each in lax.while_loop(any_open, step, start)]


def bins_of(launch: Launcher, rows: SparseRows, feature: Array) -> Array:
    """See the package. A thread takes a row."""
    length = len(feature)

    def look_up_bins(rows: Any, feature: Memory, out: Memory) -> None:
        row = thread.block(0) * _THREADS + thread.number()
        wanted = row < length
        out.store(row, *find_bins(rows, [row], [feature.load(row, wanted)], [wanted]), mask=wanted)

    result = jax.ShapeDtypeStruct((length,), jnp.int32)
    return launch(look_up_bins, (-(-length // _THREADS),), _THREADS, reads=(rows, feature), makes=[result])[0]
