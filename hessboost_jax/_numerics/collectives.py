"""Integer reductions over the devices that hold the other rows. With no axis they add no operation."""

from typing import Any

from jax import lax

Axis = tuple[str, ...] | None
"""Under `shard_map`, the mesh axes that the rows are divided over; None if all rows are here."""


def psum(x: Any, axis: Axis) -> Any:
    return x if axis is None else lax.psum(x, axis)


def pmax(x: Any, axis: Axis) -> Any:
    return x if axis is None else lax.pmax(x, axis)


def pmin(x: Any, axis: Axis) -> Any:
    return x if axis is None else lax.pmin(x, axis)


def pany(flag: Any, axis: Axis) -> Any:
    return flag if axis is None else lax.pmax(flag.astype("int32"), axis) > 0


def pall(flag: Any, axis: Axis) -> Any:
    return flag if axis is None else lax.pmin(flag.astype("int32"), axis) > 0
