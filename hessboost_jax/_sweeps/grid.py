"""Grids of settings, for `jax.vmap`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._arithmetic.pytrees import is_traced
from hessboost_jax._boosting.schedules import check_field
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import RANGES, Hyper


def grid(hyper: Hyper, **values: Any) -> Hyper:
    """Every combination of `values`, as one `Hyper` whose arrays all have a leading axis of members.

    The last field varies fastest. Other fields keep their value in `hyper`. For `loss_params`, give a list of pytrees.
    """
    checks.instance("hyper", hyper, Hyper)
    for name in RANGES:
        if name not in values and np.ndim(getattr(hyper, name)):
            raise ValueError(f"hyper.{name} is already an array; give grid one setting, and all the lists at once.")
    stacks = {name: _stack(name, options) for name, options in values.items()}
    sizes = [len(values[name]) for name in stacks]
    places = dict(zip(stacks, np.indices(sizes).reshape(len(sizes), math.prod(sizes)), strict=True))

    def spread(name: str) -> Any:
        if name in stacks:
            return jax.tree.map(lambda stack: stack[places[name]], stacks[name])
        return jax.tree.map(lambda value: _arrays([value])[np.zeros(math.prod(sizes), int)], getattr(hyper, name))

    return Hyper(**{name: spread(name) for name in (*RANGES, "loss_params")})


def _arrays(options: Any) -> Any:
    return jnp.stack([jnp.asarray(option) for option in options]) if is_traced(options) else np.stack(options)


def _stack(name: str, options: Any) -> Any:
    """The options of one field, along a leading axis."""
    check_field(name, "swept")
    if not isinstance(options, list | tuple | range) and not getattr(options, "ndim", 0):
        raise TypeError(f"{name} must be a list of the values to try; got {options!r}. For one value, put it in hyper.")
    options = list(options)
    if not options:
        raise ValueError(f"{name} has no values to try.")
    if name in RANGES:
        if any(np.ndim(option) for option in options):
            raise ValueError(f"Each value of {name} must be one number; got shapes {list(map(np.shape, options))}.")
        return _arrays([getattr(Hyper(**{name: option}), name) for option in options])
    shapes = [jax.tree.map(lambda leaf: str(np.shape(leaf)), option) for option in options]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"The values of {name} must all have one structure and shape, to be stacked; got {shapes}. Pad them, or "
            "run them in turn."
        )
    return jax.tree.map(lambda *leaves: _arrays(leaves), *options)
