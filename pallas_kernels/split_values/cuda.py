"""The values of the best splits as one kernel. A block takes a node."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.feature_search import Features
from pallas_kernels.feature_search.column import Column, threads_for
from pallas_kernels.frontier import Children, SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.simt import Launcher, thread
from pallas_kernels.runtime.simt.thread import Memory
from pallas_kernels.split_search import Sums
from pallas_kernels.split_values import Formula, goes_left


def split_values(
    launch: Launcher, features: Features, histograms: Array, children: Children, best: SplitInfo, formula: Formula
) -> Any:
    """See the package."""
    threads, (members, width, _, numbers) = threads_for(features.sizes.max()), children.constraints.shape

    def split_values(places: Memory, histograms: Memory, children: Any, best: Any, results: Any) -> None:
        node = thread.block(1), thread.block(0) >> 1, thread.block(0) & 1
        slot, (feature, cut) = children.nodes[*node, Nodes._fields.index("slot")], (each[node] for each in best)

        def sides(bin_: Array, cell: Sums) -> tuple[Sums, Sums]:
            is_left = goes_left(bin_, cut)
            return jax.tree.map(lambda x: jnp.where(is_left, x, 0), cell), cell

        @thread.when(children.pairs[*node[:2], 0] >= 0)
        def sum_sides() -> None:
            window, bins = places.load_many((feature, 0), 2)
            column = Column.of(histograms, node[0], slot, window, bins, threads)
            left, total = column.sums(sides, (column.zeros(), column.zeros()))[1]
            values = formula(left, total, [children.constraints[*node, k] for k in range(numbers)])
            jax.tree.map(lambda memory, value: memory.store(node, value, mask=thread.number() == 0), results, values)

    sums = [(jax.ShapeDtypeStruct((), jnp.int32),) * 2] * histograms.shape[2]
    one_node = jax.eval_shape(formula, sums, sums, [jax.ShapeDtypeStruct((), jnp.float32)] * numbers)
    results = jax.tree.map(lambda _: jax.ShapeDtypeStruct((members, width, 2), jnp.int32), one_node)
    places = jnp.asarray(np.stack([features.first_windows, features.sizes], 1), jnp.int32)
    reads = places, histograms, children, (best.feature, best.cut)
    return launch(split_values, (2 * width, members), threads, reads=reads, makes=[results])[0]
