"""Prediction with soft splits, which has a derivative in the features."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.inputs import check_features, is_encoded
from hessboost_jax._data.schema import Schema, device_keys, floor_keys, narrow, numeric_array
from hessboost_jax._model import soft_walk, traversal
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.predict import predict, read_offset, treats_rows_alone
from hessboost_jax._numerics import floats, keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import is_tracing, program, to_device
from hessboost_jax._settings import checks
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import ArrayLike, Features, RowValues, Scalar

_COST = 32
"""As `Work.cost`."""


def soft_predict(
    model: Model,
    X: Features,
    temperature: Scalar | ArrayLike,
    *,
    raw: bool = False,
    straight_through: bool = False,
    offset: Scalar | RowValues | None = None,
) -> Array:
    """Predictions with soft splits: differentiable in `X`, and in the leaves, `temperature` and `offset`.

    A numeric split sends the share sigmoid((threshold - x) / temperature) of a row left, and the rest right. A tree
    gives the mean of its leaves by those shares. Categories, missing values, wide columns, and infinite values or
    thresholds stay hard. Every row visits every split. Unlike `predict`'s, the last bits may differ between devices
    and batch sizes.

    Args:
        model: A trained model.
        X: As for `predict`. It has a derivative if it is an array of floats.
        temperature: A number, or one for each feature, in the feature's units. At 0 a feature's splits are hard. A
            traced one that is negative or not finite gives NaN.
        raw: Return margins, without the link.
        straight_through: Return the bits of `predict`, with the derivatives of the soft prediction.
        offset: As for `predict`.

    Returns:
        float32, shaped as `predict`'s result.

    Examples:
        >>> slopes = jax.grad(lambda x: hb.soft_predict(model, x, 0.2).sum())(X)
        >>> slopes.shape, int(slopes.mean(0).argmax())
        ((200, 3), 0)
    """
    check_single(model)
    raw, straight_through = checks.flag("raw", raw), checks.flag("straight_through", straight_through)
    x = check_features(model.schema, X)
    smooth = _without_lenient_tables(model, x)
    temperature, shift = _temperatures(smooth.schema, temperature), read_offset(model, x, offset)
    blocks = soft_walk.CPU_BLOCKS if jax.default_backend() == "cpu" else soft_walk.DEVICE_BLOCKS

    def of_block(model: Model, x: Any, offset: Any) -> Array:
        # Axes of size 1 in place of the rows' tell `where_rows_lie` not to divide it.
        by_feature = temperature.reshape(*[1] * (x.ndim - 1), -1)
        return where_rows_lie(_soft_predict, model, x, by_feature, offset, static=(raw, blocks))

    def soft() -> Array:
        work = Work(cost=_COST, pads=treats_rows_alone(model, raw))
        return in_blocks(smooth, of_block, x, work, shift, temperature)

    if not straight_through:
        return soft()
    fixed = model.replace(leaves=lax.stop_gradient(model.leaves)) if is_traced(model.leaves) else model
    hard = predict(fixed, X, raw=raw, offset=offset)
    return _with_derivative_of(hard, soft()) if is_tracing() else hard


@jax.custom_jvp
def _with_derivative_of(value: Any, other: Any) -> Any:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (_with_derivative_of(*primals), tangents[1]))


def _temperatures(schema: Schema, temperature: Any) -> Any:
    """float32[features], with 0 for the columns whose keys are not their values."""
    if is_traced(temperature) and isinstance(temperature, list | tuple):
        temperature = jnp.stack([floats.as_float(each) for each in temperature])
    if hasattr(type(temperature), "iloc") and schema.names and set(temperature.index) == set(schema.names):
        temperature = temperature[list(schema.names)]  # Such as `frame.std()`, which is matched by name as a frame is.
    temperature = narrow(numeric_array("temperature", jax.device_get(temperature)))
    if temperature.shape not in ((), (schema.num_features,)):
        raise ValueError(
            f"temperature must be a number or have shape ({schema.num_features},), one for each feature; got "
            f"{temperature.shape}."
        )
    hard = np.isin(np.arange(schema.num_features), [*schema.categorical, *schema.tables])
    result = keys.namespace(temperature).where(hard, np.float32(0), temperature)
    if not is_traced(temperature) and not np.all(np.isfinite(result) & (result >= 0)):
        raise ValueError(f"temperature must be finite and not negative; got {temperature}.")
    return result


def _without_lenient_tables(model: Model, x: Any) -> Model:
    """An imported model with its float64 thresholds as float32 ones, which divide float32 features alike.

    LightGBM's thresholds are all in tables, though its columns need no such width. They would all stay hard.
    """
    schema = model.schema
    if not (schema.lenient and schema.takes_float32):
        return model
    if is_encoded(schema, x):
        raise TypeError(
            "X is encoded, which keeps only the order of this model's numeric features, but soft splits need their "
            "values. Pass X as float32."
        )
    xp: Any = jnp if is_traced(model.trees) else np
    feature, threshold = xp.asarray(model.trees.feature), xp.asarray(model.trees.threshold)
    # One list for all columns, in which each table has an entry below all values before it, and one above after it.
    sizes = np.array([len(schema.tables.get(column, ())) for column in range(schema.num_features)], np.int32)
    parts = (floor_keys(schema.tables.get(column, np.zeros(0))) for column in range(schema.num_features))
    floors = np.concatenate([[-keys.BEYOND, *part, keys.BEYOND] for part in parts]).astype(np.int32)
    first, size = (xp.asarray(array)[feature] for array in (np.cumsum(sizes + 2, dtype=np.int32) - sizes - 1, sizes))
    floor = xp.asarray(floors)[first + xp.clip(threshold, -1, size)]
    threshold = xp.where(xp.isin(feature, np.array(schema.lenient, np.int32)), floor, threshold)
    return model.replace(
        trees=model.trees.replace(threshold=to_device(threshold)),
        schema=dataclasses.replace(schema, tables={}, lenient=()),
    )


@program(static=(4, 5))
def _soft_predict(
    model: Model, x: Array, temperature: Array, offset: Array | None, raw: bool, blocks: soft_walk.Blocks
) -> Array:
    batch, temperature = x.shape[:-1], temperature.reshape(-1)
    x = x.reshape(math.prod(batch), x.shape[-1])
    own_keys, trusted = device_keys(model.schema, lax.stop_gradient(x))
    values = x if x.dtype == np.float32 else keys.from_keys(own_keys)
    sums = soft_walk.add_rounds(model, traversal.model_keys(model, own_keys), values, temperature, blocks)
    margin = traversal.finish_sums(model, traversal.start_sums(model, x.shape[0]) + sums, model.num_rounds)
    sound = (jnp.isfinite(temperature) & (temperature >= 0)).all()
    # A product, so that the derivatives are NaN too.
    margin *= jnp.where(sound if trusted is None else sound & trusted[None], np.float32(1), np.float32("nan"))
    margin = model.head.by_row(margin)
    if offset is not None:
        margin = portable.add(margin, jnp.broadcast_to(offset, (*batch, *margin.shape[1:])).reshape(margin.shape))
    result = margin if raw else model.head.apply_link(margin)
    return jax.tree.map(lambda array: array.reshape(*batch, *array.shape[1:]), result)
