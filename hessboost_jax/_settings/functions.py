"""What can be seen of a user's function from outside, to call it rightly and to compare two runs or processes."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hessboost_jax._numerics.pytrees import is_traced

_LABEL_WORDS = re.compile(r"gt|y?(true|truth|obs|observed|actuals?|labels?|targets?)")
_PREDICTION_WORDS = re.compile(r"p|y?(hat|pred.*|prob.*|scores?|margins?|logits?|raw|estimates?|fitted|outputs?)")
_NEUTRAL_WORDS = {"y", "ys", "ground", "values", "test", "val", "valid", "train", "eval"}


def _names_label_first(first: str, second: str, usually: bool) -> bool:
    """Only on clear evidence: some give `y` to a model's output, and `log_target` may be what a margin stands for.

    Where the label is `usually` first, the evidence must be for the other order.
    """
    ours, theirs = (
        set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())) for name in (first, second)
    )
    if usually:
        return not any(map(_PREDICTION_WORDS.fullmatch, ours)) and not _names_label_first(second, first, False)
    if not ours or not all(map(_LABEL_WORDS.fullmatch, ours - _NEUTRAL_WORDS)):
        return False
    if any(map(_PREDICTION_WORDS.fullmatch, theirs)):
        return True
    return bool(ours - _NEUTRAL_WORDS) and not any(map(_LABEL_WORDS.fullmatch, theirs))


def prediction_first(function: Callable[..., Any], label_usually_first: bool = False) -> Callable[..., Any]:
    """`function` as one of (prediction, label, ...), even if it names the label first, as scikit-learn's do."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It has no signature.
        return function
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if len(names) < 2 or not _names_label_first(names[0], names[1], label_usually_first):
        return function
    return lambda prediction, label, *rest, **named: function(label, prediction, *rest, **named)


def name_of(function: Any) -> str:
    """The name of a function, of the one in a `partial`, or of a callable's class."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def settings_of(function: Any) -> dict[str, Any]:
    """The plain values that it carries: a `partial`'s arguments, a dataclass's fields, defaults and a closure's values.

    Arrays count only where they were given as arguments or fields. A closure may hold a process's own rows.
    """
    if isinstance(function, functools.partial):
        given = {str(place): value for place, value in enumerate(function.args)} | function.keywords
        return settings_of(function.func) | {name: value for name, value in given.items() if _is_plain(value, True)}
    if dataclasses.is_dataclass(function) and not isinstance(function, type):
        fields = {field.name: getattr(function, field.name) for field in dataclasses.fields(function)}
        return {name: value for name, value in fields.items() if _is_plain(value, True)}
    if hasattr(function, "__wrapped__"):
        return settings_of(function.__wrapped__)
    if (code := getattr(function, "__code__", None)) is None:
        return {}
    names = code.co_varnames[: code.co_argcount]
    found = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False)) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if _is_plain(value, False)}


def _is_plain(value: Any, arrays: bool) -> bool:
    if isinstance(value, list | tuple):
        return (arrays or isinstance(value, tuple)) and all(_is_plain(item, arrays) for item in value)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        readable = not is_traced(value) and getattr(value, "is_fully_addressable", True)
        return (
            readable and isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf" and (arrays or not value.ndim)
        )
    return isinstance(value, str | int | float)
