"""A folder of numbered checkpoints, each whole or ignored. docs/checkpoints.md describes the format.

Other tools and users give folders the same names, so a name proves nothing. A checkpoint is a run's own only if its
manifest says so or, until that is written, its claim does: an empty file that is named after the run.
"""

import contextlib
import glob
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from hessboost_jax import _warnings
from hessboost_jax._extras import require
from hessboost_jax._formats import model_file
from hessboost_jax._model.model import Model

VERSION = 1
_MANIFEST, _MODEL, _ARRAYS = "manifest.json", "model.hb", "arrays"
_NAME = re.compile(r"checkpoint-([0-9]{6,})(\.partial|\.old)?")
_CLAIM = re.compile(r"run-[0-9a-f]{64}")


class Snapshot(NamedTuple):
    """What one checkpoint holds. `fields` is plain JSON."""

    model: Model
    arrays: dict[str, np.ndarray]
    fields: dict[str, Any]


class _Entry(NamedTuple):
    """A folder with the name of a checkpoint. `manifest` is None unless it has one that matches its own digest."""

    number: int
    suffix: str
    path: Path
    names: list[str]
    manifest: dict[str, Any] | None

    @property
    def is_recognised(self) -> bool:
        """Whether this library seems to have written it. That is enough for a warning, but not to remove it."""
        claimed = any(map(_CLAIM.fullmatch, self.names))
        return self.manifest is not None or claimed or {_MODEL, _ARRAYS} <= set(self.names)


def orbax() -> ModuleType:
    """Orbax, or an error that names the extra."""
    return require("orbax.checkpoint", "checkpoint")


def prepare(folder: Path) -> None:
    """Makes the folder, and raises now if a later save could not work."""
    orbax()
    if jax.process_index():  # Orbax would report success, and write no host array.
        raise ValueError(
            f"Under jax.distributed only process 0 can write checkpoints, and this is process {jax.process_index()}. "
            "Give it checkpoint=None, or shard the data over all processes and call Checkpoint.save in each."
        )
    _refuse_file(folder)
    if "\\" in folder.as_posix():
        raise ValueError(f"Orbax cannot keep checkpoints under a name with a backslash, as in {folder}.")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"Cannot write checkpoints in {folder}.")


def newest(
    folder: Path, *, warn: bool, check: Callable[[dict[str, Any]], None] = lambda fields: None
) -> tuple[Path, dict[str, Any]] | None:
    """The path and the fields of the newest whole checkpoint. With `warn`, a warning names those passed over.

    `check` is given its fields and those of the damaged ones passed over, so that it can refuse another run's.
    """
    _refuse_file(folder)
    found, faults = None, []
    for entry in _listing(folder):
        if entry.suffix == ".partial":
            faults.append(f"{entry.path} is half-written")
        elif not entry.suffix and entry.manifest is None:
            faults.append(f"{entry.path} is damaged: {_MANIFEST} cannot be read, or does not match its digest")
        elif not entry.suffix and entry.manifest is not None:
            if entry.manifest["version"] > VERSION:
                raise ValueError(
                    f"The checkpoint {entry.path} has format version {entry.manifest['version']}, which is newer than "
                    f"this release's {VERSION}; upgrade hessboost-jax."
                )
            check(entry.manifest["fields"])
            if (damage := _damage(entry.path, entry.manifest)) is None:
                found = entry.path, entry.manifest["fields"]
                break
            faults.append(f"{entry.path} is damaged: {damage}")
    if warn and faults:
        instead = f"Going on from {found[0].name}" if found else "There is no earlier one, so the run starts afresh"
        _warnings.warn(f"The checkpoint {'; '.join(faults)}. {instead}.")
    return found


def read(path: Path, fields: dict[str, Any]) -> Snapshot:
    """The checkpoint that `newest` found."""
    with contextlib.closing(_checkpointer(path)) as checkpointer:
        arrays = checkpointer.restore(path / _ARRAYS)
    return Snapshot(model_file.load(path / _MODEL), {name: np.asarray(array) for name, array in arrays.items()}, fields)


def write(folder: Path, snapshot: Snapshot, keep: int, is_own: Callable[[dict[str, Any]], bool]) -> None:
    """Adds a checkpoint, and only then removes this run's others but for the newest `keep` whole ones.

    `is_own` tells from a checkpoint's fields whether it is this run's.
    """
    prepare(folder)
    earlier, claim = _listing(folder), f"run-{_json_digest(snapshot.fields['run'])}"
    paths = (folder / f"checkpoint-{number:06d}" for number in itertools.count(earlier[0].number + 1 if earlier else 1))
    path = next(each for each in paths if not any(os.path.lexists(f"{each}{end}") for end in ("", ".partial", ".old")))
    partial = path.with_suffix(".partial")
    partial.mkdir()
    try:
        (partial / claim).touch()
        _write_files(partial, snapshot)
        (partial / claim).unlink()
        partial.rename(path)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _sync(folder)
    kept = 1
    for entry in earlier:
        manifest = entry.manifest
        # The new checkpoint is safe, so an old one that cannot be read or removed is no failure to save.
        with contextlib.suppress(OSError):
            if manifest is None:
                if entry.suffix and (claim in entry.names or not entry.names) and not entry.path.is_symlink():
                    _remove(entry.path, proof=claim)
            elif manifest["version"] <= VERSION and is_own(manifest["fields"]):
                if not entry.suffix and kept < keep and _damage(entry.path, manifest) is None:
                    kept += 1
                elif not _is_users(entry.path, manifest, claim):
                    _remove(entry.path, proof=_MANIFEST)


def _is_users(path: Path, manifest: dict[str, Any], claim: str) -> bool:
    """Whether someone has made this checkpoint their own: linked it, protected it, or saved anything in it."""
    written = {path / name for name in (*manifest["files"], _MANIFEST, claim)}
    for each in (path, *path.rglob("*")):
        if each.is_symlink() or not os.access(each, os.R_OK | os.W_OK) or not (each.is_dir() or each in written):
            return True
    try:
        # Damage does not leave a model that loads.
        return _file_digest(path / _MODEL) != manifest["files"][_MODEL] and model_file.load(path / _MODEL) is not None
    except (FileNotFoundError, ValueError):
        return False


def _remove(path: Path, proof: str) -> None:
    """Removes a checkpoint in such an order that, after a kill at any point, the next save can finish the job."""
    if not path.suffix:  # What is left must not look like a damaged checkpoint.
        if os.path.lexists(path.with_suffix(".old")):
            return
        path = path.rename(path.with_suffix(".old"))
    for each in sorted(path.iterdir(), key=lambda each: each.name == proof):
        if each.is_dir():
            shutil.rmtree(each)
        else:
            each.unlink()
    path.rmdir()


def _refuse_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"Checkpoints go in a folder, but {folder} is a file.")
    if _NAME.fullmatch(folder.name) and (folder / _MANIFEST).exists():
        raise ValueError(f"{folder} is one checkpoint; give the folder that holds it, {folder.parent}.")


def _listing(folder: Path) -> list[_Entry]:
    """The entries that this library seems to have written, newest first."""
    entries = []
    for path in folder.glob("checkpoint-*"):
        if match := _NAME.fullmatch(path.name):
            with contextlib.suppress(NotADirectoryError, FileNotFoundError, PermissionError):
                entries.append(_Entry(int(match[1]), match[2] or "", path, os.listdir(path), _manifest(path)))
    known = [entry for entry in entries if entry.is_recognised]
    # A save that was killed before it could make its claim leaves an empty folder with the next number.
    following = max((entry.number for entry in known), default=0) + 1
    known += [entry for entry in entries if (entry.number, entry.suffix, entry.names) == (following, ".partial", [])]
    return sorted(known, key=lambda entry: (entry.number, entry.suffix), reverse=True)


def _checkpointer(path: Path) -> Any:
    """One that works for this process alone, and so waits for no other under `jax.distributed`."""
    ocp, me = orbax(), jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # With OCDBT, Orbax takes the path for a pattern, and then writes what it cannot read back.
    is_literal = not glob.has_magic(str(path))
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=is_literal, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _write_files(path: Path, snapshot: Snapshot) -> None:
    model_file.save(snapshot.model, path / _MODEL)
    with contextlib.closing(_checkpointer(path)) as checkpointer:
        try:
            checkpointer.save(path / _ARRAYS, snapshot.arrays)
        except ValueError as error:  # As Orbax reports a full disk.
            raise OSError(f"Orbax could not write {path / _ARRAYS}: {error}") from error
    written = (each for each in path.rglob("*") if each.is_file() and not _CLAIM.fullmatch(each.name))
    files = {each.relative_to(path).as_posix(): _file_digest(each) for each in written}
    manifest = {"version": VERSION, "files": files, "fields": snapshot.fields}
    (path / _MANIFEST).write_text(json.dumps({**manifest, "sha256": _json_digest(manifest)}, indent=1, sort_keys=True))
    for each in (*path.rglob("*"), path):
        _sync(each)


def _sync(path: Path) -> None:
    # Windows and some file systems cannot. The digests still catch what a power cut leaves unwritten.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
    except (FileNotFoundError, IsADirectoryError, PermissionError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) and manifest.pop("sha256", None) == _json_digest(manifest) else None


def _damage(path: Path, manifest: dict[str, Any]) -> str | None:
    """What is not as it was written, or None. So Orbax is never given a damaged file."""
    for name, digest in manifest["files"].items():
        if not (path / name).is_file():
            return f"{name} is missing"
        if _file_digest(path / name) != digest:
            return f"{name} does not match its digest"
    return None
