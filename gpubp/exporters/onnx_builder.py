"""`GraphBuilder`: the nodes and initializers of an ONNX graph under construction."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from gpubp.utils.extras import import_extra

# The domain and opset of each operator that is not in the default domain.
_DOMAINS = {
    "LabelEncoder": ("ai.onnx.ml", 2),
    "MurmurHash3": ("com.microsoft", 1),
    "Tokenizer": ("com.microsoft", 1),
}


def import_onnx() -> ModuleType:
    return import_extra("onnx", "onnx", "exporting to ONNX")


def get_element_type(dtype: Any) -> int:
    """Return the ONNX element type of a NumPy dtype. `object` is the dtype of strings."""
    return import_onnx().helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare_tensor(name: str, dtype: Any, shape: list[int | str] | None = None) -> Any:
    return import_onnx().helper.make_tensor_value_info(name, get_element_type(dtype), shape)


class GraphBuilder:
    """Collects nodes and initializers. Each method returns the name of the new tensor."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix  # of every tensor name
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.opsets: dict[str, int] = {}  # of the domains in use, other than the default one

    def add_constant(self, name: str, values: Any, dtype: Any = np.float32) -> str:
        with np.errstate(over="ignore"):
            values = np.asarray(values, dtype)
        if values.dtype.kind == "f" and np.isinf(values).any():
            raise ValueError(f"the model's {name} overflows float32; export it to .mat instead")
        self.constants.append(import_onnx().numpy_helper.from_array(values, self.prefix + name))
        return self.prefix + name

    def add_literal(self, values: Any, dtype: Any = None) -> str:
        """Add an unnamed constant. Python numbers become int64 or float64."""
        return self.add_constant(f"constant_{len(self.constants)}", values, dtype)

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. Each input is a tensor's name, or else the values of a constant."""
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        names = [item if isinstance(item, str) else self.add_literal(item) for item in inputs]
        name = f"{self.prefix}{operator.lower()}_{len(self.nodes)}"
        outputs = [name, *(f"{name}_{index}" for index in range(1, output_count))]
        if operator in _DOMAINS:
            domain, self.opsets[domain] = _DOMAINS[operator]
            attributes["domain"] = domain
        node = import_onnx().helper.make_node(operator, names, outputs, name, **attributes)
        self.nodes.append(node)
        return outputs

    def add_cast(self, x: str, dtype: Any) -> str:
        return self.add_node("Cast", x, to=get_element_type(dtype))

    def add_lookup(self, x: str, table: Mapping[Any, Any], default: int | str) -> str:
        """Add `table.get(x, default)`, elementwise. Keys and values are strings or integers."""
        key_type = "string" if isinstance(next(iter(table)), str) else "int64"
        value_type = "string" if isinstance(default, str) else "int64"
        attributes = {
            f"keys_{key_type}s": list(table),
            f"values_{value_type}s": list(table.values()),
            f"default_{value_type}": default,
        }
        return self.add_node("LabelEncoder", x, **attributes)

    def add_assertion(self, x: str, is_valid: str, message: str) -> str:
        """Pass `x` through, but fail at run time unless all of `is_valid` is true.

        ONNX has no such operator, so this indexes out of bounds in a node whose name is `message`.
        """
        index = self.add_cast(self.add_node("Not", is_valid), np.int64)
        always_true = self.add_node("Gather", [True], index)
        self.nodes[-1].name = message
        return self.add_node("Where", always_true, x, x)
