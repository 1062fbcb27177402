"""The folder of kept programs. No fault of it or of a file reaches the caller: the program is compiled again."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

import platformdirs

from hessboost_jax._warnings import warn

VARIABLE = "HESSBOOST_JAX_CACHE"
MOST_BYTES = 1 << 30
_HEADER = b"hessboost_jax program 1\n"
_OWN_FILE = re.compile(r"hessboost-[0-9a-f]{64}\.(program|\w+\.draft)")


def folder() -> Path | None:
    """Where programs are kept; None if that is turned off, or if someone else could put code there."""
    chosen = os.environ.get(VARIABLE)
    # Without owners and modes, as on Windows, there is no telling who can write.
    if chosen == "off" or not hasattr(os, "getuid"):
        return None
    try:
        path = Path(chosen or platformdirs.user_cache_dir("hessboost_jax")).expanduser().absolute()
        path.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return path
    except (OSError, RuntimeError):  # The second is for a user without a home.
        return None
    _warn_of_others(path)
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_of_others(path: Path) -> None:
    warn(
        f"Compiled programs are not kept in {path}, as another user can write to it. Make it yours alone, with chmod "
        f"700, or set {VARIABLE} to another folder or to 'off'."
    )


def _file(folder: Path, name: str) -> Path:
    return folder / f"hessboost-{name}.program"


def _seal(name: str, content: bytes) -> bytes:
    """What a file starts with. The name is in it, so that one program cannot pass for another."""
    return _HEADER + hashlib.sha256(name.encode() + content).digest()


def read(folder: Path, name: str) -> bytes | None:
    """What `write` was given, if the file is whole and is this user's alone."""
    try:
        with _file(folder, name).open("rb") as file:
            # Asked of the open file, as whoever can write to a folder above could swap the whole folder.
            if not _is_private(os.fstat(file.fileno())):
                return None
            seal, content = file.read(len(_seal(name, b""))), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(_file(folder, name))  # The least recently used go first.
    return content if seal == _seal(name, content) else None


def write(folder: Path, name: str, content: bytes) -> None:
    """Adds a file, whole or not at all, and removes the oldest beyond `MOST_BYTES`."""
    with contextlib.suppress(OSError):
        descriptor, draft = tempfile.mkstemp(".draft", f"hessboost-{name}.", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(name, content) + content)
            os.replace(draft, _file(folder, name))
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(folder)


def _evict(folder: Path) -> None:
    own, total = [], 0
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
            if _OWN_FILE.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                own.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(own, reverse=True):
        if (total := total + size) > MOST_BYTES:
            path.unlink(missing_ok=True)
