"""Split conformal prediction: a model's own interval, widened by what held-out rows needed.

A point model's own interval has no width, so its score, the absolute residual, is a case of that of conformalised
quantile regression (Romano, Patterson and Candès, 2019): max(low - y, y - high).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data import row_arrays
from hessboost_jax._data.inputs import check_features
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._model.model import Model, check_single
from hessboost_jax._numerics import floats, keys
from hessboost_jax._numerics.pytrees import is_traced, pytree, static
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.links import DISTRIBUTIONS, OutputSpec
from hessboost_jax._programs.program import program, to_device
from hessboost_jax._settings import checks
from hessboost_jax._typing import BackendName, Features, RowValues, Scalar
from hessboost_jax._uncertainty.normal import standard_quantile
from hessboost_jax._uncertainty.quantiles import after_predict, at_deviations

_SLACK = 1e-12
"""Taken off the coverage, so that 100 * 0.07, which is 7.000000000000001 in float64, gives the 7th score."""


@pytree
class Calibration:
    """What `conformal` found for one model. It is a pytree, and can be pickled or rebuilt from its fields.

    Attributes:
        widening: float32, added to each side of the model's own interval. It is negative if that was too wide.
        coverage: float32, the chance that an interval holds its label.
        objective: That of the model.
    """

    widening: Array
    coverage: Array
    objective: str = static()


class _Ends(NamedTuple):
    """Where predictions have a model's own interval.

    Attributes:
        head: The model's.
        low: The output that is the lower end, unless they are of a distribution.
        high: That of the upper end.
    """

    head: OutputSpec
    low: int = 0
    high: int = 0


def conformal(
    model: Model,
    X: Features,
    y: RowValues,
    *,
    coverage: float = 0.9,
    offset: Scalar | RowValues | None = None,
    backend: BackendName = "auto",
) -> Calibration:
    """Calibrates a model's intervals on rows that it was not trained, stopped or tuned on.

    A row's score is how far its label lies outside the model's own interval. That is the prediction of a point model;
    from the lowest to the highest level of a model of quantiles; and the central `coverage` of a distribution. Of n
    scores the ceil((n + 1) * coverage)-th smallest is kept. It is a pure function, with the same bits everywhere.

    Args:
        model: A model of one numeric target.
        X: Held-out rows, as for `predict`. It takes coverage / (1 - coverage) of them or more.
        y: Their labels. If they are traced, one that is not finite makes the `widening` NaN.
        coverage: The least chance that a new row's interval holds its label, if it is drawn as these were. Static.
        offset: As for `predict`.
        backend: As in `Config`.

    Returns:
        A `Calibration`, for `predict_interval` with the same model.

    Examples:
        >>> held_out = np.random.default_rng(1).normal(size=(200, 3))
        >>> calibration = hb.conformal(model, held_out, 2 * held_out[:, 0] + held_out[:, 1], coverage=0.8)
        >>> print(calibration.coverage, calibration.widening > 0)
        0.8 True
    """
    check_single(model)
    ends, coverage = _find_ends(model.head), checks.real("coverage", coverage, 0, 1)
    x = check_features(model.schema, X)
    rank, y = _rank(math.prod(x.shape[:-1]), coverage), _read_labels(y, x.shape[:-1])
    low, high = after_predict(model, x, offset, backend, _interval, (np.float32(coverage), None), ends)
    if is_traced(low, y):
        widening = _ranked_score(low, high, y, rank)
    else:
        # NumPy subtracts as the device does, and compiles nothing for the number of rows.
        low, high, y = (
            np.where(np.abs(each) < floats.TINY, 0, each).ravel() for each in jax.device_get((low, high, y))
        )
        row_arrays.refuse_rows("The predictions", low, ~np.isnan(low) & ~np.isnan(high), "numbers")
        score = np.partition(np.maximum(low - y, y - high), rank - 1)[rank - 1]
        widening = to_device(np.array(score if abs(score) >= floats.TINY else 0, np.float32))
    return Calibration(
        widening=widening, coverage=to_device(np.array(coverage, np.float32)), objective=model.head.objective
    )


def predict_interval(
    model: Model,
    X: Features,
    calibration: Calibration,
    *,
    offset: Scalar | RowValues | None = None,
    backend: BackendName = "auto",
) -> tuple[Array, Array]:
    """Intervals that hold the labels with the calibrated chance. It is a pure function, with the same bits everywhere.

    Args:
        model: The model that was calibrated.
        X: As for `predict`.
        calibration: From `conformal`.
        offset: As for `predict`.
        backend: As in `Config`.

    Returns:
        `low` and `high`, float32[...]. Where they would cross, both are their midpoint.

    Examples:
        >>> new = np.random.default_rng(1).normal(size=(400, 3))
        >>> labels = 2 * new[:, 0] + new[:, 1]
        >>> calibration = hb.conformal(model, new[:200], labels[:200], coverage=0.9)
        >>> low, high = hb.predict_interval(model, new[200:], calibration)
        >>> bool(0.8 < np.mean((low <= labels[200:]) & (labels[200:] <= high)) < 1)
        True
    """
    check_single(model)
    checks.instance("calibration", calibration, Calibration)
    if calibration.objective != model.head.objective:
        raise ValueError(
            f"calibration is of a model with objective {calibration.objective!r}, but this one has "
            f"{model.head.objective!r}. Call conformal with this model."
        )
    numbers = tuple(narrow(numeric_array("calibration", each)) for each in (calibration.coverage, calibration.widening))
    if any(each.ndim for each in numbers):
        raise ValueError(f"calibration is a stack, with leading shape {numbers[1].shape}. Use jax.vmap.")
    x = check_features(model.schema, X)
    return after_predict(model, x, offset, backend, _interval, numbers, _find_ends(model.head))


def _find_ends(head: OutputSpec) -> _Ends:
    if head.link in DISTRIBUTIONS:
        return _Ends(head)
    if head.objective in DEFINITIONS and (kind := DEFINITIONS[head.objective].kind) != "regression":
        raise ValueError(f"Intervals are for regression, but objective {head.objective!r} is for {kind}.")
    if head.objective == "quantile" and head.quantiles:
        levels = sorted(head.quantiles) if head.link == "sorted" else head.quantiles
        return _Ends(head, int(np.argmin(levels)), int(np.argmax(levels)))
    if head.outputs > 1:
        raise ValueError(
            f"Intervals are for one target, but this model of objective {head.objective!r} has {head.outputs} outputs, "
            "which are not quantiles. Train a model for each target."
        )
    margins = jax.ShapeDtypeStruct(head.shape(2), np.float32)
    if head.link == "custom" and getattr(jax.eval_shape(head.apply_link, margins), "shape", None) != margins.shape:
        raise ValueError(
            "Intervals need one prediction for each row, so the model's link must keep the margins' shape."
        )
    return _Ends(head)


def _rank(rows: int, coverage: float) -> int:
    """Which score is kept, counted from 1."""
    if not isinstance(rows, int):
        raise ValueError(f"conformal needs a fixed number of rows, to check that they are enough; got {rows}.")
    share = coverage * (1 - _SLACK)
    if (rank := math.ceil((rows + 1) * share)) > rows:
        raise ValueError(
            f"Too few calibration rows: a coverage of {coverage} needs at least {math.ceil(share / (1 - share)):,}, "
            f"and X has {rows:,}. Hold out more rows, or lower the coverage."
        )
    return rank


def _read_labels(y: Any, batch: tuple[int, ...]) -> Any:
    y = narrow(numeric_array("y", row_arrays.from_frame("y", y)))
    if y.shape not in (batch, (*batch, 1)):
        raise ValueError(f"y must have one label for each row of X, in shape {batch}; got {y.shape}.")
    if not is_traced(y):
        y = np.asarray(y)
        row_arrays.refuse_rows("y", y.ravel(), np.isfinite(y.ravel()), "finite in float32")
    return y.reshape(batch)


@program(static=(2,))
def _interval(predicted: Array, numbers: tuple[Array, Array | None], ends: _Ends) -> tuple[Array, Array]:
    """For a coverage and a widening; without the latter, the model's own interval."""
    (coverage, widening), head = numbers, ends.head
    if head.link in DISTRIBUTIONS:
        deviations = standard_quantile(portable.mul(portable.add(1, -coverage), 0.5))
        low, high = (at_deviations(predicted, each, head.link) for each in (deviations, -deviations))
    else:
        low, high = (predicted, predicted) if head.flat else (predicted[..., ends.low], predicted[..., ends.high])
    if widening is None:
        return low, high
    low, high = portable.add(low, -widening), portable.add(high, widening)
    middle = portable.add(portable.mul(low, 0.5), portable.mul(high, 0.5))
    return jnp.where(low > high, middle, low), jnp.where(low > high, middle, high)


def _ranked_score(low: Array, high: Array, y: Array, rank: int) -> Array:
    """The `rank`-th smallest score. Its key is found bit by bit, as a sort would need all the rows on one device."""
    scores = jnp.maximum(portable.add(low, -y), portable.add(y, -high))
    own = keys.to_keys(scores)

    def try_bit(number: Array, key: Array) -> Array:
        higher = key + (np.int32(1) << (31 - number))  # The first step wraps from the lowest key round to 0.
        return jnp.where((own < higher).sum(dtype=jnp.int32) < rank, higher, key)

    score = floats.flush(keys.from_keys(lax.fori_loop(np.int32(0), np.int32(32), try_bit, jnp.int32(keys.MISSING))))
    return jnp.where(jnp.isfinite(y).all() & ~jnp.isnan(scores).any(), score, np.float32("nan"))
