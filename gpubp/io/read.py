"""Entry points that split a file of any format, or in-memory data, into inputs and targets."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np

from gpubp.io import arrays, matlab
from gpubp.io.data_file import DataFile, open_data_file
from gpubp.io.observations import validate_observations
from gpubp.io.options import ReadOptions
from gpubp.io.request import LabelsRequest, ReadRequest
from gpubp.io.targets import Labels, join_rows, read_targets
from gpubp.preprocessing.frames import (
    collect_frame,
    get_native_columns,
    is_frame,
    to_table_or_matrix,
    wrap_matrix,
)
from gpubp.preprocessing.labels import (
    convert_labels,
    find_missing_labels,
    get_target_names,
    make_missing_target_error,
    stack_targets,
    to_labels,
)
from gpubp.preprocessing.matching import name_default_columns, select_default_columns
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Names, Table, format_count, to_names, to_text
from gpubp.utils.checks import check_same_index
from gpubp.utils.logs import log_message
from gpubp.utils.memory import is_mapped, require_memory
from gpubp.utils.paths import PathLike, as_path

_DEFAULT_OPTIONS = ReadOptions()
_MAX_TARGET_NAMES = 1000  # a longer list of strings is always labels


@dataclass
class Data:
    """Inputs and targets before preprocessing."""

    X: Any  # a Table or a numeric matrix
    y: np.ndarray | None = None
    target_names: tuple[str, ...] | None = None
    labelled: np.ndarray | None = None  # mask of the original rows with a target; None if all
    passthrough: Table | None = None  # the columns `keep`


def _read_table(file: DataFile, file_format: str, request: ReadRequest) -> Table:
    """Import the readers lazily, because they import pyarrow."""
    if file_format == "parquet":
        from gpubp.io.parquet import read_parquet

        return read_parquet(file, (*request.ignore, *request.keep))
    if file_format == "feather":
        from gpubp.io.arrow_formats import read_feather

        return read_feather(file, (*request.ignore, *request.keep))
    if file_format == "workbook":
        from gpubp.io.workbook import read_workbook

        return read_workbook(file, request)
    from gpubp.io.text import read_text

    return read_text(file, request)


def _read_contents(
    file: DataFile, file_format: str, roles: Sequence[str], request: ReadRequest
) -> Sequence[Table | np.ndarray]:
    """Return an archive's arrays for `roles` ("X", "y" or both), or another file's only content."""
    contents: Sequence[Table | np.ndarray]
    if file_format == "npz":
        contents = arrays.read_npz(file, roles, request.options)
    elif file_format == "mat":
        available = matlab.read_mat_shapes(file)
        names = arrays.select_array_names(file, available, roles, request.options)
        contents = matlab.read_mat(file, names)
    elif file_format == "npy":
        contents = [arrays.read_npy(file)]
    elif file_format == "idx":
        contents = [arrays.read_idx(file)]
    else:
        contents = [_read_table(file, file_format, request)]
    if not all(item.shape and math.prod(item.shape) for item in contents):
        raise ValueError(f"{file} has no rows of data; export it again")
    return contents


def _convert_label_array(array: np.ndarray, text_target: bool) -> Labels:
    # MATLAB has no 1-D arrays, so a vector of labels is a single column or a single row.
    is_vector = array.size == max(array.shape)
    y, missing = convert_labels(array.ravel() if is_vector else array.reshape(len(array), -1))
    if y.dtype.kind in "cV":
        raise ValueError(f"the labels have the dtype {y.dtype}; save real numbers or text")
    if text_target and y.dtype.kind not in "US":
        text = to_text(y.ravel())
        y = np.array(text.values)[text.codes].reshape(y.shape)
    elif y.dtype.kind == "S":
        y = np.strings.decode(y, errors="replace")
    return Labels(y if is_mapped(y) else np.array(y), missing)


def _read_labels_file(path: PathLike, X: Table | np.ndarray, data_request: ReadRequest) -> Labels:
    """Return the targets in the file `path`, in the order of the rows of `X`."""
    file, file_format = open_data_file(as_path(path))
    request = LabelsRequest(
        replace(data_request.options, header=None, sheet=None),
        has_targets=True,
        target=data_request.target,
        text_target=data_request.text_target,
        input_names=X.names if isinstance(X, Table) and X.has_names else (),
    )
    [table] = _read_contents(file, file_format, ["y"], request)
    if data_request.options.header is not None and abs(len(table) - len(X)) == 1:
        # The header option describes the data file; it applies here only if the row count is off.
        request = replace(request, options=replace(data_request.options, sheet=None))
        [table] = _read_contents(file, file_format, ["y"], request)
    if not isinstance(table, Table):
        return _convert_label_array(table, request.text_target)
    indices, has_names = request.find_targets(table), table.has_names or request.target
    y, missing, names = read_targets(table.select_columns(indices), request.text_target)
    if y.ndim > 1 and y.dtype.kind in "OU" and not has_names:
        raise ValueError(
            f"{file} has {y.shape[1]} columns and no header; select the labels' column with "
            "--target NUMBER, or put quotes around labels that hold spaces or commas"
        )
    rows = join_rows(X, table.drop_targets(indices)) if isinstance(X, Table) else None
    if rows is not None:
        y, missing = y[rows], missing[rows]
    return Labels(y, missing, names if has_names else None)


def _drop_matrix_columns(matrix: np.ndarray, indices: list[int]) -> np.ndarray:
    """Return a view if the other columns are contiguous, so that a mapped file stays on disk."""
    remaining = np.delete(np.arange(matrix.shape[1]), indices)
    if len(remaining) and remaining[-1] - remaining[0] == len(remaining) - 1:
        return matrix[:, remaining[0] : remaining[-1] + 1]
    require_memory(matrix.nbytes, "removing the target column", "make it the first or last column")
    return matrix.take(remaining, axis=1).view(np.ndarray)


def _to_table(X: Table | np.ndarray) -> Table:
    return X if isinstance(X, Table) else wrap_matrix(X)


def _split_targets(X: Any, request: ReadRequest) -> tuple[Any, Labels]:
    """Split the columns of a table or matrix into inputs and targets."""
    table = _to_table(X)
    indices = request.find_targets(table)
    labels = read_targets(table.select_columns(indices), request.text_target)
    if not request.target:
        name = table.names[indices[0]]
        log_message(f"The target is the column {name!r}; --target chooses another.")
    inputs = X.drop_targets(indices) if isinstance(X, Table) else _drop_matrix_columns(X, indices)
    return inputs, labels


def _drop_unlabelled_rows(X: Any, labels: Labels, classes: np.ndarray | None) -> Data:
    """Drop a table's rows that have no target. For a plain matrix, such a row raises ValueError."""
    y, missing, names = labels
    if y.dtype.kind in "OU" and y.ndim:
        missing = missing | find_missing_labels(y, classes)
    if not missing.any():
        return Data(X, y, names)
    row_number = int(missing.argmax()) + 1
    if missing.all() or not isinstance(X, Table) or len(X) != len(y):
        raise make_missing_target_error(row_number, names[0] if names and len(names) == 1 else None)
    dropped = format_count(int(missing.sum()), "row")
    log_message(f"Dropped {dropped} with no target, first row {row_number}.")
    return Data(X[~missing], convert_labels(y[~missing])[0], names, ~missing)


def _take_shard(rows: Any, rank: int, rank_count: int) -> Any:
    """Return one rank's rows, copied if a view would keep all other rows in memory."""
    if rows is None or rank_count == 1:
        return rows
    shard = rows[len(rows) * rank // rank_count : len(rows) * (rank + 1) // rank_count]
    return (
        shard if (shard.on_disk if isinstance(shard, Table) else is_mapped(shard)) else shard.copy()
    )


def _read_file(path: PathLike, request: ReadRequest, labels_path: PathLike | None = None) -> Data:
    file, file_format = open_data_file(as_path(path))
    # An archive's target is its array y, unless `target` selects columns of X. For a model that was
    # trained on a table, `target` is a column name of that table, so y is used.
    is_tabular = request.preprocessor is not None and bool(request.preprocessor.column_encoders)
    is_target_in_X = bool(set(request.target) - {"y", "Y"}) and not is_tabular
    roles = ["X", "y"] if request.has_targets and not is_target_in_X else ["X"]
    X, *label_arrays = _read_contents(file, file_format, roles, request)
    if not isinstance(X, Table):
        X = to_table_or_matrix(X if X.dtype.names else X.reshape(len(X), -1))
    if labels_path is not None:
        labels = _read_labels_file(labels_path, X, request)
    elif label_arrays:
        labels = _convert_label_array(np.asarray(label_arrays[0]), request.text_target)
        if len(X) == 1 and labels.y.ndim == 1 and len(labels.y) > 1:  # several targets of one row
            labels = Labels(labels.y[None], np.array([labels.missing_mask.any()]))
    elif not request.has_targets:
        table = _to_table(X)
        passthrough = table.select_columns(table.get_indices(request.keep, "to keep"))
        return Data(X, passthrough=passthrough if request.keep else None)
    elif isinstance(X, Table) or request.target:
        X, labels = _split_targets(X, request)
    else:
        raise ValueError(f"{file} holds only inputs; give their labels with --labels FILE")
    if len(X) != len(labels.y):
        raise ValueError(
            f"{file} has {len(X):,} rows but there are {len(labels.y):,} labels in "
            f"{labels_path or 'its y'}; give one label for each row"
        )
    return _drop_unlabelled_rows(X, labels, request.classes)


def read_data(
    path: PathLike,
    *,
    options: ReadOptions = _DEFAULT_OPTIONS,
    target: Names = (),
    labels: PathLike | None = None,
    need_target: bool = True,
    encoding: Preprocessor | None = None,
    text_target: bool = False,
    classes: np.ndarray | None = None,
    ignore: Names = (),
    categorical: Names = (),
    keep: Names = (),
    part: tuple[int, int] = (0, 1),
) -> Data:
    """Read the inputs in `path` and, if `need_target`, the targets; otherwise the columns `keep`.

    The targets are the file `labels`, the columns `target`, an archive's `y` or a table's last
    column; `text_target` keeps them as text, and none of a model's `classes` is a missing value.
    With its `encoding`, columns are parsed as in training; without one, `ignore` and `categorical`
    are as for `Preprocessor.fit`.
    `part=(rank, rank_count)` selects one MPI rank's shard of the rows.
    """
    request = ReadRequest(
        options,
        encoding,
        has_targets=need_target and labels is None,
        target=to_names(target),
        text_target=text_target,
        classes=classes,
        ignore=to_names(ignore),
        categorical=to_names(categorical),
        keep=to_names(keep),
    )
    data = _read_file(path, request, labels if need_target else None)
    return replace(data, X=_take_shard(data.X, *part), y=_take_shard(data.y, *part))


def read_inputs(X: Any, preprocessor: Preprocessor | None = None) -> Any:
    """Return the inputs in `X`, which may be a path, as a table or a matrix."""
    if type(X) is np.ndarray:
        return X
    is_path = isinstance(X, str | os.PathLike)
    inputs = _read_file(X, ReadRequest(preprocessor=preprocessor)).X if is_path else X
    return _match_integer_labels(to_table_or_matrix(inputs), preprocessor, is_frame(X))


def _match_integer_labels(X: Any, preprocessor: Preprocessor | None, from_frame: bool) -> Any:
    """Match columns by label if either the model's or those of `X` had a frame's default labels."""
    if not (preprocessor and isinstance(X, Table)):
        return X
    if preprocessor.has_names and from_frame and not X.has_names:
        return name_default_columns(X, preprocessor.active_encoders)
    if not preprocessor.has_names and X.has_names:
        return select_default_columns(X, preprocessor.column_encoders)
    return X


def is_dataset(value: Any) -> bool:
    """Return whether `value` is a data frame, a dict of columns or a path."""
    return is_frame(value) or isinstance(value, Mapping | str | os.PathLike)


def is_target_name(y: Any) -> bool:
    """Return whether `y` is a string or a list of distinct strings."""
    if not isinstance(y, list | tuple) or not 0 < len(y) <= _MAX_TARGET_NAMES:
        return isinstance(y, str)
    return all(isinstance(name, str) for name in y) and len(set(y)) == len(y)


def _is_column_selector(y: Any, X: Any) -> bool:
    """Return whether `y` is a column name or a list of distinct column names, not labels."""
    if isinstance(y, str) or not is_target_name(y):
        return isinstance(y, str)
    return isinstance(X, Table) and X.has_names and (len(y) != len(X) or set(y) <= set(X.names))


def read_examples(
    X: Any,
    y: Any,
    preprocessor: Preprocessor | None = None,
    categorical: Names = (),
    ignore: Names = (),
    *,
    classes: Any = None,
) -> Data:
    """Resolve the library's `X` and `y`. `X` may be a path, and `y` one or more column names.

    If the `classes` are known, they determine which labels are text and which are missing.
    """
    if y is None:
        raise ValueError("y is missing; give a target for each row of X, or a column's name")
    if isinstance(y, Number):
        raise ValueError(
            f"y is the number {y}; give a target for each row of X, or a column's name as a string"
        )
    check_same_index({"X": X, "y": y})
    X, y = collect_frame(X), collect_frame(y)
    if classes is not None:
        classes = to_labels(classes if hasattr(classes, "shape") else list(classes))
    request = ReadRequest(
        preprocessor=preprocessor,
        text_target=classes is not None and classes.dtype.kind in "OSU",
        classes=classes,
        ignore=to_names(ignore),
        categorical=to_names(categorical),
    )
    is_path = isinstance(X, str | os.PathLike)
    if is_path and isinstance(y, str):
        return _read_file(X, replace(request, has_targets=True, target=(y,)))
    inputs = _read_file(X, request).X if is_path else to_table_or_matrix(X)
    if is_frame(X):
        validate_observations(inputs, "the frame")
    if _is_column_selector(y, inputs):
        inputs, labels = _split_named_targets(inputs, X, y, request.text_target)
    else:
        labels = Labels(*convert_labels(y), get_target_names(y))
    inputs = _match_integer_labels(inputs, preprocessor, is_frame(X))
    return _drop_unlabelled_rows(inputs, labels, classes)


def _split_named_targets(inputs: Any, X: Any, y: Any, text_target: bool) -> tuple[Table, Labels]:
    """Split `inputs`, the table of `X`, into the other columns and the columns `y`."""
    if not isinstance(inputs, Table):
        raise ValueError(f"y is {y!r}, but X has no named columns; give a target for each row")
    indices = inputs.get_indices(to_names(y), "for the target")
    targets, native = inputs.select_columns(indices), dict(get_native_columns(X))
    if all(name in native for name in targets.names):  # a frame's labels keep their own type
        values, masks = zip(*(convert_labels(native[name]) for name in targets.names), strict=True)
        stacked = values[0] if len(values) == 1 else stack_targets(values)
        labels = Labels(stacked, np.any(masks, axis=0), targets.names)
    else:
        labels = read_targets(targets, text_target)
    return inputs.drop_targets(indices), labels
