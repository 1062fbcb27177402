"""The progress bar of `fit`."""

import importlib.util
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from hessboost_jax._extras import require
from hessboost_jax._settings import checks

_DELAY = 2.0
"""Seconds of rounds after which a run counts as long."""


def check_progress(progress: Any) -> bool | None:
    """`progress`, if it is None, True or False."""
    if progress is None:
        return None
    if progress := checks.flag("progress", progress):
        require("tqdm", "progress")
    return progress


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _is_watched() -> bool:
    try:
        return _in_notebook() or sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stream, or it is closed.
        return False


class Bar:
    """Rounds done, time left and the latest score. Its clock starts at the first `show`, so compiling is not in it."""

    def __init__(self, progress: bool | None, total: int) -> None:
        self._wanted = progress or (progress is None and _is_watched() and importlib.util.find_spec("tqdm") is not None)
        self._delay, self._total = 0.0 if progress else _DELAY, total
        self._bar: Any = None

    def show(self, done: int, history: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        if not self._wanted:
            return
        scores = [(name, *each) for name, curves in history.items() for each in curves.items()]
        text = ", ".join(f"{name} {metric}={curve[-1]:.5g}" for name, metric, curve in scores if len(curve))
        if self._bar is None:
            # A text bar needs no widgets. Notebooks paint stderr as an error.
            self._bar = require("tqdm", "progress").tqdm(
                total=self._total,
                initial=done,
                postfix=text,
                unit="round",
                delay=self._delay,
                miniters=1,
                dynamic_ncols=True,
                file=sys.stdout if _in_notebook() else sys.stderr,
            )
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
