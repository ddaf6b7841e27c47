"""Export as a float32 ONNX graph, from raw inputs to probabilities or values."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpubp import __version__
from gpubp.exporters import onnx_columns
from gpubp.exporters.onnx_builder import GraphBuilder, declare_tensor, import_onnx
from gpubp.model.ensemble import Thetas
from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.model.targets import Binary, Multiclass, Multilabel, Poisson, Regression, Targets
from gpubp.preprocessing.preprocessor import Preprocessor

# By the kind of inputs. 13 is old enough for any current runtime; 20 adds string operators.
_OPSETS = {"matrix": 13, "columns": 20}
_OPERATORS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Identity"}
_MAX_BYTES = 2_000_000_000  # of a protobuf message
_PRODUCER = "gpubp"
_PRODUCER_FIELD = b"\x12\x05gpubp"  # the protobuf encoding of field 2, with length 5


def is_exported_file(path: Path) -> bool:
    """Return whether `to_onnx` wrote the file, whose producer field follows its IR version."""
    with path.open("rb") as file:
        return file.read(len(_PRODUCER_FIELD) + 2)[2:] == _PRODUCER_FIELD


def _add_imputation(graph: GraphBuilder, preprocessor: Preprocessor, x: str, dtype: Any) -> str:
    """Where a column's first input is NaN, impute its inputs and set its missing indicator."""
    inputs = preprocessor.inputs
    if all(spec.imputed_value is None for spec in inputs):
        return x
    first_indices = [preprocessor.input_slices[spec.column].start for spec in inputs]
    imputed_values = [
        float(spec.role == "flag") if spec.imputed_value is None else spec.imputed_value
        for spec in inputs
    ]
    is_nan = graph.add_node("IsNaN", x)
    indices = graph.add_constant("first", first_indices, "i8")
    is_missing = graph.add_node("Gather", is_nan, indices, axis=1)
    return graph.add_node("Where", is_missing, graph.add_constant("fill", imputed_values, dtype), x)


def _add_scaler(graph: GraphBuilder, scaler: Scaler, x: str, dtype: Any) -> str:
    """Add the scaler as separate nodes: in a float32 Theta1, a large mean would cancel badly.

    For the same reason, clipping and the shift's rounding residual follow the subtraction.
    """
    if scaler.source is not None:
        x = graph.add_node("Gather", x, graph.add_constant("source", scaler.source, "i8"), axis=1)
    x = graph.add_node("Sub", x, graph.add_constant("input_shift", scaler.shift, dtype))
    rounded = scaler.shift.astype(dtype)
    if dtype != np.float32:
        x = graph.add_cast(x, np.float32)
    elif (rounded != scaler.shift).any():
        x = graph.add_node("Sub", x, graph.add_constant("input_shift_rest", scaler.shift - rounded))
    if scaler.source is not None:
        x = graph.add_node("Max", x, graph.add_constant("input_low", scaler.low - scaler.shift))
        x = graph.add_node("Min", x, graph.add_constant("input_high", scaler.high - scaler.shift))
    return graph.add_node("Mul", x, graph.add_constant("input_scale", scaler.scale))


def _add_network(graph: GraphBuilder, thetas: Thetas, activation: str, a: str, prefix: str) -> str:
    for l, Theta in enumerate(thetas, start=1):
        weights = graph.add_constant(f"{prefix}weights{l}", Theta[:, 1:])
        bias = graph.add_constant(f"{prefix}bias{l}", Theta[:, 0])
        a = graph.add_node("Gemm", a, weights, bias, transB=1)
        if l < len(thetas):
            a = graph.add_node(_OPERATORS[activation], a)
    return a


def _add_binary_head(graph: GraphBuilder, targets: Targets, z: str) -> str:
    return graph.add_node("Sigmoid", graph.add_node("Concat", graph.add_node("Neg", z), z, axis=1))


def _add_multilabel_head(graph: GraphBuilder, targets: Targets, z: str) -> str:
    return graph.add_node("Sigmoid", z)


def _add_multiclass_head(graph: GraphBuilder, targets: Targets, z: str) -> str:
    if targets.loss == "logistic":  # the softmax of log(sigmoid(z)) normalizes the sigmoids
        z = graph.add_node("Neg", graph.add_node("Softplus", graph.add_node("Neg", z)))
    return graph.add_node("Softmax", z, axis=1)


def _add_regression_head(graph: GraphBuilder, targets: Targets, h: str) -> str:
    if not targets.scaler:
        return h
    h = graph.add_node("Mul", h, graph.add_constant("target_spread", 1 / targets.scaler.scale))
    return graph.add_node("Add", h, graph.add_constant("target_shift", targets.scaler.shift))


def _add_poisson_head(graph: GraphBuilder, targets: Targets, z: str) -> str:
    return _add_regression_head(graph, targets, graph.add_node("Exp", z))


_OUTPUT_HEADS: dict[type[Targets], Callable[[GraphBuilder, Targets, str], str]] = {
    Binary: _add_binary_head,
    Multilabel: _add_multilabel_head,
    Multiclass: _add_multiclass_head,
    Regression: _add_regression_head,
    Poisson: _add_poisson_head,
}


def _add_model(graph: GraphBuilder, model: Model, x: str, dtype: Any) -> None:
    """Add the nodes from the imputed input matrix `x` to the output, which is the last node."""
    inputs, networks = _add_scaler(graph, model.scaler, x, dtype), model.build_networks()
    logits = [
        _add_network(graph, thetas, model.activation, inputs, f"member{k}_" * (len(networks) > 1))
        for k, thetas in enumerate(networks, start=1)
    ]
    z = graph.add_node("Mean", *logits) if len(logits) > 1 else logits[0]
    _OUTPUT_HEADS[type(model.targets)](graph, model.targets, z)


def _build_matrix_graph(model: Model) -> tuple[GraphBuilder, list[Any]]:
    """Return the graph and the declarations of its inputs."""
    graph, dtype = GraphBuilder(), model.export_dtype
    _add_model(graph, model, _add_imputation(graph, model.encoding, "X", dtype), dtype)
    return graph, [declare_tensor("X", dtype, ["rows", model.encoding.width])]


def _build_column_graph(model: Model, output_name: str) -> tuple[GraphBuilder, list[Any]]:
    graph, encoders = GraphBuilder(f"{_PRODUCER}/"), model.encoding.active_encoders
    for name in (encoder.name for encoder in encoders):
        if name in ("", output_name) or name.startswith(graph.prefix):
            raise ValueError(
                f"the graph reserves the name of column {name!r}; rename the column and train "
                "again, or export with inputs='matrix'"
            )
    _add_model(graph, model, onnx_columns.add_column_encoders(graph, encoders), np.float64)
    return graph, [
        declare_tensor(encoder.name, onnx_columns.get_input_type(encoder).dtype, ["rows"])
        for encoder in encoders
    ]


def _build_metadata(model: Model) -> dict[str, str]:
    lists = {
        "input_names": model.encoding.column_encoders and model.encoding.input_names,
        "classes": model.classes is not None and model.classes.tolist(),
        "target_names": model.targets.names,
    }
    texts = {name: json.dumps(items, default=str) for name, items in lists.items() if items}
    return {"task": model.task} | texts


def to_onnx(model: Model, inputs: str = "matrix") -> bytes:
    """Serialize a model as ONNX, with the `inputs` "matrix" or "columns".

    Raises ValueError if the weights exceed float32 or 2 GB, or a column cannot be encoded exactly.
    """
    helper = import_onnx().helper
    if model.params.size * np.dtype(np.float32).itemsize > _MAX_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB of weights; use smaller layers")
    output_name = "values" if isinstance(model.targets, Regression) else "probabilities"
    graph, declared_inputs = (
        _build_matrix_graph(model)
        if inputs == "matrix"
        else _build_column_graph(model, output_name)
    )
    graph.nodes[-1].output[0] = output_name
    column_count = model.targets.width if model.classes is None else len(model.classes)
    outputs = [declare_tensor(output_name, np.float32, ["rows", column_count])]
    opsets = [helper.make_opsetid(*item) for item in ({"": _OPSETS[inputs]} | graph.opsets).items()]
    proto = helper.make_model(
        helper.make_graph(graph.nodes, _PRODUCER, declared_inputs, outputs, graph.constants),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
        producer_name=_PRODUCER,
        producer_version=__version__,
    )
    helper.set_model_props(proto, _build_metadata(model))
    return proto.SerializeToString()
