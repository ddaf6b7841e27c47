"""Reader of MATLAB .mat files. SciPy can crash on corrupt data, so it runs in a subprocess."""

import math
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpubp.io.arrays import MEMORY_ADVICE
from gpubp.io.data_file import Buffer, DataFile, translate_errors
from gpubp.io.isolation import call_isolated
from gpubp.utils.logs import log_message
from gpubp.utils.memory import require_memory

_UNSUPPORTED_SIGNATURES = (b"MATLAB 7.3", b"\x89HDF", b"# Created by Octave", b"Octave-1")
# From the MAT-file format, level 5.
_HEADER_BYTES, _TAG_BYTES = 128, 8
_MI_MATRIX, _MI_COMPRESSED = 14, 15
_DATA_TYPES = {*range(1, 19)} - {8, 10, 11}
_MIN_SAMPLES_PER_TARGET = 10  # where X and y have the same shape


def _to_data_file(source: DataFile | Path) -> DataFile:
    return DataFile(source) if isinstance(source, Path) else source


def read_mat_shapes(source: DataFile | Path) -> dict[str, tuple[int, ...]]:
    import scipy.io

    file = _to_data_file(source)
    with file.open() as stream, warnings.catch_warnings(action="error"):
        if stream.read(20).startswith(_UNSUPPORTED_SIGNATURES):
            raise ValueError(
                f"{file} is in MATLAB's v7.3 (HDF5) format or Octave's own; "
                "save it again with save('-v7', 'data.mat', 'X', 'y')"
            )
        with translate_errors(file, "a MATLAB file"):
            return {name: shape for name, shape, _ in scipy.io.whosmat(stream)}


def has_variable(path: Path, name: str) -> bool:
    """Return whether `path` is a .mat file with the variable `name`."""
    try:
        return name in read_mat_shapes(path)
    except ValueError:
        return False


def _validate_data_types(contents: Buffer) -> None:
    """Raise ValueError for an element with an undefined type code.

    SciPy indexes a C array by that code with no bounds check, and then either crashes or decodes
    the values with an arbitrary dtype. Compressed elements have a checksum and are skipped.
    """
    if 0 in contents[:4]:  # level 4, which has no tags
        return
    tag = struct.Struct("<II" if contents[_HEADER_BYTES - 2 : _HEADER_BYTES] == b"IM" else ">II")
    offset = _HEADER_BYTES
    while offset + _TAG_BYTES <= len(contents):
        first_word, byte_count = tag.unpack_from(contents, offset)
        inline_byte_count, data_type = divmod(first_word, 1 << 16)
        if data_type not in _DATA_TYPES:
            raise ValueError(f"the element at byte {offset} has the undefined type {data_type}")
        offset += _TAG_BYTES
        if data_type == _MI_COMPRESSED:
            offset += byte_count
        elif data_type != _MI_MATRIX and not inline_byte_count:  # a matrix holds further elements
            offset += byte_count + -byte_count % _TAG_BYTES


def _load_variables(stream: IO[bytes], *names: str) -> dict[str, Any]:
    import scipy.io

    return scipy.io.loadmat(stream, variable_names=names, spmatrix=False)


def read_variables(source: DataFile | Path, names: Sequence[str]) -> list[np.ndarray]:
    """Return the arrays `names`, which must be among those of `read_mat_shapes`."""
    file, shapes = _to_data_file(source), read_mat_shapes(source)
    # Each number takes 8 bytes in the subprocess and 8 in this process.
    byte_count = sum(16 * math.prod(shapes[name]) for name in names)
    require_memory(byte_count, f"reading {file}", MEMORY_ADVICE)
    with file.open() as stream, translate_errors(file, "a MATLAB file of plain arrays"):
        _validate_data_types(file.map_contents())
        variables = call_isolated(_load_variables, stream, *names)
        return [_to_dense_array(variables[name]) for name in names]


def _has_samples_in_columns(X_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> bool:
    """Return whether X and y have a column for each sample, as in MATLAB's toolboxes."""
    if not (len(X_shape) == len(y_shape) == 2 and X_shape[1] == y_shape[1] > y_shape[0]):
        return False
    (input_count, sample_count), target_count = X_shape, y_shape[0]
    if input_count == target_count > 1:
        return sample_count >= _MIN_SAMPLES_PER_TARGET * target_count
    return input_count != sample_count


def read_mat(file: DataFile, names: Sequence[str]) -> list[np.ndarray]:
    """Return the inputs, the targets or both, with a row for each sample."""
    arrays, shapes = read_variables(file, names), read_mat_shapes(file)
    paired = [prefix + names[0][1:] for prefix in "yY" if names[0][0] in "Xx"]
    y_shape = next((shapes[name] for name in (*names[1:], *paired) if name in shapes), ())
    if not _has_samples_in_columns(shapes[names[0]], y_shape):
        return arrays
    log_message(f"Each of the {y_shape[1]:,} columns of {names[0]} in {file} is read as a row.")
    return [array.T for array in arrays]


def _to_dense_array(array: Any) -> np.ndarray:
    if hasattr(array, "toarray"):
        sparse = array.tocsc()
        sparse.check_format(full_check=True)  # toarray does not check the indices
        return sparse.toarray()
    if array.dtype.kind == "O":  # a cell array, such as class names
        empty = "" if any(cell.dtype.kind == "U" for cell in array.flat) else np.nan
        cells = [cell.item() if cell.size else empty for cell in array.flat]
        return np.array(cells).reshape(array.shape)
    if array.dtype.kind == "V":
        raise TypeError("it holds a struct or an object")
    return np.strings.rstrip(array) if array.dtype.kind == "U" else array
