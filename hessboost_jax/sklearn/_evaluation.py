"""From the `eval_` arguments of `fit` to named validation sets."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from hessboost_jax._typing import ArrayLike, Features

EvalPair: TypeAlias = tuple[Features, ArrayLike] | list[Any]
"""`(X, y)`."""
PerSet: TypeAlias = Sequence[ArrayLike | float | None]
"""An entry for each evaluation set."""


class EvalSet(NamedTuple):
    """A data set as the caller gave it."""

    x: Any
    y: Any
    weight: Any = None
    offset: Any = None
    group: Any = None
    qid: Any = None


def evaluation_sets(pairs: Any, x: Any, y: Any, names: Any, **per_set: Any) -> dict[str, EvalSet]:
    """`per_set` are the arguments with an entry for each set, in the order of the last fields of `EvalSet`."""
    if x is not None or y is not None:
        if pairs is not None or x is None or y is None:
            raise ValueError("Give either eval_set, or both eval_X and eval_y.")
        x, y = (each if isinstance(each, tuple) else (each,) for each in (x, y))
        pairs = list(zip(x, _one_each("eval_y", y, len(x)), strict=True))
    pairs = [] if pairs is None else [pairs] if isinstance(pairs, tuple) and not _are_pairs(pairs, tuple) else pairs
    if not isinstance(pairs, list | tuple) or not _are_pairs(pairs, tuple | list):
        raise TypeError("eval_set must be a list of pairs (X, y).")
    names = [f"valid_{number}" for number in range(len(pairs))] if names is None else names
    names = _one_each("eval_names", names, len(pairs))
    if len(set(names)) < len(names):
        raise ValueError(f"eval_names must be distinct; got {names}.")
    rest = zip(*(_one_each(name, value, len(pairs)) for name, value in per_set.items()), strict=True)
    return {name: EvalSet(*pair, *own) for name, pair, own in zip(names, pairs, rest, strict=True)}


def _are_pairs(items: Any, kind: Any) -> bool:
    return all(isinstance(item, kind) and len(item) == 2 for item in items)


def _one_each(name: str, value: Any, count: int) -> Any:
    if value is not None and (not isinstance(value, list | tuple) or len(value) != count):
        raise ValueError(f"{name} must be a list with one entry for each of the {count} evaluation sets.")
    return [None] * count if value is None else value
