"""Tells, while tracing, that a `loss` was written for all rows at once, though it is given one at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Loss = Callable[[Array, Any, Any], Any]
ADVICE = (
    "A loss sees one row at a time. For a loss that couples rows, as a rank, a variance or a risk set does, give "
    "Objective(gradients=...), which sees them all."
)
_ROWS = 11
_SCALES = np.array([1, -1, 10, -10, 1e3, -1e3, 1e6, -1e6], np.float32)


def _with_rows(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ROWS, *x.shape), x.dtype), tree)


def shape_on_many_rows(loss: Loss, margin: Array, label: Any, params: Any) -> tuple[int, ...] | None:
    """The shape of the loss of many rows like this one; None if it cannot take them."""
    try:
        return jax.eval_shape(lambda margins, labels: loss(margins, labels, params), *_with_rows((margin, label))).shape
    except Exception:
        return None


def has_slope_only_across_rows(loss: Loss, margin: Array, label: Any, params: Any) -> bool:
    """Whether made-up rows have gradients together, but none alone, as in `jnp.var(margin - label)`.

    Only a loss of one output that reduces over rows is run. One that has a slope in single rows passes even if it would
    couple many: `jnp.linalg.norm(margin - label)` is a sound loss of one row.
    """
    if margin.ndim or shape_on_many_rows(loss, margin, label, params) != ():
        return False
    rng = np.random.default_rng(0)

    def made_up(like: Any) -> np.ndarray:
        values = rng.uniform(0.1, 0.9, like.shape)
        return (values if jnp.issubdtype(like.dtype, jnp.floating) else values.round()).astype(like.dtype)

    def slopes(margins: Array, labels: Any, params: Any) -> tuple[Array, Array]:
        # Far-off margins too, as a sound loss may be flat near its label.
        by_row = jax.vmap(jax.grad(loss), (0, 0, None))
        alone = jax.vmap(by_row, (0, None, None))(margins[None] * _SCALES[:, None], labels, params)
        return alone, jax.grad(loss)(margins, labels, params)

    try:
        arguments = jax.tree.map(made_up, (*_with_rows((margin, label)), jax.eval_shape(lambda: params)))
        # Compiled ahead of time, it runs at once, in the midst of the caller's trace.
        alone, together = jax.device_get(jax.jit(slopes).lower(*arguments).compile()(*arguments))
    except Exception:  # It may close over traced values, for one. Then nothing is known.
        return False
    return not np.any(np.abs(alone) > 0) and bool(np.any(np.abs(together) > 0))
