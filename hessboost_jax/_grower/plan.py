"""What the grower is given: the static plan of a run, and each member's traced inputs."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.layout import Layout
from hessboost_jax._grower import feature_sampling, random_cuts
from hessboost_jax._grower.categories import search_rules
from hessboost_jax._grower.gain import SplitConstraints, SplitGain
from hessboost_jax._grower.quantise import Precision, Quantised
from hessboost_jax._numerics import floats, keys
from hessboost_jax._numerics.collectives import Axis
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.best_feature import FeatureSample
from pallas_kernels.feature_search import CategoryParams, Features, SearchRules
from pallas_kernels.frontier import Sizes
from pallas_kernels.packing import WINDOW
from pallas_kernels.sparse_rows import SparseRows

WIDEST_WAVE = 256


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shapes of growing one tree.

    Nodes come in sibling pairs. Pair 0 is the root and a dummy; each split that is applied makes the next pair.

    Attributes:
        outputs: Values in a leaf.
        width: The most nodes that one wave splits. No result depends on it.
        axis: Under `shard_map`, the mesh axes that the rows are divided over.
        cells: For sparse rows on CUDA, the cells of a ragged histogram; else 0.
    """

    config: Config
    layout: Layout
    precision: Precision
    outputs: int = 1
    width: int = 1
    axis: Axis = None
    cells: int = 0

    @property
    def leaves(self) -> int:
        return self.config.leaf_limit

    @property
    def depth(self) -> int:
        if self.symmetric:
            return self.leaves.bit_length() - 1
        return min(self.config.max_depth or self.leaves, self.leaves - 1)

    @property
    def symmetric(self) -> bool:
        """Then a wave must be a whole level, so `width` is half the leaves."""
        return self.config.growth == "symmetric"

    @property
    def depthwise(self) -> bool:
        return self.config.growth != "leafwise"

    @property
    def parallel_width(self) -> int:
        """The width for a backend that splits many nodes at once. Wider leaf-wise waves waste more than they save."""
        widest = min(self.leaves // 2, 1 << min(self.depth - 1, 8))
        return min(1 << (widest - 1).bit_length(), WIDEST_WAVE if self.depthwise else 64)

    @property
    def speculative(self) -> bool:
        """Whether a wave can split nodes that the tree will not keep."""
        return not self.depthwise and self.width > 1

    @property
    def max_splits(self) -> int:
        """Splits that can be applied, kept or not."""
        return (self.leaves - 1) * (2 if self.speculative else 1)

    @property
    def nodes(self) -> int:
        """Room for nodes, with a whole wave to spare."""
        return 2 * (1 + self.max_splits + self.width)

    @property
    def by_depth(self) -> bool:
        """Whether each wave is all nodes of one depth and there are few, so that the loop can have a fixed count."""
        fits = self.width >= min(self.leaves // 2, 1 << min(self.depth - 1, 30))
        return self.depthwise and fits and self.depth <= self.leaves.bit_length() + 1

    @property
    def search_width(self) -> int:
        """The most pairs in a wave that are not too deep to be searched."""
        return min(self.width, 1 << max(self.depth - 2, 0)) if self.by_depth else self.width

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.leaves, self.width, self.search_width, self.max_splits, self.nodes, self.depthwise)

    @property
    def ragged(self) -> bool:
        """Whether a feature has a cell for each bin. Categories, levels and vector leaves are searched in windows."""
        return bool(self.cells) and not (self.layout.categorical or self.symmetric or self.outputs > 1)

    @property
    def histograms_shape(self) -> tuple[int, ...]:
        """One member's histograms. Pair p's smaller child takes slot p; the last slot stands for the root's parent."""
        slots = min(self.leaves, 1 << min(self.depth - 1, 30)) if self.depthwise else 1 + self.max_splits
        cells = (self.cells,) if self.ragged else (WINDOW, self.layout.packing.windows)
        return (slots + 1, self.precision.limbs * self.outputs, *cells, 2)

    @property
    def histogram_cells(self) -> int:
        return math.prod(self.histograms_shape)

    @property
    def category_words(self) -> int:
        return self.layout.largest(True) // 32 if self.layout.categorical else 0

    @functools.cached_property
    def features(self) -> Features:
        return Features(np.array(self.layout.sizes), self.layout.first_windows, self.layout.is_categorical)

    @functools.cached_property
    def signs(self) -> np.ndarray:
        """Each feature's monotone constraint."""
        return np.array(self.config.monotone_constraints or [0] * self.layout.num_features, np.float32)

    @functools.cached_property
    def interaction_sets(self) -> np.ndarray | None:
        """bool[sets, features] of the interaction constraints."""
        sets, features = self.config.interaction_constraints, np.arange(self.layout.num_features)
        return None if sets is None else np.stack([np.isin(features, each) for each in sets])

    @property
    def split_gain(self) -> SplitGain:
        return SplitGain(self.precision, self.outputs, bool(self.signs.any()))

    @property
    def search_rules(self) -> SearchRules:
        return search_rules(self.split_gain, self.config.max_cat_threshold)


class BinnedRows(NamedTuple):
    """The rows that all members share.

    Attributes:
        words: As in `Dataset`.
        columns: See `Packing.by_column`.
        level_counts: int32[categorical features], or None.
        edges: As in `Bins`. They tell how many bins each feature has.
    """

    words: Array
    columns: Array | None
    level_counts: Array | None
    edges: Array

    @property
    def value_bins(self) -> Array:
        """Each numeric feature's bins, less the one for missing values."""
        if isinstance(self.words, SparseRows):
            return self.words.bin_counts - 1
        return 1 + (self.edges != keys.BEYOND).sum(1, jnp.int32)


class LevelParams(NamedTuple):
    """What a level of a symmetric tree must gain, and the step of the noise on its gains."""

    min_gain: Array
    noise: Array


class TreeParams(NamedTuple):
    """One tree's traced settings, in the units of its integers.

    Attributes:
        constraints: The root's, with rows in place of `min_share` and `smoothing`: each node divides them by its own.
        tree_share: The share behind `features.in_tree`, for the cpu backend, which draws that sample itself.
        level: For a symmetric tree; else None.
    """

    constraints: SplitConstraints
    categories: CategoryParams | None
    max_leaves: Array
    max_depth: Array
    features: FeatureSample
    tree_share: Array
    level: LevelParams | None


def tree_params(plan: Plan, hyper: Hyper, integers: Quantised, rows: Array, seed: Array) -> TreeParams:
    """`hyper` for a tree with these integers, in this many active rows."""
    grad, hess = integers.grad_unit, integers.hess_unit
    bound = jnp.where(hyper.max_delta_step > 0, grad.over(hess).measure(hyper.max_delta_step), np.float32("inf"))
    constraints = SplitConstraints(
        reg_lambda=hess.measure(hyper.reg_lambda),
        reg_alpha=grad.measure(hyper.reg_alpha),
        min_weight=hess.measure(hyper.min_child_weight),
        min_gain=grad.times(grad).over(hess).measure(hyper.min_split_gain),
        # Rows are estimated from Hessians, and half a row less stands for LightGBM's rounding of that estimate.
        min_share=jnp.where(hyper.min_child_samples > 1, hyper.min_child_samples.astype(jnp.float32) - 0.5, 0),
        low=-bound,
        high=bound,
    )
    leaves = jnp.where(hyper.max_leaves > 0, jnp.minimum(hyper.max_leaves, plan.leaves), plan.leaves)
    depth, level = jnp.where(hyper.max_depth > 0, jnp.minimum(hyper.max_depth, plan.depth), plan.depth), None
    zero = jnp.float32(0)
    if plan.symmetric:
        depth = jnp.minimum(depth, floats.exponent(floats.as_float(leaves)))
        noise = random_cuts.noise_step(integers.values, rows, plan.precision, plan.outputs, plan.axis)
        leaves, level = 1 << depth, LevelParams(constraints.min_gain, floats.mul(noise, hyper.random_strength))
        # No node can refuse its level's split, so a node has no limits, and its gain may be negative.
        constraints = constraints._replace(min_weight=zero, min_share=zero, min_gain=jnp.float32("-inf"))
    elif hyper.path_smooth is not None and plan.outputs == 1:
        constraints = constraints._replace(smoothing=hyper.path_smooth, parent_value=zero, parent_share=zero)
    categories = CategoryParams(
        smoothing=hess.measure(hyper.cat_smooth),
        extra_lambda=hess.measure(hyper.cat_l2),
        min_level_rows=hyper.cat_smooth,
        min_group_rows=hyper.min_data_per_group,
        max_one_hot=hyper.max_cat_to_onehot,
    )
    return TreeParams(
        constraints=constraints,
        categories=categories if plan.layout.categorical else None,
        max_leaves=leaves,
        max_depth=depth,
        features=feature_sampling.sample_for_tree(plan.layout.num_features, hyper, seed),
        tree_share=hyper.colsample_bytree,
        level=level,
    )
