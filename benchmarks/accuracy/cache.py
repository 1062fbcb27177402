"""Per-fold losses kept in a file, so that the two libraries can run on different machines."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.accuracy.learners import Learner
from benchmarks.accuracy.sets import DataSet, Fold
from benchmarks.reporting import write_json


def key_for(learner: Learner, name: str, data: DataSet, folds: Sequence[Fold]) -> str:
    """It ends with a digest of the labels and folds, so that losses on other rows are never compared."""
    digest = hashlib.sha256(data.y.astype("<f8").tobytes())
    for fold in folds:
        for rows in fold:
            digest.update(rows.astype("<i8").tobytes())
    return f"{learner.library} {name} {learner.describe(data)} folds={len(folds)}:{digest.hexdigest()[:12]}"


def read(path: Path | None) -> dict[str, list[float]]:
    return json.loads(path.read_text()) if path and path.exists() else {}


def store(path: Path, key: str, losses: list[float]) -> None:
    write_json(path, read(path) | {key: losses})
