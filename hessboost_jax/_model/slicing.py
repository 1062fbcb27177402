"""A range of a model's rounds as a model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.resize import take_rounds
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import to_device
from hessboost_jax._settings import checks
from hessboost_jax._typing import Integer


def slice_rounds(model: Model, start: Integer, stop: Integer) -> Model:
    """The model that predicts as `predict(model, X, rounds=(start, stop))`, to the bit.

    The starting margin belongs to round 0, so a later slice starts from 0. A random forest keeps its start, and
    averages the slice. It is differentiable in the leaves.

    Args:
        model: A trained model.
        start: The first round to keep, from 0.
        stop: The first round to leave out. Either end may be traced, and is then clipped to the rounds in use.

    Returns:
        A model with room for `stop - start` rounds; or for as many as `model`, if an end is traced.

    Examples:
        >>> late = hb.slice_rounds(model, 4, 10)
        >>> late.max_rounds, np.array_equal(hb.predict(late, X), hb.predict(model, X, rounds=(4, 10)))
        (6, True)
    """
    check_single(model)
    limit = model.max_rounds if is_traced(model.num_rounds) else int(model.num_rounds)
    first, last = _end("start", start, limit), _end("stop", stop, limit)
    room = model.max_rounds if is_traced(first, last) else last - first
    if room < 0:
        raise ValueError(f"start must not be after stop; got {first} and {last}.")
    xp: Any = jnp if is_traced(model, first, last) else np
    model, first = jax.device_get(model), xp.maximum(first, np.int32(0))
    count = xp.maximum(xp.minimum(last, model.num_rounds), first) - first
    part = take_rounds(model, first + xp.arange(room, dtype=np.int32), count)
    part = part.replace(base=xp.where(model.averaged | (first == 0), model.base, 0))
    return jax.tree.map(to_device, part)


def _end(name: str, end: Any, limit: int) -> Any:
    if not is_traced(end):
        return checks.whole(name, end, 0, limit)
    if not isinstance(end, jax.Array) or end.ndim or not jnp.issubdtype(end.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer scalar; got {end!r}.")
    return end.astype(jnp.int32)
