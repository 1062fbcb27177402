"""Python floats as arrays that stay on the device between calls."""

import functools
from typing import Any

import jax

from hessboost_jax._programs.program import is_top_level


@functools.lru_cache(maxsize=1024)
def _sent(place: int, value: float, device: Any, x64: bool) -> jax.Array:
    """The other arguments only tell entries apart. A call cannot donate one array in two places."""
    return jax.device_put(value)


def resident(values: list[Any]) -> list[Any]:
    """`values` with each float as a weakly typed array, which a jitted function treats just like the float."""
    if not is_top_level():
        return values
    config: Any = jax.config
    device, x64 = config.jax_default_device, config.jax_enable_x64
    found = list(values)
    for place, value in enumerate(values):
        if type(value) is float:
            found[place] = _sent(place, value, device, x64)
            if found[place].is_deleted():  # A caller has donated it.
                _sent.cache_clear()
                return resident(values)
    return found
