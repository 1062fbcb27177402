"""What can go wrong with traced values. A state keeps its first faults, and takes no more rounds."""

import enum
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from hessboost_jax._data.binning import ENCODED_FOR_OTHER_BINS, INDEX_OUT_OF_RANGE
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import collectives, floats
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper


class Fault(enum.IntFlag):
    """The bits of `State.status`."""

    NOT_FINITE = 1
    FULL = 2
    OTHER_ROWS = 4
    SETTING = 8
    LABELS = 16
    WEIGHTS = 32
    OTHER_BINS = 64
    NO_MARGIN = 128
    NO_SCORE = 256
    OTHER_SETTINGS = 512
    OTHER_MODEL = 1024
    LEVELS_FULL = 2048
    INDEX = 4096
    NOT_A_ROUND = 8192
    OTHER_TREE = 16384
    SCALE = 32768
    NEW_BINS = 65536
    OTHER_SPLITS = 131072
    NO_EVENT = 262144


MESSAGES = {
    Fault.NOT_FINITE: "a gradient, a Hessian or a margin was not finite. Check the loss, or lower the learning rate",
    Fault.FULL: "the tree buffer is full. Give init a larger max_rounds; init(model=...) keeps the trees so far",
    Fault.OTHER_ROWS: "the data set has other rows than the state was made for. To change rows, call rebind first",
    Fault.SETTING: "a traced or scheduled value of Hyper is out of range, or conflicts with the Config",
    Fault.LABELS: "a label or an offset is not finite, or a label does not suit the objective",
    Fault.NO_EVENT: "the survival labels have no event: every row that counts is censored",
    Fault.WEIGHTS: "a weight is negative or not finite, or every weight is zero",
    Fault.OTHER_BINS: "a data set was binned or encoded with other bins than the training set's",
    Fault.NO_SCORE: "the metric that early stopping follows was never finite, so no round is the best",
    Fault.OTHER_SETTINGS: "the processes were given different keys, states, or values of Hyper, patience or a schedule",
    Fault.OTHER_MODEL: (
        "state.model was edited or replaced, so state.margin is not its prediction. To go on from another model, call "
        "rebind first, or make a new state with init(model=...)"
    ),
    Fault.LEVELS_FULL: (
        "the bins have more new levels than the model given to init has room for, and a traced init keeps its shapes. "
        "Call init outside jit and vmap, or close over the model and the data"
    ),
    Fault.NO_MARGIN: (
        "the model given to init or rebind splits between these bins' edges, so its raw predictions are needed: pass "
        "them as margin= to init, and to dataset for each validation set and each batch of rebind. Leave out the "
        "rounds that were grown on these bins since"
    ),
    Fault.INDEX: "an index given to take was out of range",
    Fault.NOT_A_ROUND: "the tree given to append is not one round that starts from margin 0, as grow makes it",
    Fault.OTHER_TREE: "the tree given to append was grown on other bins than those of the data set",
    Fault.SCALE: "the scale given to append is not finite, or is not 1 in a random forest",
    Fault.NEW_BINS: (
        "the batch has other bins than the run or its model, and a traced rebind keeps the state's shapes. Make it "
        "with the run's bins, or call rebind outside jit and vmap"
    ),
    Fault.OTHER_SPLITS: (
        "rebind cannot walk the rounds after those that the batch's margin stands for, or those were edited. Make a "
        "new state with init(model=..., margin=...)"
    ),
}


def flag(fault: Fault, condition: Any) -> Array:
    """int32: `fault` if `condition` holds, else 0."""
    return jnp.where(condition, np.int32(fault), np.int32(0))


def describe(status: int) -> str:
    """The faults in words."""
    return "; ".join(message for fault, message in MESSAGES.items() if status & fault)


def marked_faults(data: Dataset) -> Array:
    """The faults that the calls which made a data set left in its fingerprint."""
    mark = data.fingerprint
    return flag(Fault.OTHER_BINS, mark == ENCODED_FOR_OTHER_BINS) | flag(Fault.INDEX, mark == INDEX_OUT_OF_RANGE)


def data_faults(objective: ResolvedObjective | None, data: Dataset) -> Array:
    """The faults of a data set's values. Without an objective, its labels and offsets are not read."""
    faults, counted = marked_faults(data), data.row_weights > 0
    if data.weight is not None:
        usable = collectives.pall(((data.row_weights >= 0) & jnp.isfinite(data.weight)).all(), data.axis)
        faults |= flag(Fault.WEIGHTS, ~usable | ~collectives.pany(counted.any(), data.axis))
    if objective is None or data.y is None:
        return faults
    return faults | flag(Fault.LABELS, collectives.pany((unusable_rows(objective, data) & counted).any(), data.axis))


def unusable_rows(objective: ResolvedObjective, data: Dataset, *others: Array) -> Array:
    """bool[rows]: where a label does not suit the objective, or a label, an offset or one of `others` is not finite."""
    good = [jnp.isfinite(array) for array in jax.tree.leaves((objective.finite_part(data.y), data.offset, others))]
    if objective.labels is not None:
        good.append(objective.labels.holds(floats.as_float(data.y)))
    return jax.tree.reduce(jnp.logical_or, [~each.reshape(len(each), -1).all(1) for each in good])


def _rules(config: Config, hyper: Hyper) -> Iterator[tuple[Any, str]]:
    """What must hold between the two kinds of settings."""
    yield (
        hyper.max_leaves <= (config.max_leaves or config.leaf_limit),
        f"Hyper's max_leaves can only lower the Config's, which allows {config.leaf_limit}; raise that one.",
    )
    if config.max_depth is not None:
        yield (
            hyper.max_depth <= config.max_depth,
            f"Hyper's max_depth can only lower the Config's max_depth={config.max_depth}; raise that one.",
        )
    if config.objective != "binary":
        yield hyper.scale_pos_weight == 1, "scale_pos_weight needs objective='binary'; for another, use weight."
    if config.sampling == "goss":
        yield hyper.subsample == 1, "sampling='goss' cannot go with subsample below 1; set top_rate and other_rate."
        yield hyper.top_rate + hyper.other_rate <= 1 + 1e-6, "top_rate and other_rate must not add up to more than 1."


def refuse_conflicts(config: Config, hyper: Hyper) -> None:
    """Raises if the host can see that `hyper` does not suit `config`."""
    for holds, message in _rules(config, hyper):
        if not is_traced(holds) and not np.all(holds):
            raise ValueError(message)


def has_conflict(config: Config, hyper: Hyper) -> Array:
    """The same on the device."""
    return ~jax.tree.reduce(jnp.logical_and, [holds for holds, _ in _rules(config, hyper)])


@jax.custom_jvp
def refuse_derivatives(inputs: Any) -> Any:
    """`inputs`, with an error in place of the wrong derivatives that integer sums would give."""
    return inputs


def _refuse(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if any(not isinstance(t, SymbolicZero) and t.dtype != jax.dtypes.float0 for t in jax.tree.leaves(tangents)):
        raise TypeError(
            "Training is not differentiable: splits are discrete and sums are integers. Wrap its inputs in "
            "jax.lax.stop_gradient. For derivatives in weights, labels or settings, use hessboost_jax.refit."
        )
    return primals[0], tangents[0]


refuse_derivatives.defjvp(_refuse, symbolic_zeros=True)
