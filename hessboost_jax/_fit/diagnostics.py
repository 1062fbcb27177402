"""Warnings, on the host, of a run that is valid but would learn little, nothing, or less accurately than it could."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._boosting import schedules
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import hashing
from hessboost_jax._objectives import coupling
from hessboost_jax._objectives.builtin import names_where
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._objectives.resolved import with_offset
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper, on_device
from hessboost_jax._settings.objective import Objective
from hessboost_jax._warnings import warn

_MANY_DELTAS = 10
"""Residuals under so many times `huber_delta` are of its scale. A run that cannot close them is only short."""
_IN_LABEL_UNITS = names_where(lambda each: each.in_label_units)
"""Objectives whose margins are as large as their labels."""
_LEAST_SPREAD = 2.0**-15
"""A range of labels of this share of their size spans about 400 float32 values."""
_TOO_COARSE = 0.5


def warn_if_labels_blur(config: Config, data: Dataset, y: Any) -> None:
    """Warns if float32 is too coarse for the labels. `y` is the caller's, as those of `data` are rounded already."""
    if config.objective not in _IN_LABEL_UNITS or not isinstance(data.y, jax.Array):
        return
    counted = row_arrays.counted(data.weight)
    labels = np.asarray(row_arrays.from_frame("y", y), np.float64)[slice(None) if counted is None else counted]
    spread = np.ptp(labels, 0)
    if np.any((spread > 0) & (spread < _LEAST_SPREAD * np.abs(labels).max(0))):
        warn(
            "The labels vary so little beside their size that float32 margins lose most of the variation. Subtract "
            "their mean before training, and add it to the predictions."
        )


def warn_if_coarse(coarseness: float) -> None:
    """Warns, once a run has ended, if its highest `Info.coarseness` cost accuracy."""
    if coarseness > _TOO_COARSE:
        warn(
            f"A few very large gradients made the integer grain too coarse for {coarseness:.0%} of the data, which "
            "costs accuracy. Check the labels and weights for outliers, or set Config(precision='exact')."
        )


def warn_if_loss_stalls(
    config: Config,
    hypers: Sequence[Hyper],
    data: Dataset,
    num_rounds: int,
    schedule: Mapping[str, Any] | None = None,
    *,
    margin: Array | None = None,
    first_round: int = 0,
) -> None:
    """Warns if the loss cannot take the margins to the labels with any of `hypers`. The labels have been checked.

    `margin` and `first_round` are the raw predictions and the rounds of a warm start's model.
    """
    if not num_rounds:
        return
    tables = functools.partial(schedules.tabulate, schedule or {}, np.int32(first_round), num_rounds)
    if config.objective in names_where(lambda each: each.parameter == "huber_delta"):
        _warn_if_delta_is_small(config, hypers, data, margin, tables(), num_rounds)
    elif config.objective in names_where(lambda each: each.kind == "ranking"):
        _warn_if_no_pairs(data)
    elif isinstance(config.objective, Objective):
        values = tables()
        ends = (schedules.at_turn(hyper, values, jnp.int32(at)) for hyper in hypers for at in (num_rounds - 1, 0))
        if all(_has_no_slope(config, hyper, data, margin) for hyper in ends):
            warn(
                "The objective's gradients are zero in every row, so the trees will learn nothing. Rounding and "
                "comparisons have no slope. If the loss is flat only where training starts, give "
                f"Objective(start=...). {coupling.ADVICE}"
            )


def _counted(data: Dataset, values: Any) -> np.ndarray:
    """[rows that count, columns]."""
    return np.asarray(values).reshape(data.num_rows, -1)[row_arrays.host_weights(data.weight, data.num_rows) > 0]


def _warn_if_delta_is_small(
    config: Config, hypers: Sequence[Hyper], data: Dataset, margin: Array | None, tables: Mapping[str, Any], rounds: int
) -> None:
    """A Huber leaf is at most `huber_delta`, which bounds how far the whole run can move a margin."""
    residuals = _counted(data, data.y).astype(np.float64)
    weight = _counted(data, row_arrays.host_weights(data.weight, data.num_rows))[:, 0]
    for known in (data.offset, margin):
        if known is not None:
            residuals = residuals - _counted(data, known)
    if margin is None and config.boost_from_average:
        residuals = residuals - np.average(residuals, 0, weight)
    typical = np.median(np.abs(residuals), 0).max()

    def by_round(hyper: Hyper, name: str) -> np.ndarray:
        return np.broadcast_to(np.asarray(tables.get(name, getattr(hyper, name)), np.float64), rounds)

    deltas = np.array([by_round(hyper, "huber_delta") for hyper in hypers])
    rates = 1 / rounds if mode_of(config).averaged else [by_round(hyper, "learning_rate") for hyper in hypers]
    reach = (deltas * rates).sum(1).max()
    if typical > max(reach, _MANY_DELTAS * deltas.max()):
        warn(
            f"huber_delta={deltas.max():.3g} is too small for these labels. A typical one is {typical:.3g} from where "
            f"training starts, but {rounds} rounds can move a prediction by at most {reach:.3g}. huber_delta is in the "
            f"labels' units: set it to about {typical:.2g}, or rescale them."
        )


def _warn_if_no_pairs(data: Dataset) -> None:
    assert data.queries is not None
    query, grade = _counted(data, data.queries.of_row)[:, 0], _counted(data, data.y)[:, 0]
    some_grade = np.zeros(data.queries.count, grade.dtype)
    some_grade[query] = grade
    if np.all(grade == some_grade[query]):
        warn(
            "No query has two rows with different labels, so the ranking gradients are zero and the trees "
            "will learn nothing. Check y, and that group gives the rows of a query the same id."
        )


def _has_no_slope(config: Config, hyper: Hyper, data: Dataset, margin: Array | None) -> bool:
    """Whether all gradients are zero at the start, for another reason than that the labels are fitted already."""
    unread: dict[str, Any] = {"bins": None, "words": np.empty((data.num_rows, 0), np.int32), "fingerprint": None}
    data = Dataset(**vars(data) | unread)
    if _any_gradient(config, hyper, data, margin, 0.0):
        return False
    labels = (_counted(data, leaf) for leaf in jax.tree.leaves(data.y))
    may_be_fitted = margin is not None or data.offset is not None or all(np.all(y == y[:1]) for y in labels)
    return not (may_be_fitted and _any_gradient(config, hyper, data, margin, 4.0))


@program(static=(0,))
def _any_gradient(config: Config, hyper: Hyper, data: Dataset, margin: Array | None, jitter: float) -> Array:
    """Whether a row that counts has a gradient, once the starting margins are moved at random by `jitter`."""
    objective = resolve_objective(config, data)
    shape = objective.head.shape(data.num_rows)
    if margin is None:
        start = objective.start(data) if config.boost_from_average else jnp.zeros(objective.head.outputs, jnp.float32)
        margin = jnp.broadcast_to(start.reshape(objective.head.shape(1)), shape)
    margin = with_offset(objective.head, margin, data)
    noise = hashing.uniform(hashing.draw(jnp.uint32(0), jnp.arange(margin.size, dtype=jnp.int32))).reshape(shape)
    grad, _ = objective.gradients(margin + jitter * (noise - 0.5) * (1 + jnp.abs(margin)), data, on_device(hyper)[0])
    return jnp.any((objective.head.by_output(grad) != 0) & (data.row_weights > 0)[None])
