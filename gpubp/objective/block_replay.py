"""Recorded steps for data that is streamed from the host or divided among MPI ranks.

A transfer or an all-reduce in the middle of a step keeps the whole step from being one CUDA graph.
The work on each block, or on each rank's rows, is recorded instead.
"""

from functools import partial
from math import ceil, sqrt

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.backends.replay import Replay
from gpubp.objective.batch_evaluator import BatchEvaluator
from gpubp.optimize.problem import Batch
from gpubp.utils.arrays import Array

_PADDING_DEVIATIONS = 4  # of a rank's share of a batch, which few batches then exceed


def _sum_resident_rows(evaluator: BatchEvaluator, params: Array) -> tuple[Array]:
    return (evaluator.sum_local_rows(params),)


def _sum_block(evaluator: BatchEvaluator, params: Array, *block: Array) -> tuple[Array]:
    return (evaluator.sum_block(evaluator.split_thetas(params), *block),)


def _sum_batch(
    evaluator: BatchEvaluator, dropout: float, params: Array, rows: Array, key: Array, *block: Array
) -> tuple[Array]:
    return (evaluator.sum_batch(params, Batch(rows, key, dropout), block),)


class BlockReplayer:
    """Computes what `evaluator.compute_sums` does."""

    def __init__(self, evaluator: BatchEvaluator) -> None:
        self._evaluator, self._dropout, self._is_recording = evaluator, 0.0, True
        self._is_resident = all(map(evaluator.backend.is_resident, evaluator.sources))
        step = _sum_resident_rows if self._is_resident else _sum_block
        self._all_rows = Replay(evaluator.backend, partial(step, evaluator), True)
        self._batch = self._make_batch_replay()

    def _make_batch_replay(self) -> Replay:
        step = partial(_sum_batch, self._evaluator, self._dropout)
        return Replay(self._evaluator.backend, step, self._is_recording)

    def close(self) -> None:
        self._all_rows.close()
        self._batch.close()

    def stop_recording(self) -> None:
        self._is_recording = False
        self._all_rows.stop_recording()
        self._batch.stop_recording()

    def compute_sums(self, params: Array, batch: Batch | None) -> Array:
        evaluator, backend = self._evaluator, self._evaluator.backend
        if batch:
            sums = self._sum_batch(params, batch)
        elif self._is_resident:
            (sums,) = self._all_rows(params)
        else:
            sums = backend.sum_rows(
                lambda *block: self._all_rows(params, *block)[0],
                evaluator.sources,
                evaluator.workload,
            )
        return evaluator.communicator.allreduce_sum(sums, backend)

    def _sum_batch(self, params: Array, batch: Batch) -> Array:
        evaluator, backend = self._evaluator, self._evaluator.backend
        if batch.dropout != self._dropout:  # the rate is a constant of the recording
            self._batch.close()
            self._dropout = batch.dropout
            self._batch = self._make_batch_replay()
        if evaluator.communicator.size == 1:
            return self._batch(params, batch.rows, batch.key, *evaluator.gather_rows(batch.rows))[0]
        indices = to_numpy(batch.rows)
        local = indices[evaluator.is_local_row(indices)]
        if not len(local):
            return evaluator.make_zero_sums()
        # A rank's share varies among batches. Rows of weight 0 pad it to one recorded shape.
        expected = len(indices) * evaluator.workload.row_count / evaluator.total_row_count
        capacity = ceil(expected + _PADDING_DEVIATIONS * sqrt(expected))
        length = min(ceil(len(local) / capacity) * capacity, len(indices))
        rows = backend.asarray(np.resize(local, length))
        mask = backend.asarray(np.arange(length)[:, None] < len(local), evaluator.dtype)
        X, Y, *w = evaluator.gather_rows(rows)
        return self._batch(params, rows, batch.key, X, Y, w[0] * mask if w else mask)[0]
