"""Checks of single settings, with messages that name the setting and what would work."""

import difflib
import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from hessboost_jax._numerics import floats


def suggestion(name: object, known: Collection[str]) -> str:
    """' Did you mean ...?' for the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is static: it fixes a shape or selects code, so it cannot be traced or swept with vmap. "
            "Loop over its values in Python, or sweep a field of Hyper, which has max_leaves and max_depth too."
        )
    return value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0 else value


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """`value`, if it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(options)}; got {value!r}.{suggestion(value, options)}")
    return value


def whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`."""
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be {limits}; got {value}.")
    return int(value)


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float strictly between `low` and `high`."""
    value = _scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    if not low < float(value) < high:
        raise ValueError(f"{name} must lie strictly between {low} and {high}; got {value}.")
    if abs(float(value)) > float(floats.HUGE):
        raise ValueError(f"{name} must be finite in float32; got {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """`value`, if it is True or False."""
    value = _scalar(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return value


def sequence(name: str, value: Any, *, ordered: bool = False) -> tuple[Any, ...]:
    """`value` as a tuple. With `ordered`, positions have a meaning, so a set is refused."""
    value = _scalar(name, value)
    if ordered and isinstance(value, set | frozenset):
        raise TypeError(f"{name} must be a list or a tuple, as a set has no order; got {value!r}.")
    if not isinstance(value, list | tuple | range | set | frozenset | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a list or a tuple; got {value!r}.")
    return tuple(value)


def instance(name: str, value: Any, kind: type) -> None:
    """Raises unless `value` is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a hessboost_jax.{kind.__name__}; got {type(value).__name__}.")
