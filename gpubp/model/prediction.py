"""Inference: running an ensemble over the rows of a matrix, on any backend."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from gpubp.backends import Backend, get_backend, select_backend
from gpubp.backends.base import WorkloadSize
from gpubp.backends.cpu.sparse import SparseMatrix
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, as_matrix, check_finite, estimate_sparse_cost, make_cast
from gpubp.model.ensemble import Ensemble, Thetas
from gpubp.model.range_check import RangeChecker
from gpubp.network.backprop import ForwardPass, Network
from gpubp.objective.batch_evaluator import estimate_workload
from gpubp.utils.arrays import Array, DType
from gpubp.utils.devices import use_device_of
from gpubp.utils.memory import require_memory

_MAX_SINGLE_BLOCK_FLOPS = 2_000_000  # no backend would split less, so block planning is skipped
_BYTES_PER_RESULT = 16  # a float64 in its block, and again in the concatenated result


class BoundModel:
    """An ensemble's weights on one backend, in one dtype.

    Its methods raise FloatingPointError if an input or a result is not finite.
    """

    def __init__(self, ensemble: Ensemble, backend: Backend, dtype: DType) -> None:
        architecture, scaler = ensemble.architecture, ensemble.scaler
        self.backend, self.xp, self.dtype = backend, backend.xp, dtype
        self.targets = ensemble.targets
        self.network = Network(self.xp, architecture.activation, architecture.loss, backend.fuse)
        self._ensemble, self._is_folded = ensemble, scaler.is_foldable
        self.scaler = None if self._is_folded else scaler  # None if it is folded into Theta1
        self._convert = (make_cast if self._is_folded else scaler.make_converter)(backend, dtype)
        self._clips_inputs = scaler.affine is None
        self.networks = list(map(self._to_device, ensemble.build_networks(self._is_folded)))

    @cached_property
    def _members(self) -> list[Thetas]:
        return list(map(self._to_device, self._ensemble.get_member_thetas(self._is_folded)))

    def _to_device(self, thetas: Thetas) -> Thetas:
        return [self.backend.asarray(np.ascontiguousarray(T.T, self.dtype)) for T in thetas]

    def _require_finite(self, values: Array) -> None:
        if not self.xp.isfinite(values).all():
            raise FloatingPointError

    def scale_inputs(self, block: Array) -> Array:
        """Convert a block of raw inputs to network inputs, of shape (row_count, s1)."""
        if type(block) is SparseMatrix:  # already scaled, as a whole matrix
            return block
        if self._clips_inputs:
            self._require_finite(block)
        return self._convert(block)

    def forward(self, networks: Sequence[Thetas], inputs: Array) -> list[ForwardPass]:
        """Run each network, given by its transposed Thetas, on scaled inputs."""
        passes = [self.network.forward(ThetaT, inputs) for ThetaT in networks]
        # A non-finite input propagates to every unit of the next layer, so one unit suffices.
        self._require_finite(passes[0].z[0][:, 0])
        return passes

    def average_logits(self, logits: list[Array]) -> Array:
        """Return the ensemble's logits, given those of each network."""
        z = logits[0] if len(logits) == 1 else sum(logits) / len(logits)
        self._require_finite(z)
        return z

    def compute_logits(self, inputs: Array) -> Array:
        """Return the ensemble's logits for scaled inputs, with shape (row_count, output_count)."""
        passes = self.forward(self.networks, inputs)
        return self.average_logits([forward.z[-1] for forward in passes])

    def compute_spread(self, inputs: Array, z: Array) -> Array:
        """Return the standard deviation of the members' outputs; `z` is the ensemble's logits."""
        xp, passes = self.xp, self.forward(self._members, inputs)
        outputs = xp.stack([self.targets.compute_outputs(xp, forward.z[-1]) for forward in passes])
        return self.targets.select_predicted(xp, z, xp.std(outputs, axis=0))

    def compute_input_gradient(self, block: Array) -> Array:
        """Return the Jacobian at raw inputs, with shape (row_count, output_count, input_count)."""
        xp, passes = self.xp, self.forward(self.networks, self.scale_inputs(block))
        z = self.average_logits([forward.z[-1] for forward in passes])
        gradients = []
        for unit in range(self.targets.width):
            d_last = self.targets.differentiate_output(xp, z, unit) / len(passes)
            d_last = xp.astype(d_last, self.dtype)
            d = sum(
                xp.matmul(self.network.backward(ThetaT, forward, d_last)[0], ThetaT[0][1:, :].T)
                for ThetaT, forward in zip(self.networks, passes, strict=True)
            )
            gradients.append(self.scaler.backward(block, d) if self.scaler else d)
        return xp.stack(gradients, axis=1)


# Maps a block of raw inputs to arrays whose first axis is the block's rows.
type BlockFunction = Callable[[BoundModel, Array], Sequence[Array]]


def compute_logits(bound: BoundModel, block: Array) -> tuple[Array]:
    """Return the logits of a block of raw inputs; a `BlockFunction`."""
    return (bound.compute_logits(bound.scale_inputs(block)),)


def choose_backend(X: Any, requested: str | Backend | None) -> Backend:
    """Return the requested backend, or by default the one that holds X."""
    if type(X) is np.ndarray:
        return get_backend(requested or "cpu")
    return select_backend(X, requested or ("cuda" if is_cupy_array(X) else "cpu"))


class Predictor:
    """Applies a function to each block of a matrix, caching the weights by backend and dtype."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble
        self._bound_models: dict[tuple[Backend, DType], BoundModel] = {}
        self.workload = self._estimate_forward_workload(1.0)  # for dense rows

    def _estimate_forward_workload(self, sparse_cost: float) -> WorkloadSize:
        inputs, *hidden, outputs = self._ensemble.architecture.layers
        ensemble_size, itemsize = self._ensemble.members, self._ensemble.params.itemsize
        layers = (inputs, *[ensemble_size * size for size in hidden], outputs)
        workload = estimate_workload(layers, 0, itemsize, sparse_cost == 1, sparse_cost)
        return workload._replace(row_flops=workload.row_flops // 2)  # no backward pass

    @cached_property
    def _range_checker(self) -> RangeChecker:
        ensemble = self._ensemble
        return RangeChecker(ensemble.scaler, ensemble.encoding, self.workload.row_flops)

    def bind_model(self, backend: Backend, dtype: DType) -> BoundModel:
        """Return the weights on `backend` in `dtype`, transferring them at the first call."""
        if (backend, dtype) not in self._bound_models:
            with backend.open_session(self.workload):
                self._bound_models[backend, dtype] = BoundModel(self._ensemble, backend, dtype)
        return self._bound_models[backend, dtype]

    def apply(
        self,
        function: BlockFunction,
        X: Any,
        backend: str | Backend | None,
        precise: bool = True,
        values_per_row: int = 1,
        first_row: int = 0,
        reported: set[str] | None = None,
    ) -> Sequence[Array]:
        """Return the results of `function` for all rows, on the device of X.

        Parameters
        ----------
        function : BlockFunction
        X : array or sparse matrix of shape (row_count, input_count)
        backend : str, Backend or None
        precise : bool
            Whether a float64 X is computed in float64, whatever the dtype of the weights.
        values_per_row : int
            The size of a row's results, for the memory check.
        first_row : int
            The offset of X in the whole data set, for error messages.
        reported : set of str, optional
            The columns already reported as out of range. It is updated.

        Raises
        ------
        ValueError
            If X is not finite or overflows the network.
        """
        on_gpu = type(X) is not np.ndarray and is_cupy_array(X)
        X = X if type(X) is np.ndarray else as_matrix("X", X)
        dtype = self._ensemble.params.dtype
        if precise and X.dtype.char == "d":
            dtype = np.dtype(np.float64)
        bound = self.bind_model(choose_backend(X, backend), dtype)
        nbytes = _BYTES_PER_RESULT * X.shape[0] * values_per_row
        require_memory(nbytes, "the predictions", "use predict_blocks, or fewer rows at a time")

        def process_block(block: Array) -> Sequence[Array]:
            results = function(bound, block)
            if on_gpu or bound.backend.name == "cpu":
                return results
            return [to_numpy(array) for array in results]

        try:
            blocks = self._map_blocks(process_block, X, bound)
        except FloatingPointError:
            check_finite("X", X, first_row)
            raise ValueError(
                f"X has values so far outside the training range that {dtype} overflows; check "
                "its units"
            ) from None
        self._range_checker.check_rows(X, set() if reported is None else reported)
        if len(blocks) == 1:
            return blocks[0]
        return list(map(_concatenate_blocks, zip(*blocks, strict=True)))

    def _map_blocks(self, function: Callable[[Array], Any], X: Any, bound: BoundModel) -> list[Any]:
        backend, source, workload = bound.backend, X, self.workload
        row_count, on_device = X.shape[0], backend.is_resident(X) and not isinstance(X, np.memmap)
        is_small = row_count * workload.row_flops <= _MAX_SINGLE_BLOCK_FLOPS
        if not row_count or (on_device and is_small):
            with backend.open_session(workload.with_row_count(row_count)):
                return [function(X if row_count else bound.xp.zeros(X.shape))]
        if not on_device:
            source = Rows(X)
            if sparse := Rows(X, transform=bound.scaler).as_sparse(backend, bound.dtype):
                source, workload = sparse, self._estimate_forward_workload(estimate_sparse_cost(X))
        return backend.map_rows(function, [source], workload.with_row_count(row_count))


def _concatenate_blocks(blocks: Sequence[Array]) -> Array:
    with use_device_of(blocks[0]):
        return np.concatenate(blocks)  # dispatches to CuPy for its arrays
