"""Warnings that point at the caller's line, however deep in the library they arise."""

import inspect
import warnings


def warn(message: str) -> None:
    """A `UserWarning` from the innermost frame outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
