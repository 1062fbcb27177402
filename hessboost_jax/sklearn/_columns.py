"""Parameters that name columns, turned into the positions that `Config` takes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._settings import checks


class Columns(NamedTuple):
    """The number of features, and their names if they have any."""

    total: int
    names: Sequence[str] | None

    def by_position(self, key: str, name: str, value: Any) -> Any:
        """`value` without names, if it is of a setting that may hold some. It was given as `name`."""
        if key == "monotone_constraints" and isinstance(value, Mapping):
            signs = {self._position(name, column): sign for column, sign in value.items()}
            if len(signs) < len(value):
                raise ValueError(f"{name} has a column twice, by its name and by its position.")
            return tuple(signs.get(feature, 0) for feature in range(self.total)) if signs else None
        if key == "interaction_constraints" and not isinstance(value, str):
            sets = (checks.sequence(f"each set of {name}", each) for each in checks.sequence(name, value))
            return tuple(tuple(self._position(name, column) for column in each) for each in sets) or None
        if key == "categorical" and isinstance(value, str) and value.startswith("name:"):
            value = value.removeprefix("name:").split(",")
        if key == "categorical" and np.iterable(value) and not isinstance(value, str):
            return tuple(sorted(self._position(name, column) for column in value))
        return value

    def _position(self, name: str, column: Any) -> int:
        if not isinstance(column, str):
            return checks.whole(f"each column of {name}", column, 0, self.total - 1)
        if self.names is None:
            raise ValueError(
                f"{name} names the column {column!r}, but X has no names. Give a data frame, or positions."
            )
        if column not in self.names:
            raise ValueError(
                f"{name} names the column {column!r}, which X lacks.{checks.suggestion(column, self.names)}"
            )
        return self.names.index(column)
