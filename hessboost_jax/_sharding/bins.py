"""Bins for rows that are divided between processes. All draw one sample, the one that a single process would draw."""

import inspect
import json
from typing import Any

import jax
import numpy as np

from hessboost_jax._data import cuts, rare, row_arrays
from hessboost_jax._data.bins import (
    Bins,
    check_limits,
    fit_bins,
    given_schema,
    host_bins,
    sample_priority,
    with_padded_edges,
)
from hessboost_jax._data.frames import Frame, title
from hessboost_jax._data.inputs import read_features, sample_columns
from hessboost_jax._data.series import KINDS, Column
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._settings import checks
from hessboost_jax._sharding import ownership
from hessboost_jax._sharding.processes import ProcessGroup, digest, is_local
from hessboost_jax._typing import ArrayLike, Features

Arrays = dict[str, np.ndarray]


def fit_joint_bins(
    X: Features, *, weight: ArrayLike | None = None, row_ids: ArrayLike | None = None, **settings: Any
) -> Bins:
    """The bins that `fit_bins` would choose for the rows of all processes of a `jax.distributed` job together.

    Every process calls it with its own rows. Only the sampled rows, and those with rare values, are exchanged.

    Args:
        X: This process's rows: an array, a data frame or a SciPy sparse matrix.
        weight: Their weights.
        row_ids: As in `shard`. Processes that give the same ones count once.
        **settings: The other arguments of `fit_bins`, the same in every process.

    Returns:
        The same bins in every process, for `dataset`.

    Examples:
        With one process, they are those of `fit_bins`.

        >>> np.array_equal(hb.fit_joint_bins(X).edges, data.bins.edges)
        True
    """
    processes = ProcessGroup("fit_joint_bins", jax.process_count() > 1)
    with processes.checking():
        if is_traced(X, weight, settings) or not is_local(X, weight):
            raise TypeError("fit_joint_bins reads this process's own rows on the host. Call it outside jit and vmap.")
        arguments = inspect.signature(fit_bins).bind(None, **settings)
        arguments.apply_defaults()
        x = read_features(X)
        x, rows = np.asarray(x) if isinstance(x, jax.Array) else x, row_arrays.count_rows(x)
        size = checks.whole("sample_size", arguments.kwargs["sample_size"], 1, 1 << 24)
        seed = np.uint32(checks.whole("seed", arguments.kwargs["seed"], 0, 2**32 - 1))
        weight, given = row_arrays.weights(weight, rows), ownership.check_ids(row_ids, rows)
    processes.agree(**arguments.kwargs | {"weight": None if weight is None else "given"}, **_form(x))
    marks = processes.gather(str(processes.rank) if given is None else digest(given))
    owners = ownership.ShardOwnership(processes, [], [marks.index(mark) for mark in marks])
    ids, total = ownership.number_rows(owners, given, rows, marks[processes.rank])
    weight = np.ones(rows, np.float32) if weight is None else np.asarray(weight)

    def exchange(own: np.ndarray) -> list[Arrays]:
        return owners.distinct(processes.gather_arrays(ids=ids[own], weight=weight[own], **_pack(x, own)))

    def unite(parts: list[Arrays]) -> tuple[Any, np.ndarray, np.ndarray]:
        """The rows in the order of their ids, their weights, and the place that each had in `parts`."""
        order = np.argsort(_joined(parts, "ids"))
        return _unpack(x, parts, order), _joined(parts, "weight")[order], order

    parts = exchange(np.arange(rows) if total <= size else _pick(owners, ids, weight, seed, size))
    sample, sample_weight, _ = unite(parts)
    options = arguments.kwargs
    limits = check_limits(total, options["max_bins"], options["max_levels"], size, options["rare_values"])
    if not limits.rare_values:
        return fit_bins(sample, weight=sample_weight, **settings)

    # Each process offers its own first rows with rare values. The first of all are among them.
    schema = given_schema(sample, options["categorical"], options["missing"])
    counts = cuts.integer_weights(np.where(sample_weight >= floats.TINY, sample_weight, np.float32(0)))
    with processes.checking():
        seen = {
            feature: few[0]
            for feature, given in enumerate(sample_columns(sample, slice(None), counts))
            if (few := rare.few_values(schema, feature, *given, limits.max_bins, limits.max_levels))
        }
        offered = np.zeros(rows, bool)
        for _, found, _ in rare.find_rare(x, weight, seen, schema.missing, ids):
            offered[found] = True
    joint, joint_weight, order = unite(parts + exchange(np.flatnonzero(offered)))
    return with_padded_edges(host_bins(joint, joint_weight, seed, schema, limits, np.flatnonzero(order < size)))


def _form(x: Any) -> dict[str, Any]:
    """What must be the same about `X` in every process. The kinds of a frame's columns are compared later."""
    if isinstance(x, Frame):
        return {"X": f"a frame of {x.shape[1]} columns", "columns": dict(enumerate(x.names or ()))}
    return {"X": f"a {'sparse' if isinstance(x, Sparse) else 'dense'} {x.dtype}[rows, {x.shape[1]}]"}


def _pick(owners: ownership.ShardOwnership, ids: np.ndarray, weight: np.ndarray, seed: Any, size: int) -> np.ndarray:
    """This process's rows among the `size` that come first in the order of `fit_bins`."""
    rank = (sample_priority(ids, weight, seed, np).astype(np.int64) << 32) | ids
    first = rank if len(rank) <= size else np.partition(rank, size)[:size]
    every = _joined(owners.distinct(owners.processes.gather_arrays(first=first)), "first")
    return np.flatnonzero(rank <= np.partition(every, size - 1)[size - 1])


def _joined(parts: list[Arrays], name: str) -> np.ndarray:
    return np.concatenate([part[name] for part in parts])


def _pack(x: Any, picked: np.ndarray) -> Arrays:
    if isinstance(x, Sparse):
        matrix = x.matrix[picked]
        return {"data": matrix.data, "indices": matrix.indices, "counts": np.diff(matrix.indptr)}
    if not isinstance(x, Frame):
        # As bytes, because NumPy's files cannot hold types such as bfloat16.
        return {"rows": np.ascontiguousarray(x[picked]).view(np.uint8)}
    arrays: Arrays = {}
    notes = []
    for feature, whole in enumerate(x.columns):
        column, texts = whole.take(picked), []
        values = column.values[~column.null]
        if column.kind == "text":
            used, values = np.unique(values, return_inverse=True)
            texts = [column.texts[code] for code in used.tolist()]
        arrays |= {f"values{feature}": values, f"null{feature}": column.null}
        notes.append([column.kind, column.categorical, bool(whole.null.all()), texts, column.dtype.name])
    return arrays | {"notes": np.frombuffer(json.dumps(notes).encode(), np.uint8)}


def _unpack(like: Any, parts: list[Arrays], order: np.ndarray) -> Any:
    """The rows of all `parts` in this order, in the form of `like`."""
    if isinstance(like, Sparse):
        arrays = _joined(parts, "data"), _joined(parts, "indices"), np.append(0, np.cumsum(_joined(parts, "counts")))
        return Sparse(type(like.matrix)(arrays, shape=(len(order), like.shape[1]))[order])
    if not isinstance(like, Frame):
        return _joined(parts, "rows").view(like.dtype)[order]
    notes = zip(*(json.loads(part["notes"].tobytes()) for part in parts), strict=True)
    united = (_unite(title(like.names, feature), feature, parts, each) for feature, each in enumerate(notes))
    return Frame(like.names, tuple(column.take(order) for column in united), len(order))


def _unite(name: str, feature: int, parts: list[Arrays], notes: Any) -> Column:
    """One column from each process's piece. The type of a piece that is all nulls is an accident, and is not read."""
    types = {(kind, coded) for kind, coded, blank, *_ in notes if not blank} or {tuple(notes[0][:2])}
    if len(types) > 1:
        found = sorted(KINDS[kind] + " as categories" * (coded and kind != "text") for kind, coded in types)
        raise ValueError(
            f"{name} must have one type, but it holds {found[0]} in one process and {found[1]} in another."
        )
    (kind, coded), texts = types.pop(), sorted({text for note in notes for text in note[3]})
    widths = sorted({note[4] for note in notes if not note[2] and note[4].startswith("float")})
    if coded and len(widths) > 1:
        raise ValueError(f"{name} has {widths[0]} categories in one process and {widths[1]} in another. Cast it.")
    pieces = [part[f"values{feature}"] for part in parts]
    if kind == "text":
        place = {text: number for number, text in enumerate(texts)}
        pieces = [
            np.array([place[text] for text in note[3]], np.int32)[codes.astype(np.intp)]
            for codes, note in zip(pieces, notes, strict=True)
        ]
    present = np.concatenate([piece for piece in pieces if len(piece)] or pieces[:1])
    whole = [piece for piece in pieces if len(piece) and piece.dtype.kind in "iu"]
    if present.dtype.kind == "f" and any(max(-int(piece.min()), int(piece.max())) > 2**53 for piece in whole):
        raise ValueError(
            f"{name} holds integers beyond 2**53 in one process, and has another type in another. Cast it."
        )
    null = _joined(parts, f"null{feature}")
    values = np.zeros(len(null), present.dtype)
    values[~null] = present
    return Column(kind, values, null, texts, coded, source=np.dtype(widths[0]) if coded and widths else None)
