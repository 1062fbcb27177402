"""Prediction."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data import row_arrays
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.inputs import check_features, prepare
from hessboost_jax._data.schema import Schema, device_keys, narrow, numeric_array
from hessboost_jax._data.unseen import check_levels
from hessboost_jax._model import traversal
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.summation import sum_rounds, sum_stages
from hessboost_jax._model.walks import Walker
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import BackendName, Features, Integer, RowValues, Scalar
from pallas_kernels.runtime.backends import BACKENDS

_ALL_ROUNDS_COST = 4
"""Of the walk that keeps every round's result, as `Work.cost`."""


def encode(model: Model | Bins, X: Features) -> np.ndarray | Array:
    """`X` as an array that keeps its meaning through `jit` and export, for a model or for bins.

    Args:
        model: A trained model, or the result of `fit_bins`.
        X: As for `predict`.

    Returns:
        A dense array. It is float32[..., features] unless some column is wide, or holds named levels or times. Then it
        is uint32[..., features + 1], and ends in a tag of the model's columns: a jitted `predict` gives NaN for rows
        that were encoded for other ones.

    Examples:
        >>> encoded = hb.encode(model, X.astype(np.float64))
        >>> print(encoded.dtype, encoded.shape)
        float32 (200, 3)
    """
    schema = schema_of(model)
    x = check_features(schema, X)
    check_levels(schema, model.levels, x)
    # The result's type must not depend on where `X` lies, as an exported function takes just one.
    on_device = isinstance(x, jax.Array) and not is_traced(x)
    return prepare(schema, np.asarray(x) if on_device and schema.lenient else x)


def schema_of(model: Model | Bins) -> Schema:
    if not isinstance(model, Model | Bins):
        raise TypeError(f"model must be a hessboost_jax.Model or Bins; got {type(model).__name__}.")
    return model.schema


def predict(
    model: Model,
    X: Features,
    *,
    raw: bool = False,
    rounds: Integer | Sequence[Integer] | None = None,
    offset: Scalar | RowValues | None = None,
    backend: BackendName = "auto",
) -> Array:
    """The model's predictions for features [..., features].

    It is a pure function, differentiable in the model's leaves and in `offset`. Its gradient in `X` is zero.

    Args:
        model: A trained model.
        X: An array with any leading axes, a single row, a data frame or a SciPy sparse matrix. Under `jit`, pass
            `encode(model, X)` unless `X` is an array and the model has no wide columns.
        raw: Return margins, without the link.
        rounds: Use only the first so many rounds, or a pair `(start, stop)`. They may be traced. The starting margin
            belongs to round 0, so the margins of adjacent ranges add up. A random forest averages the range, and
            always adds its start.
        offset: Added to the margins: a number, one per row, or one per row and output.
        backend: As in `Config`.

    Returns:
        float32[...], or [..., outputs] for a model with an axis of outputs. A classifier gives probabilities. A
        link of your own may return a pytree of arrays with the rows first.

    Examples:
        >>> hb.predict(model, X).shape
        (200,)
        >>> early, late = (hb.predict(model, X, raw=True, rounds=ends) for ends in [(0, 4), (4, 10)])
        >>> np.allclose(early + late, hb.predict(model, X, raw=True), atol=1e-5)
        True
    """
    check_single(model)
    chosen, raw = checks.choice("backend", backend, BACKENDS), checks.flag("raw", raw)
    x, ends = check_features(model.schema, X), _range(model, rounds)
    offset = read_offset(model, x, offset)

    def of_block(model: Model, x: Any, offset: Any) -> Array:
        return where_rows_lie(_predict, model, x, ends, offset, static=(raw, False, chosen))

    return in_blocks(model, of_block, x, Work(pads=treats_rows_alone(model, raw), splits_only=True), offset, ends)


def predict_stages(
    model: Model,
    X: Features,
    *,
    raw: bool = False,
    offset: Scalar | RowValues | None = None,
    backend: BackendName = "auto",
) -> Array:
    """The predictions after each round, in one pass. The arguments are those of `predict`.

    Returns:
        float32[max_rounds, ...], each entry shaped as `predict`'s result. Unused rounds repeat the last.

    Examples:
        >>> stages = hb.predict_stages(model, X)
        >>> stages.shape, np.array_equal(stages[-1], hb.predict(model, X))
        ((10, 200), True)
    """
    check_single(model)
    chosen, raw = checks.choice("backend", backend, BACKENDS), checks.flag("raw", raw)
    x = check_features(model.schema, X)
    offset = read_offset(model, x, offset)

    def of_block(model: Model, x: Any, offset: Any) -> Array:
        return where_rows_lie(_predict, model, x, None, offset, static=(raw, True, chosen), dimension=1)

    work = Work(1, 0, _ALL_ROUNDS_COST, treats_rows_alone(model, raw), splits_only=True)
    return in_blocks(model, of_block, x, work, offset)


def leaf_index(model: Model, X: Features, *, backend: BackendName = "auto") -> Array:
    """The leaf that each row reaches in each tree: LightGBM's `pred_leaf`. The arguments are those of `predict`.

    Returns:
        int32[..., max_rounds * trees per round]; 0 in unused rounds.

    Examples:
        >>> hb.leaf_index(model, X).shape
        (200, 10)
    """
    check_single(model)
    chosen, x = checks.choice("backend", backend, BACKENDS), check_features(model.schema, X)

    def of_block(model: Model, x: Any, _: None) -> Array:
        return where_rows_lie(_leaf_index, model, x, static=(chosen,))

    return in_blocks(model, of_block, x, Work(0, 1, _ALL_ROUNDS_COST, splits_only=True))


def treats_rows_alone(model: Model, raw: bool) -> bool:
    """A user's link sees all the rows of a call, and may mix them."""
    return raw or model.head.link != "custom"


def _range(model: Model, rounds: Any) -> tuple[Any, Any] | None:
    if rounds is None:
        return None
    ends = tuple(rounds) if isinstance(rounds, tuple | list) else (0, rounds)
    if len(ends) != 2:
        raise ValueError(f"rounds must be a count or a pair (start, stop); got {rounds!r}.")
    if any(is_traced(end) and (end.ndim or not jnp.issubdtype(end.dtype, jnp.integer)) for end in ends):
        raise TypeError(f"rounds must be integer scalars; got {rounds!r}.")
    limit = model.max_rounds if is_traced(model.num_rounds) else int(model.num_rounds)
    start, stop = (end if is_traced(end) else checks.whole("rounds", end, 0, limit) for end in ends)
    if not is_traced(start, stop) and start > stop:
        raise ValueError(f"rounds must not start after it stops; got {rounds!r}.")
    return start, stop


def read_offset(model: Model, x: Any, offset: Any) -> Any:
    """The caller's offset, checked, in a shape that broadcasts against the margins of `x`."""
    if offset is None:
        return None
    offset, batch = narrow(numeric_array("offset", row_arrays.from_frame("offset", offset))), x.shape[:-1]
    full = batch if model.head.flat else (*batch, model.num_outputs)
    if offset.shape == (*batch, 1):
        offset = offset.reshape(batch)
    if offset.shape not in ((), batch, full):
        raise ValueError(f"offset must be a number or have shape {full}; got {offset.shape}.")
    return model.head.spread(offset.reshape(offset.shape + (1,) * (len(full) - offset.ndim)))


def _keys(model: Model, x: Array) -> tuple[Array, Array | None]:
    values, trusted = device_keys(model.schema, lax.stop_gradient(x).reshape(math.prod(x.shape[:-1]), x.shape[-1]))
    return traversal.model_keys(model, values), trusted


@program(static=(4, 5, 6), most=48)
def _predict(
    model: Model,
    x: Array,
    ends: tuple[Array, Array] | None,
    offset: Array | None,
    raw: bool,
    stages: bool,
    backend: str,
) -> Array:
    keys, trusted = _keys(model, x)
    start, stop = (jnp.int32(0), model.num_rounds) if ends is None else ends
    used = traversal.rounds_between(model, start, stop)
    sums = sum_stages(model, keys, backend) if stages else sum_rounds(model, keys, start, stop, backend)
    count = jnp.cumsum(used, dtype=jnp.int32)[:, None, None] if stages else used.sum(dtype=jnp.int32)
    margin = traversal.finish_sums(model, sums, count)
    if trusted is not None:
        margin = jnp.where(trusted, margin, np.float32("nan"))
    shape = (*x.shape[:-1], *model.head.shape(1)[1:])

    def with_leading_axes(result: Array) -> Array:
        if jnp.shape(result)[:1] != keys.shape[:1]:
            raise ValueError(f"The link must return arrays with the rows first; one has shape {jnp.shape(result)}.")
        return result.reshape(*x.shape[:-1], *result.shape[1:])

    def finish(margin: Array) -> Array:
        margin = model.head.by_row(margin)
        if offset is not None:
            margin = portable.add(margin, jnp.broadcast_to(offset, shape).reshape(margin.shape))
        return jax.tree.map(with_leading_axes, margin if raw else model.head.apply_link(margin))

    return jax.vmap(finish)(margin) if stages else finish(margin)


@program(static=(2,))
def _leaf_index(model: Model, x: Array, backend: str) -> Array:
    keys, trusted = _keys(model, x)
    leaf = lax.collapse(Walker(backend, model.schema.categorical).leaf_indices(model.trees, keys), 0, 2)
    return (leaf if trusted is None else jnp.where(trusted, leaf, -1)).T.reshape(*x.shape[:-1], leaf.shape[0])
