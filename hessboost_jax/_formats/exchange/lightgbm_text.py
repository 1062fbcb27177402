"""The sections of a LightGBM model.txt. Lines are found by their ends, never by `tree_sizes`."""

import re
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._formats.exchange import documents, limits, sources
from hessboost_jax._formats.exchange.limits import brief, require

OWN_LINE = "hessboost_jax_v1:"
"""Begins a line, which LightGBM skips, with the columns' whole `names` and the `labelled` ones among them."""
LABELS_LINE = "pandas_categorical:"
_ENDINGS = ("end of parameters", "end of parser")
_OLD_END = "feature importances:"
"""Follows the trees before LightGBM 2.2, which has no "end of trees"."""
_OLD_ENDING = re.compile(rf"{_OLD_END}|\S+=[0-9]+|\[\w+: ?.*\]")
_FLAGS = ("average_output", "boost_from_average")


class Block:
    """Lines of `key=value`. Each accessor raises an error that names its key."""

    def __init__(self, lines: list[str]) -> None:
        for line in lines:
            require("=" in line or line in _FLAGS, f"the line {brief(line)} is not of the form key=value")
        self.entries = documents.without_repeats([(line.partition("=")[0], line.partition("=")[2]) for line in lines])

    def words(self, key: str, size: int) -> list[str]:
        require(key in self.entries or size == 0, f"{key} is absent")
        words = [word for word in self.entries.get(key, "").split(" ") if word]
        require(len(words) == size, f"{key} has {len(words):,} entries, not {size:,}")
        return words

    def vector(self, key: str, size: int, dtype: Any, *, optional: bool = False) -> np.ndarray:
        """[size]; zeros if it is optional, and absent or empty."""
        if optional and not self.entries.get(key):
            return np.zeros(size, dtype)
        words = self.words(key, size)
        try:
            return np.array(words, dtype)
        except (ValueError, OverflowError):
            raise ValueError(f"{key} has an entry that is no {np.dtype(dtype).name}.") from None

    def count(self, key: str, low: int, high: int) -> int:
        return limits.within(key, int(self.vector(key, 1, np.int64)[0]), low, high)


class Sections(NamedTuple):
    """A file's parts. `own` and `labels` are the parsed JSON of their lines."""

    header: Block
    trees: list[Block]
    parameters: dict[str, str]
    own: dict[str, Any]
    labels: Any
    before_2_2: bool


def split(text: str) -> Sections:
    """The parts of a whole file."""
    # Not splitlines, which also ends a line at characters that a name may hold.
    lines = [line for raw in text.replace("\r", "\n").split("\n") if (line := raw.strip(" \t"))]
    require(not text.lstrip().startswith("{"), "it is JSON, but must be the text of save_model, not of dump_model")
    require(lines[:1] == ["tree"], "it is not a LightGBM model: its first line is not 'tree'")
    end = next((place for place, line in enumerate(lines) if line in ("end of trees", _OLD_END)), 0)
    require(end, "it is truncated: it has no line 'end of trees'")
    old, last = lines[end] == _OLD_END, lines[-1]
    # An old file has no closing line: it stops after an importance or a parameter.
    closed = last in _ENDINGS or last.startswith(LABELS_LINE) or (old and _OLD_ENDING.fullmatch(last))
    require(closed, f"it is truncated: it ends in {brief(last)}")
    starts = [place for place in range(end) if lines[place].startswith("Tree=")]
    trees = []
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], end], strict=False)):
        with sources.prefixed(f"tree {number}"):
            require(lines[start] == f"Tree={number}", f"it is absent, and {brief(lines[start])} is in its place")
            trees.append(Block(lines[start + 1 : stop]))
    tail = lines[end + 1 :]
    require("end of trees" not in tail and "tree" not in tail, "it holds more than one model")
    matches = (re.fullmatch(r"\[(\w+): ?(.*)\]", line) for line in tail)
    return Sections(
        Block(lines[1 : starts[0] if starts else end]),
        trees,
        {match[1]: match[2] for match in matches if match},
        own if isinstance(own := _json_after(OWN_LINE, tail), dict) else {},
        _json_after(LABELS_LINE, tail),
        old,
    )


def _json_after(prefix: str, lines: list[str]) -> Any:
    for line in reversed(lines):
        if line.startswith(prefix):
            with sources.prefixed(prefix[:-1]):
                return documents.parse_json(line[len(prefix) :])
    return None


def safe_names(names: tuple[str, ...]) -> list[str]:
    """Distinct names that LightGBM can read. Like LightGBM itself, it writes a space as an underscore."""
    result = [re.sub(r'[\s\x00-\x1f",:\[\]{}\\\ud800-\udfff]', "_", name) or "_" for name in names]
    return result if len(set(result)) == len(result) else [f"{name}_{place}" for place, name in enumerate(result)]
