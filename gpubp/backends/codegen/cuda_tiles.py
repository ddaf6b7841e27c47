"""The renderer of matrix products as CUDA kernels in which a thread block works on one tile.

A narrow network's products are too small to fill a GPU, so each cuBLAS call costs about its launch
latency. One generated kernel replaces a whole chain of them. Sizes are run-time arguments, so a
compiled kernel serves all layer widths.
"""

from typing import NamedTuple

from gpubp.backends.codegen.cuda import (
    REDUCTION_IDENTITIES,
    CudaRenderer,
    get_c_type,
    render_array_parameter,
    render_block,
    render_kernel,
)
from gpubp.backends.codegen.ir import REDUCTIONS, Node, Trace
from gpubp.utils.arrays import DType

# `multiply` needs scratch memory for at least a warp, and for one more thread in each part of the
# inner axis, which avoids bank conflicts.
SCRATCH_PADDING = 32

# The lowering of `matmul`: out += left right, for a tile `left` in shared memory and a strided
# matrix `right`. A thread accumulates SPAN columns over a part of the inner axis, and the parts
# are added through `scratch`, which has `capacity` threads' sums. Adjacent threads read adjacent
# elements of `right`, whichever of its axes is contiguous.
_PRELUDE = """\
typedef {c_type} T;
constexpr int ROWS = {rows}, SPAN = {span}, THREADS = {threads}, UNROLL = {unroll};
constexpr int PADDING = {padding};
struct __align__(16) Column {{ T slots[ROWS]; }};

__device__ int floor_log2(int x) {{ return 31 - __clz(x); }}

__device__ void multiply(
    const Column* left, const T* right, int k_stride, int n_stride,
    int depth, int width, Column* out, bool accumulate, T* scratch, int capacity) {{
  const bool by_k = k_stride == 1 && n_stride > 1;
  const int thread = threadIdx.x, thread_bits = floor_log2(min(THREADS, capacity - PADDING));
  const int lane_bits = min(floor_log2((width - 1) / SPAN * 2 + 1), thread_bits - (by_k ? 3 : 0));
  const int part_bits = min(thread_bits - lane_bits, floor_log2(min(depth / 4 + 1, PADDING)));
  const int lanes = 1 << lane_bits, parts = 1 << part_bits, pitch = lanes + 1;
  const int part = by_k ? thread & (parts - 1) : thread >> lane_bits;
  const int lane = by_k ? thread >> part_bits : thread & (lanes - 1);
  const int group_pitch = parts * pitch;
  const unsigned k_bytes = k_stride * sizeof(T);
  for (int first = 0; first < width; first += lanes * SPAN) {{
    if (thread < parts * lanes) {{
      T sums[SPAN][ROWS] = {{}};
      const char* starts[SPAN];
      for (int c = 0; c < SPAN; c++)
        starts[c] = (const char*)(right + min(first + c * lanes + lane, width - 1) * n_stride);
      #pragma unroll 1
      for (int first_k = part; first_k < depth; first_k += UNROLL * parts) {{
        T values[UNROLL][SPAN];
        #pragma unroll
        for (int u = 0; u < UNROLL; u++) {{
          const unsigned k = min(first_k + u * parts, depth - 1);
          for (int c = 0; c < SPAN; c++)
            values[u][c] = __ldg((const T*)(starts[c] + (unsigned long long)k * k_bytes));
        }}
        #pragma unroll
        for (int u = 0; u < UNROLL; u++) {{
          const Column column = left[min(first_k + u * parts, depth - 1)];
          for (int c = 0; c < SPAN; c++) {{
            const T value = first_k + u * parts < depth ? values[u][c] : 0;
            for (int r = 0; r < ROWS; r++) sums[c][r] += column.slots[r] * value;
          }}
        }}
      }}
      for (int c = 0; c < SPAN; c++)
        for (int r = 0; r < ROWS; r++)
          scratch[(c * ROWS + r) * group_pitch + part * pitch + lane] = sums[c][r];
    }}
    __syncthreads();
    #pragma unroll 1
    for (int i = thread; i < SPAN * ROWS * lanes; i += THREADS) {{
      const unsigned group = i >> lane_bits, own_lane = i & (lanes - 1);
      const int column = first + group / ROWS * lanes + own_lane;
      if (column >= width) continue;
      T sum = accumulate ? out[column].slots[group % ROWS] : 0;
      for (int p = 0; p < parts; p++) sum += scratch[group * group_pitch + p * pitch + own_lane];
      out[column].slots[group % ROWS] = sum;
    }}
    __syncthreads();
  }}
}}

"""


class TileShape(NamedTuple):
    rows: int  # of a tile
    span: int  # columns of a product that one thread accumulates
    threads: int  # of a block
    unroll: int = 8  # iterations of the inner loop whose loads are in flight together

    def render_prelude(self, dtype: DType) -> str:
        return _PRELUDE.format(c_type=get_c_type(dtype), padding=SCRATCH_PADDING, **self._asdict())


def list_staged_nodes(trace: Trace) -> list[Node]:
    """Return the nodes in shared memory: each product or reduction, and its first operand."""
    consumers = [node for node in trace.nodes if node.operation in ("matmul", *REDUCTIONS)]
    staged = {*consumers, *[node.operands[0] for node in consumers]}
    return [node for node in trace.nodes if node in staged]


class RowTileRenderer(CudaRenderer):
    """A block computes the whole trace for one tile of rows of the member blockIdx.y.

    The staged nodes are consecutive in shared memory, and the unused rest is scratch memory. The
    last tile repeats the last row.
    """

    def __init__(self, trace: Trace, shape: TileShape) -> None:
        super().__init__(trace)
        self._shape = shape

    def _render_tile_loop(self, width: str, lines: list[str]) -> list[str]:
        indices = "const int slot = i % ROWS, column = i / ROWS, row = min(first_row + slot, last);"
        loop = f"for (unsigned i = threadIdx.x; i < {width} * ROWS; i += THREADS)"
        return ["#pragma unroll 1", *render_block(loop, [indices, *lines])]

    def _render_load(self, node: Node, tile: str) -> list[str]:
        """A thread loads all rows of a column, so that the loads are coalesced."""
        load = f"values.slots[slot] = {self.render_element(self.parameters[node])};"
        lines = ["const int row = min(first_row + slot, last);", load]
        lines = render_block("for (int slot = 0; slot < ROWS; slot++)", lines)
        loop = f"for (int column = threadIdx.x; column < {tile}_width; column += THREADS)"
        lines = render_block(loop, ["Column values;", *lines, f"{tile}[column] = values;"])
        return ["#pragma unroll 2", *lines]

    def _render_stage(self, node: Node) -> list[str]:
        name = self.variables[node]
        tile = f"{name}_tile"
        operand = f"{self.variables[node.operands[0]]}_tile" if node.operands else ""
        if node.operation == "matmul":
            right = self.parameters[node.operands[1]]
            return [
                f"multiply({operand}, {right} + member * {right}_m, {right}_r, {right}_c,",
                f"    {operand}_width, {tile}_width, {tile}, false, (T*)unused,",
                "    (memory + column_count - unused) / SPAN);",
            ]
        if node.operation in REDUCTIONS:
            update = self.templates[node.operation].format("total", f"{operand}[j].slots[slot]")
            lines = [
                f"T total = {REDUCTION_IDENTITIES[node.operation]};",
                f"for (int j = 0; j < {operand}_width; j++) total = {update};",
            ]
            lines = self._render_tile_loop("1", [*lines, f"{tile}->slots[slot] = total;"])
        elif node.is_parameter:
            lines = self._render_load(node, tile)
        else:
            lines = [*self.render_values([node]), f"{tile}[column].slots[slot] = {name};"]
            lines = self._render_tile_loop(f"{tile}_width", lines)
        return [*lines, "__syncthreads();"]

    def render_source(self) -> str:
        parameters = ["int rows, int column_count"]
        body = [
            "extern __shared__ Column memory[];",
            "Column* unused = memory;",
            "const int member = blockIdx.y, first_row = blockIdx.x * ROWS, last = rows - 1;",
        ]
        for node in list_staged_nodes(self.trace):
            tile = f"{self.variables[node]}_tile"
            parameters.append(f"int {tile}_width")
            body += [f"Column* const {tile} = unused;", f"unused += {tile}_width;"]
            body += self._render_stage(node)
            self.computed[node] = f"{tile}[{tile}_width > 1 ? column : 0].slots[slot]"
        for array, node in self.outputs.items():
            parameters.append(f"int {array}_width")
            store = f"{self.render_element(array)} = {self.variables[node]};"
            body += self._render_tile_loop(f"{array}_width", [*self.render_values([node]), store])
        parameters += self.render_parameters()
        kernel = render_kernel(self.trace.name, self._shape.threads, parameters, body)
        return self._shape.render_prelude(self.trace.products[0].dtype) + kernel


# One tile of the transposed product right' left', added over one chunk of the inner axis.
_GROUPED_PRODUCT_BODY = """\
__shared__ Column staged[DEPTH], sums[WIDTH];
__shared__ T scratch[SPAN * ROWS * (THREADS + PADDING)];
const int tile = blockIdx.x - first_tile, tiles_across = (n + ROWS - 1) / ROWS;
const int first_m = tile / tiles_across * WIDTH, first_n = tile % tiles_across * ROWS;
const int width = min(WIDTH, m - first_m);
const int member = blockIdx.z, begin = blockIdx.y * chunk_length;
const int length = min(chunk_length, inner_length - begin);
const int slot = threadIdx.x % ROWS, first_k = threadIdx.x / ROWS;
right += member * right_m + min(first_n + slot, n - 1) * right_c;
for (int done = 0; done < length; done += DEPTH) {
    const int start = begin + done, depth = min(DEPTH, length - done);
    #pragma unroll 8
    for (int k = first_k; k < DEPTH; k += THREADS / ROWS)
        staged[k].slots[slot] = k < depth ? right[(start + k) * right_r] : 0;
    __syncthreads();
    multiply(staged, left + member * left_m + first_m * left_r + start * left_c, left_c, left_r,
        depth, width, sums, done > 0, scratch, THREADS + PADDING);
}
out += blockIdx.y * out_m + member * out_r + offset + first_m * n + first_n;
for (int i = threadIdx.x; i < width * ROWS; i += THREADS)
    if (first_n + i % ROWS < n) out[i / ROWS * n + i % ROWS] = sums[i / ROWS].slots[i % ROWS];"""
_PRODUCT_FIELDS = ("first_tile", "offset", "m", "n")


def render_grouped_products(
    count: int, dtype: DType, shape: TileShape, width: int, depth: int
) -> str:
    """Return a kernel for `count` products with one inner length, which is split into chunks.

    A block computes `width` x `shape.rows` elements, `depth` terms at a time. The output is chunks
    x members x the unrolled products.
    """
    parameters = ["int inner_length, int chunk_length", render_array_parameter("out", dtype, True)]
    strides = [f"{side}_{axis}" for side in ("left", "right") for axis in "mrc"]
    body = [
        f"constexpr int WIDTH = {width}, DEPTH = {depth};",
        f"int {', '.join(_PRODUCT_FIELDS)};",
        f"int {', '.join(strides)};",
        "const T *left, *right;",
    ]
    for i in range(count):
        parameters += [
            ", ".join(f"int p{i}_{field}" for field in _PRODUCT_FIELDS),
            render_array_parameter(f"p{i}_left", dtype, False),
            render_array_parameter(f"p{i}_right", dtype, False),
        ]
        fields = *_PRODUCT_FIELDS, "left", "right", *strides
        selection = [f"{field} = p{i}_{field};" for field in fields]
        body += render_block(f"if (blockIdx.x >= p{i}_first_tile)" if i else "", selection)
    body += _GROUPED_PRODUCT_BODY.splitlines()
    kernel = render_kernel("grouped_products", shape.threads, parameters, body)
    return shape.render_prelude(dtype) + kernel
