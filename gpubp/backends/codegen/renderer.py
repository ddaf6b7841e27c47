"""The part of printing a trace that every target language shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from gpubp.backends.codegen.ir import Node, Trace, sort_nodes
from gpubp.utils.arrays import DType

OPERATOR_TEMPLATES = {
    "astype": "{0}",
    "negative": "-{0}",
    **{sign: f"{{0}} {sign} {{1}}" for sign in ("+", "-", "*", "/", "^", ">>", ">", "<=")},
}


def indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Renderer(ABC):
    """Prints each node as one assignment to a variable, for one element of the arrays."""

    templates: ClassVar[dict[str, str]]  # the expression of each operation

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.variables = {node: f"v{i}" for i, node in enumerate(trace.nodes)}
        self.parameters = {node: f"a{i}" for i, node in enumerate(trace.parameters)}
        self.outputs = {f"out{i}": node for i, node in enumerate(trace.outputs)}
        # The expressions of nodes whose values are already computed, such as reductions.
        self.computed: dict[Node, str] = {}

    @abstractmethod
    def render_cast(self, dtype: DType, expression: str) -> str: ...

    @abstractmethod
    def render_assignment(self, node: Node, expression: str) -> str: ...

    @abstractmethod
    def render_element(self, array: str) -> str:
        """Return the expression of an array's current element."""

    def _render_expression(self, node: Node) -> str:
        if node in self.computed:
            return self.computed[node]
        if node.operation == "constant":
            return repr(node.value)
        if node.operation == "number":
            return self.parameters[node]
        if node.is_parameter:
            return self.render_element(self.parameters[node])
        operands = [self.render_cast(node.operand_dtype, self.variables[x]) for x in node.operands]
        return self.templates[node.operation].format(*operands)

    def render_values(self, roots: Sequence[Node]) -> list[str]:
        """Return the statements that compute some nodes."""
        nodes = sort_nodes(roots, self.computed.__contains__)
        return [self.render_assignment(node, self._render_expression(node)) for node in nodes]

    def get_stores(self) -> dict[str, Node]:
        """Return the node that is stored in each updated argument and each output."""
        updates = self.trace.updates.items()
        return {self.parameters[argument]: node for argument, node in updates} | self.outputs
