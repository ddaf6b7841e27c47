"""The model file: safetensors, with a JSON description. docs/model-format.md specifies it."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gpubp import __version__
from gpubp.model.ensemble import Ensemble
from gpubp.model.history import History
from gpubp.model.intervals import Calibration
from gpubp.model.parameters import unroll
from gpubp.model.scaler import Scaler
from gpubp.model.targets import Targets, make_targets
from gpubp.network.architecture import Architecture
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.utils import checks
from gpubp.utils.arrays import Array
from gpubp.utils.atomic import FileType, open_atomic
from gpubp.utils.memory import require_memory
from gpubp.utils.paths import PathLike, as_path

FORMAT_VERSION = 3
EXPORT_SUFFIXES = (".mat", ".onnx")
_COPIES_WHILE_LOADING = 3  # of the weights: as read, unrolled and concatenated
_MAX_LABEL_BYTES = 16  # of a stored dtype, so that a small file cannot allocate much memory
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors
# A longer description is stored as a tensor. Escaping it in the header can double its length.
_MAX_DESCRIPTION_BYTES = _MAX_HEADER_BYTES // 4

type Tensors = dict[str, Array]


def _is_model_file(path: Path) -> bool:
    """Check only the header, so that a truncated model file may be overwritten."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    return header.startswith(b'{"') and b'"format":"gpubp"' in header


MODEL_FILE_TYPE = FileType("a gpubp model", _is_model_file)


def check_name(path: PathLike) -> None:
    """Raise ValueError if the path of a model file has the suffix of an export format."""
    if (suffix := as_path(path).suffix.lower()) in EXPORT_SUFFIXES:
        raise ValueError(
            f"a model is saved as safetensors, but {path} names another format; end it with "
            f".safetensors, or export the model to get a {suffix} file"
        )


def _compute_checksum(text: str, tensors: Tensors) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name], crc)
    return str(crc)


def write_file(
    path: PathLike, description: dict[str, Any], tensors: Tensors, mode_source: Path | None = None
) -> None:
    """Write a model file atomically, with the permissions of `mode_source` if that exists."""
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description, default=str)  # metrics hold labels of any type
    if len(text) > _MAX_DESCRIPTION_BYTES:
        tensors["description"], text = np.frombuffer(text.encode(), np.uint8), ""
    metadata = {
        "format": "gpubp",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "description": text,
        "crc32": _compute_checksum(text, tensors),
    }
    with open_atomic(path, MODEL_FILE_TYPE, mode_source) as file:
        file.write(safetensors.numpy.save(tensors, metadata))


@contextmanager
def wrap_parse_errors(path: PathLike, problem: str) -> Iterator[None]:
    """Convert the errors from a malformed file to a ValueError naming `path` and `problem`."""
    try:
        yield
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        raise ValueError(f"{path} {problem} ({error}); copy or train it again") from None


def read_file(path: PathLike) -> tuple[dict[str, Any], Tensors]:
    """Return the description and the tensors of a model file, verified against its checksum.

    Raises
    ------
    FileNotFoundError
        If `path` is not a file.
    ValueError
        If the file is not a model, is truncated or corrupt, or has a newer format.
    """
    file = as_path(path)
    if not file.is_file():
        raise FileNotFoundError(f"there is no model file {path}; check the name and the directory")
    with file.open("rb"), wrap_parse_errors(path, "is not a gpubp model, or is truncated"):
        reader: Any = safetensors.safe_open(file, "numpy")
    with reader:
        metadata = reader.metadata() or {}
        version = metadata.get("format_version", "")
        if metadata.get("format") != "gpubp" or not version.isdecimal():
            raise ValueError(f"{path} is a safetensors file, but not a model written by gpubp")
        if int(version) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {version}, from gpubp {metadata.get('written_by')}, and this "
                f"release reads up to format {FORMAT_VERSION}; upgrade gpubp"
            )
        nbytes = _COPIES_WHILE_LOADING * file.stat().st_size
        require_memory(nbytes, f"loading {path}", "use a larger machine")
        with wrap_parse_errors(path, "is damaged"):
            tensors = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
            if metadata["crc32"] != _compute_checksum(metadata["description"], tensors):
                raise ValueError("its checksum does not match")
            description = json.loads(metadata["description"] or bytes(tensors.pop("description")))
            if int(version) == 1:
                _upgrade_format_1(description)
            return description, tensors


def _upgrade_format_1(description: dict[str, Any]) -> None:
    """In format 1 a dash between spaces is a missing value, and in later formats it is 0."""
    for column in description["inputs"].get("columns", ()):
        if column["kind"] == "number":
            column["fill_dash"] = True


def _pack_labels(classes: Array) -> dict[str, Any]:
    kind = classes.dtype.kind
    if kind == "S":
        values = [label.decode("latin-1") for label in classes.tolist()]
    else:
        values = (classes.astype(np.int64) if kind in "mM" else classes).tolist()
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if unsupported := [value for value in values if not isinstance(value, str | int | float)]:
        raise ValueError(
            f"a model file cannot hold the label {unsupported[0]!r}; use text, numbers or booleans"
        )
    return {"dtype": kind if kind in "SU" else classes.dtype.str, "values": values}


def _unpack_labels(labels: dict[str, Any]) -> Array:
    dtype, values = np.dtype(labels["dtype"]), labels["values"]
    if dtype.kind not in "biufmMOSU" or dtype.itemsize > _MAX_LABEL_BYTES:
        raise ValueError(f"labels of dtype {dtype}")
    return np.array([v.encode("latin-1") for v in values] if dtype.kind == "S" else values, dtype)


def _pack_history(history: History) -> dict[str, Any]:
    return {
        "settings": history.settings,
        "cost": history.cost,
        "validation_loss": history.validation_loss,
        "best_iteration": history.best_iteration,
        "reason": history.reason,
        "stop": history.stop,
        "path": history.path,
        "best_stage": history.best_stage,
        "held_out": history.held_out,
    }


def _unpack_history(stored: dict[str, Any]) -> History:
    return History(
        settings=stored["settings"],
        cost=stored["cost"],
        validation_loss=stored["validation_loss"],
        best_iteration=stored["best_iteration"],
        reason=stored["reason"],
        stop=stored["stop"],
        path=stored.get("path", []),  # format 1 lacks this key and the next two
        best_stage=stored.get("best_stage"),
        held_out=stored.get("held_out"),
    )


def _pack_scaler(scaler: Scaler, prefix: str) -> Tensors:
    tensors = {
        "shift": scaler.shift,
        "scale": scaler.scale,
        "seen": scaler.training_range,
        "source": scaler.source,
        "low": scaler.low,
        "high": scaler.high,
    }
    return {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}


def _unpack_scaler(tensors: Tensors, prefix: str) -> Scaler:
    shift, scale = tensors[prefix + "shift"], tensors[prefix + "scale"]
    optional = [tensors.get(prefix + name) for name in ("seen", "source", "low", "high")]
    scaler = Scaler(shift, scale, *optional)
    scaler.check_arrays()
    return scaler


def _pack_calibration(calibration: Calibration) -> Tensors:
    return {
        "interval_source": calibration.source,
        "interval_low": calibration.low,
        "interval_high": calibration.high,
        "interval_Theta": calibration.Theta,
        "interval_scores": calibration.scores,
    }


def _unpack_calibration(tensors: Tensors, target_count: int, input_count: int) -> Calibration:
    names = "source", "low", "high", "Theta", "scores"
    calibration = Calibration(*(tensors["interval_" + name] for name in names))
    calibration.check_arrays(target_count, input_count)
    return calibration


def pack_ensemble(ensemble: Ensemble) -> tuple[dict[str, Any], Tensors]:
    """Return the description and the tensors of a model's file. Every key is a literal."""
    architecture, targets = ensemble.architecture, ensemble.targets
    tensors = {f"Theta{l}": stack for l, stack in enumerate(ensemble.stacked_thetas, start=1)}
    tensors |= _pack_scaler(ensemble.scaler, "input_")
    if targets.scaler:
        tensors |= _pack_scaler(targets.scaler, "target_")
    if ensemble.history.calibration:
        tensors |= _pack_calibration(ensemble.history.calibration)
    description: dict[str, Any] = {
        "layers": architecture.layers,
        "activation": architecture.activation,
        "loss": architecture.loss,
        "task": targets.task,
        "classes": None if targets.classes is None else _pack_labels(targets.classes),
        "target_names": targets.names,
        "inputs": ensemble.encoding.to_dict(),
        "history": _pack_history(ensemble.history),
    }
    if targets.positive_index != 1:
        description["positive"] = targets.positive_index
    return description, tensors


def _require_valid(key: str, is_valid: bool) -> None:
    if not is_valid:
        raise ValueError(f"{key} is inconsistent with the rest of the file")


def _unpack_params(tensors: Tensors, layers: tuple[int, ...]) -> Array:
    stacks = [tensors[f"Theta{l}"] for l in range(1, len(layers))]
    stacks = [T[None] if T.ndim == 2 else T for T in stacks]  # format 1 has no ensemble axis
    _require_valid("layers", layers == (stacks[0].shape[2] - 1, *[T.shape[1] for T in stacks]))
    params = np.concatenate([unroll(thetas) for thetas in zip(*stacks, strict=True)])
    _require_valid("the Thetas' dtype", params.dtype in (np.float32, np.float64))
    checks.check_finite(np, "params", params)
    return params


def _unpack_targets(description: dict[str, Any], tensors: Tensors, width: int) -> Targets:
    task, names = description["task"], description["target_names"]
    classes = scaler = None
    if task != "regression":
        classes = _unpack_labels(description["classes"])
        _require_valid("classes", classes.shape == (width if task == "multiclass" else 2,))
        _require_valid("task", task != "binary" or width == 1)
    elif "target_shift" in tensors:
        scaler = _unpack_scaler(tensors, "target_")
        _require_valid("target_shift", scaler.width == width)
    positive_index = description.get("positive", 1)
    _require_valid("positive", type(positive_index) is int and positive_index in (0, 1))
    targets = make_targets(
        task, description["loss"], width, classes, scaler, names and tuple(names)
    )
    return replace(targets, positive_index=positive_index)


def unpack_ensemble(path: PathLike, description: dict[str, Any], tensors: Tensors) -> Ensemble:
    """Build an ensemble from a file of any format, or raise a ValueError that names `path`."""
    with wrap_parse_errors(path, "is damaged"):
        layers, activation = description["layers"], description["activation"]
        architecture = Architecture.make_validated(layers, activation, description["loss"])
        params = _unpack_params(tensors, architecture.layers)
        preprocessor = Preprocessor.from_dict(description["inputs"])
        scaler = _unpack_scaler(tensors, "input_")
        _require_valid(
            "inputs", (scaler.column_count, scaler.width) == (preprocessor.width, layers[0])
        )
        targets = _unpack_targets(description, tensors, layers[-1])
        history = _unpack_history(description["history"])
        if "interval_scores" in tensors:
            history.calibration = _unpack_calibration(tensors, targets.width, preprocessor.width)
        return Ensemble(architecture, params, preprocessor, scaler, targets, history)
