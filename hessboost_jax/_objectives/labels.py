"""What labels must be. Objectives and metrics share these rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hessboost_jax._numerics import floats, keys


class LabelRule(NamedTuple):
    """A rule in words, for errors, and as a test: `y -> bool` of the same shape, on NumPy or JAX float32."""

    words: str
    holds: Callable[[Any], Any]


FINITE = LabelRule("finite", lambda y: abs(y) <= floats.HUGE)
# The device reads magnitudes below TINY as zero and the host does not. These two bounds give both the same answer.
NON_NEGATIVE = LabelRule("at least 0", lambda y: y > -floats.TINY)
POSITIVE = LabelRule("above 0", lambda y: y >= floats.TINY)
BINARY = LabelRule("0 or 1", lambda y: (y == 0) | (y == 1))
PROBABILITY = LabelRule("from 0 to 1", lambda y: (y >= 0) & (y <= 1))


def classes(count: int) -> LabelRule:
    """The numbers of `count` classes."""
    words = f"a whole number from 0 to {count - 1}"
    return LabelRule(words, lambda y: (y >= 0) & (y < count) & (keys.namespace(y).floor(y) == y))
