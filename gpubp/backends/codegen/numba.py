"""The renderer of a trace as a Python loop over vectors, for Numba to compile."""

from collections.abc import Sequence
from typing import ClassVar

from gpubp.backends.codegen.ir import Node, Trace
from gpubp.backends.codegen.renderer import OPERATOR_TEMPLATES, Renderer, indent_lines
from gpubp.utils.arrays import DType


class LoopRenderer(Renderer):
    templates: ClassVar = OPERATOR_TEMPLATES | {"sqrt": "np.sqrt({0})"}

    def __init__(self, trace: Trace, is_vector: Sequence[bool]) -> None:
        """`is_vector` has a flag for each parameter of the trace; the others are scalars."""
        super().__init__(trace)
        flags = zip(self.parameters.values(), is_vector, strict=True)
        self._vectors = [name for name, flag in flags if flag] + list(self.outputs)

    def render_cast(self, dtype: DType, expression: str) -> str:
        return f"np.{dtype.name}({expression})"

    def render_assignment(self, node: Node, expression: str) -> str:
        return f"{self.variables[node]} = {expression}"

    def render_element(self, array: str) -> str:
        return f"{array}[i]" if array in self._vectors else array

    def render_source(self) -> str:
        stores = self.get_stores()
        statements = self.render_values(list(stores.values()))
        statements += [f"{array}[i] = {self.variables[node]}" for array, node in stores.items()]
        body = [
            f"{', '.join([*self.parameters.values(), *self.outputs])}, = arguments",
            f"for i in range(len({self._vectors[0]})):",
            *indent_lines(statements),
        ]
        return "\n".join(["def run_loop(source, arguments):", *indent_lines(body)])
