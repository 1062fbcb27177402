"""Grids of settings, for `jax.vmap`."""

import math
import operator
from collections.abc import Sequence, Sized
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._boosting.schedules import check_field
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import RANGES, Hyper, ranges_of
from hessboost_jax._typing import ArrayLike


def grid(hyper: Hyper, **values: ArrayLike) -> Hyper:
    """Every combination of `values`, for `cross_validate` or `jax.vmap`.

    Args:
        hyper: The values of the fields that do not vary.
        **values: For a field of `Hyper`, the values to try. For `loss_params`, a list of pytrees.

    Returns:
        One `Hyper` whose arrays all have a leading axis of members. The last field of `values` varies fastest.

    Examples:
        >>> hypers = hb.grid(hb.Hyper(), learning_rate=[0.25, 0.5], max_leaves=[4, 8, 16])
        >>> hypers.learning_rate.tolist()
        [0.25, 0.25, 0.25, 0.5, 0.5, 0.5]
        >>> hypers.max_leaves.tolist()
        [4, 8, 16, 4, 8, 16]
    """
    checks.instance("hyper", hyper, Hyper)
    for name in RANGES:
        if name not in values and np.ndim(getattr(hyper, name)):
            raise ValueError(f"hyper.{name} is already an array; give grid one setting, and all the lists at once.")
    stacks = {name: _stack(name, options) for name, options in values.items()}
    sizes = [len(cast(Sized, values[name])) for name in stacks]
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
        values = [getattr(Hyper(**{name: option}), name) for option in options]
        return _arrays([0.0 if value is None else value for value in values])
    shapes = [jax.tree.map(lambda leaf: str(np.shape(leaf)), option) for option in options]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"The values of {name} must all have one structure and shape, to be stacked; got {shapes}. Pad them, or "
            "run them in turn."
        )
    return jax.tree.map(lambda *leaves: _arrays(leaves), *options)


def members_of(hypers: Any) -> tuple[Hyper, ...]:
    """The single settings in one `Hyper`, a list of them, or the result of `grid`. It runs on the host."""
    shapes = {np.shape(getattr(hypers, name)) for name in ranges_of(hypers)} if isinstance(hypers, Hyper) else set()
    if len(shapes) == 1:
        (shape,), host = shapes, jax.device_get(hypers)
        if len(shape) == 1 and all(np.shape(leaf)[:1] == shape for leaf in jax.tree.leaves(host)):
            hypers = [jax.tree.map(operator.itemgetter(member), host) for member in range(shape[0])]
    members = hypers if isinstance(hypers, list | tuple) else [hypers]
    if not members:
        raise ValueError("hypers is empty; give at least one Hyper.")
    for member in members:
        checks.instance("hypers, or each of its items,", member, Hyper)
        if arrays := [name for name in RANGES if np.ndim(getattr(member, name))]:
            raise ValueError(
                f"hypers has an array for {arrays[0]}, but is not a grid. Pass the result of hessboost_jax.grid, or a "
                "list with one Hyper for each member."
            )
    return tuple(
        member.replace(**{name: _shortest_float(getattr(member, name)) for name in RANGES}) for member in members
    )


def _shortest_float(value: Any) -> Any:
    """A float32 as the shortest Python float that rounds to it, so that 0.1 is shown as 0.1."""
    return float(str(value)) if isinstance(value, np.float32) else value


def stack_members(members: Sequence[Hyper]) -> Hyper:
    """Single settings as one `Hyper` with a leading axis."""
    names = {name for member in members for name in ranges_of(member)}
    fields = {name: np.array([getattr(member, name) or 0 for member in members]) for name in names}
    return Hyper(**fields, loss_params=_stack("loss_params", [member.loss_params for member in members]))
