"""Prediction: walks each row from every tree's root to its leaf, and adds the leaves in the order of the rounds.

    add_rounds(trees, values, keys, base, start, stop, is_categorical) -> float32[outputs, rows]
    leaf_indices(trees, keys, is_categorical) -> int32[rounds, trees, rows]

trees: A `Tree` whose arrays have leading axes [rounds, trees].
values: float32[rounds, trees, leaves, k]. Tree t gives outputs t * k to t * k + k - 1.
keys: int32[rows, features], as `xla.Reader` describes them.
base: float32[outputs], to which rounds `start` up to `stop` are added.
is_categorical: NumPy bool[features].
"""

from typing import Any, Protocol, Self

import numpy as np
from jax import Array

MISSING = np.int32(-(2**31))


class Tree(Protocol):
    """One tree's splits. A child below zero is the complement of a leaf's number."""

    @property
    def feature(self) -> Array: ...
    @property
    def threshold(self) -> Array: ...
    @property
    def missing_left(self) -> Array: ...
    @property
    def left(self) -> Array: ...
    @property
    def right(self) -> Array: ...
    @property
    def categories(self) -> Array | None: ...
    @property
    def depth(self) -> Array: ...
    def replace(self, **changes: Any) -> Self: ...


class TooLarge(Exception):
    """A backend cannot take a forest or rows of this size. The message says which."""
