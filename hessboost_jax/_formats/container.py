"""The container of a model file, which is the same in every version: a JSON header, raw arrays and a checksum."""

import hashlib
import json
import math
import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

MAGIC = b"\x89HBJAX\r\n"
_PREAMBLE = struct.Struct("<8sIQQ")  # Magic, version, bytes of the header, bytes of the file.
_CHECKSUM = hashlib.sha256().digest_size
_DTYPES = {"bool": "u1", "int32": "<i4", "int64": "<i8", "float32": "<f4", "float64": "<f8", "complex128": "<c16"}
_MAX_AXES = 4
_MAX_CELLS = 1 << 40


def pack(version: int, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> list[bytes]:
    """The pieces of a file. They depend on nothing but the arguments."""
    index = [{"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in arrays.items()]
    header = json.dumps({**fields, "arrays": index}, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
    body = [header, *(np.asarray(array, _DTYPES[array.dtype.name]).tobytes() for array in arrays.values())]
    chunks = [_PREAMBLE.pack(MAGIC, version, len(header), _PREAMBLE.size + sum(map(len, body)) + _CHECKSUM), *body]
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    return [*chunks, checksum.digest()]


def unpack(file: BinaryIO, newest: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The fields and arrays of a file of version `newest` or older. It allocates in proportion to the file's size."""
    preamble = file.read(_PREAMBLE.size)
    header_size, size = _read_preamble(preamble, file.seek(0, os.SEEK_END), newest)
    file.seek(0)
    content = memoryview(file.read(size))
    if hashlib.sha256(content[:-_CHECKSUM]).digest() != content[-_CHECKSUM:]:
        raise ValueError("it is damaged: its checksum does not match.")
    body = content[_PREAMBLE.size : -_CHECKSUM]
    try:
        fields = json.loads(bytes(body[:header_size]).decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is not valid JSON ({error}).") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("arrays"), list):
        raise ValueError("its header has no list of arrays.")
    return fields, _read_arrays(fields.pop("arrays"), body[header_size:])


def entries(what: str, value: Any, names: tuple[str, ...]) -> list[Any]:
    """The values of a JSON object that must have just these names."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object.")
    for name in sorted(value.keys() ^ set(names)):
        raise ValueError(f"{what} {'lacks' if name in names else 'has the unknown entry'} {name!r}.")
    return [value[name] for name in names]


def _read_preamble(preamble: bytes, actual: int, newest: int) -> tuple[int, int]:
    if not preamble:
        raise ValueError("it is empty.")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise ValueError("it is not a hessboost_jax model file: it does not begin as the files of save do.")
    if len(preamble) < _PREAMBLE.size:
        raise ValueError(f"it is truncated: it has only {actual} bytes.")
    _, version, header_size, size = _PREAMBLE.unpack(preamble)
    if version > newest:
        raise ValueError(
            f"it has format version {version}, which is newer than this release's {newest}; upgrade hessboost-jax."
        )
    if actual < size:
        raise ValueError(f"it is truncated: it has {actual:,} of {size:,} bytes.")
    if actual > size:
        raise ValueError(f"it is damaged: it has {actual:,} bytes, but should have {size:,}.")
    if version < 1 or _PREAMBLE.size + header_size + _CHECKSUM > size:
        raise ValueError("it is damaged: its version or the size of its header is impossible.")
    return header_size, size


def _read_arrays(index: list[Any], data: memoryview) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for entry in index:
        name, dtype, shape = entries("an array's description", entry, ("name", "dtype", "shape"))
        if not isinstance(name, str) or name in arrays:
            raise ValueError("an array's name is repeated, or is not text.")
        if not isinstance(dtype, str) or dtype not in _DTYPES:
            raise ValueError(f"array {name!r} has an unknown type.")
        if not _is_shape(shape):
            raise ValueError(f"array {name!r} has an impossible shape.")
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(data):
            raise ValueError(f"array {name!r} needs {size:,} bytes, but only {len(data):,} are left.")
        arrays[name], data = np.frombuffer(data[:size], _DTYPES[dtype]).astype(dtype).reshape(shape), data[size:]
    if len(data):
        raise ValueError(f"{len(data):,} bytes belong to no array.")
    return arrays


def _is_shape(shape: Any) -> bool:
    if not isinstance(shape, list) or len(shape) > _MAX_AXES:
        return False
    return all(type(n) is int and n >= 0 for n in shape) and math.prod(max(n, 1) for n in shape) <= _MAX_CELLS
