"""What cross-validation found."""

import dataclasses

import numpy as np

from hessboost_jax._model.model import Model
from hessboost_jax._settings.hyper import Hyper


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CrossValidation:
    """The result of `cross_validate`. Its arrays are NumPy's. One `Hyper` counts as one member.

    A member's best round is the one with the best mean of `metric` over the folds. That round and the best member are
    chosen on the rows that score them, so `best_score` is a little optimistic.

    Attributes:
        hypers: Each member's settings.
        metric: The name of the first metric, which decides.
        curves: For each metric, float32[members, folds, num_rounds] on the held-out rows; NaN after a member stopped.
        rounds: int32[members], the rounds up to each member's best; 0 if it failed.
        scores: float32[members], the mean over the folds at that round; NaN if it failed.
        predictions: float32[members, rows] or [members, rows, outputs], at that round: each row's from the model that
            did not train on it, with the offset and the link. NaN if the member failed, or if no fold held the row out.
        fold: int32[rows], the fold in which each row was held out: the last if there were several, and -1 if none.
        failures: Why each member that failed did so, by its number.
        best: The number of the best member that did not fail. Of equal ones it is the first.
        models: With `keep_models`, `models[member][fold]`, each with the member's best `rounds`. A member that failed
            has none.
    """

    hypers: tuple[Hyper, ...]
    metric: str
    curves: dict[str, np.ndarray]
    rounds: np.ndarray
    scores: np.ndarray
    predictions: np.ndarray
    fold: np.ndarray
    failures: dict[int, str]
    best: int
    models: tuple[tuple[Model, ...], ...] | None = None

    @property
    def best_hyper(self) -> Hyper:
        return self.hypers[self.best]

    @property
    def best_rounds(self) -> int:
        return int(self.rounds[self.best])

    @property
    def best_score(self) -> float:
        return float(self.scores[self.best])

    def __repr__(self) -> str:
        failed = f", failed={sorted(self.failures)}" if self.failures else ""
        return (
            f"CrossValidation(members={len(self.hypers)}{failed}, best={self.best}, "
            f"{self.metric}={self.best_score:.6g}, best_rounds={self.best_rounds}, best_hyper={self.best_hyper!r})"
        )
