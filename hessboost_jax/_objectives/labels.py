"""What labels must be. Objectives and metrics share these rules."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._numerics import floats, keys


class LabelRule(NamedTuple):
    """A rule in words, for errors, and as a test: `y -> bool` with the rows first, on NumPy or JAX float32.

    Attributes:
        parts: The rules that it is made of, if any, so that an error can name the one that is broken.
    """

    words: str
    holds: Callable[[Any], Any]
    parts: tuple["LabelRule", ...] = ()

    def enforce(self, name: str, y: Any, weight: Any, purpose: str) -> None:
        """Raises, on the host, if a row that counts breaks the rule."""
        for rule in self.parts or (self,):
            with np.errstate(invalid="ignore"):
                good = rule.holds(np.asarray(y, np.float32))
            row_arrays.refuse_rows(name, y, good, f"{rule.words} for {purpose}", row_arrays.counted(weight))


class Survival(NamedTuple):
    """How labels [rows, 2] tell of a time.

    Attributes:
        columns: The two columns, in words.
        rule: What they must be. It alone decides whether they may be infinite.
        bounds: `y -> (lower, upper)`, between which the time lies. `upper` is inf if no event was seen.
    """

    columns: str
    rule: LabelRule
    bounds: Callable[[Any], tuple[Any, Any]]

    def events(self, y: Any) -> Any:
        """bool[rows]."""
        return self.bounds(y)[1] <= floats.HUGE


def _all_of(*rules: LabelRule) -> LabelRule:
    words = " and ".join(rule.words for rule in rules)
    return LabelRule(words, lambda y: functools.reduce(operator.and_, (rule.holds(y) for rule in rules)), rules)


FINITE = LabelRule("finite", lambda y: abs(y) <= floats.HUGE)
# The device reads magnitudes below TINY as zero and the host does not. These two bounds give both the same answer.
NON_NEGATIVE = LabelRule("at least 0", lambda y: y > -floats.TINY)
POSITIVE = LabelRule("above 0", lambda y: y >= floats.TINY)
BINARY = LabelRule("0 or 1", lambda y: (y == 0) | (y == 1))
PROBABILITY = LabelRule("from 0 to 1", lambda y: (y >= 0) & (y <= 1))
ABOVE_MINUS_ONE = LabelRule("above -1", lambda y: y > -1)

TIME_AND_EVENT = Survival(
    "a time, then 1 for an event or 0 if the row is censored",
    _all_of(
        LabelRule("a finite time", lambda y: FINITE.holds(y[:, 0])),
        LabelRule("a time that is not negative", lambda y: NON_NEGATIVE.holds(y[:, 0])),
        LabelRule("a time and then an event of 0 or 1", lambda y: BINARY.holds(y[:, 1])),
    ),
    lambda y: (y[:, 0], keys.namespace(y).where(y[:, 1] > 0, y[:, 0], np.float32("inf"))),
)
TIME_BOUNDS = Survival(
    "the time's lower bound, then its upper bound, which is inf if the row is censored",
    _all_of(
        LabelRule("a finite lower bound", lambda y: FINITE.holds(y[:, 0])),
        LabelRule("bounds that are not negative", lambda y: NON_NEGATIVE.holds(y).all(1)),
        LabelRule("a lower and then an upper bound, not reversed,", lambda y: y[:, 0] <= y[:, 1]),
        LabelRule("an upper bound above 0", lambda y: POSITIVE.holds(y[:, 1])),
    ),
    lambda y: (y[:, 0], y[:, 1]),
)


def classes(count: int) -> LabelRule:
    """The numbers of `count` classes."""
    words = f"a whole number from 0 to {count - 1}"
    return LabelRule(words, lambda y: (y >= 0) & (y < count) & (keys.namespace(y).floor(y) == y))
