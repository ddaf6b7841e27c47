"""The CUDA backend's performance constants: estimates, which `gpubp check --json` measures."""

PRODUCT_FLOPS_PER_SECOND = 4e13  # of a large float32 product in cuBLAS
TILE_FLOPS_PER_SECOND = 1.3e13  # of a narrow product in a generated tile kernel
NODE_SECONDS = 4e-6  # of a small product in a graph
CALL_SECONDS = 1e-5  # of a small product that is called from Python
INVERSE_SECONDS_PER_COLUMN = 4e-6  # the launches of an inverse follow its width
START_SECONDS = 2.0  # to import CuPy, create a context and load cached kernels
CPU_FLOPS_PER_SECOND = 1.5e11  # of a whole training job on the CPU

# Fixed steps between two reads of the cost. A read stalls the GPU, and the steps after a divergence
# or a time limit are wasted.
STEPS_PER_READ = 16

STAGED_BYTES = 16 << 20  # of a host array in one copy: the least that reaches the full rate
STREAMED_VALUES = 8 << 20  # in a streamed block, likewise

# Up to these sizes, a block of a generated kernel for each dot product is faster than cuBLAS.
MAX_REDUCED_COLUMNS = 1 << 16
MAX_FUSED_DOTS = 128
