"""Optional packages, imported when they are first needed."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. In the clone of hessboost_jax: pip install '.[{extra}]'",
            name=error.name,
        ) from None
