"""The traced settings."""

# A default is a number, and not the descriptor that `Number` is to a type checker.
# mypy: disable-error-code="assignment"

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import pytree
from hessboost_jax._programs.program import is_top_level
from hessboost_jax._programs.scalars import resident
from hessboost_jax._typing import PyTree, Scalar

if TYPE_CHECKING:

    class Number:
        """A field takes a number, or a stack of them for a sweep. It reads as a Python number or as an array."""

        def __set__(self, hyper: object, value: Scalar | Sequence[float]) -> None: ...
        def __get__(self, hyper: object, owner: object = None) -> Any: ...

    class OptionalNumber(Number):
        def __set__(self, hyper: object, value: Scalar | Sequence[float] | None) -> None: ...

else:
    Number = Scalar | Sequence[float]
    OptionalNumber = Number | None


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


_TINY = float(floats.TINY)
_SHARE = _Range(0, 1, above_low=True)
_COUNT = _Range(0, 1 << 30, whole=True)
RANGES = {
    "learning_rate": _Range(0),
    "reg_lambda": _Range(0),
    "reg_alpha": _Range(0),
    "min_child_weight": _Range(0),
    "min_child_samples": _COUNT,
    "min_split_gain": _Range(0),
    "path_smooth": _Range(0),
    "random_strength": _Range(0, 1e6),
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
    "aft_loss_distribution_scale": _Range(0, above_low=True),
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
"""The numeric fields. One whose default is None may be left so."""


@pytree
class Hyper:
    """The settings that are traced: a new value compiles nothing, and `jax.vmap` can sweep any of them.

    Values known on the host are checked at once. A traced value out of range sets the state's status.

    Every leaf is a float, so that `jax.grad` takes a whole `Hyper`. The fields that are counts still read as integers.
    """

    learning_rate: Number = 0.1
    """The factor on each new tree's leaves. A random forest does not use it."""
    reg_lambda: Number = 1.0
    """The L2 penalty on leaf values."""
    reg_alpha: Number = 0.0
    """The L1 penalty on leaf values."""
    min_child_weight: Number = 1e-3
    """The least sum of Hessians in a child."""
    min_child_samples: Number = 20
    """The fewest rows in a child, estimated from its share of the Hessian, as in LightGBM, or counted with
    `Config.count_rows`. At 1 or less, a child only has to be non-empty."""
    min_split_gain: Number = 0.0
    """A split must gain more than this."""
    path_smooth: OptionalNumber = None
    """Draws a node of n rows towards its parent's value, by the share s / (n + s). None gives the bits of 0 and spares
    the code, so a first number compiles once more."""
    random_strength: Number = 1.0
    """The noise on the gains by which a symmetric tree picks its splits; 0 for none."""
    subsample: Number = 1.0
    """The chance that a row, or a query, takes part in a round."""
    colsample_bytree: Number = 1.0
    """The share of features that a tree may use; one at least."""
    colsample_bylevel: Number = 1.0
    """The share of the tree's features that a level may use."""
    colsample_bynode: Number = 1.0
    """The share of the level's features that a node may use."""
    subsample_freq: Number = 1
    """Rounds for which one draw of rows is kept."""
    max_leaves: Number = 0
    """A limit below the one in `Config`, for sweeps; 0 for none."""
    max_depth: Number = 0
    """A limit below the one in `Config`, for sweeps; 0 for none."""
    max_delta_step: Number = 0.0
    """The largest magnitude of a leaf before the learning rate; 0 for no limit."""
    scale_pos_weight: Number = 1.0
    """The extra weight of positive rows in "binary"."""
    huber_delta: Number = 0.9
    """The residual at which "huber" turns linear."""
    tweedie_variance_power: Number = 1.5
    """The variance power of the Tweedie objective and metric, from 1 (Poisson) to 2 (gamma)."""
    poisson_max_delta_step: Number = 0.7
    """"poisson" multiplies Hessians by e to this power, to damp steps."""
    aft_loss_distribution_scale: Number = 1.0
    """The factor on the noise in the logarithm of the time, in "aft"."""
    cat_smooth: Number = 10.0
    """Added to a level's Hessian when levels are sorted. Also the fewest rows of a level that is sorted; rarer ones
    stay on the right."""
    cat_l2: Number = 10.0
    """Added to `reg_lambda` in sorted categorical splits and their leaves."""
    max_cat_to_onehot: Number = 4
    """Features with at most this many levels split one level against the rest."""
    min_data_per_group: Number = 100
    """The fewest rows between two candidate cuts of the sorted levels, and on the right."""
    top_rate: Number = 0.2
    """The share of rows with the largest |gradient * Hessian|, which GOSS keeps. The first 1 / `learning_rate` rounds
    keep every row."""
    other_rate: Number = 0.1
    """The share of all rows that GOSS draws from the rest, weighted up to stand for them."""
    drop_rate: Number = 0.1
    """The chance that DART drops an earlier round; the same for all."""
    skip_drop: Number = 0.5
    """The chance that a round of DART drops nothing."""
    max_drop: Number = 50
    """The most rounds that DART drops at once; 0 for no limit."""
    loss_params: PyTree = None
    """Any pytree, passed to an `Objective`'s functions."""

    def __post_init__(self) -> None:
        for name, allowed in ranges_of(self).items():
            vars(self)[name] = _checked(name, vars(self)[name], allowed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than a pickle has its default, once for each member if the pickle is of a stack."""
        shape = getattr(state["learning_rate"], "shape", ())
        for name in RANGES.keys() - state.keys():
            if (default := getattr(Hyper, name)) is not None:
                default = np.full(shape, default, np.float32) if shape else float(default)
            vars(self)[name] = default
        vars(self).update(state)

    def replace(self, **changes: Any) -> Self:
        """A copy with the given fields changed."""
        # From the stored values, as a traced count that is NaN would read as an integer in range.
        return type(self)(**vars(self) | changes)

    def _for_dispatch(self, children: list[Any]) -> list[Any]:
        """Sending each Python number to a GPU in each call would take several times as long as a small round."""
        return resident(children) if is_top_level() else children

    def __repr__(self) -> str:
        fields = [(field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        changed = [
            (name, value) for name, value, default in fields if type(value) is not type(default) or value != default
        ]
        return f"Hyper({', '.join(f'{name}={value!r}' for name, value in changed)})"


class _Count:
    """A field that is stored as a float, and read as an integer, rounded down."""

    def __init__(self, name: str) -> None:
        self._name, self._default = name, getattr(Hyper, name)

    def __set__(self, hyper: Hyper, value: Any) -> None:
        vars(hyper)[self._name] = value

    def __get__(self, hyper: Hyper | None, owner: object = None) -> Any:
        value = self._default if hyper is None else vars(hyper)[self._name]
        if isinstance(value, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(value.dtype, jnp.floating):
            return value.astype(np.int32)
        return int(value) if isinstance(value, float) and math.isfinite(value) else value


for _name in (name for name, allowed in RANGES.items() if allowed.whole):
    setattr(Hyper, _name, _Count(_name))


def ranges_of(hyper: Hyper) -> dict[str, _Range]:
    """`RANGES`, less the optional fields that are not set."""
    stored = vars(hyper)
    return {name: each for name, each in RANGES.items() if stored[name] is not None or getattr(Hyper, name) is not None}


def _checked(name: str, value: Any, allowed: _Range) -> Any:
    """One Python type for every scalar, so that `1`, `1.0` and `np.float32(1)` share a compiled program."""
    if isinstance(value, jax.core.Tracer):
        return value.astype(jnp.float32) if allowed.whole else value  # type: ignore[attr-defined]
    # A loop may make a `Hyper` for each round, so plain numbers that are clearly right skip NumPy.
    is_plain = type(value) is int or (type(value) is float and not allowed.whole)
    if is_plain and not 0 < abs(value) < _TINY and allowed.holds(value):
        return float(value)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        hint = " To follow a schedule, pass schedule={name: function} to train or fit." if callable(value) else ""
        raise TypeError(f"{name} must be a number; got {value!r}.{hint}")
    array = array.astype(np.float64)
    # The device reads magnitudes below TINY as zero.
    if not np.all(allowed.holds(np.where(np.abs(array) < _TINY, 0, array))):
        raise ValueError(f"{name} must be {allowed}; got {value}.")
    if allowed.whole and np.any(array != np.floor(array)):
        raise ValueError(f"{name} must be a whole number; got {value}.")
    return array.astype(np.float32) if array.ndim else float(array)


def on_device(hyper: Hyper) -> tuple[Hyper, jax.Array]:
    """`hyper` with float32 and int32 scalars for fields, and whether all are in range. Counts are rounded down."""
    values, in_range = {}, jnp.asarray(True)
    for name, allowed in ranges_of(hyper).items():
        value = jnp.asarray(vars(hyper)[name])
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
