"""Ctrl-C during `fit`."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from hessboost_jax._model.model import Model


class Interrupted(KeyboardInterrupt):
    """What Ctrl-C raises once `fit` or `autofit` has begun its rounds.

    Attributes:
        model: Every round so far, even with `patience`. `fit(..., model=model)` continues training it. From
            `autofit`, the best ensemble so far.
        history: As `fit` returns it, for the rounds that this call has run. Empty from `autofit`.
        report: From `autofit`, its `AutofitReport`; else None.
    """

    model: Model
    history: dict[str, dict[str, np.ndarray]]
    report: Any = None


class Listener:
    """Notes Ctrl-C as well as raising it, since Python drops an exception raised in a garbage collector's callback.

    It does nothing off the main thread, or if the program has a handler of its own.
    """

    def __init__(self) -> None:
        self.presses = 0
        self._holding = self._installed = False

    def __enter__(self) -> Self:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._installed = True
            signal.signal(signal.SIGINT, self._hear)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _hear(self, *_: Any) -> None:
        self.presses += 1
        if self.presses > 1 or not self._holding:
            raise KeyboardInterrupt

    def poll(self) -> None:
        """Raises if Ctrl-C has been pressed."""
        if self.presses:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """A block that only a second Ctrl-C breaks into."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
