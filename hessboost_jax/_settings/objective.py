"""A user's own objective."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from hessboost_jax._settings import checks
from hessboost_jax._typing import PyTree, Scalar


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss to boost, for `Config(objective=...)`.

    Attributes:
        loss: `loss(margin, label, params)`, a scalar for one row. `margin` is a scalar, or `[outputs]`; `label` is that
            row of `y`, which may be a pytree; `params` is `hyper.loss_params`. Autodiff gives the gradient and the
            diagonal of the Hessian, and the library applies the row's weight.
        outputs: Margins per row.
        start: The first margin: a number, one per output, or `start(y, weight)`. Zero by default.
        link: `link(margins)`, which `predict` applies unless `raw=True`. It sees all rows at once, with outputs last.
            It returns an array with the rows first, or a pytree of them.
        gradients: `gradients(margins, y, weight, params) -> (grad, hess)` over all rows, for a loss that couples them.
            It replaces autodiff. The library multiplies the results by `weight` afterwards.
        min_hessian: The floor of a row's Hessian. A negative Hessian is first replaced by its magnitude, and a zero by
            the gradient's.
    """

    loss: Callable[[Array, PyTree, PyTree], Scalar] | None = None
    _: dataclasses.KW_ONLY
    outputs: int = 1
    start: Scalar | Sequence[float] | Callable[[PyTree, Array], Scalar | Sequence[Scalar]] | None = None
    link: Callable[[Array], Array] | None = None
    gradients: Callable[[Array, PyTree, Array, PyTree], tuple[Array, Array]] | None = None
    min_hessian: float = 1e-6

    def __post_init__(self) -> None:
        if self.loss is None and self.gradients is None:
            raise TypeError("Objective needs loss(margin, label, params) or gradients(margins, y, weight, params).")
        for name in ("loss", "link", "gradients"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"Objective's {name} must be a function; got {function!r}.")
        vars(self)["outputs"] = checks.whole("outputs", self.outputs, 1)
        vars(self)["min_hessian"] = checks.real("min_hessian", self.min_hessian, 0)
        if self.start is not None and not callable(self.start):
            values = checks.sequence("start", self.start) if np.ndim(self.start) else (self.start,) * self.outputs
            if len(values) != self.outputs:
                raise ValueError(f"start has {len(values)} values for {self.outputs} outputs; give one, or one each.")
            vars(self)["start"] = tuple(checks.real("start", value) for value in values)
