"""A separate cuBLAS handle, since CuPy does not let its handle be used during a capture."""

import cupy
import numpy as np
from nvmath.bindings import cublas

from gpubp.backends.cuda.algebra import Operand
from gpubp.utils.arrays import Array

_HOPPER = 90
_WORKSPACE_BYTES, _HOPPER_WORKSPACE_BYTES = 4 << 20, 32 << 20  # as NVIDIA recommends
_FLOAT32, _FLOAT64 = 0, 1  # cudaDataType's CUDA_R_32F and CUDA_R_64F
# cuBLAS reads alpha and beta from the host during the call, and a graph keeps their values.
_ALPHA_BETA: dict[int, Array] = {_FLOAT32: np.array([1, 0], "f"), _FLOAT64: np.array([1, 0], "d")}
_ADDRESSES = {data_type: (x.ctypes.data, x[1:].ctypes.data) for data_type, x in _ALPHA_BETA.items()}


class Cublas:
    """Products on the current stream of the device that was current at its creation.

    Every graph shares its workspace, since the GPU's lock serializes them.
    """

    def __init__(self, tf32: bool) -> None:
        self._tf32 = tf32
        self._handle = cublas.create()
        is_hopper = int(cupy.cuda.Device().compute_capability) >= _HOPPER
        self._workspace_bytes = _HOPPER_WORKSPACE_BYTES if is_hopper else _WORKSPACE_BYTES
        # A pool's blocks have the 256-byte alignment that a workspace needs.
        self._workspace = cupy.cuda.alloc(self._workspace_bytes)
        self._stream: int | None = None

    def get_version(self) -> str:
        major, rest = divmod(cublas.get_version(self._handle), 10_000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def gemm(self, m: int, n: int, k: int, A: Operand, B: Operand, C: Operand, count: int) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        if stream != self._stream:
            cublas.set_stream(self._handle, stream)  # first, since it discards the workspace
            cublas.set_workspace(self._handle, self._workspace.ptr, self._workspace_bytes)
            self._stream = stream
        if C.array.itemsize == 8:
            data_type, compute = _FLOAT64, cublas.ComputeType.COMPUTE_64F
        elif self._tf32 and min(m, n, k) > 1:  # sums and dot products would gain no speed
            data_type, compute = _FLOAT32, cublas.ComputeType.COMPUTE_32F_FAST_TF32
        else:
            data_type, compute = _FLOAT32, cublas.ComputeType.COMPUTE_32F
        alpha, beta = _ADDRESSES[data_type]
        sizes = self._handle, int(A.transposed), int(B.transposed), m, n, k
        a, b, c = ((x.array.data.ptr, data_type, x.leading) for x in (A, B, C))
        mode = compute, cublas.GemmAlgo.DEFAULT
        if count == 1:
            cublas.gemm_ex(*sizes, alpha, *a, *b, beta, *c, *mode)
        else:
            operands = *a, A.stride, *b, B.stride, beta, *c, C.stride
            cublas.gemm_strided_batched_ex(*sizes, alpha, *operands, count, *mode)
