"""Opening of data files: pipes, decompression, format detection and read errors."""

import io
import mmap
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, TYPE_CHECKING

from gpubp.preprocessing.table import format_names
from gpubp.utils.memory import require_memory

if TYPE_CHECKING:
    from zipfile import ZipFile

type Buffer = bytes | mmap.mmap

_CHUNK_BYTES = 1 << 24  # decompressed between two checks of the available memory
_MAX_COMPRESSION_DEPTH = 3  # an archive can contain itself
_SIGNATURE_BYTES = 512
_SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "zip": rb"PK\x03\x04",
    "parquet": rb"PAR1\x15",
    "feather": rb"(?s)ARROW1\0|\xff{4}..[\0-\x7f]\0",  # a file, or a stream
    "mat": rb"MATLAB (5\.0|7\.3)|\x89HDF|# Created by Octave",
    "idx": rb"\0\0[\x08\x09\x0b-\x0e]",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a data frame, or a skippable frame
}
_UNSUPPORTED_SIGNATURES = {
    rb"\x80[\x02-\x05]": "a pickle, which could run code; save it as Parquet or .npz",
    rb"(?s).{257}ustar": "a tar archive; extract it first",
    rb"%PDF-": "a PDF document; save its table as CSV",
    rb"SQLite format 3\0": "an SQLite database; export its table as CSV",
}
_FORMAT_BY_SUFFIX = {".npy": "npy", ".npz": "zip", ".mat": "mat", ".parquet": "parquet"}
_COMPRESSION_MODULES = {"gzip": "gzip", "bz2": "bz2", "xz": "lzma", "zstd": "compression.zstd"}


@dataclass(frozen=True)
class DataFile:
    """A file on disk or, if it was piped or compressed, its contents in memory."""

    path: Path
    buffer: bytes | None = None

    def __str__(self) -> str:
        return "standard input" if self.path == Path("-") else str(self.path)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.buffer is None else io.BytesIO(self.buffer)

    def map_contents(self) -> Buffer:
        if self.buffer is not None or not self.path.stat().st_size:
            return self.buffer or b""
        with self.path.open("rb") as stream:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def translate_errors(file: DataFile, expected_format: str) -> Iterator[None]:
    """Convert the arbitrary exceptions that libraries raise on corrupt data to a ValueError."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(
            f"{file} is damaged or holds more than fits in memory; "
            "save it again, as .npy or Parquet if it is large"
        ) from error
    except PermissionError:
        raise
    except Exception as error:
        cause = ascii(str(error).partition("\n")[0][:100] or type(error).__name__)[1:-1]
        raise ValueError(
            f"{file} is damaged, truncated or not {expected_format} ({cause.rstrip('. ')}); "
            "copy or save it again"
        ) from error


def _buffer_stream(stream: IO[bytes], file: DataFile, expected_format: str) -> DataFile:
    """Read a stream of unknown length, raising MemoryError before memory is exhausted."""
    buffer = io.BytesIO()
    while True:
        with translate_errors(file, expected_format):
            chunk = stream.read(_CHUNK_BYTES)
        if not chunk:
            return DataFile(file.path, buffer.getvalue())
        buffer.write(chunk)
        # The parsed data will take at least as much memory again.
        require_memory(buffer.tell(), f"reading {file}", "save it uncompressed, as Parquet or .npy")


@contextmanager
def open_zip(file: DataFile) -> Iterator[ZipFile]:
    import zipfile

    with file.open() as stream:
        with translate_errors(file, "a zip or .npz file"):
            archive = zipfile.ZipFile(stream)
        with archive:
            yield archive


def _detect_format(file: DataFile) -> str:
    """Return the format of `file`, by its signature or else by its suffix."""
    with file.open() as stream:
        head = stream.read(_SIGNATURE_BYTES)
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, head):
            raise ValueError(f"{file} is {description}")
    matches = (name for name, signature in _SIGNATURES.items() if re.match(signature, head))
    file_format = next(matches, _FORMAT_BY_SUFFIX.get(file.path.suffix.lower(), "text"))
    if file_format != "zip":
        return file_format
    with open_zip(file) as archive:
        names = archive.namelist()
    if any(name.startswith("xl/workbook.") or name == "content.xml" for name in names):
        return "workbook"
    return "npz" if any(name.endswith(".npy") for name in names) else "zip"


def _extract_single_member(file: DataFile) -> DataFile:
    with open_zip(file) as archive:
        # Skip directories, hidden files and the metadata that macOS adds.
        names = [n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", n)]
        if len(names) != 1:
            raise ValueError(
                f"{file} is an archive of {len(names)} files ({format_names(names)}); "
                "extract it and name the one with the data"
            )
        with translate_errors(file, "a zip file"):
            member = archive.open(names[0])
        with member:
            return _buffer_stream(member, file, "a zip file")


def open_data_file(path: Path) -> tuple[DataFile, str]:
    """Return the decompressed file at `path` ("-" is standard input), and its format."""
    file = DataFile(path)
    if path == Path("-"):
        if sys.stdin is None:
            raise ValueError("standard input is closed; name a data file instead of -")
        file = _buffer_stream(sys.stdin.buffer, file, "readable")
    elif path.is_dir():
        return file, "parquet"
    elif not path.exists():
        raise FileNotFoundError(f"{path} does not exist; check the name and the directory")
    elif not path.is_file():
        with path.open("rb") as pipe:
            file = _buffer_stream(pipe, file, "readable")
    for _ in range(_MAX_COMPRESSION_DEPTH + 1):
        file_format = _detect_format(file)
        if file_format == "zip":
            file = _extract_single_member(file)
        elif file_format in _COMPRESSION_MODULES:
            module = import_module(_COMPRESSION_MODULES[file_format])
            with file.open() as compressed, module.open(compressed) as stream:
                file = _buffer_stream(stream, file, file_format)
        else:
            return file, file_format
    raise ValueError(
        f"{file} has more than {_MAX_COMPRESSION_DEPTH} layers of compression; decompress it first"
    )
