"""The warning for rows whose levels training never saw, as when a column's spelling or coding has changed."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._data import level_types, row_arrays
from hessboost_jax._data.bins import MAX_BINS
from hessboost_jax._data.frames import Frame, as_labels, frame_keys, title
from hessboost_jax._data.inputs import is_encoded
from hessboost_jax._data.schema import Schema
from hessboost_jax._data.series import Column
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._warnings import warn

_LEAST_ROWS = 50
_PROBED_ROWS = 4096
_COLUMNS_NAMED = 5
_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """In this block findings are listed and not warned of, so that a call made of several can warn once, or not."""
    token = _collected.set(findings := list[str]())
    try:
        yield findings
    finally:
        _collected.reset(token)


def warn_of(findings: list[str]) -> None:
    if findings:
        more = f" So do {len(findings) - _COLUMNS_NAMED:,} more columns." * (len(findings) > _COLUMNS_NAMED)
        warn(
            f"{' '.join(findings[:_COLUMNS_NAMED])}{more} They are read as missing. Spell and code the levels as in "
            "training, or train on rows that have them."
        )


def check_levels(schema: Schema, levels: Any, x: Any, weight: Any = None) -> None:
    """Warns if most of checked features `x` have unseen levels in a column. It reads only what the host holds."""
    if levels is None or is_traced(levels, x, weight) or levels.ndim != 2 or is_encoded(schema, x):
        return
    if isinstance(levels, jax.Array) and not (levels.is_fully_addressable or levels.is_fully_replicated):
        return
    if isinstance(x, jax.Array) and not (x.is_fully_addressable and next(iter(x.devices())).platform == "cpu"):
        return
    findings = []
    for feature, known, column in zip(schema.categorical, np.asarray(levels), _probe(schema, x, weight), strict=True):
        name, known = title(schema.names, feature), known[known != keys.BEYOND]
        by_value = feature not in schema.labels and feature not in schema.tables
        if by_value and len(column.values) and jnp.issubdtype(column.dtype, jnp.floating) and column.dtype.itemsize < 4:
            level_types.refuse_blurred(name, keys.from_keys(known).astype(np.float64), column.dtype)
        if len(column.values) < _LEAST_ROWS:
            continue
        if schema.rules is not None:
            # An imported model lists only the levels that its splits name, unless it has labels for all.
            if feature not in schema.labels:
                continue
            known = np.arange(len(schema.labels[feature]))
        found = frame_keys(schema, feature, column)
        values, seen = column.values[found != keys.MISSING], np.isin(found[found != keys.MISSING], known)
        if len(seen) >= _LEAST_ROWS and seen.mean() < 0.5 and not _is_long_tail(values, seen, len(known)):
            example = f", such as {as_labels(column, values[~seen][:1])[0]!r}" * (feature not in schema.times)
            findings.append(f"{name} has levels that training never saw in {1 - seen.mean():.0%} of its rows{example}.")
    if (collected := _collected.get()) is None:
        warn_of(findings)
    else:
        collected.extend(findings)


def _probe(schema: Schema, x: Any, weight: Any) -> Iterator[Column]:
    """Each categorical column, in a few thousand of the rows that count, without its nulls."""
    x = x if isinstance(x, Frame | Sparse) else np.asarray(x)
    shape, counted = x.shape[:-1], row_arrays.counted(weight)
    rows: Any = None if counted is None else np.flatnonzero(counted)
    count = int(np.prod(shape)) if rows is None else len(rows)
    # At random, as a stride could keep step with the order of the rows.
    picked = np.arange(count) if count <= _PROBED_ROWS else np.random.default_rng(0).integers(count, size=_PROBED_ROWS)
    picked = picked if rows is None else rows[picked]
    if isinstance(x, Frame):
        taken = (x.columns[feature].take(picked) for feature in schema.categorical)
        return (column.take(~column.null) for column in taken)
    if isinstance(x, Sparse):
        table = x.matrix[picked][:, list(schema.categorical)].toarray()
    else:
        place = np.unravel_index(picked, shape) if shape and count else ()
        table = x[(*(axis[:, None] for axis in place), ..., list(schema.categorical))]
    table = table.reshape(len(picked), len(schema.categorical))
    return (Column("number", values, np.zeros(len(values), bool)) for values in table.T)


def _is_long_tail(values: np.ndarray, seen: np.ndarray, known: int) -> bool:
    """Whether the column looks as one does whose bins kept only the heaviest levels. A model does not say if so.

    Then some rows have known levels, the others have more levels than were kept, and none of those stands out.
    """
    if known >= MAX_BINS or not seen.any():
        return known >= MAX_BINS
    others = np.unique(values[~seen], return_counts=True)[1]
    usual = seen.sum() / known
    # The highest of many Poisson counts is within about five standard deviations of their mean.
    return len(others) > len(np.unique(values[seen])) and others.max() <= usual + 5 * np.sqrt(usual) + 3
