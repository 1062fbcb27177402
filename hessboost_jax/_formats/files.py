"""Writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path


def as_path(path: str | os.PathLike[str]) -> Path:
    """`path`, which must be a file's name."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a pathlib.Path; got {type(path).__name__}.")
    return Path(path)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replaces the file at `path`, or behind the link at `path`. A failure leaves the old file and nothing else."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device; give the name of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    temporary = target.with_name(f".hessboost-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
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
