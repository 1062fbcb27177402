"""The bytes of a model that is to be imported, and the frame of the errors of both directions."""

import contextlib
import json
import math
import numbers
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

from hessboost_jax._formats.exchange import limits


class _LightGBMBooster(Protocol):
    def model_to_string(self) -> str: ...


class _LightGBMEstimator(Protocol):
    @property
    def booster_(self) -> Any: ...


class _XGBoostBooster(Protocol):
    def save_raw(self) -> bytearray: ...


class _XGBoostEstimator(Protocol):
    def get_booster(self) -> Any: ...


LightGBMModel: TypeAlias = _LightGBMBooster | _LightGBMEstimator
XGBoostModel: TypeAlias = _XGBoostBooster | _XGBoostEstimator


@contextlib.contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix}: {error}") from None


def describe(source: Any) -> str:
    """What to call `source` in a message."""
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not _is_content(source))
    return os.fspath(source) if is_path else f"this {type(source).__name__}"


def _is_content(text: str) -> bool:
    return re.match(r'\ufeff?\s*(tree *[\r\n]|\{\s*")', text) is not None


def read(source: Any, library: str) -> bytes:
    """The content of a path, or `source` itself if it is content."""
    if isinstance(source, str) and _is_content(source):
        source = source.encode()
    if isinstance(source, bytes | bytearray):
        limits.within("its size in bytes", len(source), 0, limits.FILE_BYTES)
        content = bytes(source)
    elif isinstance(source, str | os.PathLike):
        status = os.stat(source)
        limits.require(stat.S_ISREG(status.st_mode), "it is a folder, a pipe or a device, not a file")
        limits.within("its size in bytes", status.st_size, 0, limits.FILE_BYTES)
        with open(source, "rb") as file:
            content = file.read(status.st_size)
    else:
        found = f"{type(source).__module__.partition('.')[0]}.{type(source).__name__}".removeprefix("builtins.")
        raise TypeError(f"path must be a file's name or bytes, or a Booster or estimator of {library}; got {found}.")
    limits.require(content, "it is empty")
    limits.require(
        not content.startswith(b"\x80"), f"it looks like a pickle. Load it with {library} and pass the object"
    )
    limits.require(not content.startswith(b"\x89HBJAX"), "it is this library's own model file; use hessboost_jax.load")
    return content


def decode(content: bytes) -> str:
    """Text in UTF-8, or in the encoding that a byte-order mark names."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not {error.encoding} text at byte {error.start:,}.") from None


def missing_value(value: Any) -> float | None:
    """The argument `missing`, checked; None for NaN."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"missing must be a number or None; got {value!r}.")
    if value is None or math.isnan(value):
        return None
    number = float(value)
    return int(number) if number.is_integer() and abs(number) <= 2**63 else number
