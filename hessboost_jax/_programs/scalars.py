"""Python floats as arrays that stay on the device between calls."""

import functools
import sys
from typing import Any

import jax


@functools.lru_cache(maxsize=1024)
def _sent(place: int, value: float, device: Any, x64: bool) -> list[Any]:
    """The array, and its count of references while no call has it. The other arguments only tell entries apart."""
    entry: list[Any] = [jax.device_put(value)]
    entry.append(sys.getrefcount(entry[0]))
    return entry


def resident(leaves: list[Any]) -> list[Any]:
    """The arguments of a call, with floats as weakly typed arrays, which a compiled function treats just the same.

    A call may donate an array, so one that is in use is not given out again.
    """
    config: Any = jax.config
    device, x64, found = config.jax_default_device, config.jax_enable_x64, list(leaves)
    for place, value in enumerate(leaves):
        if type(value) is float:
            entry = _sent(place, value, device, x64)
            if entry[0].is_deleted():
                entry[:] = _sent.__wrapped__(place, value, device, x64)
            if sys.getrefcount(entry[0]) == entry[1]:
                found[place] = entry[0]
    return found
