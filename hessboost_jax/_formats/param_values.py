"""Reads parameter values in the forms that LightGBM and XGBoost take, where any of them may be a string."""

import json
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hessboost_jax._settings import checks

Reader = Callable[[str, Any], Any]
_FLAGS = {"true": True, "+": True, "1": True, "false": False, "-": False, "0": False}


def number(name: str, value: Any) -> int | float:
    """An int where the value is whole, else a float."""
    if isinstance(value, str):
        try:
            value = int(value) if value.strip().lstrip("+-").isdigit() else float(value)
        except ValueError:
            raise ValueError(f"{name} must be a number; got {value!r}.") from None
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    return int(value) if value % 1 == 0 else float(value)  # type: ignore[call-overload]


def whole(name: str, value: Any) -> int:
    if not isinstance(result := number(name, value), int):
        raise ValueError(f"{name} must be a whole number; got {value!r}.")
    return result


def limit(name: str, value: Any) -> int:
    """A count, where 0 stands for every value that means no limit."""
    return max(0, whole(name, value))


def flag(name: str, value: Any) -> bool:
    if (result := _FLAGS.get(str(value).strip().lower())) is None:
        raise ValueError(f"{name} must be true or false; got {value!r}.")
    return result


def word(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string; got {value!r}.")
    return value.strip().lower()


def one_of(meanings: Mapping[str, Any]) -> Reader:
    """Reads a word as its meaning."""
    return lambda name, value: meanings[checks.choice(name, word(name, value), meanings)]


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Mapping) or (isinstance(value, str) and value.startswith("name:")):
        raise TypeError(f"{name} must be a list that goes by column position, not by name; got {value!r}.")
    if isinstance(value, str):
        inner = value.strip().removeprefix("(").removeprefix("[").removesuffix(")").removesuffix("]")
        return tuple(inner.strip().removesuffix(",").split(",")) if inner.strip() else ()
    if isinstance(value, set | frozenset):
        # A set of strings has another order in each process, and the first metric decides early stopping.
        return tuple(sorted(value, key=str))
    return tuple(value) if isinstance(value, list | tuple | range) or np.ndim(value) else (value,)


def list_of(read: Reader) -> Reader:
    """Reads a list, one item, or text such as "1,2" or "(1, 2)". An empty one is None."""
    return lambda name, value: tuple(read(f"each entry of {name}", item) for item in _items(name, value)) or None


def columns(name: str, value: Any) -> tuple[int, ...] | None:
    """Column indices; "auto" is None."""
    return None if isinstance(value, str) and value == "auto" else list_of(whole)(name, value)


def column_types(name: str, value: Any) -> tuple[int, ...] | None:
    """The categorical columns among XGBoost's feature types."""
    kinds = list_of(one_of({"c": True} | dict.fromkeys(("q", "float", "int", "i"), False)))(name, value) or ()
    return tuple(index for index, coded in enumerate(kinds) if coded) or None


def column_sets(name: str, value: Any) -> tuple[tuple[int, ...], ...] | None:
    """Lists of lists, or text such as LightGBM's "[0,1],[2]" and XGBoost's "[[0,1],[2]]"."""
    if isinstance(value, str):
        try:
            sets = json.loads(f"[{value}]")
        except (ValueError, RecursionError):
            raise ValueError(f"{name} must be lists of indices, such as '[[0, 1], [2]]'; got {value!r}.") from None
        enclosed = len(sets) == 1 and isinstance(sets[0], list) and all(isinstance(each, list) for each in sets[0])
        value = sets[0] if enclosed else sets
    groups = (checks.sequence(f"each set of {name}", each) for each in checks.sequence(name, value))
    return tuple(tuple(whole(f"each index in {name}", index) for index in each) for each in groups) or None


def levels(name: str, value: Any) -> Any:
    """One number, such as a quantile's level, or several."""
    values = list_of(number)(name, value)
    return values[0] if values and len(values) == 1 else values


def metrics(name: str, value: Any) -> tuple[Any, ...] | None:
    """Metric names. The words for no metric give None."""
    if any(callable(item) for item in _items(name, value)):
        raise TypeError(f"{name} holds a function; pass it to fit as metrics=.")
    names = list_of(word)(name, value) or ()
    return tuple(each for each in names if each not in ("", "none", "null", "na", "custom")) or None
