"""The intermediate representation: an Array API function, traced on symbols.

A renderer prints a trace as a kernel or a loop, so generated code has the same source as the
reference implementation. A traced function may use elementwise operations, sums and maxima along
the last axis, and matrix products whose right operand is an argument or a view of one.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpubp.utils.arrays import Array, DType, Function

REDUCTIONS = ("sum", "max")
_COMPARISONS = (">", "<=")
_FUNCTIONS = ("abs", "exp", "log", "log1p", "matmul", "maximum", "sqrt", "tanh")


@dataclass(frozen=True, eq=False)
class Node:
    """One operation.

    For "array" and "number", `value` is the index of an argument. For "view" it is the function
    that makes the view of `base`.
    """

    operation: str  # one of those three, "constant", "astype", an operator or a function's name
    dtype: DType  # for a Python number its type, which is promoted to an array's dtype
    operands: tuple[Node, ...] = ()
    value: Any = None
    base: Node | None = None

    @property
    def operand_dtype(self) -> DType:
        """The dtype to which the operands are converted."""
        return _promote_dtypes(self.operands) if self.operation in _COMPARISONS else self.dtype

    @property
    def is_parameter(self) -> bool:
        """Whether generated code receives this value from its caller."""
        return self.operation in ("array", "number", "view")


def _promote_dtypes(nodes: Sequence[Node]) -> DType:
    return np.result_type(*[n.dtype(0) if isinstance(n.dtype, type) else n.dtype for n in nodes])


def _get_node(value: Symbol | float) -> Node:
    return value.node if isinstance(value, Symbol) else Node("constant", type(value), (), value)


def _apply_operation(operation: str, *values: Symbol | float) -> Symbol:
    operands = tuple(map(_get_node, values))
    dtype = np.dtype(bool) if operation in _COMPARISONS else _promote_dtypes(operands)
    return Symbol(Node(operation, dtype, operands))


def _make_operators(operation: str) -> tuple[Function, Function, Function]:
    """Return the normal, the reflected and the in-place method of an operator."""

    def apply_in_place(self: Symbol, other: Any) -> Symbol:
        self[...] = _apply_operation(operation, self, other)
        return self

    return (
        lambda self, other: _apply_operation(operation, self, other),
        lambda self, other: _apply_operation(operation, other, self),
        apply_in_place,
    )


class Symbol:
    """A placeholder for an array. An in-place update replaces its node."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def mT(self) -> Symbol:
        return Symbol(Node("view", self.dtype, (), attrgetter("mT"), self.node))

    __add__, __radd__, __iadd__ = _make_operators("+")
    __sub__, __rsub__, __isub__ = _make_operators("-")
    __mul__, __rmul__, __imul__ = _make_operators("*")
    __truediv__, __rtruediv__, __itruediv__ = _make_operators("/")
    __xor__, __rxor__, __ixor__ = _make_operators("^")
    __rshift__ = _make_operators(">>")[0]
    __gt__ = _make_operators(">")[0]
    __le__ = _make_operators("<=")[0]

    def __neg__(self) -> Symbol:
        return _apply_operation("negative", self)

    def __getitem__(self, index: Any) -> Symbol:
        return Symbol(Node("view", self.dtype, (), itemgetter(index), self.node))

    def __setitem__(self, index: Any, value: Symbol) -> None:
        if index is not ... or self.node.operation == "view":
            raise TypeError("a fused function cannot assign to a part of an array")
        self.node = _cast_symbol(value, self.dtype).node

    def __bool__(self) -> bool:
        raise TypeError("a fused function cannot read an array's value")


def _cast_symbol(x: Symbol, dtype: DType) -> Symbol:
    return Symbol(Node("astype", np.dtype(dtype), (x.node,)))


def _reduce_symbol(operation: str, x: Symbol, axis: int, keepdims: bool) -> Symbol:
    if axis != -1 or not keepdims:
        raise TypeError(f"a fused {operation} requires axis=-1 and keepdims=True")
    return _apply_operation(operation, x)


_SYMBOLIC_NAMESPACE = SimpleNamespace(
    uint32=np.uint32,
    astype=_cast_symbol,
    **{name: partial(_apply_operation, name) for name in _FUNCTIONS},
    **{name: partial(_reduce_symbol, name) for name in REDUCTIONS},
)


def map_leaves(function: Function, tree: Any) -> Any:
    """Apply a function to each leaf of nested lists, tuples and named tuples."""
    if not isinstance(tree, list | tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)([map_leaves(function, child) for child in tree])


@dataclass(frozen=True, eq=False)
class _ArgumentType:
    operation: str
    dtype: DType


_get_argument_type: Function = cache(_ArgumentType)


def split_arguments(arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """Return the signature of nested arguments, and a flat list of their arrays and numbers.

    The signature has the type of each array and number, and every other value itself.
    """
    values = []

    def extract_value(value: Any) -> Hashable:
        is_array = hasattr(value, "dtype")
        if not (is_array or isinstance(value, int | float)):
            return value
        values.append(value)
        if is_array:
            return _get_argument_type("array", value.dtype)
        return _get_argument_type("number", type(value))

    return map_leaves(extract_value, arguments), values


def _get_root(node: Node) -> Node:
    return _get_root(node.base) if node.base else node


def _resolve_node(node: Node, get_value: Callable[[Node], Any]) -> Any:
    return node.value(_resolve_node(node.base, get_value)) if node.base else get_value(node)


class Trace:
    """The operations of function(xp, *arguments), for arguments of one signature."""

    def __init__(self, function: Function, signature: Hashable) -> None:
        self.function = function
        self.name: str = function.__name__.strip("_<>")
        self._inputs: dict[Symbol, Node] = {}
        self._returned = function(_SYMBOLIC_NAMESPACE, *map_leaves(self._make_input, signature))
        returned: list[Symbol | None] = []
        map_leaves(returned.append, self._returned)
        roots = [_get_root(x.node) for x in returned if x is not None and x not in self._inputs]
        # Each output needs a new array. Each update maps an argument to its new value.
        self.outputs = [node for node in dict.fromkeys(roots) if not node.is_parameter]
        self.updates = {node: x.node for x, node in self._inputs.items() if x.node is not node}
        self.nodes = list(sort_nodes([*self.updates.values(), *self.outputs]))
        used = dict.fromkeys([*self.updates, *self.nodes])
        self.parameters = [node for node in used if node.is_parameter]
        self.products = [node for node in self.nodes if node.operation == "matmul"]
        # The indices of the arguments that are right operands of products.
        self.weight_indices = {_get_root(node.operands[1]).value for node in self.products}
        if not all(_get_root(node).is_parameter for node in self.parameters):
            raise TypeError("a fused function cannot compute with a view of an intermediate result")

    def _make_input(self, leaf: Any) -> Any:
        if not isinstance(leaf, _ArgumentType):
            return leaf
        symbol = Symbol(Node(leaf.operation, leaf.dtype, (), len(self._inputs)))
        self._inputs[symbol] = symbol.node
        return symbol

    def bind_parameters(self, values: Sequence[Any]) -> list[Any]:
        """Return the value of each parameter, given the values from `split_arguments`."""
        return [_resolve_node(node, lambda root: values[root.value]) for node in self.parameters]

    def build_result(self, values: Sequence[Any], outputs: Sequence[Array]) -> Any:
        """Return what the function returns, with arrays in place of symbols."""

        def get_value(node: Node) -> Array:
            return values[node.value] if node.is_parameter else outputs[self.outputs.index(node)]

        def get_array(symbol: Symbol | None) -> Array | None:
            if symbol is None:
                return None
            return _resolve_node(self._inputs.get(symbol, symbol.node), get_value)

        return map_leaves(get_array, self._returned)


def sort_nodes(
    roots: Sequence[Node], is_leaf: Callable[[Node], bool] = lambda node: False
) -> Iterator[Node]:
    """Yield the nodes on which the roots depend, in topological order, down to the leaves."""
    visited: set[Node] = set()

    def visit_node(node: Node) -> Iterator[Node]:
        if node not in visited:
            visited.add(node)
            for operand in () if is_leaf(node) else node.operands:
                yield from visit_node(operand)
            yield node

    for root in roots:
        yield from visit_node(root)
