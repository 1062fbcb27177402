"""Markdown tables printed a row at a time, JSON files, and failures that do not end a run."""

import contextlib
import json
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def cell(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def write_json(path: Path, content: Any) -> None:
    """Replaces the file whole, so that a run which is killed leaves the last complete version."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(path)


class Failures:
    """The parts of a run that raised."""

    def __init__(self) -> None:
        self.names: list[str] = []

    @contextlib.contextmanager
    def caught(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.names.append(name)
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)

    def exit_if_any(self) -> None:
        if self.names:
            sys.exit(f"Failed: {'; '.join(self.names)}.")
