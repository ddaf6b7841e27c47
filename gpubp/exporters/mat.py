"""Export and import of Thetas in a .mat file, in the layout of the course's predict.m."""

import io
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpubp.io.matlab import has_variable, read_mat_shapes, read_variables
from gpubp.model.ensemble import merge_members
from gpubp.model.model import Model
from gpubp.model.targets import Binary
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import format_names
from gpubp.utils.arrays import Array

_TEXT_VARIABLES = ("activation", "loss", "task", "gpubp_columns")
_MAX_LOGIT = 20  # above this, the float64 sigmoids of nearby logits may be equal
_MAX_DENSE_ENTRIES = 1 << 20


def _compute_thetas(model: Model) -> list[Array]:
    """Return `model.thetas` in linear memory, with a wide encoding's Theta1 as a sparse matrix."""
    import scipy.sparse

    scaler, (column_count, unit_count, *_) = model.scaler, model.layers
    if (
        scaler.affine
        or model.activation != "relu"
        or column_count * unit_count <= _MAX_DENSE_ENTRIES
    ):
        return model.thetas
    thetas = merge_members(model.get_member_thetas())
    thetas[-1] = model.targets.unscale_theta(thetas[-1])
    edges, edge_indices = scaler.get_bin_edges()
    positions = np.arange(unit_count), edges[:, 0].astype(int)
    selection = scipy.sparse.csc_array((np.ones(unit_count), positions), (unit_count, column_count))
    Theta1 = scipy.sparse.hstack([scipy.sparse.csc_array(-edges[:, 1:]), selection])
    # clip(x, low, high) = low + relu(x - low) - relu(x - high)
    weights, Theta2 = thetas[0][:, 1:] * scaler.scale, np.zeros((len(thetas[0]), 1 + unit_count))
    Theta2[:, 0] = thetas[0][:, 0] + weights @ (scaler.low - scaler.shift)
    np.add.at(Theta2.T, 1 + edge_indices.ravel(), np.vstack([weights.T, -weights.T]))
    return [Theta1, Theta2, *thetas[1:]]


def _convert_to_sigmoid_network(model: Model) -> tuple[list[Array], str]:
    """Return equivalent Thetas and their activation, for sigmoid layers and argmax if possible."""
    thetas, activation = _compute_thetas(model), model.activation
    if activation == "tanh" or len(thetas) == 1:
        activation = "sigmoid"
        for l in range(1, len(thetas)):  # tanh(z) = 2 sigmoid(2z) - 1
            thetas[l - 1] *= 2
            thetas[l][:, 0] -= thetas[l][:, 1:].sum(axis=1)
            thetas[l][:, 1:] *= 2
    output_theta = thetas[-1]
    if isinstance(model.targets, Binary):
        thetas[-1] = np.concatenate([-output_theta, output_theta])
    elif model.loss == "softmax" and activation == "sigmoid" and len(thetas) > 1:
        # Sigmoids that round to 1 would tie, and softmax is invariant to a shift of all logits.
        max_logit = np.max(output_theta[:, 0] + np.maximum(output_theta[:, 1:], 0).sum(axis=1))
        output_theta[:, 0] -= max(max_logit - _MAX_LOGIT, 0)
    return thetas, activation


def _to_cell_array(texts: Any) -> Array:
    """Return a cell array of strings, each padded with spaces to its UTF-8 length.

    SciPy stores a string's length in characters, and Octave reads that many bytes.
    """
    return np.array([text.ljust(len(text.encode())) for text in map(str, texts)], object)


def _parse_labels(cells: Array) -> list[Any]:
    """Return the labels without the padding that `_to_cell_array` adds."""
    labels = cells.ravel().tolist()
    return [x.rstrip(" ") if isinstance(x, str) and not x.isascii() else x for x in labels]


def is_exported_file(path: Path) -> bool:
    """Return whether `to_mat` wrote the file."""
    return has_variable(path, "gpubp_columns")


def to_mat(model: Model) -> bytes:
    """Serialize a model as a .mat file. Raises ValueError if the model has no `thetas`."""
    import scipy.io

    thetas, activation = _convert_to_sigmoid_network(model)
    columns = {"inputs": model.encoding.to_dict(), "targets": model.targets.names}
    variables: dict[str, Any] = {f"Theta{l}": theta for l, theta in enumerate(thetas, start=1)}
    settings = activation, model.loss, model.task, json.dumps(columns)
    variables |= dict(zip(_TEXT_VARIABLES, settings, strict=True))
    if model.classes is not None:
        labels = np.array(model.classes.tolist())
        is_numeric = labels.dtype.kind in "biuf"
        variables["classes"] = labels if is_numeric else _to_cell_array(model.classes)
    if model.encoding.column_encoders:
        variables["input_names"] = _to_cell_array(model.encoding.input_names)
    scipy.io.savemat(file := io.BytesIO(), variables, oned_as="column")
    return file.getvalue()


def _build_model(thetas: list[Array], variables: dict[str, Array]) -> Model:
    text = {name: str(variables[name].item()) for name in _TEXT_VARIABLES if name in variables}
    if text.get("task") == Binary.task:  # exported with an output for each class
        thetas[-1] = thetas[-1][-1:]
    model = Model.from_thetas(
        thetas,
        _parse_labels(variables["classes"]) if "classes" in variables else None,
        text.get("activation", "sigmoid"),
        text.get("loss", "logistic"),
        multilabel=text.get("task") == "multilabel",
    )
    if "gpubp_columns" not in text:
        return model
    columns = json.loads(text["gpubp_columns"])
    preprocessor, names = Preprocessor.from_dict(columns["inputs"]), columns["targets"]
    if preprocessor.width != model.encoding.width:
        raise ValueError("gpubp_columns does not match the width of Theta1")
    targets = replace(model.targets, names=names and tuple(names))
    return replace(model, encoding=preprocessor, targets=targets)


def load_mat(path: Path) -> Model:
    """Load the model in a file's Theta1, Theta2, ...; absent settings default to the course's.

    Raises ValueError if a Theta is missing or the variables are inconsistent.
    """
    shapes = read_mat_shapes(path)
    theta_count = sum(bool(re.fullmatch(r"Theta[1-9]\d*", name)) for name in shapes)
    names = [f"Theta{l}" for l in range(1, max(theta_count, 1) + 1)]
    if missing := [name for name in names if name not in shapes]:
        raise ValueError(
            f"{path} has no {missing[0]} (it has {format_names(list(shapes)) or 'nothing'}); "
            "save the weights as Theta1, Theta2 and so on"
        )
    requested = names + [name for name in (*_TEXT_VARIABLES, "classes") if name in shapes]
    variables = dict(zip(requested, read_variables(path, requested), strict=True))
    try:
        return _build_model([variables[name] for name in names], variables)
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"{path} does not hold a network: {error}") from None
