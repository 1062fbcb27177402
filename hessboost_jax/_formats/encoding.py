"""The rules of `encode` as JSON. docs/frames.md describes them."""

import json
from typing import Any

from hessboost_jax._data.bins import Bins
from hessboost_jax._data.frames import trained_kind
from hessboost_jax._data.schema import Schema, from_pair
from hessboost_jax._formats import files
from hessboost_jax._model.model import Model
from hessboost_jax._model.predict import schema_of
from hessboost_jax._typing import PathLike

VERSION = 1


def save_encoding(model: Model | Bins, path: PathLike) -> None:
    """Writes the rules of `encode(model, X)` as JSON, for a server that runs an exported `predict` by itself.

    Examples:
        >>> import json, pathlib
        >>> hb.save_encoding(model, "encoding.json")
        >>> rules = json.loads(pathlib.Path("encoding.json").read_text())
        >>> rules["dtype"], len(rules["columns"])
        ('float32', 3)
    """
    schema = schema_of(model)
    rules = {
        "format": "hessboost-jax encoding",
        "version": VERSION,
        "dtype": "uint32" if schema.needs_encoding else "float32",
        "tag": int(schema.tag) if schema.needs_encoding else None,
        "columns": [_column(schema, feature) for feature in range(schema.num_features)],
    }
    files.write_atomically(files.as_path(path), [json.dumps(rules, indent=1).encode(), b"\n"])


def _column(schema: Schema, feature: int) -> dict[str, Any]:
    rule, table = "float32", []
    if feature in schema.labels:
        rule, table = "levels", [label if type(label) is str else _number(label) for label in schema.labels[feature]]
    elif feature in schema.tables:
        rule = "levels" if feature in schema.categorical else "cuts"
        table = [_number(entry) for entry in schema.tables[feature].tolist()]
    categorical, adjust, missing = feature in schema.categorical, None, schema.missing
    if feature in schema.labels:
        missing = None
    elif categorical and schema.rules == "lightgbm":
        adjust, missing = "truncate", None
    elif categorical and schema.rules == "xgboost":
        adjust = "truncate positive"
    elif schema.rules == "lightgbm" and missing == 0:
        adjust = "flush"
    return {
        "name": None if schema.names is None else schema.names[feature],
        "kind": trained_kind(schema, feature),
        "adjust": adjust,
        "missing": None if missing is None else _number(missing),
        "rule": rule,
        "table": table,
    }


def _number(value: Any) -> str:
    """As a string, since JSON has no infinity and many of its readers round long integers."""
    return repr(from_pair(value))
