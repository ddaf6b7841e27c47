"""The K-FAC preconditioner of L-BFGS: its samples, its refresh interval and its cost model.

Every choice depends on sizes and none on timings, so that runs are reproducible. The constants were
tuned on networks and data of many shapes.
"""

from collections.abc import Callable
from functools import cached_property, partial
from math import ceil, sqrt
from typing import NamedTuple
from weakref import proxy

import numpy as np

from gpubp.backends.replay import Replay
from gpubp.network.kfac import KFAC
from gpubp.objective.batch_evaluator import BatchEvaluator
from gpubp.objective.penalty import Penalty
from gpubp.utils.arrays import Array, Function

_CALLS_PER_ITERATION = 100  # from Python; a refresh makes as many for each layer
_SMALL_PROBLEM_CALLS, _SMALL_PROBLEM_SIZE = (
    30,
    500,
)  # evaluation time in calls; parameters

_INPUT_SAMPLE_PER_INPUT, _MIN_INPUT_SAMPLE = 5, 1000  # rows for the factor of X
_SAMPLE_SHARE, _MIN_SAMPLE, _MAX_SAMPLE = 1 / 8, 500, 4000  # rows for the other factors
_MAX_SAMPLE_VALUES, _MIN_SAMPLE_LIMIT = (
    1 << 24,
    256,
)  # the memory limit, and its fewest rows
_MAX_EXACT_ROWS = 256  # up to which random signs would be too noisy

# In iterations: computing the Kronecker factor of X, computing another factor, and applying one.
_INPUT_BUDGET, _FACTOR_BUDGET, _USE_BUDGET = 25, 2, 0.5
_ITERATIONS_PER_REFRESH_COST = 2.5
_MIN_INTERVAL, _MAX_INTERVAL = 5, 15


def estimate_iteration_flops(evaluator: BatchEvaluator) -> float:
    """Return the cost of an unpreconditioned L-BFGS iteration, including its call overhead."""
    overhead = _CALLS_PER_ITERATION * evaluator.backend.call_flops
    return evaluator.total_row_count * evaluator.workload.row_flops + overhead


def is_kfac_profitable(evaluator: BatchEvaluator) -> bool:
    """On a small problem, K-FAC's calls cost more than the evaluations that they save."""
    is_short = (
        evaluator.total_row_count * evaluator.workload.row_flops
        < _SMALL_PROBLEM_CALLS * evaluator.backend.call_flops
    )
    return not is_short or evaluator.members * evaluator.architecture.size > _SMALL_PROBLEM_SIZE


class _InputFactor(NamedTuple):
    mean: Array
    inverse: Array
    alpha: Array
    penalty_factors: Array | None  # for which it was computed


class KfacPreconditioner:
    def __init__(
        self, evaluator: BatchEvaluator, penalty: Penalty, replay: Callable[[Function, int], Replay]
    ) -> None:
        self._evaluator, self._penalty = evaluator, penalty
        layers = evaluator.architecture.layers
        max_rows = min(
            evaluator.total_row_count, max(_MIN_SAMPLE_LIMIT, _MAX_SAMPLE_VALUES // sum(layers))
        )
        requested = max(
            int(_SAMPLE_SHARE * evaluator.total_row_count), _MIN_SAMPLE, 2 * max(layers[1:])
        )
        self._sample_size = min(requested, _MAX_SAMPLE, max_rows)
        self._input_sample_size = min(
            max(_MIN_INPUT_SAMPLE, _INPUT_SAMPLE_PER_INPUT * layers[0]), max_rows
        )
        self._is_dense = [self._is_dense_factor_profitable(l) for l in range(len(layers))]
        self.interval = self._compute_refresh_interval()
        self._replay_factors = replay(
            partial(KfacPreconditioner._compute_damped_factors, proxy(self)), self._sample_size
        )
        self._input_factor: _InputFactor | None = None

    def _estimate_factor_flops(self, layer: int) -> float:
        evaluator, width = self._evaluator, self._evaluator.architecture.layers[layer]
        if layer == 0:  # the members share it
            return (
                width * width * self._input_sample_size
                + evaluator.backend.estimate_inverse_flops(width)
            )
        return evaluator.members * (
            width * width * self._sample_size + evaluator.backend.estimate_inverse_flops(width)
        )

    def _is_dense_factor_profitable(self, layer: int) -> bool:
        """Whether a layer's Kronecker factors are dense matrices, rather than diagonal ones."""
        layers = self._evaluator.architecture.layers
        iteration = estimate_iteration_flops(self._evaluator)
        adjacent_units = sum(layers[l] for l in (layer - 1, layer + 1) if 0 <= l < len(layers))
        solve_flops = (
            4 * self._evaluator.members * layers[layer] ** 2 * adjacent_units
        )  # two solves an iteration
        budget = _FACTOR_BUDGET if layer else _INPUT_BUDGET
        return (
            self._estimate_factor_flops(layer) <= budget * iteration
            and solve_flops <= _USE_BUDGET * iteration
        )

    def _compute_refresh_interval(self) -> int:
        evaluator, depth = self._evaluator, len(self._is_dense)
        refresh = 2 * self._sample_size * evaluator.workload.row_flops
        refresh += _CALLS_PER_ITERATION * depth * int(evaluator.backend.call_flops)
        factors = sum(
            2 * self._estimate_factor_flops(l) for l in range(1, depth) if self._is_dense[l]
        )
        requested = (
            _ITERATIONS_PER_REFRESH_COST * (refresh + factors) / estimate_iteration_flops(evaluator)
        )
        return min(max(_MIN_INTERVAL, ceil(requested)), _MAX_INTERVAL)

    @cached_property
    def _kfac(self) -> KFAC:
        evaluator, backend = self._evaluator, self._evaluator.backend
        identities = [
            np.eye(width, dtype=evaluator.dtype)
            if is_dense
            else np.ones((1, width), evaluator.dtype)
            for width, is_dense in zip(evaluator.architecture.layers, self._is_dense, strict=True)
        ]

        def allreduce(part: Array) -> Array:
            return evaluator.communicator.allreduce_sum(part, backend)

        return KFAC(
            evaluator.network, backend.fuse, list(map(backend.asarray, identities)), allreduce
        )

    @cached_property
    def _ones(self) -> Array:
        max_rows = max(self._sample_size, self._input_sample_size, _MAX_EXACT_ROWS)
        return self._evaluator.backend.asarray(np.ones((max_rows, 1), self._evaluator.dtype))

    def _draw_rows(self, count: int, rng: np.random.Generator) -> Array:
        total_row_count = self._evaluator.total_row_count
        return (
            np.sort(rng.choice(total_row_count, count, False))
            if count < total_row_count
            else np.arange(count)
        )

    def _gather_sample(self, rows: Array) -> tuple[Array, Array]:
        """Return X and the sample weights at some of this rank's rows."""
        X, _, *w = self._evaluator.gather_rows(rows)
        return self._evaluator.convert_inputs(X), w[0] if w else self._ones[: rows.shape[0]]

    @cached_property
    def _input_moments(self) -> tuple[Array, Array]:
        evaluator, xp = self._evaluator, self._evaluator.xp
        rows = self._draw_rows(self._input_sample_size, np.random.default_rng(0))
        X, w = self._gather_sample(evaluator.backend.asarray(rows[evaluator.is_local_row(rows)]))
        return self._kfac.compute_input_moments(xp.asarray(X), xp.sum(w, axis=-1, keepdims=True))

    def _get_input_factor(self) -> _InputFactor:
        """It is recomputed when the penalty factors change. The members use the factors' mean."""
        evaluator, factors = self._evaluator, self._penalty.input_factors
        if self._input_factor is None or self._input_factor.penalty_factors is not factors:
            inputs = evaluator.architecture.layers[0]
            shared = (
                np.ones(inputs) if factors is None else factors.reshape(-1, inputs).mean(axis=0)
            )
            inverse_penalties = evaluator.backend.asarray(1 / shared, evaluator.dtype)
            mean, C = self._input_moments
            factor, alpha = self._kfac.damp_input_factor(C, inverse_penalties)
            self._input_factor = _InputFactor(
                mean, self._kfac.invert_factor(factor), alpha, factors
            )
        return self._input_factor

    def _compute_damped_factors(self, params: Array, grad: Array, *arrays: Array) -> list[Array]:
        evaluator, kfac = self._evaluator, self._kfac
        decay_rates, input_alpha, rows, signs = arrays
        X, w = self._gather_sample(rows)
        damping = kfac.compute_damping(evaluator.split_by_member(grad), decay_rates)
        sample = X, evaluator.reshape_weights(w), signs
        return kfac.compute_kronecker_factors(
            evaluator.split_thetas(params), sample, input_alpha, damping
        )

    def _draw_rows_and_signs(self, key: int) -> tuple[Array, Array]:
        evaluator, rng = self._evaluator, np.random.default_rng(key)
        rows, outputs = self._draw_rows(self._sample_size, rng), evaluator.architecture.layers[-1]
        if (
            evaluator.total_row_count * outputs <= _MAX_EXACT_ROWS
        ):  # a copy of the rows for each output
            signs = np.tile(np.eye(outputs) * sqrt(outputs), (len(rows), 1))
            rows = np.repeat(rows, outputs)
        else:
            signs = 2.0 * rng.integers(2, size=(len(rows), outputs), dtype=np.int8) - 1
        is_local = evaluator.is_local_row(rows)
        return evaluator.backend.asarray(rows[is_local]), evaluator.backend.asarray(
            signs[is_local], evaluator.dtype
        )

    def estimate_curvature(self, params: Array, grad: Array, key: int) -> tuple[Array, ...]:
        """Return, for each Theta, the mean of a, and the inverses of C and G."""
        invert, inputs = self._kfac.invert_factor, self._get_input_factor()
        sample = self._draw_rows_and_signs(key)
        G, *others = self._replay_factors(params, grad, self._penalty.rates, inputs.alpha, *sample)
        estimate = [inputs.mean, inputs.inverse, invert(G)]
        for mean, C, G in zip(others[::3], others[1::3], others[2::3], strict=True):
            estimate += [mean, invert(C), invert(G)]
        return tuple(estimate)

    def solve(self, estimate: tuple[Array, ...], vector: Array) -> Array:
        solved = self._kfac.solve(estimate, self._evaluator.split_thetas(vector))
        return self._evaluator.xp.reshape(solved, (-1,))
