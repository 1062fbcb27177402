"""The interface between an objective and the boosting step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._objectives import smooth
from hessboost_jax._objectives.labels import LabelRule, Survival
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._sharding.part import first_of_all

LeafMap = Callable[[Array, Array], Array]
"""`(steps, learning_rate) -> values`, from a round's Newton steps [outputs, leaves] to its leaves before shrinkage."""


class LogLink(NamedTuple):
    """A loss of the Tweedie family, on the logarithm of the mean.

    Attributes:
        power: The variance power, from 1 (Poisson) to 2 (gamma).
        damping: The factor by which the objective's Hessians exceed the true ones.
    """

    power: Array
    damping: Array


@dataclasses.dataclass(frozen=True)
class ResolvedObjective:
    """An objective, resolved for one `Config` and one shape of labels. Margins here are in the caller's shape.

    Attributes:
        head: The outputs and the link.
        gradients: `(margin, data, hyper) -> (grad, hess)`, for margins that include the offset. The step multiplies
            them by the row weights, and does not read them in rows of weight 0.
        start: `data -> float32[outputs]`, the constant margin to start from, given the offset.
        metric: The name of the default metric.
        labels: What the labels must be; None if any finite label will do.
        survival: How the labels tell of a time, if they do.
        constant_hessian: Whether every Hessian is 1 before weighting.
        leaf_quantiles: If set, each output's leaves are this weighted quantile of the residuals.
        quantile_weights: `data -> float32[rows]`, factors on the rows' weights in those quantiles; or `data -> None`.
        row_loss: `(margin, data, hyper) -> float32[rows]`, a user's own loss, for the metric "loss"; else None.
        log_link: `hyper -> LogLink`, or `hyper -> None` if the loss is not of that family.
        leaf_map: `data -> LeafMap`, if the leaves are not the Newton steps themselves; or `data -> None`. It must
            keep the order of an output's leaves, for monotone constraints.
    """

    head: OutputSpec
    gradients: Callable[[Array, Dataset, Hyper], tuple[Array, Array]]
    start: Callable[[Dataset], Array]
    metric: str = "loss"
    labels: LabelRule | None = None
    survival: Survival | None = None
    constant_hessian: bool = False
    leaf_quantiles: tuple[float, ...] | None = None
    quantile_weights: Callable[[Dataset], Array | None] = lambda _: None
    row_loss: Callable[[Array, Dataset, Hyper], Array] | None = None
    log_link: Callable[[Hyper], LogLink | None] = lambda _: None
    leaf_map: Callable[[Dataset], LeafMap | None] = lambda _: None

    def finite_part(self, y: Any) -> Any:
        """What must be finite of the labels: all, except that an upper bound of a time may be +inf."""
        return y if self.survival is None or y is None else (y[:, 0], jnp.minimum(y[:, 1], 1))


def map_leaves(leaf_map: LeafMap | None, steps: Array, learning_rate: Array) -> Array:
    """A round's leaves [trees, leaves, values], from its Newton steps in that shape."""
    if leaf_map is None:
        return steps
    trees, leaves, values = steps.shape
    mapped = leaf_map(steps.swapaxes(1, 2).reshape(-1, leaves), learning_rate)
    return mapped.reshape(trees, values, leaves).swapaxes(1, 2)


def row_weights(data: Dataset) -> Array:
    """`data.row_weights`, with its derivative at weight 0 too."""
    return data.row_weights if data.weight is None else smooth.flush(data.weight)


def check_offset(head: OutputSpec, data: Dataset) -> None:
    """Raises unless any offset has a value for each row, or for each margin."""
    shape = head.shape(data.num_rows)
    if data.offset is not None and data.offset.shape not in (shape, shape[:1]):
        raise ValueError(f"offset must have shape {shape}; got {data.offset.shape}.")


def offsets(head: OutputSpec, data: Dataset) -> Array | None:
    """The data's offset in the shape of the margins."""
    if data.offset is None:
        return None
    check_offset(head, data)
    offset = head.spread(data.offset.reshape(data.num_rows, -1))
    return jnp.broadcast_to(offset, (data.num_rows, head.outputs)).reshape(head.shape(data.num_rows))


def with_offset(head: OutputSpec, margin: Array, data: Dataset) -> Array:
    """The margins that the loss sees."""
    offset = offsets(head, data)
    return margin if offset is None else portable.add(margin, offset)


def counted_rows(data: Dataset, values: Any) -> Any:
    """Per-row arrays with the first row that counts copied over each row of weight 0, which may hold anything."""
    if data.weight is None:
        return values
    counts, last = data.row_weights > 0, data.num_rows - 1
    first = jnp.min(jnp.where(counts, jnp.arange(data.num_rows, dtype=jnp.int32), last))
    copies = first_of_all(data, first, counts, values)
    return jax.tree.map(
        lambda x, copy: jnp.where(counts.reshape(-1, *[1] * (x.ndim - 1)), x, copy[None]), values, copies
    )


def usable_hessian(grad: Array, hess: Array) -> Array:
    """A Hessian's magnitude. Where it is 0 the gradient's stands in, so that no such row asks for a step beyond 1."""
    hess = portable.mul(hess, 1)
    return jnp.abs(jnp.where(hess == 0, portable.mul(grad, 1), hess))
