"""What `autofit` tried and chose."""

import dataclasses

import numpy as np

from hessboost_jax._autofit.race import Outcome
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """One setting of the portfolio. `AutofitReport` describes the fields."""

    config: Config
    hyper: Hyper
    rounds: int
    score: float
    outcome: Outcome


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AutofitReport:
    """What `autofit` tried and chose. Its arrays are NumPy's.

    The rounds and the weights are chosen on the rows that score them, so `score` is a little optimistic.

    Attributes:
        members: For each setting: its `config`; its best `rounds`; its `hyper` in the last of those, and its
            out-of-fold `score` there; and its `outcome`. That is "stopped" if it no longer improved,
            "dropped" if it was too far behind, "limit" if it ran all its rounds, "failed", or "running" after Ctrl-C.
        weights: float32[members], the factor on each member's trees. The model has the rounds of those above 0, in
            this order.
        metric: The name of the metric.
        score: That of `predictions`, over all the rows that were held out.
        predictions: float32[rows] or [rows, outputs], with the offset and the link. Each row's is the weighted sum of
            the runs that held it out, averaged over their folds before the link; NaN if no fold held it out.
        fold: int32[rows], the fold in which each row was held out: the last if there were several, and -1 if none.
    """

    members: tuple[Member, ...]
    weights: np.ndarray
    metric: str
    score: float
    predictions: np.ndarray
    fold: np.ndarray

    def __repr__(self) -> str:
        chosen = np.count_nonzero(self.weights)
        return f"AutofitReport(members={len(self.members)}, chosen={chosen}, {self.metric}={self.score:.6g})"
