"""Settings that change from round to round."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import RANGES, Hyper

if TYPE_CHECKING:
    import optax

    Schedule: TypeAlias = optax.Schedule | Callable[[Array], Any]
    """A function of the round. Those of `loss_params` may return any pytree, which optax's type does not allow."""
else:
    # Importing optax would slow down `import hessboost_jax`.
    Schedule = Callable[[Array], Any]

Schedules: TypeAlias = Schedule | Mapping[str, Schedule]
"""`schedule=`: one for the learning rate, or one for each named field of `Hyper`."""
FIELDS = (*RANGES, "loss_params")


def check_field(name: str, use: str) -> None:
    """Raises unless `name` is a field of `Hyper`. `use` says what is to be done with it."""
    if name in FIELDS:
        return
    if name in Config.__dataclass_fields__:
        raise ValueError(
            f"{name} is a static setting of Config, so it cannot be {use}. Loop over its values in Python, or use a "
            "field of Hyper."
        )
    raise ValueError(f"{name!r} is not a field of Hyper, so it cannot be {use}.{checks.suggestion(name, FIELDS)}")


def check_schedule(schedule: Any) -> dict[str, Schedule]:
    """`schedule` as a dict of functions by field. A bare function is for the learning rate."""
    if callable(schedule):
        return {"learning_rate": schedule}
    if schedule is not None and not (isinstance(schedule, Mapping) and all(map(callable, schedule.values()))):
        raise TypeError(f"schedule must be a function of the round, or map fields of Hyper to such; got {schedule!r}.")
    for name in schedule or ():
        check_field(name, "scheduled")
    return dict(schedule or {})


def tabulate(schedule: Mapping[str, Schedule], first: Array | np.int32, count: int) -> dict[str, Any]:
    """Each field's values for `count` rounds from `first` on. As tables, new functions compile nothing."""
    if not schedule:
        return {}
    rounds = first + jnp.arange(count, dtype=jnp.int32)
    tables = {name: jax.vmap(function)(rounds) for name, function in schedule.items()}
    for name, table in tables.items():
        if name in RANGES and getattr(table, "shape", None) != (count,):
            raise ValueError(f"The schedule of {name} must return one number for a round.")
    return tables


def refuse_values(tables: Mapping[str, Any], first: int) -> None:
    """Raises if an entry of a table, which starts at round `first`, is out of range."""
    for name in tables.keys() & RANGES.keys():
        values = np.asarray(tables[name])
        if len(bad := np.flatnonzero(~RANGES[name].holds(values))):
            raise ValueError(
                f"{name} must be {RANGES[name]}, but its schedule gives {values[bad[0]]} in round {first + bad[0]}."
            )


def at_turn(hyper: Hyper, tables: Mapping[str, Any], iteration: Array) -> Hyper:
    """`hyper` with the entry of each table for this iteration of a loop."""
    return hyper.replace(**jax.tree.map(lambda table: table[iteration], tables)) if tables else hyper
