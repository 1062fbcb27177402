"""Command-line pieces that both benchmarks use."""

import argparse
import importlib.util
from collections.abc import Callable, Iterable

OURS = "hessboost_jax"


def at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}; got {text}")
        return int(text)

    return whole_number


def installed(libraries: Iterable[str]) -> list[str]:
    return [name for name in libraries if importlib.util.find_spec(name)]
