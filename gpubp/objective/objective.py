"""`Objective`: a network and its data, bound to a backend."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from math import ceil, isfinite
from typing import Any, Self, cast
from weakref import proxy

import numpy as np

from gpubp.backends import Backend, get_backend
from gpubp.backends.host import is_on_gpu, to_numpy
from gpubp.backends.replay import Replay
from gpubp.data.rows import Rows, estimate_sparse_cost, is_sparse
from gpubp.distributed.communicator import Communicator, with_collective_guard
from gpubp.network.architecture import Architecture
from gpubp.objective.arguments import make_weight_columns, resolve_working_dtype, validate_rows
from gpubp.objective.batch_evaluator import BatchEvaluator, estimate_workload
from gpubp.objective.block_replay import BlockReplayer
from gpubp.objective.penalty import Penalty
from gpubp.objective.preconditioner import (
    KfacPreconditioner,
    estimate_iteration_flops,
    is_kfac_profitable,
)
from gpubp.objective.shuffle import make_epoch_permutation
from gpubp.optimize.problem import Batch, Problem, Stepper
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType, Function

_GRADIENT_VECTOR_COUNT = 6  # of the parameters' size, in one evaluation
_COPIED_ATTRIBUTES = (
    "layers",
    "members",
    "dtype",
    "size",
    "rows",
    "_record",
    "identity",
    "_total_weights",
)
_MAX_CACHED_LOOPS = 2  # optimizers whose recordings an objective keeps
# The default L-BFGS history takes a small share of an iteration, at these flops for each parameter.
_PAIR_FLOPS, _MIN_PAIRS, _MAX_PAIRS = 400, 5, 20


class Objective(Problem):
    """The cost and gradient of one network on one data set: `J, grad = objective(params)`.

    Parameters
    ----------
    layers : sequence of int
        The units of each layer, from the inputs to the outputs.
    X : array, sparse matrix or path, of shape (rows, layers[0])
        Data that is already on the backend is used in place, so do not change it meanwhile.
        Memory-mapped, sparse and integer data is converted one block at a time.
    Y : array of shape (rows, layers[-1])
        The targets, one-hot for classes.
    lam : float
        The L2 regularization strength.
    activation : {"sigmoid", "tanh", "relu", "identity"}
    loss : {"logistic", "softmax", "squared", "poisson"}
    backend : str or Backend
        As in `get_backend`, as is `precision`.
    sample_weight : array of shape (rows,) or (members, rows), optional
    members : int
        The ensemble size. `params` is then the members' vectors end to end, and J is the sum of
        their costs.
    dtype : {"float32", "float64"}, optional
        The working dtype; by default that of X.
    comm : mpi4py communicator, optional
        Each rank passes its own rows, and gets the result for the rows of all ranks.
    record : bool
        Whether a step that runs often is recorded and replayed.

    Raises
    ------
    ValueError
        If a shape does not match `layers`, or a value is not finite or not valid for the loss.
    MemoryError
        If the network does not fit in the backend's memory.
    """

    has_trusted_gradient = True

    @with_collective_guard
    def __init__(
        self,
        layers: Sequence[int],
        X: Any,
        Y: Any,
        lam: float = 0.0,
        activation: str = "sigmoid",
        loss: str = "logistic",
        backend: str | Backend = "auto",
        *,
        sample_weight: Any = None,
        members: int = 1,
        dtype: DType = None,
        precision: str = "float32",
        comm: Any = None,
        record: bool = True,
    ) -> None:
        communicator = Communicator(comm)
        architecture = Architecture.make_validated(layers, activation, loss)
        self.layers, self.members = architecture.layers, checks.check_count("members", members)
        lam = checks.check_number("lam", lam)
        communicator.check_consistent({**vars(architecture), "lam": lam, "members": self.members})
        checks.check_same_index({"X": X, "Y": Y, "sample_weight": sample_weight})
        X, Y = validate_rows(self.layers, X, Y, loss, communicator)
        rows = X.shape[0]
        self.backend = communicator.select_backend(X.stored, backend, precision)
        self.dtype = communicator.resolve_dtype(resolve_working_dtype(X.stored.dtype, dtype), rows)
        self.size, self._record = self.members * architecture.size, record
        self.identity = communicator.broadcast(os.urandom(16).hex())
        first_row, self.rows = communicator.locate_rows(rows)
        checks.check_not_empty(self.rows)
        self.require_vectors(_GRADIENT_VECTOR_COUNT, "its gradient")
        w, self._total_weights = make_weight_columns(
            sample_weight, self.members, rows, communicator
        )
        workload = estimate_workload(self.layers, rows, self.dtype.itemsize, False)
        evaluator = BatchEvaluator(
            backend=self.backend,
            communicator=communicator,
            architecture=architecture,
            members=self.members,
            dtype=self.dtype,
            X=X,
            Y=Y,
            w=w,
            first_row=first_row,
            total_row_count=self.rows,
            workload=workload,
        )
        self._bind_data(evaluator, lam, None)

    def _bind_data(
        self, evaluator: BatchEvaluator, lam: float, input_factors: Array | None
    ) -> None:
        """Move the data to the backend, and start with no recordings."""
        backend, dtype = self.backend, self.dtype
        self.xp, self.fuse, self.steps_per_read = backend.xp, backend.fuse, backend.steps_per_read
        with backend.open_session(evaluator.workload):
            X, Y = (rows.move_to_backend(backend, dtype) for rows in (evaluator.X, evaluator.Y))
            if Y.is_ready(dtype) and Y.get_source(backend) is Y.stored:
                Y = Rows(backend.arrange_targets(Y.stored))
            w = None if evaluator.w is None else backend.asarray(evaluator.w, dtype)
            # The choices that depend on a product's cost must be equal on all ranks.
            local_cost = 1.0 if is_sparse(X.stored) else estimate_sparse_cost(X.stored)
            sparse_cost = max(evaluator.communicator.allgather(local_cost))
            needs_conversion = not X.is_ready(dtype)
            workload = estimate_workload(
                self.layers, X.shape[0], dtype.itemsize, needs_conversion, sparse_cost, self.members
            )
            self._evaluator = replace(evaluator, X=X, Y=Y, w=w, workload=workload)
            self._penalty = Penalty(self._evaluator, self._total_weights)
            self._penalty.set_lam(lam, input_factors)
        pairs = estimate_iteration_flops(self._evaluator) / (_PAIR_FLOPS * self.size)
        self.history = int(min(max(pairs, _MIN_PAIRS), _MAX_PAIRS))
        self._replays: list[Replay | BlockReplayer] = []  # all but the optimizers' loops
        self._compute_sums = self._evaluator.compute_sums
        if self._record and backend.replays_blocks and X.shape[0] and not self._is_resident():
            self._replays.append(replayer := BlockReplayer(self._evaluator))
            self._compute_sums = replayer.compute_sums
        self._loops: dict[Stepper, Replay] = {}
        self._reservation = threading.Lock()
        # Steps have weak references, so that no cycle delays freeing the objective's memory.
        self._proxy = cast(Objective, proxy(self))
        self._evaluate = self._add_replay(partial(Objective.compute, self._proxy), X.shape[0])

    def __call__(self, params: Any) -> tuple[Array, Array]:
        """Return J (0-d) and its gradient: NumPy's, unless params and the backend are on a GPU.

        Neither is overwritten by a later call.
        """
        with self.guard_collectives(), self.open_session():
            vector = self._prepare_vector(params)
            J, grad = self.evaluate(vector)
            J, grad = self.convert_for_caller(J, params), self.convert_for_caller(grad, params)
            if type(grad) is np.ndarray and not isfinite(float(J) + np.vdot(grad, grad)):
                checks.check_finite(np, "params", to_numpy(vector))
                checks.check_no_overflow(np, J, grad)
            return J[()], grad  # a scalar, for NumPy

    @property
    def lam(self) -> float:
        return self._penalty.lam

    def set_penalty(self, lam: float, input_factors: Any = None) -> None:
        """Set `lam`, and keep the data and the recordings.

        `input_factors`, of shape (inputs,) or (members, inputs), multiplies it for each input.
        """
        with self.guard_collectives(), self.open_session():
            had_no_decay = self._penalty.decay is None
            self._penalty.set_lam(lam, input_factors)
            self.check_consistent({"the penalty": self._penalty.identity})
            if had_no_decay and lam:  # the recordings have no penalty term
                self.close()

    def mean_loss(self, params: Any) -> float:
        """Return the cost without the penalty, from a forward pass alone."""
        with self.guard_collectives(), self.open_session():
            return (
                self.read_values(self._evaluator.sum_losses(self._prepare_vector(params)))[0]
                / self.rows
            )

    def logits(self, params: Any) -> Array:
        """Return the last z of this rank's rows, in NumPy, of shape (members, rows, outputs)."""
        with self.guard_collectives(), self.open_session():
            return self._evaluator.compute_logits(self._prepare_vector(params))

    def close(self) -> None:
        """Free the recordings and their memory. Later calls would record them again."""
        with self.open_session():
            for replay in (*self._replays, *self._loops.values()):
                replay.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A recording points into the original's memory, so a copy starts without any."""
        evaluator = replace(self._evaluator, backend=None)  # type: ignore[arg-type]
        return {name: vars(self)[name] for name in _COPIED_ATTRIBUTES} | {
            "backend": (self.backend.name, self.backend.precision),
            "binding": (evaluator, self.lam, self._penalty.input_factors),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _COPIED_ATTRIBUTES})
        self.backend = get_backend(*state["backend"])
        evaluator, *penalty = state["binding"]
        self._bind_data(replace(evaluator, backend=self.backend), *penalty)

    def _prepare_vector(self, params: Any) -> Array:
        params = self.backend.asarray(params, self.dtype)
        if self.members > 1 and params.shape != (self.size,):
            raise ValueError(
                f"params has shape {params.shape}, but {self.members} members with layers "
                f"{self.layers} need their vectors end to end, {self.size} numbers in all"
            )
        checks.check_vector(params, self.size, self.layers)
        return params

    def _is_resident(self) -> bool:
        """Whether all rows are on this process's backend."""
        is_local = self._evaluator.communicator.size == 1
        return is_local and all(map(self.backend.is_resident, self._evaluator.sources))

    def _can_record(self, rows: int) -> bool:
        workload = self._evaluator.workload.with_row_count(rows)
        return self._record and self._is_resident() and self.backend.can_record(workload)

    def _add_replay(self, step: Function, rows: int) -> Replay:
        self._replays.append(replay := Replay(self.backend, step, self._can_record(rows)))
        return replay

    # The methods of `Problem`.

    @property
    def penalty(self) -> str:  # type: ignore[override]
        return self._penalty.identity

    @cached_property
    def preconditioner(self) -> KfacPreconditioner | None:
        if not is_kfac_profitable(self._evaluator):
            return None
        return KfacPreconditioner(self._evaluator, self._penalty, self._add_replay)

    def compute(self, params: Array) -> tuple[Array, Array]:
        return self._evaluator.regularize(
            self._compute_sums(params, None), params, self._penalty.decay
        )

    def apply_update(
        self, update: Function, batch: Batch | None, accumulators: Sequence[Array], *arrays: Array
    ) -> tuple[Array, ...]:
        sums = self._compute_sums(arrays[0], batch)
        return self._evaluator.apply_update(
            sums, self._penalty.decay, update, batch, accumulators, arrays
        )

    def evaluate(self, params: Array) -> tuple[Array, Array]:
        J, grad = self._evaluate(params)
        return J, grad

    def make_loop(self, stepper: Stepper) -> Function:
        loop = self._loops.pop(stepper, None)
        if loop is None:
            if len(self._loops) == _MAX_CACHED_LOOPS:
                self._loops.pop(next(iter(self._loops))).close()
            record = self._can_record(min(stepper.batch_size or self.rows, self.rows))
            step = stepper.build_step(self._proxy)
            loop = Replay(
                self.backend, step, record, stepper.ring_count, stepper.records_immediately
            )
        self._loops[stepper] = loop  # as the most recently used
        return loop

    def stop_recording(self) -> bool:
        was_recording, self._record = self._record, False
        with self.open_session():
            for replay in (*self._replays, *self._loops.values()):
                replay.stop_recording()
        return was_recording

    def make_constant(self, values: Any, template: Array) -> Array:
        values = np.asarray(values)
        return self.backend.asarray(values, None if values.dtype.kind == "i" else self.dtype)

    def read_values(self, *arrays: Array) -> list[float]:
        # All ranks use rank 0's values, so that they take the same steps despite rounding.
        return self._evaluator.communicator.broadcast_numbers(self.backend.read_values(*arrays))

    def make_epoch_order(self, seed: tuple[int, ...], shuffle: bool) -> tuple[Array, Array]:
        rng = np.random.default_rng(seed)
        key = rng.integers(1 << 31, size=1, dtype=np.uint32)
        rows = (
            make_epoch_permutation(rng, self.rows, self.layers[0])
            if shuffle
            else np.arange(self.rows)
        )
        return self.backend.asarray(rows), self.backend.asarray(key)

    def require_vectors(self, count: int, purpose: str) -> None:
        self.backend.require_memory(
            count * self.size * self.dtype.itemsize,
            f"a network of {self.layers} with {self.size:,} parameters and {purpose}",
            "use smaller layers",
        )

    def copy(self, array: Any) -> Array:
        return self.backend.copy(self.backend.asarray(array, self.dtype))

    def prepare_params(self, params: Any) -> Array:
        # Each rank may have drawn different random parameters.
        params = self._evaluator.communicator.broadcast(to_numpy(params))
        vector = self.copy(self._prepare_vector(params))
        checks.check_finite(np, "params", params.astype(self.dtype, copy=False))
        return vector

    def plan_run(self, iterations: int, batch_size: int | None) -> None:
        if batch_size:
            self.backend.plan_updates(self.size, iterations * ceil(self.rows / batch_size))

    @contextmanager
    def reserve_loops(self) -> Iterator[Self]:
        """A concurrent run, on another thread or in a callback, gets separate loops."""
        if self._reservation.acquire(blocking=False):
            try:
                yield self
            finally:
                self._reservation.release()
            return
        view = object.__new__(type(self))  # `copy.copy` would move the data again
        vars(view).update(vars(self))
        view._loops, view._replays = {}, []
        with view:
            yield view

    def detach_array(self, array: Array, caller_params: Any) -> Array:
        array = self.convert_for_caller(array, caller_params)
        if not any(loop.writes_to(array) for loop in self._loops.values()):
            return array
        with self.open_session():
            return self.backend.copy(array)

    def convert_for_caller(self, array: Array, caller_params: Any) -> Array:
        if self.backend.name == "cpu" or is_on_gpu(caller_params):
            return array
        with self.open_session():
            return to_numpy(array)

    def open_session(self, batch_size: int | None = None) -> AbstractContextManager[Any]:
        workload = self._evaluator.workload
        return self.backend.open_session(
            workload.with_row_count(min(batch_size, workload.row_count)) if batch_size else workload
        )

    def allreduce_any(self, flags: tuple[bool, ...]) -> tuple[bool, ...]:
        return self._evaluator.communicator.allreduce_any(flags)

    def check_consistent(self, settings: dict[str, Any]) -> None:
        self._evaluator.communicator.check_consistent(settings)

    def guard_collectives(self) -> AbstractContextManager[None]:
        return self._evaluator.communicator.guard_collectives()
