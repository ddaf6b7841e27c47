"""Export to .mat and ONNX, and import from .mat. docs/exchange.md specifies the files."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpubp.exporters import mat, onnx_graph
from gpubp.model.file import MODEL_FILE_TYPE
from gpubp.model.model import Model
from gpubp.utils import checks
from gpubp.utils.atomic import FileType, check_writable, open_atomic
from gpubp.utils.extras import import_extra
from gpubp.utils.paths import PathLike, as_path


class _Format(NamedTuple):
    file_type: FileType
    serializers: dict[str, Callable[[Model], bytes]]  # by the value of `inputs`
    extra: str | None = None  # the required extra, whose module has the same name


_INPUTS = ("matrix", "columns")
_FORMATS = {
    ".mat": _Format(
        FileType("a .mat file that gpubp exported", mat.is_exported_file), {"matrix": mat.to_mat}
    ),
    ".onnx": _Format(
        FileType("an ONNX file that gpubp exported", onnx_graph.is_exported_file),
        {inputs: partial(onnx_graph.to_onnx, inputs=inputs) for inputs in _INPUTS},
        "onnx",
    ),
}
SUFFIXES = tuple(_FORMATS)


def _get_format(path: PathLike, inputs: str) -> _Format:
    checks.check_name("inputs", inputs, _INPUTS)
    suffix = as_path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(
            f"{path} has no export format's suffix; end it with {' or '.join(SUFFIXES)}"
        )
    if inputs not in _FORMATS[suffix].serializers:
        raise ValueError(f"inputs={inputs!r} requires the suffix .onnx, but the path is {path}")
    if extra := _FORMATS[suffix].extra:
        import_extra(extra, extra, f"exporting to {suffix}")
    return _FORMATS[suffix]


def check_export(path: PathLike, inputs: str = "matrix") -> None:
    """Raise the error that exporting any model to `path` would raise, without writing it."""
    check_writable(path, _get_format(path, inputs).file_type)


def export(model: Model, path: PathLike, inputs: str = "matrix") -> None:
    """Export a model, atomically.

    Parameters
    ----------
    model : Model
    path : str or path
        The suffix selects the format: .mat for Octave and MATLAB, or .onnx.
    inputs : {"matrix", "columns"}
        What an ONNX graph takes: the matrix of `model.encode`, or each raw column by its name.

    Raises
    ------
    ValueError
        If the suffix is unknown, or the format cannot represent the model or one of its columns.
    OSError
        If `path` cannot be written, or exists and is not an earlier export.
    ImportError
        If the extra `onnx` is needed and not installed.
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"export needs a gpubp model, not {type(model).__name__}; an estimator's is its model_"
        )
    export_format = _get_format(path, inputs)
    content = export_format.serializers[inputs](model)
    with open_atomic(path, export_format.file_type) as file:
        file.write(content)


def load(path: PathLike) -> Model:
    """Load a model file, or a .mat file of Thetas. No code in the file is executed.

    Raises
    ------
    FileNotFoundError
        If `path` is not a file.
    ValueError
        If the file holds no model, is corrupt, or has a newer format.
    """
    file = as_path(path)
    if file.suffix.lower() == ".mat" and file.is_file() and not MODEL_FILE_TYPE.matches(file):
        return mat.load_mat(file)
    return Model.read(path)
