"""The callbacks of `fit`: a user's functions that see each round on the host, and may stop the run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hessboost_jax._model.model import Model


class Round:
    """What a callback of `fit` is given after each round. A callback that returns True stops the run there.

    Attributes:
        number: The rounds in the model, so 1 after the first. Those of a warm start count too.
        scores: `scores[name][metric]`, this round's value on each validation set.

    Examples:
        >>> hb.fit(X, y, callbacks=[lambda round: round.number == 7])
        Model(objective='regression', features=3, outputs=1, rounds=7)
    """

    def __init__(
        self, number: int, scores: dict[str, dict[str, float]], watched: int, model: Callable[[], Model]
    ) -> None:
        self.number, self.scores = number, scores
        self._watched, self._model = watched, model

    @property
    def score(self) -> float:
        """The value that early stopping follows: the first metric, on the first set that is not the training set."""
        if not self.scores:
            raise ValueError("A round has no score without a validation set; give valid, or an estimator's eval_set.")
        return next(iter(list(self.scores.values())[self._watched].values()))

    @property
    def model(self) -> Model:
        """The model after this round. Reading it slows a run of short rounds, which then go one to a compiled call."""
        return self._model()

    def __str__(self) -> str:
        """A line for a log."""
        values = (f"{name} {key}={value:.6g}" for name, each in self.scores.items() for key, value in each.items())
        return f"[{self.number}] {', '.join(values)}".rstrip()

    def __repr__(self) -> str:
        return f"Round(number={self.number}, scores={self.scores})"


Callback: TypeAlias = Callable[[Round], object]
Callbacks: TypeAlias = Callback | Sequence[Callback]


def listed(callbacks: Any) -> tuple[Any, ...]:
    """None, one or several, as a tuple."""
    return () if callbacks is None else tuple(callbacks) if isinstance(callbacks, list | tuple) else (callbacks,)


def check_callbacks(callbacks: Any) -> tuple[Callback, ...]:
    """`callbacks` as a tuple of functions."""
    for callback in listed(callbacks):
        # LightGBM's can be called, but read their own library's record of a round.
        is_lightgbms = "lightgbm" in type(callback).__module__.split(".") or hasattr(callback, "before_iteration")
        if is_lightgbms or not callable(callback):
            raise TypeError(
                f"Each of callbacks must be a function of a Round; got {type(callback).__name__}, which is "
                f"{'written for LightGBM' if is_lightgbms else 'not callable'}. A function reads round.number and "
                "round.scores, and returns True to stop."
            )
    return listed(callbacks)


def asks_to_stop(callbacks: Sequence[Callback], finished: Round) -> bool:
    """Calls them all. Only True stops, so that a lambda may return whatever its logger does, such as a byte count."""
    answers: list[Any] = [callback(finished) for callback in callbacks]
    return any(each is True or (getattr(each, "dtype", None) == np.dtype(bool) and bool(each)) for each in answers)
