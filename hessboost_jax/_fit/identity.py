"""What makes two runs the same run, as plain JSON, and how two differ.

A checkpoint holds this record, so how a value is written is part of the format.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._boosting.state import State
from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._settings import functions
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import RANGES, Hyper
from hessboost_jax._sharding.part import is_weighted, query_ids
from hessboost_jax._sharding.placement import to_whole
from hessboost_jax._sharding.sharded import Sharded, stored

Record = dict[str, dict[str, Any]]
"""Entries by name, in sections."""

_DIGEST = "sha256:"
_PREFIXES = {"config": "config.", "hyper": "hyper."}
_HINTS = {"X": " (its values, or its bins)"}
_FOR_CATEGORIES = ("max_cat_threshold", "max_cat_to_onehot", "cat_smooth", "cat_l2", "min_data_per_group")


def of_state(state: State, data: Dataset, hyper: Hyper) -> Record:
    """The record of a run by hand."""
    schema = data.bins.schema
    start = {
        "seed": _digest(state.seed),
        "categorical": list(schema.categorical),
        "missing": None if schema.missing is None else repr(float(schema.missing)),
        "going on from a model": state.lookup is not None,
        "model": _digest(state.began_from),
        "rounds made with other bins": int(state.first_walkable),
    }
    return {"config": _config(state.config), "hyper": _hyper(hyper), "data": _rows(data), "start": start}


def of_fit(sets: Mapping[str, Dataset], settings: Mapping[str, Any]) -> Record:
    """What `fit` adds."""
    entries = {name: _as_json(value) for name, value in settings.items()} | {"valid": [str(name) for name in sets]}
    for name, rows in sets.items():
        entries |= {f"{array} of valid[{name!r}]": value for array, value in _rows(rows).items()}
    return {"fit": entries}


def differences(saved: Record, now: Record) -> list[str]:
    """A phrase for each entry that differs, in the sections of `now`."""
    if "fit" in now and "fit" not in saved:
        return ["it was written by Checkpoint.save, and lacks the history that fit needs"]
    # A setting that is newer than the checkpoint had, in effect, its default.
    defaults, found = {"config": _config(Config()), "hyper": _hyper(Hyper())}, []
    unread = () if now["start"]["categorical"] else _FOR_CATEGORIES
    for section, entries in now.items():
        old = defaults.get(section, {}) | saved[section]
        for name in (name for name in entries | old if name not in unread):
            before, after = old.get(name), entries.get(name)
            if before != after and not (" of valid[" in name and old["valid"] != entries["valid"]):
                found.append(_phrase(_PREFIXES.get(section, "") + name, before, after))
    only_x = found == [_phrase("X", _DIGEST, _DIGEST)]
    if only_x and "fit" not in now and now["data"]["the number of rows"] > SAMPLE_SIZE:
        found.append("if its bins came from the sample alone, fit_bins(..., rare_values=False) gives them")
    return found


def _phrase(name: str, before: Any, after: Any) -> str:
    if not any(isinstance(value, str) and value.startswith(_DIGEST) for value in (before, after)):
        return f"{name} was {before!r} and is now {after!r}"
    if before is None or after is None:
        return f"{name} was {'not given, and now is' if before is None else 'given, and now is not'}"
    return f"{name} differs{_HINTS.get(name, '')}"


def _config(config: Config) -> dict[str, Any]:
    """Every backend gives the same bits, so a run may change it."""
    return {name: value for name, value in _as_json(config).items() if name != "backend"}


def _hyper(hyper: Hyper) -> dict[str, Any]:
    """The values as the device reads them."""
    values = {name: np.asarray(getattr(hyper, name) or 0)[()] for name in RANGES}
    entries = {name: int(v) if RANGES[name].whole else float(str(np.float32(v))) for name, v in values.items()}
    return entries | {"loss_params": _digest(hyper.loss_params)}


def _rows(data: Dataset) -> dict[str, Any]:
    rows = stored(data)
    arrays = {"y": rows.y, "weight": rows.weight if is_weighted(rows) else None, "offset": rows.offset}
    arrays["group"] = None if rows.queries is None else query_ids(rows)
    if isinstance(data, Sharded):
        arrays = to_whole(data.placement, arrays)
    entries = {"the number of rows": data.num_rows, "X": _digest(data.fingerprint)}
    return entries | {name: _digest(array) for name, array in arrays.items()}


def _as_json(value: Any) -> Any:
    """A setting as JSON. A function is known by its name and the values that it carries."""
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if callable(value):
        settings = sorted(functions.settings_of(value).items())
        # As text, in which NaN equals itself.
        arguments = ", ".join(f"{name}={_as_json(item)!r}" for name, item in settings)
        return functions.name_of(value) + (f"({arguments})" if settings else "")
    if dataclasses.is_dataclass(value):
        return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return np.asarray(value).item() if value.size == 1 else _digest(value)
    return value


def _digest(tree: Any) -> str | None:
    """Of the shapes and values of the leaves, whatever their types; None if there are none."""
    state, leaves = hashlib.sha256(), jax.tree.leaves(tree)
    for leaf in leaves:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        if jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype(np.float32)
        state.update(repr(array.shape).encode())
        state.update(np.ascontiguousarray(array, "<f8").data)
    return _DIGEST + state.hexdigest() if leaves else None
