"""The renderer of a trace without matrix products as a CUDA kernel.

A kernel runs over members x rows x columns. Each array has a stride for each of those axes, 0 where
it is broadcast, so one kernel serves every shape and memory order. The source includes no header,
which keeps compilation short.
"""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

import numpy as np

from gpubp.backends.codegen.ir import REDUCTIONS, Node, Trace
from gpubp.backends.codegen.renderer import OPERATOR_TEMPLATES, Renderer, indent_lines
from gpubp.utils.arrays import DType

WARP_SIZE = 32
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
    "uint32": "unsigned",
    "bool": "bool",
}
_MAXIMUM = "({0} > {1} || {0} != {0}) ? {0} : {1}"  # unlike fmax, it propagates NaN
REDUCTION_IDENTITIES = {"sum": "0", "max": "__int_as_float(0xff800000)"}  # minus infinity


def get_c_type(dtype: DType) -> str:
    return _C_TYPES[np.dtype(dtype).name]


def render_array_parameter(name: str, dtype: DType, is_written: bool) -> str:
    strides = ", ".join(f"int {name}_{axis}" for axis in "mrc")
    return f"{'' if is_written else 'const '}{get_c_type(dtype)}* {name}, {strides}"


def render_block(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{", *indent_lines(lines), "}"]


def render_kernel(name: str, threads: int, parameters: Sequence[str], body: Sequence[str]) -> str:
    declaration = f'extern "C" __global__ void __launch_bounds__({threads}, 1) gpubp_{name}'
    header = f"{declaration}(\n" + ",\n".join(indent_lines(parameters)) + ")"
    return "\n".join(render_block(header, body)) + "\n"


class CudaRenderer(Renderer):
    templates: ClassVar = {
        **OPERATOR_TEMPLATES,
        **{name: f"{name}({{0}})" for name in ("exp", "log", "log1p", "sqrt", "tanh")},
        "abs": "fabs({0})",
        "maximum": _MAXIMUM,
        "max": _MAXIMUM,
        "sum": "{0} + {1}",
    }

    def render_cast(self, dtype: DType, expression: str) -> str:
        return f"({get_c_type(dtype)}){expression}"

    def render_assignment(self, node: Node, expression: str) -> str:
        return f"const {get_c_type(node.dtype)} {self.variables[node]} = {expression};"

    def render_element(self, array: str) -> str:
        return f"{array}[member * {array}_m + row * {array}_r + column * {array}_c]"

    def render_parameters(self) -> list[str]:
        inputs = [
            f"{get_c_type(node.dtype)} {name}"
            if node.operation == "number"
            else render_array_parameter(name, node.dtype, node in self.trace.updates)
            for node, name in self.parameters.items()
        ]
        outputs = self.outputs.items()
        return inputs + [render_array_parameter(name, node.dtype, True) for name, node in outputs]


class ElementwiseRenderer(CudaRenderer):
    """`lanes` threads share each row of a trace with reductions. With 0, each has one element."""

    def __init__(self, trace: Trace, lanes: int, threads: int) -> None:
        super().__init__(trace)
        self._lanes, self._threads = lanes, threads

    def _render_column_loop(self, lines: list[str]) -> list[str]:
        loop = f"for (int column = lane; column < columns; column += {self._lanes})"
        return render_block(loop, lines)

    def _render_reduction(self, node: Node) -> list[str]:
        """Return statements after which every lane has the result."""
        total, c_type = f"{self.variables[node]}_total", get_c_type(node.dtype)

        def render_update(value: str) -> str:
            return f"{total} = {self.templates[node.operation].format(total, value)};"

        shuffle = render_block(
            f"for (int offset = {WARP_SIZE // 2}; offset; offset /= 2)",
            [f"{c_type} other = __shfl_xor_sync(~0u, {total}, offset);", render_update("other")],
        )
        update = render_update(self.variables[node.operands[0]])
        lines = [f"{c_type} {total} = {REDUCTION_IDENTITIES[node.operation]};"]
        lines += self._render_column_loop([*self.render_values(node.operands), update])
        if self._lanes > 1:
            lines += shuffle
        if self._lanes > WARP_SIZE:  # a whole block, of WARP_SIZE warps
            lines += [
                f"__shared__ {c_type} {total}s[{WARP_SIZE}];",
                f"if (lane % {WARP_SIZE} == 0) {total}s[lane / {WARP_SIZE}] = {total};",
                "__syncthreads();",
                f"{total} = {total}s[lane % {WARP_SIZE}];",
                *shuffle,
            ]
        self.computed[node] = total
        return lines

    def _render_stores(self) -> list[str]:
        """Stores follow all loads, since an argument may be updated in place."""
        stores = self.get_stores()
        return self.render_values(list(stores.values())) + [
            f"if ({array}_c || !column) {self.render_element(array)} = {self.variables[node]};"
            for array, node in stores.items()
        ]

    def render_source(self) -> str:
        row_threads = self._lanes or "columns"
        body = [
            "const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;",
            f"const unsigned line = thread / {row_threads}, lane = thread % {row_threads};",
            "const int member = line / rows, row = line % rows;",
            "if (member >= members) return;",
        ]
        if self._lanes:
            for node in self.trace.nodes:
                body += self._render_reduction(node) if node.operation in REDUCTIONS else []
            body += self._render_column_loop(self._render_stores())
        else:
            body += ["const int column = lane;", *self._render_stores()]
        sizes = "unsigned members, unsigned rows, unsigned columns"
        parameters = [sizes, *self.render_parameters()]
        return render_kernel(self.trace.name, self._threads, parameters, body)


def render_copies(count: int, dtype: DType, threads: int) -> str:
    """Return a kernel for `count` independent copies, of which blockIdx.y selects one."""
    parameters, body = [], ["const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;"]
    for i in range(count):
        target, source = f"target{i}", f"source{i}"
        parameters += [
            f"unsigned rows{i}, unsigned columns{i}",
            render_array_parameter(target, dtype, True),
            render_array_parameter(source, dtype, False),
        ]
        body += render_block(
            f"if (blockIdx.y == {i} && thread < rows{i} * columns{i})",
            [
                f"const int row = thread / columns{i}, column = thread % columns{i};",
                f"{target}[row * {target}_r + column * {target}_c] =",
                f"    {source}[row * {source}_r + column * {source}_c];",
            ],
        )
    return render_kernel("copy_arrays", threads, parameters, body)


# The lowering of `linalg.inv` for a positive definite matrix: Gauss-Jordan elimination, which needs
# no pivoting. A block inverts one member's matrix in shared memory.
_INVERSE_BODY = """\
__shared__ double matrix[WIDTH][WIDTH], pivot_row[WIDTH], pivot_column[WIDTH];
const int member = blockIdx.x, column = threadIdx.x % WIDTH, first_row = threadIdx.x / WIDTH;
const int row_step = blockDim.x / WIDTH, rows = column < width ? width : 0;
for (int row = first_row; row < rows; row += row_step)
    matrix[row][column] = in[member * in_m + row * in_r + column * in_c];
for (int k = 0; k < width; k++) {
    __syncthreads();
    if (threadIdx.x < width) {
        pivot_row[column] = (column == k ? 1 : matrix[k][column]) / matrix[k][k];
        pivot_column[column] = matrix[column][k];
    }
    __syncthreads();
    for (int row = first_row; row < rows; row += row_step)
        matrix[row][column] = row == k ? pivot_row[column]
            : (column == k ? 0 : matrix[row][column]) - pivot_column[row] * pivot_row[column];
}
for (int row = first_row; row < rows; row += row_step)
    out[member * out_m + row * out_r + column * out_c] = matrix[row][column];"""


@cache
def render_inverse(dtype: DType, max_width: int, threads: int) -> str:
    arrays = render_array_parameter("in", dtype, False), render_array_parameter("out", dtype, True)
    body = [f"constexpr int WIDTH = {max_width};", *_INVERSE_BODY.splitlines()]
    return render_kernel("invert", threads, ["int width", *arrays], body)
