"""How a margin becomes a prediction."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from hessboost_jax import portable
from hessboost_jax._numerics import keys

DISTRIBUTIONS = ("normal", "lognormal")
"""Links from a mean and log(sd) to that mean and sd: of the label, or of its logarithm."""
LINKS = ("identity", "sigmoid", "exp", "softmax", "sorted", "custom", *DISTRIBUTIONS)


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """What a model's outputs mean.

    Attributes:
        objective: The built-in objective's name, or "custom".
        outputs: Margins per row.
        flat: Whether margins have shape [rows], in place of [rows, outputs].
        link: One of `LINKS`. "sorted" puts the outputs in rising order, as XGBoost does with quantiles.
        slope: The factor on the margin inside the sigmoid.
        quantiles: The level of each output, if the objective takes `Config.quantiles`.
        function: The user's link if `link` is "custom". It is None after loading, until it is given again.
        distribution: That of the noise, if the objective is "aft". Predictions do not depend on it.
    """

    objective: str
    outputs: int = 1
    flat: bool = True
    link: str = "identity"
    slope: float = 1.0
    quantiles: tuple[float, ...] = ()
    function: Callable[[Array], Array] | None = None
    distribution: str = "normal"

    def shape(self, rows: int) -> tuple[int, ...]:
        """The shape of the margins of this many rows."""
        return (rows,) if self.flat else (rows, self.outputs)

    def by_output(self, margin: Array) -> Array:
        """[outputs, rows] from margins in the caller's shape."""
        return margin[None] if self.flat else margin.T

    def by_row(self, margin: Array) -> Array:
        """The caller's shape from [..., outputs, rows]."""
        return margin[..., 0, :] if self.flat else jnp.swapaxes(margin, -1, -2)

    def spread(self, offset: Any) -> Any:
        """An offset with outputs last. One value for all outputs moves only the mean of a distribution."""
        if self.link not in DISTRIBUTIONS or offset.shape[-1] > 1:
            return offset
        xp = keys.namespace(offset)
        return xp.concatenate([offset, xp.zeros_like(offset)], -1)

    def apply_link(self, margin: Array) -> Array:
        """Predictions from margins in the caller's shape."""
        if self.link == "sigmoid":
            return portable.sigmoid(portable.mul(margin, self.slope))
        if self.link == "exp":
            return portable.exp(margin)
        if self.link == "softmax":
            return portable.softmax(margin)
        if self.link == "sorted":
            return jnp.sort(margin, -1)
        if self.link in DISTRIBUTIONS:
            return jnp.stack([margin[..., 0], portable.exp(margin[..., 1])], -1)
        if self.link == "identity":
            return margin
        if self.function is None:
            raise ValueError(
                "This model was trained with your own link, which a file does not hold. Predict with raw=True, or "
                "give it again: hessboost_jax.load(path, link=...)."
            )
        return self.function(margin)
