"""The types of the public functions' arguments. Optional packages are described by protocols, and never imported."""

import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np


class SupportsArray(Protocol):
    """What NumPy can read: an array of any library, or a column of a frame."""

    def __array__(self) -> np.ndarray: ...


class DataFrame(Protocol):
    """A pandas or Polars `DataFrame`, or an Arrow `Table`."""

    @property
    def columns(self) -> Any: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


class SparseMatrix(Protocol):
    """A sparse matrix or array of SciPy."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def tocsr(self) -> Any: ...


ArrayLike: TypeAlias = jax.Array | np.ndarray | SupportsArray | Sequence[Any]
"""An array, a column of a frame, or nested lists."""
Scalar: TypeAlias = float | np.number | np.ndarray | jax.Array
"""One number, which may be traced."""
Features: TypeAlias = ArrayLike | DataFrame | SparseMatrix
"""`X`: [rows, features]."""
RowValues: TypeAlias = ArrayLike | DataFrame
"""Something for each row, such as weights: an array, a column, or a frame of them."""
PyTree: TypeAlias = Any
"""Arrays in any nesting of containers that JAX knows."""
Integer: TypeAlias = int | np.integer | np.ndarray | jax.Array
"""One whole number, which may be traced."""
BackendName: TypeAlias = Literal["auto", "triton", "mosaic", "cpu", "xla", "portable"]
ImportanceKind: TypeAlias = Literal["gain", "count"]
PathLike: TypeAlias = str | os.PathLike[str]
