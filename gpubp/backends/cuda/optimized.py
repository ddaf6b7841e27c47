"""The optimized implementation: generated kernels and direct cuBLAS calls, replayed as graphs."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from gpubp.backends.base import Backend, Recording, WorkloadSize
from gpubp.backends.cuda import graphs, grouped
from gpubp.backends.cuda.algebra import Algebra, Kernels
from gpubp.backends.cuda.cublas import Cublas
from gpubp.backends.cuda.fusion import FusedFunction
from gpubp.backends.cuda.inverse import invert_symmetric
from gpubp.backends.cuda.reference import ReferenceCuda
from gpubp.backends.verification import verify_against_reference
from gpubp.utils.arrays import Array, Function

_FUNCTION_CACHE_SIZE = 256  # far more than the package has
_SAMPLE_SHAPE = 300, 5  # with more rows than one chunk of a grouped product


class OptimizedCuda(ReferenceCuda):
    replays_blocks = True

    def __init__(self, reference: ReferenceCuda) -> None:
        super().__init__(reference.gpu, reference.precision, reference.reason)
        self._reference = reference
        self._get_fused = lru_cache(_FUNCTION_CACHE_SIZE)(partial(FusedFunction, self))
        with self.gpu.acquire():
            self._blas = Cublas(tf32=self.precision == "tf32")
            kernels = Kernels(
                self._blas.gemm,
                self.fuse,
                grouped.copy_arrays,
                grouped.compute_partial_products,
                partial(invert_symmetric, self),
            )
            self.xp = Algebra(reference.xp, kernels).xp

    @property
    def reference(self) -> Backend:
        return self._reference

    def run_smoke_test(self) -> None:
        """Also verify the kernels that come from no trace, and so are not verified at first use."""
        super().run_smoke_test()
        a = np.random.default_rng(0).random(_SAMPLE_SHAPE, np.float32)
        gram = a.T @ a
        with self.gpu.acquire():
            x = self.asarray(a)
            actual = [self.xp.concat([x, x], axis=1), self.xp.linalg.inv(self.asarray(gram))]
            expected = [np.hstack([a, a]), np.linalg.inv(gram)]
            if (products := self.xp.join_grouped_products([(x.T, x), (None, x)])) is not None:
                actual.append(products)
                expected.append(np.append(gram, a.sum(axis=0)))
            verify_against_reference(actual, expected)

    def get_versions(self) -> dict[str, str]:
        return super().get_versions() | {"cuBLAS": self._blas.get_version()}

    def calibrate(self) -> dict[str, dict[str, float]]:
        from gpubp.backends.cuda.calibration import measure_estimates

        return measure_estimates(self)

    def copy_arrays(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        grouped.copy_arrays(targets, sources)

    def fuse(self, function: Function) -> Function:
        return self._get_fused(function)

    def can_record(self, workload: WorkloadSize) -> bool:
        return True

    def record(self, step: Function, inputs: Sequence[Array]) -> Recording:
        with self.gpu.acquire():
            return graphs.record_graph(self.gpu, step, inputs)
