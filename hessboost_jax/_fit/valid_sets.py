"""From the `valid` argument of `fit` to checked validation sets, by name."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jax import Array

from hessboost_jax._data import unseen
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.dataset import Dataset, unbinned
from hessboost_jax._data.inputs import small_to_host
from hessboost_jax._fit.run import Labels
from hessboost_jax._model.model import Model
from hessboost_jax._model.predict import predict
from hessboost_jax._typing import ArrayLike, Features

ValidSet: TypeAlias = (
    tuple[Features, Labels] | tuple[Features, Labels, Mapping[str, ArrayLike | None]] | list[Any] | Dataset
)
ValidSets: TypeAlias = ValidSet | Sequence[ValidSet] | Mapping[str, ValidSet]

HOST_CELLS = 1 << 25
"""A device array of up to so many values is binned from the host."""
_EXTRAS = ("weight", "group", "offset")


def valid_sets(valid: ValidSets | None, bins: Bins, model: Model | None) -> dict[str, tuple[Any, Dataset]]:
    """Each set as `unbinned` gives it, with the margins of a warm start's `model`. A binned one has no features.

    One warning names the unseen levels of them all.
    """
    sets, findings = {}, []
    for name, given in _named_sets(valid).items():
        with unseen.collecting() as found:
            sets[name] = _valid_set(name, given, bins, model)
        findings += [f"valid[{name!r}]: {finding}" for finding in found]
    unseen.warn_of(findings)
    return sets


def warm_start_margin(model: Model | None, x: Any) -> Array | None:
    """The raw predictions of `model`, if there is one."""
    with unseen.collecting():  # Levels that are new to the model are about to be learnt.
        return None if model is None else predict(model, x, raw=True)


def _named_sets(valid: Any) -> dict[str, Any]:
    if valid is None or isinstance(valid, Mapping):
        return dict(valid or {})
    if isinstance(valid, list | tuple) and all(isinstance(item, tuple | Dataset) for item in valid):
        return {f"valid_{number}": item for number, item in enumerate(valid)}
    return {"valid": valid}


def _valid_set(name: str, given: Any, bins: Bins, model: Model | None) -> tuple[Any, Dataset]:
    if isinstance(given, Dataset):
        return None, given
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise TypeError(f"valid[{name!r}] must be a pair (X, y), or (X, y, dict of {', '.join(_EXTRAS)}).")
    x, y, extras = given[0], given[1], given[2] if len(given) == 3 else {}
    if not isinstance(extras, Mapping) or not extras.keys() <= set(_EXTRAS):
        raise TypeError(f"The third item of valid[{name!r}] must be a dict with any of {', '.join(_EXTRAS)}.")
    try:
        return unbinned(bins, small_to_host(x, HOST_CELLS), y, **extras, margin=warm_start_margin(model, x))
    except (TypeError, ValueError) as error:
        raise type(error)(f"valid[{name!r}]: {error}") from None
