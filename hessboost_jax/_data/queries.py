"""The queries of a ranking data set."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._arithmetic.pytrees import pytree


@pytree
class Queries:
    """Attributes: of_row: int32[rows], each row's query, numbered from 0 in the sorted order of the ids."""

    of_row: Array


def find_queries(group: Any, rows: int) -> Queries:
    """The queries of `group`, one id per row."""
    return Queries(of_row=jnp.asarray(np.unique(np.asarray(group), return_inverse=True)[1].astype(np.int32)))
