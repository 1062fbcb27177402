"""New leaves for a model's splits, as a differentiable function of the data and the settings."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting import schedules
from hessboost_jax._boosting.modes import mode_of
from hessboost_jax._boosting.schedules import Schedules
from hessboost_jax._boosting.start import check_signs, refuse_other_model
from hessboost_jax._boosting.status import data_faults, unusable_rows
from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.inputs import check_features, prepare
from hessboost_jax._data.schema import device_keys
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._grower.leaf_values import Renewal, follows_sorted_split, leaf_values
from hessboost_jax._model import traversal
from hessboost_jax._model.by_leaf import leaf_totals, row_values
from hessboost_jax._model.model import Model, Trees, check_single
from hessboost_jax._model.predict import leaf_index
from hessboost_jax._model.walks import Walker
from hessboost_jax._numerics import floats
from hessboost_jax._numerics.pytrees import is_traced, off_mesh
from hessboost_jax._objectives.resolve import check_labels, resolve_objective, with_classes
from hessboost_jax._objectives.resolved import ResolvedObjective, map_leaves, row_weights, with_offset
from hessboost_jax._objectives.smooth import flush, mul
from hessboost_jax._programs.program import LARGE, program
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper, on_device, ranges_of
from hessboost_jax._typing import ArrayLike, BackendName, Features, PyTree
from pallas_kernels.runtime.lowerings import LOWERINGS

_MANY_FEATURES = 64


def refit(
    model: Model,
    X: Features,
    y: ArrayLike | PyTree,
    config: Config,
    hyper: Hyper,
    *,
    weight: ArrayLike | None = None,
    group: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    schedule: Schedules | None = None,
) -> Model:
    """Keeps the splits of `model`, and computes its leaves again on these rows, round by round.

    With the rows and the settings of a training run without sampling, it gives that model back. It is a pure function,
    differentiable in `y`, `weight` (at 0 too), `offset`, the float fields of `hyper`, and `hyper.loss_params`.

    Every row takes part in every round, and the settings that choose splits are not read. A leaf that no row reaches
    adds nothing. A change in the starting margin goes into the first round's leaves. If a traced value is out of
    range, the leaves are NaN.

    Args:
        model: Its leaf values are not read.
        X: [rows, features], as in `predict`.
        y: As in `fit`, like `weight`, `group`, `offset` and `schedule`.
        config: A model does not record its loss or its constraints, so give the `Config` that it was trained with.
        hyper: The traced settings.

    Returns:
        A model with the splits of `model` and the new leaves.

    Examples:
        >>> raised = hb.refit(model, X, y + 10, hb.Config(), hb.Hyper())
        >>> round(float(np.mean(hb.predict(raised, X) - hb.predict(model, X))), 2)
        10.0
    """
    check_single(model)
    checks.instance("config", config, Config)
    checks.instance("hyper", hyper, Hyper)
    mode_of(config).check_supports("refit")
    check_signs(config, model.schema, "model")
    model, x = off_mesh(model), off_mesh(check_features(model.schema, X))
    # The objectives read only the labels' side of a data set, so this one has no bins.
    fields: dict[str, Any] = dict.fromkeys(("bins", "y", "weight", "offset", "margin", "queries"))
    data = Dataset(**fields, words=jnp.zeros((row_arrays.count_rows(x), 0), jnp.int32), fingerprint=jnp.uint32(1))
    data = data.replace(y=y, weight=weight, group=group, offset=offset)
    config = with_classes(config, data, model.num_outputs)
    objective = resolve_objective(config, data)
    check_labels(objective, data)
    refuse_other_model(model, config, objective.head, model.max_rounds)
    tables = schedules.tabulate(schedules.check_schedule(schedule), jnp.int32(0), max(model.max_rounds, 1))
    model = model.replace(head=objective.head)
    if not model.max_rounds:
        return model
    trees = model.max_rounds * model.leaves.shape[1]
    if isinstance(x, Sparse | np.ndarray) and not is_traced(model) and x.shape[1] > max(trees, _MANY_FEATURES):
        # Each row's leaves take less room than its features would.
        reached = leaf_index(model, cast(Features, x), backend=_backend(config)).T.reshape(model.max_rounds, -1, len(x))
        return _refit(model, None, reached, data, config, hyper, tables)
    return _refit(model, prepare(model.schema, x), None, data, config, hyper, tables)


def _backend(config: Config) -> BackendName:
    """A model that was trained with kernels may be refitted on a machine without them."""
    return "auto" if config.backend in LOWERINGS else config.backend


def _settings(hyper: Hyper) -> tuple[Hyper, Array]:
    """`on_device`, with derivatives at 0 too."""
    result, in_range = on_device(hyper)
    real = {name: flush(getattr(hyper, name)) for name, allowed in ranges_of(hyper).items() if not allowed.whole}
    return result.replace(**real), in_range


def _with_usable_rows(model: Model, objective: ResolvedObjective, data: Dataset, hyper: Hyper) -> Dataset:
    """`data` with a copy of a row that counts over each row of weight 0 whose labels or offset cannot be used.

    The other rows of weight 0 stay, as the derivative in their weight is wanted.
    """
    if data.weight is None:
        return data
    base = jnp.broadcast_to(floats.from_bits(model.base)[:, None], (model.num_outputs, data.num_rows))
    fixed, hyper = lax.stop_gradient((data, hyper))
    trial = objective.gradients(
        with_offset(objective.head, objective.head.by_row(base), fixed), fixed, _settings(hyper)[0]
    )
    counts = data.row_weights > 0
    kept = counts | ~unusable_rows(objective, data, *trial)
    source = jnp.where(
        kept, data.row_ids, jnp.where(counts, jnp.arange(len(counts), dtype=jnp.int32), len(counts)).min() % len(counts)
    )
    y, offset = jax.tree.map(lambda array: array[source], (data.y, data.offset))
    return dataclasses.replace(data, y=y, offset=offset, weight=jnp.where(kept, data.weight, 0))  # type: ignore[type-var]


def _round_values(
    model: Model,
    config: Config,
    objective: ResolvedObjective,
    data: Dataset,
    hyper: Hyper,
    trees: Trees,
    leaf: Array,
    sums: Array,
) -> Array:
    """One round's leaves [trees, leaves, values] before shrinkage, given the margins `sums` before it."""
    head, weight, (_, count, size, width) = objective.head, row_weights(data), model.leaves.shape
    margin = with_offset(head, head.by_row(sums), data)
    pair = [mul(flush(head.by_output(part)), weight[None]) for part in objective.gradients(margin, data, hyper)]
    terms = jnp.concatenate([part.reshape(count, width, -1) for part in pair], 1)
    renewal = None
    if objective.leaf_quantiles is not None:
        residuals = flush(data.y).reshape(data.num_rows, -1).T - head.by_output(margin)
        renewal = Renewal(residuals, objective.leaf_quantiles, weight, leaf, factor=objective.quantile_weights(data))
    learning_rate = mode_of(config).learning_rate(hyper)
    steps = leaf_values(
        trees,
        leaf_totals(terms, leaf, size, _backend(config)).swapaxes(1, 2),
        jax.vmap(lambda tree: follows_sorted_split(model, tree, hyper.max_cat_to_onehot))(trees),
        hyper,
        tuple(config.monotone_constraints or ()),
        learning_rate=learning_rate,
        renewal=renewal,
        log_link=objective.log_link(hyper),
        differentiable=True,
    )
    return map_leaves(objective.leaf_map(data), steps, learning_rate)


@program(static=(4,), most=LARGE)
def _refit(
    model: Model,
    x: Array | None,
    reached: Array | None,
    data: Dataset,
    config: Config,
    hyper: Hyper,
    tables: dict[str, Any],
) -> Model:
    """It takes the prepared features `x`, or else the leaves [rounds, trees, rows] that they have `reached`."""
    objective = resolve_objective(config, data)
    sound, walker = data_faults(objective, data) == 0, Walker(_backend(config), model.schema.categorical)
    if x is not None:
        values, trusted = device_keys(model.schema, lax.stop_gradient(x))
        keys = traversal.model_keys(model, values)
        sound &= trusted is None or trusted.all()
    data = _with_usable_rows(model, objective, data, schedules.at_turn(hyper, tables, jnp.int32(0)))
    old = floats.from_bits(model.base)
    base = flush(objective.start(data) if config.boost_from_average else jnp.zeros_like(old))
    # The model's start is stored as bits, which carry no derivative, so the leaves take up the difference.
    shift = flush(base - old).reshape(model.leaves.shape[1], 1, -1)

    # In the backward pass a round is computed again: only its margins are stored.
    @jax.checkpoint
    def iteration(sums: Array, round_: tuple[Array, Trees]) -> tuple[Array, tuple[Array, Array, Array]]:
        number, trees = round_
        used, last = number < model.num_rounds, jnp.maximum(model.num_rounds - 1, 0)
        now, in_range = _settings(schedules.at_turn(hyper, tables, jnp.minimum(number, last)))
        alone = jax.tree.map(lambda array: array[None], trees)
        leaf = walker.leaf_indices(alone, keys)[0] if reached is None else reached[number]
        rate = mode_of(config).learning_rate(now)
        real = jnp.arange(model.leaves.shape[2], dtype=jnp.int32)[None, :, None] < trees.num_leaves[:, None, None]
        values = jnp.where(real, mul(_round_values(model, config, objective, data, now, trees, leaf, sums), rate), 0)
        if not model.averaged:
            sums += row_values(values[None], leaf[None], walker.backend)[0]
        values = flush(values + jnp.where(real & (model.averaged | (number == 0)), shift, 0))
        return sums, (values, jnp.where(used, floats.to_bits(rate), 0), in_range)

    rounds = (jnp.arange(model.max_rounds, dtype=jnp.int32), model.trees)
    leaves, rates, in_range = lax.scan(iteration, jnp.broadcast_to(base[:, None], (len(base), data.num_rows)), rounds)[
        1
    ]
    # A factor, in place of a select, so that the derivatives are NaN too.
    return model.replace(leaves=leaves * jnp.where(sound & in_range.all(), 1, np.float32("nan")), rates=rates)
