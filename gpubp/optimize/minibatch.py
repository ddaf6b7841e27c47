"""Minibatch Adam and SGD. An iteration is an epoch, and its cost is the mean over its batches."""

from dataclasses import dataclass
from math import inf, isfinite, nan, sqrt
from typing import ClassVar, NamedTuple

from gpubp.optimize.method import StepResult
from gpubp.optimize.problem import Batch, Problem
from gpubp.utils.arrays import Array, Function, Namespace, make_zeros

# The peak memory of an epoch, in parameter vectors.
_WORKING_VECTOR_COUNT, _COPIES_PER_MOMENT = 6, 3


class EpochState(NamedTuple):
    params: Array
    cost: float
    moments: tuple[Array, ...]
    epochs: int
    steps: int
    rows_seen: int


class _BatchGroup(NamedTuple):
    """Consecutive batches of equal size."""

    batch_count: int
    row_fraction: float  # batch size over row count
    tables: list[Array]  # the row indices and the dropout key; empty for a plain callable


@dataclass(frozen=True)
class _MinibatchStepper:
    """One update. Its rows and coefficients are indexed on the device, so it can be replayed."""

    ring_count: ClassVar = 0
    records_immediately: ClassVar = False
    update: Function  # (xp, grad, params, *moments, *coefficients) -> (params, *moments), in place
    vector_count: int  # the parameters and the moments
    batch_size: int | None
    dropout: float

    def build_step(self, problem: Problem) -> Function:
        xp = problem.xp

        def step(cost_sum: Array, i: Array, *rest: Array) -> tuple[Array, ...]:
            vectors, (schedule, *tables) = rest[: self.vector_count], rest[self.vector_count :]
            batch = None
            if tables:
                batch = Batch(xp.take(tables[0], i, axis=0)[0, :], tables[1], self.dropout)
            step_values = xp.take(schedule, i, axis=0)
            coefficients = [step_values[0, k] for k in range(step_values.shape[1])]
            return problem.apply_update(self.update, batch, (cost_sum, i), *vectors, *coefficients)

        return step


@dataclass(frozen=True)
class _MinibatchMethod:
    State: ClassVar = EpochState
    is_monotone: ClassVar = False
    moment_count: ClassVar[int]

    learning_rate: float = 1e-3
    batch_size: int | None = None  # None for a plain callable
    warmup_epochs: float = 0.0  # the rate increases linearly from 0 over these epochs
    decay_epochs: int | None = None  # the rate decreases linearly to 0 at the end of this epoch
    inverse_power: float = 0.0  # an epoch's rate is divided by (rows seen + 1) to this power
    dropout: float = 0.0
    shuffle: bool = True
    seed: int = 0

    @property
    def update(self) -> Function:
        raise NotImplementedError

    def compute_coefficients(self, rate: float, step: int) -> tuple[float, ...]:
        """Return the scalar arguments of `update` at the 1-based `step`."""
        raise NotImplementedError

    def compute_learning_rate(self, state: EpochState, batch_index: int, batch_count: int) -> float:
        factor = 1.0
        if self.warmup_epochs:
            elapsed_epochs = state.epochs + (batch_index + 1) / batch_count
            factor = min(factor, elapsed_epochs / self.warmup_epochs)
        if self.decay_epochs:
            remaining_epochs = self.decay_epochs - state.epochs - batch_index / batch_count
            decay_length = self.decay_epochs - self.warmup_epochs
            factor = min(factor, max(remaining_epochs, 0) / decay_length)
        return factor * self.learning_rate / (state.rows_seen + 1) ** self.inverse_power

    def init(self, problem: Problem, params: Array) -> EpochState:
        vector_count = _WORKING_VECTOR_COUNT + _COPIES_PER_MOMENT * self.moment_count
        problem.require_vectors(vector_count, "its optimiser")
        moments = tuple(problem.xp.zeros_like(params) for _ in range(self.moment_count))
        return EpochState(params, inf, moments, 0, 0, 0)

    def _make_batch_groups(self, problem: Problem, epoch: int) -> list[_BatchGroup]:
        if not self.batch_size:
            return [_BatchGroup(1, 1.0, [])]
        order, key = problem.make_epoch_order((self.seed, epoch), self.shuffle)
        size = min(self.batch_size, problem.rows)
        full_batch_rows = problem.rows - problem.rows % size
        tables = [problem.xp.reshape(order[:full_batch_rows], (-1, size))]
        if full_batch_rows < problem.rows:
            tables.append(order[None, full_batch_rows:])
        return [
            _BatchGroup(table.shape[0], table.shape[1] / problem.rows, [table, key])
            for table in tables
        ]

    def step(self, problem: Problem, state: EpochState, max_iterations: int) -> StepResult:
        xp, groups = problem.xp, self._make_batch_groups(problem, state.epochs)
        batch_count = sum(group.batch_count for group in groups)
        rates = (self.compute_learning_rate(state, i, batch_count) for i in range(batch_count))
        schedule = [
            self.compute_coefficients(rate, step)
            for step, rate in enumerate(rates, state.steps + 1)
        ]
        loop = problem.make_loop(
            _MinibatchStepper(self.update, 1 + self.moment_count, self.batch_size, self.dropout)
        )
        vectors = [problem.copy(vector) for vector in (state.params, *state.moments)]
        cost_sums, offset = [], 0
        for group in groups:
            accumulators = make_zeros(xp, 1, state.params), problem.make_constant([0], state.params)
            coefficients = problem.make_constant(
                schedule[offset : offset + group.batch_count], state.params
            )
            cost_sum, _, *vectors = loop(
                *accumulators, *vectors, coefficients, *group.tables, times=group.batch_count
            )
            cost_sums.append(cost_sum)
            offset += group.batch_count
        limits = xp.finfo(state.params.dtype)
        threshold = float(limits.smallest_normal / limits.eps)
        params, *moments = (problem.fuse(_flush_to_zero)(xp, v, threshold) for v in vectors)
        # The last update follows the last cost, so check the parameters for overflow.
        *sums, params_sum = problem.read_values(*cost_sums, xp.sum(params))
        cost = sum(
            group.row_fraction * cost_sum for group, cost_sum in zip(groups, sums, strict=True)
        )
        state = EpochState(
            params=params,
            cost=cost if isfinite(params_sum) else nan,
            moments=tuple(moments),
            epochs=state.epochs + 1,
            steps=state.steps + batch_count,
            rows_seen=state.rows_seen + max(problem.rows, 1),
        )
        return StepResult(state, [state.cost], batch_count)


def _flush_to_zero(xp: Namespace, vector: Array, threshold: float) -> Array:
    """Zero the values that are nearly subnormal, which some CPUs multiply 100 times more slowly.

    An exponential decay never reaches 0 by itself, since rounding stops it among the subnormals.
    """
    return vector * xp.astype(xp.abs(vector) > threshold, vector.dtype)


def _apply_sgd_update(
    xp: Namespace, grad: Array, params: Array, velocity: Array, rate: Array, momentum: Array
) -> tuple[Array, ...]:
    velocity *= momentum
    velocity += grad
    params -= rate * velocity
    return params, velocity


def _apply_nesterov_update(
    xp: Namespace, grad: Array, params: Array, velocity: Array, rate: Array, momentum: Array
) -> tuple[Array, ...]:
    velocity *= momentum
    velocity += grad
    params -= rate * (grad + momentum * velocity)
    return params, velocity


@dataclass(frozen=True)
class Sgd(_MinibatchMethod):
    moment_count: ClassVar = 1
    learning_rate: float = 1e-2
    momentum: float = 0.9
    nesterov: bool = False

    @property
    def update(self) -> Function:
        return _apply_nesterov_update if self.nesterov else _apply_sgd_update

    def compute_coefficients(self, rate: float, step: int) -> tuple[float, ...]:
        return rate, self.momentum


def _apply_adam_update(
    xp: Namespace,
    grad: Array,
    params: Array,
    first_moment: Array,
    second_moment: Array,
    *coefficients: Array,
) -> tuple[Array, ...]:
    rate, epsilon, beta1, beta2 = coefficients
    first_moment *= beta1
    first_moment += grad
    second_moment *= beta2
    second_moment += grad * grad
    denominator = xp.sqrt(second_moment)
    denominator += epsilon
    delta = first_moment / denominator
    delta *= rate
    params -= delta
    return params, first_moment, second_moment


@dataclass(frozen=True)
class Adam(_MinibatchMethod):
    """Adam (Kingma and Ba, 2015), with the bias corrections folded into the rate and epsilon.

    The moments are stored as m/(1 - beta1) and v/(1 - beta2), which saves two vector operations.
    """

    moment_count: ClassVar = 2
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    @property
    def update(self) -> Function:
        return _apply_adam_update

    def compute_coefficients(self, rate: float, step: int) -> tuple[float, ...]:
        first_correction = (1 - self.beta1) / (1 - self.beta1**step)
        second_correction = sqrt((1 - self.beta2) / (1 - self.beta2**step))
        corrected_rate = rate * first_correction / second_correction
        return corrected_rate, self.epsilon / second_correction, self.beta1, self.beta2
