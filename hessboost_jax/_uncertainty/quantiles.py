"""Quantiles of a predicted distribution."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.inputs import check_features
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._model.blocks import Work, in_blocks
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._model.predict import _predict, read_offset, treats_rows_alone
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced, off_mesh
from hessboost_jax._objectives.links import DISTRIBUTIONS
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._sharding.rowwise import where_rows_lie
from hessboost_jax._typing import ArrayLike, BackendName, Features, RowValues, Scalar
from hessboost_jax._uncertainty.normal import standard_quantile
from pallas_kernels.runtime.backends import BACKENDS


def predict_quantiles(
    model: Model,
    X: Features,
    levels: Scalar | ArrayLike,
    *,
    offset: Scalar | RowValues | None = None,
    backend: BackendName = "auto",
) -> Array:
    """Quantiles of the label, for a model of a distribution. It is a pure function, with the same bits everywhere.

    Args:
        model: A model with the objective "normal" or "lognormal".
        X: As for `predict`.
        levels: A list of chances strictly between 0 and 1, or one. If they are traced, any other value gives NaN.
        offset: As for `predict`.
        backend: As in `Config`.

    Returns:
        float32[..., levels], or [...] for one number. They are on the label's scale, for "lognormal" too.

    Examples:
        >>> normal = hb.fit(X, y, hb.Config(objective="normal"), num_rounds=10)
        >>> quantiles = hb.predict_quantiles(normal, X, [0.1, 0.5, 0.9])
        >>> quantiles.shape, np.array_equal(quantiles[:, 1], hb.predict(normal, X)[:, 0])
        ((200, 3), True)
    """
    check_single(model)
    if (link := model.head.link) not in DISTRIBUTIONS:
        advice = "predict gives its quantiles" if model.head.objective == "quantile" else "conformal needs none"
        raise ValueError(
            f"predict_quantiles needs a model of a distribution, with objective {' or '.join(map(repr, DISTRIBUTIONS))}"
            f". This one has {model.head.objective!r}; {advice}."
        )
    x = check_features(model.schema, X)
    return after_predict(model, x, offset, backend, _quantiles, _read_levels(levels), link)


def _read_levels(levels: Any) -> Any:
    levels = narrow(numeric_array("levels", jnp.asarray(levels) if is_traced(levels) else levels))
    if levels.ndim > 1:
        raise ValueError(f"levels must be a number or a list of them; got shape {levels.shape}.")
    if not is_traced(levels) and not np.all((np.asarray(levels) >= floats.TINY) & (np.asarray(levels) < 1)):
        raise ValueError(f"levels must lie strictly between 0 and 1 in float32; got {levels}.")
    return levels


def after_predict(
    model: Model, x: Any, offset: Any, backend: str, finish: Callable[..., Any], arrays: Any, *static: Any
) -> Any:
    """`finish(predictions, arrays, *static)` for checked features, on the blocks and with the programs of `predict`."""
    settings, arrays = (False, False, checks.choice("backend", backend, BACKENDS)), off_mesh(arrays)

    def of_block(model: Model, x: Any, offset: Any) -> Any:
        return finish(where_rows_lie(_predict, model, x, None, offset, static=settings), arrays, *static)

    work = Work(pads=treats_rows_alone(model, False))
    return in_blocks(model, of_block, x, work, read_offset(model, x, offset), arrays)


def at_deviations(predicted: Array, deviations: Array, link: str) -> Array:
    """[..., *deviations.shape]: the label at so many standard deviations from the mean, for predictions [..., 2]."""
    mean, sd = (predicted[(..., column, *[None] * deviations.ndim)] for column in range(2))
    value = portable.add(mean, portable.mul(sd, lax.broadcast_to_rank(deviations, sd.ndim)))
    return portable.exp(value) if link == "lognormal" else value


@program(static=(2,))
def _quantiles(predicted: Array, levels: Array, link: str) -> Array:
    return at_deviations(predicted, standard_quantile(levels), link)
