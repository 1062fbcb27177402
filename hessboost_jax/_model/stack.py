"""Several models as one pytree with a leading axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._model.align import aligned, refuse_difference
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import resized
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import to_device


def stack(models: Sequence[Model]) -> Model:
    """The models as one whose arrays have a leading axis of members, for `jax.vmap` and `lax.scan`.

    They may differ in bins, levels, rounds and tree sizes, which are padded to the largest. Each member predicts with
    the bits that it had. It can be traced, unless their wide columns or named levels differ.

    Args:
        models: A list of models with the same columns, missing value, import rules, link and kind of leaf. Either all
            are random forests, or none is.

    Returns:
        A stack of models. If its columns are wide or have named levels, it reads `encode(stack, X)`.

    Examples:
        >>> both = hb.stack([model, hb.slice_rounds(model, 0, 4)])
        >>> both
        Model(objective='regression', features=3, outputs=1, rounds=[10, 4])
        >>> jax.vmap(hb.predict, (0, None))(both, X).shape
        (2, 200)
    """
    members = aligned(models, "stack")
    kinds = {number: "random forest" if model.averaged else "boosted" for number, model in enumerate(members)}
    refuse_difference("stack", "kind of ensemble", kinds, " combine([forest]) gives a forest as a sum of trees.")
    rounds = max(model.max_rounds for model in members)

    def join(*arrays: Any) -> jax.Array:
        return jnp.stack(arrays) if is_traced(arrays) else to_device(np.stack(arrays))

    return jax.tree.map(join, *(resized(model, rounds, model.leaves.shape[2]) for model in members))
