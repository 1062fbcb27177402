"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path

from hessboost_jax._typing import PathLike


def as_path(path: PathLike) -> Path:
    """`path`, which must be a file's name."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a pathlib.Path; got {type(path).__name__}.")
    return Path(path)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replaces the file at `path`, or behind the link at `path`. A failure leaves the old file and nothing else.

    As with `open`, the file keeps its permissions, and one that is write-protected is refused.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device; give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    old = target.stat() if target.exists() else None
    # A rename asks only for the right to write in the folder.
    if old is not None and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: the file is write-protected.")
    temporary = target.with_name(f".hessboost-{secrets.token_hex(8)}.tmp")
    mode = 0o666 if old is None else stat.S_IMODE(old.st_mode)
    file = open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        with file:
            if old is not None:
                _inherit_access(temporary, old)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    # Syncing the folder makes the new name last. Windows and some file systems cannot, and the file is in place.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _inherit_access(path: Path, old: os.stat_result) -> None:
    """Gives `path` the group, owner and mode of the file that it replaces, as far as this user and file system can."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with contextlib.suppress(OSError):
        os.chmod(path, stat.S_IMODE(old.st_mode))
