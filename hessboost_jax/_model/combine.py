"""A weighted sum of models as one model."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._model.align import aligned
from hessboost_jax._model.merge import level_slots, move_bits, union_of_levels
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import take_rounds
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import program
from hessboost_jax._sharding.meshes import repeated
from hessboost_jax._typing import ArrayLike


def combine(models: Sequence[Model] | Model, *, weights: ArrayLike | None = None) -> Model:
    """One model whose margin is the weighted sum of the models' margins. The link is applied to that sum.

    It has their rounds one after the other, with each weight in the leaves and the starting margin. A random forest's
    leaves are divided by its rounds, so the result is never averaged. It is differentiable in the weights and the
    leaves, and can be traced, unless the models' wide columns or named levels differ.

    Args:
        models: A list of models with the same columns, missing value, import rules, link and kind of leaf; or a stack
            with one leading axis. Bins, levels, rounds and tree sizes may differ.
        weights: One finite number for each model. By default the result is their mean.

    Returns:
        A model with room for all their rounds.

    Examples:
        >>> early = hb.slice_rounds(model, 0, 4)
        >>> gap = hb.combine([model, early], weights=[1, -1])
        >>> gap.max_rounds, np.allclose(hb.predict(gap, X), hb.predict(model, X) - hb.predict(early, X), atol=1e-5)
        (14, True)
    """
    members = aligned(_members(models) if isinstance(models, Model) else models, "combine")
    # Traced levels cannot be compared, but those of one run are one object.
    distinct = list({id(model.levels): model.levels for model in members}.values())
    levels = None if distinct[0] is None else union_of_levels(distinct)
    # Only the arrays go on, so that neither names nor tables cause a compilation.
    bare = [model.replace(schema=model.schema.bare) for model in members]
    return _combine(bare, _weights(weights, len(members)), levels).replace(schema=members[0].schema)


def _members(models: Model) -> list[Model]:
    if models.leaves.ndim != 5:
        raise ValueError(
            "models must be a list of models, or a stack with one leading axis; got a model with leading shape "
            f"{models.leaves.shape[:-4]}."
        )
    models = jax.tree.map(repeated, jax.device_get(models))
    return [jax.tree.map(lambda array, i=i: array[i], models) for i in range(len(models.leaves))]  # type: ignore[misc]


def _weights(weights: Any, count: int) -> Any:
    if weights is None:
        return np.full(count, 1 / count, np.float32)
    if is_traced(weights) and isinstance(weights, list | tuple):
        weights = jnp.stack([floats.as_float(weight) for weight in weights])
    weights = narrow(numeric_array("weights", jax.device_get(weights)))
    if weights.shape != (count,):
        raise ValueError(f"weights must have shape ({count},), one for each model; got {weights.shape}.")
    if not is_traced(weights) and not np.isfinite(weights).all():
        raise ValueError(f"weights must be finite in float32; got {weights}.")
    return weights


@program()
def _combine(models: list[Model], weights: Array, levels: Array | None) -> Model:
    """All the buffers end to end, then weighted; and last the rounds in use move to the front."""
    rooms = [model.max_rounds for model in models]
    owner = np.repeat(np.arange(len(models), dtype=np.int32), rooms)
    trees, leaves, rates = jax.tree.map(
        lambda *arrays: jnp.concatenate(arrays), *((model.trees, model.leaves, model.rates) for model in models)
    )
    if levels is not None:
        # To `move_bits`, each model's features are further features of one model.
        slots = level_slots(models[0].schema)
        feature = trees.feature + len(slots) * owner[:, None, None]
        slots = np.concatenate([slots + number * len(levels) for number in range(len(models))])
        own, united = jnp.concatenate([model.levels for model in models]), jnp.tile(levels, (len(models), 1))  # type: ignore[misc]
        trees = trees.replace(categories=move_bits(trees.categories, feature, slots, own, united))
    counts = jnp.stack([model.num_rounds for model in models])
    averaged = np.array([model.averaged for model in models])
    factor = portable.div(weights, jnp.where(averaged, jnp.maximum(counts, 1), 1))[owner]
    base = portable.sum(portable.mul(jnp.stack([model.starting_margin for model in models]), weights[:, None]), 0)
    joined = models[0].replace(
        trees=trees,
        leaves=portable.mul(leaves, factor[:, None, None, None]),
        rates=floats.to_bits(floats.mul(floats.from_bits(rates), factor)),
        base=floats.to_bits(base),
        levels=levels,
        averaged=False,
    )
    unused = np.concatenate([np.arange(room, dtype=np.int32) for room in rooms]) >= counts[owner]
    result = take_rounds(joined, jnp.argsort(unused, stable=True).astype(jnp.int32), counts.sum(dtype=jnp.int32))
    return _with_derivative_of_base(result, base)


def _with_derivative_of_base(model: Model, base: Array) -> Model:
    """The starting margin is stored as bits, which have no derivative. So the first round's leaves carry it.

    Every row reaches one of them in each tree, and what is added to them is 0.
    """
    round_, _, leaf, _ = jnp.indices(model.leaves.shape, jnp.int32, sparse=True)
    first = (round_ == 0) & (leaf < model.trees.num_leaves[..., None, None])
    zero = (base - lax.stop_gradient(base)).reshape(1, model.leaves.shape[1], 1, model.leaves.shape[3])
    return model.replace(leaves=model.leaves + jnp.where(first, zero, 0))
