"""The traced settings."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import Replaceable, pytree


class _Range(NamedTuple):
    low: float
    high: float = math.inf
    above_low: bool = False
    whole: bool = False

    def holds(self, value: Any) -> Any:
        above = value > self.low if self.above_low else value >= self.low
        return above & (value <= min(self.high, float(floats.HUGE)))

    def __str__(self) -> str:
        low = f"above {self.low}" if self.above_low else f"at least {self.low}"
        return f"{low} and {'finite' if self.high == math.inf else f'at most {self.high}'}"


_SHARE = _Range(0, 1, above_low=True)
_COUNT = _Range(0, 1 << 30, whole=True)
RANGES = {
    "learning_rate": _Range(0),
    "reg_lambda": _Range(0),
    "reg_alpha": _Range(0),
    "min_child_weight": _Range(0),
    "min_child_samples": _COUNT,
    "min_split_gain": _Range(0),
    "subsample": _SHARE,
    "colsample_bytree": _SHARE,
    "colsample_bylevel": _SHARE,
    "colsample_bynode": _SHARE,
    "subsample_freq": _COUNT._replace(low=1),
    "max_leaves": _COUNT,
    "max_depth": _COUNT,
    "max_delta_step": _Range(0),
    "scale_pos_weight": _Range(0, above_low=True),
    "huber_delta": _Range(0, above_low=True),
    "tweedie_variance_power": _Range(1, 2),
    "poisson_max_delta_step": _Range(0, 80),
    "cat_smooth": _Range(0),
    "cat_l2": _Range(0),
    "max_cat_to_onehot": _COUNT,
    "min_data_per_group": _COUNT,
    "top_rate": _Range(0, 1),
    "other_rate": _SHARE,
    "drop_rate": _Range(0, 1),
    "skip_drop": _Range(0, 1),
    "max_drop": _COUNT,
}


@pytree
class Hyper(Replaceable):
    """The settings that are traced: a new value compiles nothing, and `jax.vmap` can sweep any of them.

    Values known on the host are checked at once. A traced value out of range sets the state's status.

    Attributes:
        learning_rate: The factor on each new tree's leaves. A random forest does not use it.
        reg_lambda: The L2 penalty on leaf values.
        reg_alpha: The L1 penalty on leaf values.
        min_child_weight: The least sum of Hessians in a child.
        min_child_samples: The fewest rows in a child, estimated from its share of the Hessian. At 1 or less, a child
            only has to be non-empty.
        min_split_gain: A split must gain more than this.
        subsample: The chance that a row, or a query, takes part in a round.
        colsample_bytree: The share of features that a tree may use.
        colsample_bylevel: The share of the tree's features that a level may use.
        colsample_bynode: The share of the level's features that a node may use.
        subsample_freq: Rounds for which one draw of rows is kept.
        max_leaves: A limit below the one in `Config`, for sweeps; 0 for none.
        max_depth: A limit below the one in `Config`, for sweeps; 0 for none.
        max_delta_step: The largest magnitude of a leaf before the learning rate; 0 for no limit.
        scale_pos_weight: The extra weight of positive rows in "binary".
        huber_delta: The residual at which "huber" turns linear.
        tweedie_variance_power: From 1 (Poisson) to 2 (gamma).
        poisson_max_delta_step: "poisson" multiplies Hessians by e to this power, to damp steps.
        cat_smooth: Added to a level's Hessian when levels are sorted; rarer levels than this stay on the right.
        cat_l2: Added to `reg_lambda` in sorted categorical splits.
        max_cat_to_onehot: Features with at most this many levels split one level against the rest.
        min_data_per_group: The fewest rows between two candidate cuts of the sorted levels.
        top_rate: The share of rows with the largest gradients, which GOSS keeps.
        other_rate: The share of all rows that GOSS draws from the rest.
        drop_rate: The chance that DART drops an earlier round.
        skip_drop: The chance that a round of DART drops nothing.
        max_drop: The most rounds that DART drops at once; 0 for no limit.
        loss_params: Any pytree, passed to an `Objective`'s functions.
    """

    learning_rate: Any = 0.1
    reg_lambda: Any = 1.0
    reg_alpha: Any = 0.0
    min_child_weight: Any = 1e-3
    min_child_samples: Any = 20
    min_split_gain: Any = 0.0
    subsample: Any = 1.0
    colsample_bytree: Any = 1.0
    colsample_bylevel: Any = 1.0
    colsample_bynode: Any = 1.0
    subsample_freq: Any = 1
    max_leaves: Any = 0
    max_depth: Any = 0
    max_delta_step: Any = 0.0
    scale_pos_weight: Any = 1.0
    huber_delta: Any = 0.9
    tweedie_variance_power: Any = 1.5
    poisson_max_delta_step: Any = 0.7
    cat_smooth: Any = 10.0
    cat_l2: Any = 10.0
    max_cat_to_onehot: Any = 4
    min_data_per_group: Any = 100
    top_rate: Any = 0.2
    other_rate: Any = 0.1
    drop_rate: Any = 0.1
    skip_drop: Any = 0.5
    max_drop: Any = 50
    loss_params: Any = None

    def __post_init__(self) -> None:
        for name, allowed in RANGES.items():
            if not isinstance(value := getattr(self, name), jax.core.Tracer):
                vars(self)[name] = _checked(name, value, allowed)

    def __repr__(self) -> str:
        fields = [(field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        changed = [
            (name, value) for name, value, default in fields if type(value) is not type(default) or value != default
        ]
        return f"Hyper({', '.join(f'{name}={value!r}' for name, value in changed)})"


def _checked(name: str, value: Any, allowed: _Range) -> Any:
    """One Python type for every scalar of a field, so that `1`, `1.0` and `np.float32(1)` share a compiled program."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        hint = " To follow a schedule, pass schedule={name: function} to train or fit." if callable(value) else ""
        raise TypeError(f"{name} must be a number; got {value!r}.{hint}")
    array = array.astype(np.float64)
    # The device reads magnitudes below TINY as zero.
    if not np.all(allowed.holds(np.where(np.abs(array) < floats.TINY, 0, array))):
        raise ValueError(f"{name} must be {allowed}; got {value}.")
    if allowed.whole and np.any(array != np.floor(array)):
        raise ValueError(f"{name} must be a whole number; got {value}.")
    if array.ndim == 0:
        return int(array) if allowed.whole else float(array)
    return array.astype(np.int32 if allowed.whole else np.float32)


def on_device(hyper: Hyper) -> tuple[Hyper, jax.Array]:
    """`hyper` with float32 and int32 scalars for fields, and whether all are in range. Counts are rounded down."""
    values, in_range = {}, jnp.asarray(True)
    for name, allowed in RANGES.items():
        value = jnp.asarray(getattr(hyper, name))
        if value.ndim:
            raise ValueError(
                f"hyper.{name} has shape {value.shape}, but one run takes a scalar. For a sweep, put the call under "
                "jax.vmap, with hypers from hessboost_jax.grid."
            )
        in_range &= allowed.holds(floats.flush(value))
        values[name] = value.astype(jnp.int32) if allowed.whole else floats.flush(value)
    result = jax.tree.map(lambda leaf: leaf, hyper)
    vars(result).update(values)
    return result, in_range
