"""Readers of array files: NumPy's .npy and .npz, and MNIST's idx."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gpubp.io.data_file import DataFile, open_zip, translate_errors
from gpubp.io.options import ReadOptions
from gpubp.preprocessing.table import format_names
from gpubp.utils.memory import require_memory

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MEMORY_ADVICE = "if the file is valid, save it as .npy, which is read in blocks"


def select_array_names(
    file: DataFile, available: Collection[str], roles: Sequence[str], options: ReadOptions
) -> list[str]:
    """Return the name in `available` of the array for each of `roles` ("X", "y" or both).

    Unless `options` names it, X is "X" or else the only name that starts with X. The targets of
    "Xtest" are "ytest". A file's only array may have any name.
    """
    selected: list[str] = []
    for role in roles:
        explicit = options.x_name if role == "X" else options.y_name
        suffix = selected[0][1:] if selected and selected[0][0] in "Xx" else ""
        expected = [explicit] if explicit else [role + suffix, role.swapcase() + suffix]
        matches = [name for name in expected if name in available][:1]
        if not (matches or explicit):
            prefixed = [n for n in available if n[:1].lower() == role.lower() and not suffix]
            matches = list(available) if len(available) == 1 == len(roles) else prefixed
        if len(matches) != 1:
            raise ValueError(
                f"{file} has no array named {expected[0]!r} (it has "
                f"{format_names(list(available), 12) or 'none'}); name the inputs with --x-name "
                "and the labels with --y-name, or give the labels in a second file"
            )
        selected += matches
    return selected


@contextmanager
def _translate_numpy_errors(file: DataFile, expected_format: str) -> Iterator[None]:
    try:
        with translate_errors(file, expected_format), np.errstate(over="raise"):
            yield
    except ValueError as error:
        if "object" not in str(error.__cause__).lower():
            raise
        raise ValueError(
            f"{file} holds pickled Python objects, which could run code when loaded; "
            "save arrays of numbers or strings instead"
        ) from None


def read_npy(file: DataFile) -> np.ndarray:
    with _translate_numpy_errors(file, "a .npy file"):
        if file.buffer is None:
            return np.lib.format.open_memmap(file.path, mode="r")
        return np.lib.format.read_array(file.open())


def read_npz(file: DataFile, roles: Sequence[str], options: ReadOptions) -> list[np.ndarray]:
    with open_zip(file) as archive:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        selected = [members[name] for name in select_array_names(file, members, roles, options)]
        require_memory(sum(m.file_size for m in selected), f"reading {file}", MEMORY_ADVICE)
        arrays = []
        for member in selected:
            with _translate_numpy_errors(file, "a .npz file"), archive.open(member) as stream:
                arrays.append(np.lib.format.read_array(stream))
        return arrays


def read_idx(file: DataFile) -> np.ndarray:
    contents = file.map_contents()
    with translate_errors(file, "an idx file"):
        _, _, type_code, ndim = contents[:4]
        dtype, offset = np.dtype(_IDX_DTYPES[type_code]), 4 + 4 * ndim
        shape = np.frombuffer(contents[4:offset], ">u4", ndim).tolist()
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count != len(contents) - offset:
            raise EOFError(f"its header declares {byte_count:,} bytes")
    array = np.frombuffer(contents, dtype, offset=offset).reshape(shape)
    if file.buffer is not None and dtype.isnative:
        return array
    require_memory(byte_count, f"reading {file}", MEMORY_ADVICE)
    return array.astype(dtype.newbyteorder("="))
