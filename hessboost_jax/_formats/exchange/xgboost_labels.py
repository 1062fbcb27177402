"""The category encodings that XGBoost has stored with a model since 3.1."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from hessboost_jax._data.schema import Schema
from hessboost_jax._formats.exchange import listing
from hessboost_jax._formats.exchange.documents import Section
from hessboost_jax._formats.exchange.limits import CODES, require
from hessboost_jax._model.model import Model

OWN_ATTRIBUTE = "hessboost_jax"
"""Marks an export, whose text is whole whatever version it states."""
_INT64 = 15
_UNSIGNED_BITS = {10: 8, 12: 16, 14: 32, 16: 64}
_INTEGER_TYPES = range(9, 17)


def read_labels(model: Section, features: int, *, whole_text: bool) -> dict[int, list[Any]]:
    """The name of each code, for the columns that have names. Without `whole_text`, only ASCII is believed."""
    columns = model.section("cats").sections("enc", "the encoding of column") if "cats" in model else []
    require(len(columns) in (0, features), f"it has category encodings for {len(columns)} of {features} columns")
    result: dict[int, list[Any]] = {}
    for feature, column in enumerate(columns):
        values = column.integers("values")
        if "offsets" not in column:
            kind = column.count("type", _INTEGER_TYPES.start, _INTEGER_TYPES.stop - 1)
            # Unsigned values may be stored as signed ones of the same width.
            names = [
                value % 2 ** _UNSIGNED_BITS[kind] if kind in _UNSIGNED_BITS else value for value in values.tolist()
            ]
        elif not whole_text and np.any((values < 0) | (values > 127)):
            warnings.warn(
                f"Column {feature} has categories that are not ASCII, which XGBoost before 3.4 may have stored cut "
                "short, so they are not kept. Give this column as its codes in training.",
                stacklevel=4,
            )
            continue
        else:
            names = _texts(column, values)
        if names:
            result[feature] = names
    return result


def _texts(column: Section, values: np.ndarray) -> list[Any]:
    offsets = column.integers("offsets").tolist() or [0]
    rising = all(a <= b for a, b in itertools.pairwise(offsets))
    require(offsets[0] == 0 and rising and offsets[-1] == len(values), f"the offsets in {column.name} are out of range")
    require(np.all((values >= -128) & (values < 256)), f"the values in {column.name} are not bytes")
    content = values.astype(np.uint8).tobytes()
    try:
        return [content[start:stop].decode() for start, stop in itertools.pairwise(offsets)]
    except UnicodeDecodeError:
        raise ValueError(f"a category in {column.name} is not UTF-8.") from None


def write_labels(model: Model) -> dict[str, Any]:
    """A model's `cats`, which cover all columns or none. Codes without labels name themselves.

    A model that was trained here on a frame needs them too, or XGBoost would read a frame's codes for its values.
    """
    schema, known = model.schema, listing.level_codes(model)
    by_value = schema.labels or (schema.categorical and schema.names and schema.rules is None)
    counts = {feature: int(codes[codes < CODES].max(initial=0)) + 1 for feature, codes in known.items()}
    columns = [
        _encoding(schema, feature, schema.labels.get(feature, range(counts.get(feature, 0))))
        for feature in range(schema.num_features if by_value else 0)
    ]
    orders = [order for _, order in columns]
    return {
        "enc": [entry for entry, _ in columns],
        "feature_segments": np.cumsum([0, *map(len, orders)] if columns else [], dtype=np.int32),
        "sorted_idx": np.array(list(itertools.chain(*orders)), np.int32),
    }


def _encoding(schema: Schema, feature: int, labels: Sequence[Any]) -> tuple[dict[str, Any], Sequence[int]]:
    """A column's entry, and its codes in the order in which XGBoost searches them."""
    if labels and not isinstance(labels[0], str):
        require(
            all(label == int(label) and abs(label) < 2**63 for label in labels),
            f"{listing.column_name(schema, feature)} has levels that are neither text nor int64",
        )
        return {"type": _INT64, "values": np.array(labels, np.int64)}, range(len(labels))
    texts = [label.encode() for label in labels]
    offsets = np.cumsum([0, *map(len, texts)] if texts else [], dtype=np.int32)
    # XGBoost compares signed bytes.
    order = sorted(range(len(texts)), key=lambda code: np.frombuffer(texts[code], np.int8).tolist())
    return {"offsets": offsets, "values": np.frombuffer(b"".join(texts), np.int8)}, order
