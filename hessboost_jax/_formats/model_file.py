"""The library's own model file. docs/file-format.md describes it.

The names below are the format, and are spelt out so that a change to the classes cannot change it by accident.
"""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.schema import Schema
from hessboost_jax._formats import container, files
from hessboost_jax._model.model import Model, Trees, check_single
from hessboost_jax._model.validate import validate
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.links import DISTRIBUTIONS, OutputSpec
from hessboost_jax._typing import PathLike

VERSION = 2
"""The newest. A model is written in the oldest version that holds it, so that earlier releases open what they can."""
_SCHEMA_FIELDS = ("num_features", "categorical", "missing", "wide")
_FRAME_FIELDS = ("names", "labels", "times", "rules", "lenient")
"""Of the schema too, but left out when they are empty."""
_HEAD_FIELDS = ("objective", "outputs", "flat", "link", "slope", "quantiles")
_OPTIONAL_IN_HEAD = {"distribution": "normal"}
"""From version 2 on, and left out when they have these values."""
_MODEL_ARRAYS = ("num_rounds", "base", "rates", "leaves", "levels")
_TREE_ARRAYS = (
    "num_leaves",
    "depth",
    "feature",
    "threshold",
    "missing_left",
    "left",
    "right",
    "categories",
    "gain",
    "leaf_rows",
    "leaf_hessian",
)


def save(model: Model, path: PathLike) -> None:
    """Writes `model` to one file, whole or not at all. The same model always gives the same bytes.

    Unused rounds are written too; `trim` drops them. Your own link function is not written.

    Examples:
        >>> hb.save(model, "model.hb")
        >>> hb.load("model.hb")
        Model(objective='regression', features=3, outputs=1, rounds=10)
    """
    check_single(model)
    target = files.as_path(path)
    if is_traced(model):
        raise TypeError("save needs the model on the host; call it outside jit, vmap and grad.")
    try:
        validate(model)
    except ValueError as error:
        raise ValueError(f"Cannot save this model, as it would not load: {error}") from None
    fields = header_fields(model.schema, model.head, model.averaged)
    files.write_atomically(target, container.pack(version_for(model.head), fields, _arrays(model)))


def load(path: PathLike, *, link: Callable[[Array], Array] | None = None) -> Model:
    """Reads and checks a file that `save` wrote. It runs no code from the file.

    Args:
        path: The file.
        link: The link of the `Objective` that trained the model. Without it, such a model predicts only with
            `raw=True`.

    Returns:
        The model, on the default device, with the bits that were saved.

    Examples:
        >>> hb.save(model, "model.hb")
        >>> np.array_equal(hb.predict(hb.load("model.hb"), X), hb.predict(model, X))
        True
    """
    if link is not None and not callable(link):
        raise TypeError(f"link must be a function; got {link!r}.")
    with open(files.as_path(path), "rb") as file:
        try:
            model = _model(*container.unpack(file, VERSION))
            validate(model)
        except ValueError as error:
            raise ValueError(f"Cannot load {os.fspath(path)}: {error}") from None
    if link is not None:
        if model.head.link != "custom":
            raise ValueError(
                f"link is only for a model trained with your own link, but this one has the {model.head.link} link."
            )
        model = model.replace(head=dataclasses.replace(model.head, function=link))
    return jax.tree.map(jnp.asarray, model)


def version_for(head: OutputSpec) -> int:
    """The oldest version that holds a model with this head."""
    return 2 if head.link in DISTRIBUTIONS or _optional_entries(head) else 1


def _optional_entries(head: OutputSpec) -> dict[str, Any]:
    return {name: getattr(head, name) for name, usual in _OPTIONAL_IN_HEAD.items() if getattr(head, name) != usual}


def header_fields(schema: Schema, head: OutputSpec, averaged: bool) -> dict[str, Any]:
    """A model's static fields as JSON, but for the tables."""
    missing = schema.missing
    if missing is not None and math.isinf(missing):
        missing = str(missing)  # type: ignore[assignment]
    values = (schema.num_features, schema.categorical, missing, sorted(schema.tables))
    others = (schema.names, sorted(schema.labels.items()), sorted(schema.times.items()), schema.rules, schema.lenient)
    optional = {name: value for name, value in zip(_FRAME_FIELDS, others, strict=True) if value}
    return {
        "schema": dict(zip(_SCHEMA_FIELDS, values, strict=True)) | optional,
        "head": {name: getattr(head, name) for name in _HEAD_FIELDS} | _optional_entries(head),
        "averaged": averaged,
    }


def table_arrays(schema: Schema) -> dict[str, np.ndarray]:
    """The wide columns' tables, by their names in a file."""
    return {f"table.{feature}": table for feature, table in sorted(schema.tables.items())}


def _arrays(model: Model) -> dict[str, np.ndarray]:
    arrays = {name: getattr(model, name) for name in _MODEL_ARRAYS}
    arrays |= {name: getattr(model.trees, name) for name in _TREE_ARRAYS}
    arrays |= table_arrays(model.schema)
    return {name: np.asarray(array) for name, array in arrays.items() if array is not None}


def _by_column(name: str, pairs: Any, kind: type) -> dict[int, Any]:
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list) and [type(item) for item in pair] == [int, kind] for pair in pairs
    ):
        raise ValueError(f"{name} is not a list of pairs of a column and a {kind.__name__}.")
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError(f"{name} has a column twice.")
    return result


def _model(fields: dict[str, Any], arrays: dict[str, Any]) -> Model:
    """A model of NumPy arrays, not yet validated."""
    arrays = {"levels": None, "categories": None} | arrays
    schema, head, averaged = read_static(fields, arrays, (*_MODEL_ARRAYS, *_TREE_ARRAYS))
    return Model(
        **{name: arrays[name] for name in _MODEL_ARRAYS},
        trees=Trees(**{name: arrays[name] for name in _TREE_ARRAYS}),
        schema=schema,
        head=head,
        averaged=averaged,
    )


def read_static(
    fields: dict[str, Any], arrays: dict[str, Any], others: tuple[str, ...] = ()
) -> tuple[Schema, OutputSpec, bool]:
    """The reverse of `header_fields` and `table_arrays`. `others` names the arrays that are no tables."""
    schema, head, averaged = container.entries("the header", fields, ("schema", "head", "averaged"))
    if isinstance(schema, dict):
        schema = {"names": None, "labels": [], "times": [], "rules": None, "lenient": []} | schema
    features, categorical, missing, wide, names, labels, times, rules, lenient = container.entries(
        "the schema", schema, _SCHEMA_FIELDS + _FRAME_FIELDS
    )
    if not isinstance(names, list | None):
        raise ValueError("names is not a list.")
    head = _OPTIONAL_IN_HEAD | head if isinstance(head, dict) else head
    container.entries("the head", head, (*_HEAD_FIELDS, *_OPTIONAL_IN_HEAD))
    quantiles = head["quantiles"]
    for name, value in (("categorical", categorical), ("wide", wide), ("lenient", lenient), ("quantiles", quantiles)):
        if not isinstance(value, list) or not all(type(item) in (int, float) for item in value):
            raise ValueError(f"{name} is not a list of numbers.")
    tables = {feature: f"table.{feature}" for feature in wide}
    container.entries("the list of arrays", arrays, (*others, *tables.values()))
    return (
        Schema(
            features,
            tuple(categorical),
            float(missing) if missing in ("inf", "-inf") else missing,
            {feature: arrays[name] for feature, name in tables.items()},
            None if names is None else tuple(names),
            {feature: tuple(levels) for feature, levels in _by_column("labels", labels, list).items()},
            _by_column("times", times, str),
            rules,
            tuple(lenient),
        ),
        OutputSpec(**head | {"quantiles": tuple(quantiles)}),
        averaged,
    )
