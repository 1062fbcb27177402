"""A server's side of save_encoding, written from docs/frames.md with the standard library alone."""

import bisect
import datetime as dt
import json
import math
import struct

MISSING = -(2**31)


def number(text):
    return int(text) if text.lstrip("-").isdigit() else float(text)


def seconds(value):
    if type(value) is dt.date:
        value = dt.datetime(value.year, value.month, value.day)
    if isinstance(value, dt.datetime):
        value -= dt.datetime(1970, 1, 1, tzinfo=value.tzinfo and dt.UTC)
    return value.days * 86_400 + value.seconds + value.microseconds / 1e6


def bits(value):
    """Of the nearest float32."""
    try:
        return struct.unpack("<I", struct.pack("<f", value))[0]
    except OverflowError:
        return bits(math.copysign(math.inf, value))


def float_key(value):
    return -(bits(value) & 0x7FFFFFFF) if value < 0 else bits(value) & 0x7FFFFFFF


def float32(value):
    return struct.unpack("<f", struct.pack("<I", bits(value)))[0]


ADJUST = {
    "truncate": math.trunc,
    "truncate positive": lambda value: math.trunc(float32(value)) if 0 < value < 2**24 else value,
    "flush": lambda value: 0 if abs(value) <= float32(1e-35) else value,
}


def key(column, value):
    if value is None or value != value:
        return MISSING
    table = column["table"] if column["kind"] == "text" else [number(entry) for entry in column["table"]]
    if column["kind"] not in ("number", "text"):
        value = seconds(value)
    if column["adjust"] and math.isfinite(value):
        value = ADJUST[column["adjust"]](value)
    missing = column["missing"] and number(column["missing"])
    if column["rule"] == "float32":
        return MISSING if missing is not None and float_key(value) == float_key(missing) else float_key(value)
    if value == missing:
        return MISSING
    if column["rule"] == "cuts":
        return bisect.bisect_left(table, value)
    if value not in table and column["kind"] == "number" and any(entry % 1 for entry in table):
        twins = [entry for entry in table if entry == float32(value) or float32(entry) == value]
        (value,) = [entry for entry in twins if entry % 1 or value % 1] or [value]
    return table.index(value) if value in table else -1


def encode(path, rows):
    """The 32-bit words of each row, which maps names, or else positions, to values."""
    with open(path, encoding="utf-8") as file:
        rules = json.load(file)
    assert (rules["format"], rules["version"]) == ("hessboost-jax encoding", 1)
    result = []
    for row in rows:
        values = [row[place if each["name"] is None else each["name"]] for place, each in enumerate(rules["columns"])]
        if rules["dtype"] == "float32":
            result.append([bits(math.nan if value is None else value) for value in values])
        else:
            keys = (key(column, value) for column, value in zip(rules["columns"], values, strict=True))
            result.append([*(each % 2**32 for each in keys), rules["tag"]])
    return result
