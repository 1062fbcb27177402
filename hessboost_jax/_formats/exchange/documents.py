"""JSON as XGBoost reads and writes it, and checked access to a parsed document."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from hessboost_jax._formats.exchange import limits

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b"[{]}"))
_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n", ord("\r"): "\\r", ord("\t"): "\\t"}
_CONTROLS = {code: f"\\u{code:04x}" for code in range(32)} | _ESCAPES


def parse_json(text: str) -> Any:
    """The document in `text`. Its nesting is measured before it is parsed."""
    steps = _STRING.sub(b"", text.encode(errors="replace")).translate(_STEPS, _OTHERS)
    depth = int(np.cumsum(np.frombuffer(steps, np.int8), dtype=np.int32).max(initial=0))
    limits.within("the depth of its nesting", depth, 0, limits.NESTING)
    try:
        # XGBoost writes some control characters in names as they are.
        return json.loads(text, strict=False, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"its JSON is truncated or damaged ({error}).") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The object of these entries, whose names must differ."""
    result: dict[str, Any] = {}
    for name, value in pairs:
        limits.require(name not in result, f"the entry {limits.brief(name)} is given twice")
        result[name] = value
    return result


def write_json(value: Any) -> Iterator[bytes]:
    """The pieces of a document of dicts, lists, text, integers and NumPy vectors."""
    if isinstance(value, dict):
        yield b"{"
        for place, (name, item) in enumerate(value.items()):
            yield f'{"," if place else ""}"{name}":'.encode()
            yield from write_json(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for place, item in enumerate(value):
            yield b"," if place else b""
            yield from write_json(item)
        yield b"]"
    elif isinstance(value, np.ndarray):
        yield f"[{','.join(map(str, value))}]".encode()
    elif isinstance(value, str):
        # XGBoost does not decode \u escapes, so all that can be left as it is, is.
        yield f'"{value.translate(_CONTROLS)}"'.encode()
    else:
        yield str(value).encode()


class Section:
    """An object of a document. Each accessor returns a value of its type, or raises an error that names the entry."""

    def __init__(self, value: Any, name: str) -> None:
        limits.require(isinstance(value, dict), f"{name} is not an object")
        self._entries, self.name = value, name

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str, default: Any = None) -> Any:
        """The entry as it is. Without a default it must be there."""
        limits.require(key in self._entries or default is not None, f"{self.name} lacks {key!r}")
        return self._entries.get(key, default)

    def _check(self, holds: bool, key: str, kind: str) -> None:
        limits.require(holds, f"{key} in {self.name} is not {kind}")

    def section(self, key: str) -> "Section":
        return Section(self.get(key), key)

    def sections(self, key: str, each: str) -> list["Section"]:
        items = self.get(key)
        self._check(isinstance(items, list), key, "a list")
        return [Section(item, f"{each} {number}") for number, item in enumerate(items)]

    def text(self, key: str) -> str:
        self._check(isinstance(value := self.get(key), str), key, "text")
        return value

    def texts(self, key: str) -> list[str]:
        """A list of text, empty if it is absent."""
        items = self.get(key, [])
        self._check(isinstance(items, list) and all(isinstance(item, str) for item in items), key, "a list of text")
        return items

    def count(self, key: str, low: int, high: int, default: int | None = None) -> int:
        """A whole number, which XGBoost writes as text."""
        value = self.get(key, default)
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
            value = int(value)
        self._check(type(value) is int or (type(value) is float and value.is_integer()), key, "a whole number")
        return limits.within(f"{key} in {self.name}", int(value), low, high)

    def _vector(self, key: str, size: int | None, optional: bool) -> np.ndarray:
        if optional and key not in self:
            return np.zeros(size or 0, np.int64)
        value = self.get(key)
        if isinstance(value, list) and set(map(type, value)) <= {int, float, bool}:
            value = np.array(value, None if value else np.int64)
        self._check(isinstance(value, np.ndarray) and value.dtype.kind in "iufb", key, "a list of numbers")
        limits.require(size in (None, len(value)), f"{key} in {self.name} has {len(value):,} entries, not {size}")
        return value

    def floats(self, key: str, size: int | None = None, *, optional: bool = False) -> np.ndarray:
        """float32[size]; zeros if it is optional and absent."""
        with np.errstate(over="ignore", invalid="ignore"):
            return self._vector(key, size, optional).astype(np.float32)

    def integers(self, key: str, size: int | None = None, *, optional: bool = False) -> np.ndarray:
        """int64[size]; zeros if it is optional and absent."""
        vector = self._vector(key, size, optional)
        with np.errstate(invalid="ignore"):
            result = vector.astype(np.int64)
            self._check(np.array_equal(result, vector), key, "a list of whole numbers")
        return result
