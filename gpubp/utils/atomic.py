"""Atomic file writes.

A failure or a kill at any moment leaves the old file intact, and an output overwrites only a file
of its own type.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpubp.utils.paths import PathLike, as_path

_MAX_NAME_PREFIX = 100  # characters reused in the temporary name, to stay below NAME_MAX


class FileType(NamedTuple):
    """A type of output file, with a predicate that detects it."""

    name: str  # for messages, as in "a gpubp model"
    matches: Callable[[Path], bool]  # takes a file that exists and is not empty


def _check_replaceable(target: Path, file_type: FileType | None) -> None:
    if not target.is_file():
        raise OSError("it is a directory or a device; name a file")
    if not os.access(target, os.W_OK):
        raise PermissionError("it is read-only; choose another name")
    if file_type and target.stat().st_size and not file_type.matches(target):
        raise FileExistsError(
            f"it exists and is not {file_type.name}; choose another name or delete it"
        )


@contextmanager
def _reserve_temporary_path(
    path: PathLike, file_type: FileType | None
) -> Iterator[tuple[Path, Path]]:
    """Yield the target path, and a temporary path in its directory that is deleted on exit."""
    target = as_path(path).resolve()  # write through a symbolic link
    temporary = target.with_name(f".{target.name[:_MAX_NAME_PREFIX]}.{os.urandom(4).hex()}.tmp")
    try:
        if target.exists():
            _check_replaceable(target, file_type)
        if not target.parent.is_dir():
            raise FileNotFoundError("its directory does not exist; create it first")
        try:
            yield target, temporary
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: PathLike, file_type: FileType | None = None) -> None:
    """Raise the OSError that `open_atomic` would raise, without changing `path`."""
    with _reserve_temporary_path(path, file_type) as (_, temporary):
        temporary.write_bytes(b"0")


@contextmanager
def open_atomic(
    path: PathLike, file_type: FileType, mode_source: Path | None = None
) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and synced to disk.

    Parameters
    ----------
    path : str or path
    file_type : FileType
        An existing, non-empty file of another type raises FileExistsError.
    mode_source : Path, optional
        The file whose permissions are copied, if it exists; otherwise the replaced file's are.
    """
    with _reserve_temporary_path(path, file_type) as (target, temporary):
        with temporary.open("xb") as file:
            original = mode_source if mode_source and mode_source.exists() else target
            if original.exists():
                shutil.copymode(original, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
