"""A user's `Objective`, with derivatives by autodiff."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import floats
from hessboost_jax._objectives import coupling
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.resolved import ResolvedObjective, counted_rows, row_weights, usable_hessian
from hessboost_jax._settings.functions import prediction_first
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._sharding.part import all_rows, own_rows


def _readable(data: Dataset, *values: Any) -> Any:
    """Arrays of all rows, then the weights. What is not finite in a row of weight 0 comes from one that counts."""
    values = jax.tree.map(lambda own, copy: jnp.where(jnp.isfinite(own), own, copy), values, counted_rows(data, values))
    return all_rows(data, (*values, row_weights(data)))


def custom(objective: Objective) -> ResolvedObjective:
    """A user's objective, as the boosting step takes it."""
    link = "identity" if objective.link is None else "custom"
    head = OutputSpec("custom", objective.outputs, objective.outputs == 1, link, function=objective.link)

    def loss(margin: Array, label: Any, params: Any) -> Array:
        assert objective.loss is not None
        function = prediction_first(objective.loss)
        try:
            value = function(margin, label, params)
        except (IndexError, TypeError, ValueError) as error:
            if coupling.shape_on_many_rows(function, margin, label, params) is None:
                error.add_note(coupling.ADVICE)
                raise
            raise ValueError(
                f"The loss takes many rows, but fails on one, whose margin has shape {margin.shape}. {coupling.ADVICE}"
            ) from error
        if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"The loss must return one float for one row, whose margin has shape {margin.shape}; it returned "
                f"{jax.tree.map(lambda leaf: f'{jnp.result_type(leaf)}{list(jnp.shape(leaf))}', value)}. Sum over the "
                "row's outputs; for a loss that couples rows, give Objective(gradients=...)."
            )
        return floats.as_float(value)

    def row_derivatives(margin: Array, label: Any, params: Any) -> tuple[Array, Array]:
        assert objective.loss is not None
        if coupling.has_slope_only_across_rows(prediction_first(objective.loss), margin, label, params):
            raise ValueError(f"The loss has gradients over many rows, but none in a single one. {coupling.ADVICE}")
        grad, curvature = jax.linearize(jax.grad(lambda point: loss(point, label, params)), margin)
        if head.flat:
            return grad, curvature(np.float32(1))
        return grad, jnp.diagonal(jax.vmap(curvature)(jnp.eye(head.outputs, dtype=jnp.float32)))

    def gradients(margin: Array, data: Dataset, hyper: Hyper) -> tuple[Array, Array]:
        if objective.gradients is None:
            pair = jax.vmap(row_derivatives, (0, 0, None))(margin, data.y, hyper.loss_params)
        else:
            margin, y, weight = _readable(data, margin, data.y)
            pair = prediction_first(objective.gradients)(margin, y, weight, hyper.loss_params)
            if not isinstance(pair, tuple | list) or [jnp.shape(part) for part in pair] != [margin.shape] * 2:
                raise ValueError(
                    f"gradients must return (grad, hess), each of shape {margin.shape}; got "
                    f"{jax.tree.map(jnp.shape, pair)}."
                )
            pair = own_rows(data, tuple(pair))
        grad, hess = map(floats.as_float, pair)
        return grad, jnp.maximum(usable_hessian(grad, hess), np.float32(objective.min_hessian))

    def row_loss(margin: Array, data: Dataset, hyper: Hyper) -> Array:
        return jax.vmap(loss, (0, 0, None))(margin, data.y, hyper.loss_params)

    def start(data: Dataset) -> Array:
        given = objective.start(*_readable(data, data.y)) if callable(objective.start) else objective.start
        value = floats.as_float(0 if given is None else given)  # type: ignore[arg-type]
        if value.shape not in ((), (head.outputs,)):
            raise ValueError(f"start must return a number or {head.outputs} of them; got shape {value.shape}.")
        return jnp.broadcast_to(value, (head.outputs,))

    return ResolvedObjective(head, gradients, start, "loss", row_loss=None if objective.loss is None else row_loss)
