"""Numbers about each new node that follow from the sums of its best split, such as its leaves' values.

    split_values(features, histograms, children, best, formula) -> a pytree of int32[members, width, 2]

features, histograms, children: As for `feature_search`. The histograms have one output.
best: The `SplitInfo` of `best_feature`.
formula: `formula(left, total, limits)` gives the pytree for one node, from the `Sums` of the split's left side and of
    the node, and from its constraints. It must be able to run inside a kernel. `left` means nothing for a categorical
    split, and the results mean nothing in skipped pairs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from pallas_kernels.split_search import Sums, last_left_bin, missing_goes_left

Formula = Callable[[Sums, Sums, Sequence[Array]], Any]


def goes_left(bins: Array, cut: Array) -> Array:
    """Whether a numeric split sends these bins left."""
    return (bins >= 1 - missing_goes_left(cut)) & (bins <= last_left_bin(cut))
