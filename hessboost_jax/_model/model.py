"""The one model type."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.schema import Schema
from hessboost_jax._data.thresholds import threshold_values
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import Replaceable, is_traced, pytree, static
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike


@pytree
class Trees(Replaceable):
    """The structure of trees with room for L leaves. In a model every array has leading axes [rounds, trees].

    Split i is the i-th that one-at-a-time growth makes. Its left side keeps the number of the leaf that it divides and
    its right side is leaf i + 1. Entries past `num_leaves` are zero. Floats are stored as their bits, so that leaf
    values are the only arrays an optimiser can move; `Model` has properties that read them.

    Attributes:
        feature: int32[L - 1].
        threshold: int32[L - 1]. A numeric value goes left if its key is at most this; 0 in a categorical split.
        missing_left: bool[L - 1].
        left: int32[L - 1]. A later split's number, or the complement (`~leaf`) of a leaf's.
        right: int32[L - 1], as `left`.
        categories: int32[L - 1, words], or None without categorical features. Bit i is set if level i of
            `Model.levels`, counted from 1, goes left. Bit 0 is for levels that are not there.
        gain: The bits of float32[L - 1].
        leaf_rows: int32[L], the sampled training rows in each leaf.
        leaf_hessian: The bits of float32[L], their sum of Hessians, averaged over a vector leaf's outputs.
        num_leaves: int32. 1 for a tree with no split, and 0 in an unused round.
        depth: int32, splits on the longest path.
    """

    feature: Array
    threshold: Array
    missing_left: Array
    left: Array
    right: Array
    categories: Array | None
    gain: Array
    leaf_rows: Array
    leaf_hessian: Array
    num_leaves: Array
    depth: Array

    def __repr__(self) -> str:
        return f"Trees(shape={getattr(self.leaf_rows, 'shape', '?')}, categorical={self.categories is not None})"


@pytree
class Model(Replaceable):
    """A boosted forest in a buffer of fixed size. It is a pytree whose only float array is `leaves`.

    A round has one tree per output with one value in each leaf, or one tree with all outputs in each leaf.

    Its other floats are stored as integers, out of an optimiser's reach. Read them as `starting_margin`, `shrinkage`,
    `split_thresholds`, `split_gains` and `leaf_hessians`. These also take a stack of models.

    Attributes:
        trees: The splits.
        leaves: float32[rounds, trees, leaves, values], with the learning rate already in them.
        rates: The bits of float32[rounds]: the factor that each round's leaves have been shrunk by.
        base: The bits of float32[outputs], the margin before the first tree.
        levels: int32[categorical features, 32 * words - 1], or None: each feature's sorted keys, padded with `BEYOND`.
        num_rounds: int32, the rounds in use. It also numbers the next round for the random draws.
        averaged: Whether the trees' sum is divided by their number, as in a random forest.

    Examples:
        >>> model
        Model(objective='regression', features=3, outputs=1, rounds=10)
        >>> bool(np.isclose(model.starting_margin[0], y.mean()))
        True
        >>> print(model.shrinkage[0], model.leaf_hessians[0, 0].sum())
        0.1 200.0
        >>> model.split_thresholds.shape, model.split_gains.shape
        ((10, 1, 30), (10, 1, 30))
    """

    trees: Trees
    leaves: Array
    rates: Array
    base: Array
    levels: Array | None
    num_rounds: Array
    schema: Schema = static()
    head: OutputSpec = static()
    averaged: bool = static(default=False)

    @property
    def max_rounds(self) -> int:
        """The capacity of the buffer."""
        return self.leaves.shape[-4]

    @property
    def num_features(self) -> int:
        """The columns of `X`."""
        return self.schema.num_features

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the columns, or None if the model was trained without any."""
        return self.schema.names

    @property
    def num_outputs(self) -> int:
        """The margins of each row."""
        return self.head.outputs

    @property
    def starting_margin(self) -> Array:
        """float32[outputs]: the margin before the first tree."""
        return floats.from_bits(self.base)

    @property
    def shrinkage(self) -> Array:
        """float32[rounds]: the factor already in each round's leaves. It is the learning rate, as DART rescaled it."""
        return floats.from_bits(self.rates)

    @property
    def split_thresholds(self) -> Array | np.ndarray:
        """[rounds, trees, leaves - 1]: a value of feature `trees.feature` goes left if it is at most this.

        It is NaN for a categorical split, whose levels `tree_table` lists, and for an unused one. Times are in seconds.
        A column that is not wide is rounded to float32 before it is compared.

        The type holds every threshold exactly. It is float32, and works under `jit`, unless a numeric column is wide.
        Then it is a NumPy array that cannot be traced: float64, or Python numbers if float64 would round an integer.
        """
        return threshold_values(self.schema, self.trees.feature, self.trees.threshold, self.trees.num_leaves)

    @property
    def split_gains(self) -> Array:
        """float32[rounds, trees, leaves - 1]: each split's gain; 0 for an unused one."""
        return floats.from_bits(self.trees.gain)

    @property
    def leaf_hessians(self) -> Array:
        """float32[rounds, trees, leaves]: each leaf's sum of Hessians over its sampled training rows; 0 if unused."""
        return floats.from_bits(self.trees.leaf_hessian)

    def __repr__(self) -> str:
        known = isinstance(self.num_rounds, np.ndarray | jax.Array) and not is_traced(self.num_rounds)
        rounds = np.asarray(self.num_rounds).tolist() if known else "?"
        return (
            f"Model(objective={self.head.objective!r}, features={self.num_features}, outputs={self.num_outputs}, "
            f"rounds={rounds})"
        )


def empty_model(
    schema: Schema,
    head: OutputSpec,
    base: Array,
    levels: Array | None,
    shape: tuple[int, int, int, int],
    averaged: bool,
) -> Model:
    """A model with no trees yet, whose `leaves` have the given shape."""
    *batch, size, _ = shape

    def zeros(*tail: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((*batch, *tail), dtype)

    trees = Trees(
        **{name: zeros(size - 1) for name in ("feature", "threshold", "left", "right", "gain")},
        missing_left=zeros(size - 1, dtype=bool),
        categories=None if levels is None else zeros(size - 1, (levels.shape[1] + 1) // 32),
        leaf_rows=zeros(size),
        leaf_hessian=zeros(size),
        num_leaves=zeros(),
        depth=zeros(),
    )
    return Model(
        trees=trees,
        leaves=jnp.zeros(shape, jnp.float32),
        rates=jnp.zeros(shape[0], jnp.int32),
        base=floats.to_bits(base),
        levels=levels,
        num_rounds=jnp.zeros((), jnp.int32),
        schema=schema,
        head=head,
        averaged=averaged,
    )


def map_rounds(function: Callable[[Any], Any], model: Model) -> Model:
    """Applies `function` to every array that has a leading axis of rounds."""
    trees, values, rates = jax.tree.map(function, (model.trees, model.leaves, model.rates))
    return model.replace(trees=trees, leaves=values, rates=rates)


def check_single(model: Model) -> None:
    """Raises unless `model` is one model, not a stack of them."""
    checks.instance("model", model, Model)
    if model.leaves.ndim != 4:
        raise ValueError(
            f"model is a stack of models with leading shape {model.leaves.shape[:-4]}. Use jax.vmap, or take one "
            "member: jax.tree.map(lambda array: array[i], model)."
        )


def rounds_on_host(model: Model, action: str) -> int:
    """`model.num_rounds` as an int, for an `action` that cannot be traced."""
    check_single(model)
    if is_traced(model.num_rounds):
        raise TypeError(f"{action} needs the number of rounds on the host; call it outside jit and vmap.")
    return int(model.num_rounds)


def trim(model: Model) -> Model:
    """Drops the unused rounds of the buffer. It cannot be traced.

    Returns:
        A model with the same predictions, whose `max_rounds` is its `num_rounds`.

    Examples:
        >>> state.model.max_rounds, hb.trim(state.model).max_rounds
        (128, 0)
    """
    rounds = rounds_on_host(model, "trim")
    if is_traced(model):
        return map_rounds(lambda array: array[:rounds], model)
    # Slicing on the host compiles nothing.
    return jax.device_put(map_rounds(lambda array: array[:rounds], jax.device_get(model)))


def leaves(model: Model) -> Array:
    """The leaf values: the trainable part of a model.

    Returns:
        float32[rounds, trees, leaves, values], with the learning rate already in them.

    Examples:
        >>> hb.leaves(model).shape
        (10, 1, 31, 1)
    """
    checks.instance("model", model, Model)
    return model.leaves


def with_leaves(model: Model, leaves: ArrayLike) -> Model:
    """Replaces the leaf values. It is differentiable in them.

    Args:
        model: A trained model.
        leaves: Values of the shape that `leaves(model)` has.

    Returns:
        A model with the same splits and these leaves.

    Examples:
        >>> flat = hb.with_leaves(model, jnp.zeros_like(hb.leaves(model)))
        >>> bool((hb.predict(flat, X) == model.starting_margin).all())
        True
    """
    checks.instance("model", model, Model)
    values = jnp.asarray(leaves, jnp.float32)
    if values.shape != model.leaves.shape:
        raise ValueError(f"leaves must have shape {model.leaves.shape}, as leaves(model) has; got {values.shape}.")
    return model.replace(leaves=values)
