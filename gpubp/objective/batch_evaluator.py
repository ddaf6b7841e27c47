"""Forward and backward passes over data on one backend, summed over blocks and MPI ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.base import WorkloadSize
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, take_rows
from gpubp.distributed.communicator import Communicator
from gpubp.network import cost, layout
from gpubp.network.architecture import Architecture
from gpubp.network.backprop import Network
from gpubp.network.dropout import Dropout
from gpubp.optimize.problem import Batch
from gpubp.utils.arrays import Array, DType, Function, Namespace

_POINTWISE_FLOPS = 200  # the cost of a unit's activation and derivative, in flops of a product
_VALUES_PER_UNIT = 4  # z, a, d and one temporary


def estimate_workload(
    layers: Sequence[int],
    rows: int,
    itemsize: int,
    converted: bool,
    sparse_cost: float = 1.0,
    members: int = 1,
) -> WorkloadSize:
    """Return the size of a forward and a backward pass, on rows that are `converted` first.

    `sparse_cost` is below 1 where the products with X skip its zeros.
    """
    size, units, first = layout.count_parameters(layers), sum(layers[1:]), layers[0] * layers[1]
    # A weight is in three products, at two flops each. No delta is propagated to X.
    flops = 6 * (size - first) + int(4 * sparse_cost * first) + _POINTWISE_FLOPS * units
    values = members * _VALUES_PER_UNIT * units + (layers[0] if converted else 0)
    return WorkloadSize(rows, members * flops, values * itemsize, members * size * itemsize)


def _compute_gradient_and_update(
    xp: Namespace, update: Function, Delta: Array, row_weight: float, decay: Array, *arrays: Array
) -> Array | None:
    grad, penalty_terms = cost.compute_gradient(xp, Delta, row_weight, arrays[0], decay)
    update(xp, grad, *arrays)
    return penalty_terms


def _accumulate_cost(xp: Namespace, total: Array, steps: Array, *terms: Any) -> None:
    total += cost.compute_cost(xp, *terms)
    steps += 1


@dataclass(frozen=True)
class BatchEvaluator:
    backend: Backend
    communicator: Communicator
    architecture: Architecture
    members: int  # the ensemble size; several members are a leading axis
    dtype: DType
    X: Rows
    Y: Rows
    w: Array | None  # a column of weights, or one for each member, whose mean over all rows is 1
    first_row: int  # the global index of this rank's first row
    total_row_count: int
    workload: WorkloadSize

    @property
    def xp(self) -> Namespace:
        return self.backend.xp

    @cached_property
    def network(self) -> Network:
        architecture = self.architecture
        return Network(self.xp, architecture.activation, architecture.loss, self.backend.fuse)

    @cached_property
    def sources(self) -> list[Any]:
        """The sources of X, Y and, if there are weights, w."""
        matrices = [self.X.get_source(self.backend), self.Y.get_source(self.backend)]
        return matrices if self.w is None else [*matrices, self.w]

    @cached_property
    def _all_rows_sources(self) -> list[Any]:
        """The sources for passes over all rows, in which X is only ever multiplied."""
        X, *others = self.sources
        if self.X.is_ready(self.dtype) and self.backend.is_resident(X):
            X = self.backend.prepare_product_inputs(X, self.architecture.layers[1])
        return [X, *others]

    @cached_property
    def _converters(self) -> list[Function]:
        return [rows.make_converter(self.backend, self.dtype) for rows in (self.X, self.Y)]

    @cached_property
    def _hidden_units(self) -> list[Array]:
        """The indices of each hidden layer's units, from 1 through the whole network."""
        edges = accumulate(self.architecture.layers[1:-1], initial=1)
        return [self.backend.asarray(np.arange(*ends, dtype=np.uint32)) for ends in pairwise(edges)]

    def split_by_member(self, vector: Array) -> Array:
        """Return a view with a row for each member, if there are several."""
        return self.xp.reshape(vector, (self.members, -1)) if self.members > 1 else vector

    def split_thetas(self, vector: Array) -> list[Array]:
        return layout.split_thetas(self.xp, self.split_by_member(vector), self.architecture.layers)

    def convert_inputs(self, block: Array) -> Array:
        return self._converters[0](block)

    def reshape_weights(self, block: Array | None) -> Array | None:
        """Return a block of w in the network's shape: m x 1, for each member."""
        return block.mT[..., None] if block is not None and self.members > 1 else block

    def _convert_block(
        self, X: Array, Y: Array, w: Array | None = None
    ) -> tuple[Array, Array, Any]:
        return self.convert_inputs(X), self._converters[1](Y), self.reshape_weights(w)

    def make_zero_sums(self) -> Array:
        """Return `Network.compute_sums` of no rows."""
        leading = (self.members,) if self.members > 1 else ()
        return self.xp.zeros((*leading, self.architecture.size + 1), dtype=self.dtype)

    def _sum_blocks(self, function: Function, sources: Sequence[Any]) -> Array:
        row_count = sources[0].shape[0]
        if not row_count:
            return self.make_zero_sums()
        return self.backend.sum_rows(function, sources, self.workload.with_row_count(row_count))

    def is_local_row(self, rows: Array) -> Array:
        return (rows >= self.first_row) & (rows < self.first_row + self.workload.row_count)

    def gather_rows(self, rows: Array) -> list[Array]:
        """Return each source's rows at some global indices, which are this rank's."""
        local = rows - self.first_row if self.first_row else rows
        return [take_rows(self.backend, source, local) for source in self.sources]

    def sum_block(self, ThetaT: Sequence[Array], *block: Array) -> Array:
        """Return `Network.compute_sums` of one block of the sources."""
        return self.network.compute_sums(ThetaT, *self._convert_block(*block))

    def sum_local_rows(self, params: Array) -> Array:
        """Return `Network.compute_sums` of this rank's rows."""
        sum_block = partial(self.sum_block, self.split_thetas(params))
        return self._sum_blocks(sum_block, self._all_rows_sources)

    def sum_batch(self, params: Array, batch: Batch, gathered: Sequence[Array]) -> Array:
        """Return `Network.compute_sums` of a local batch, given `gather_rows` of it."""
        ThetaT = self.split_thetas(params)

        def sum_block(rows: Array, *block: Array) -> Array:
            dropout = [
                Dropout.from_rate(batch.dropout, rows[:, None], units, batch.key)
                for units in (self._hidden_units if batch.dropout else ())
            ]
            return self.network.compute_sums(ThetaT, *self._convert_block(*block), dropout)

        return self._sum_blocks(sum_block, [batch.rows, *gathered])

    def compute_sums(self, params: Array, batch: Batch | None) -> Array:
        """Return `Network.compute_sums` of all rows or of a batch, over all ranks."""
        if batch is None:
            sums = self.sum_local_rows(params)
        else:
            if self.communicator.size > 1:
                batch = batch._replace(rows=batch.rows[self.is_local_row(batch.rows)])
            sums = self.sum_batch(params, batch, self.gather_rows(batch.rows))
        return self.communicator.allreduce_sum(sums, self.backend)

    def regularize(self, sums: Array, params: Array, decay: Array | None) -> tuple[Array, Array]:
        """Return the cost and its gradient, from the sums of all rows."""
        J, grad = cost.regularize_sums(
            self.xp,
            sums,
            self.total_row_count,
            self.split_by_member(params),
            decay,
            self.backend.fuse,
        )
        return J, self.xp.reshape(grad, (-1,))

    def apply_update(
        self,
        sums: Array,
        decay: Array | None,
        update: Function,
        batch: Batch | None,
        accumulators: Sequence[Array],
        arrays: Sequence[Array],
    ) -> tuple[Array, ...]:
        """As `Problem.apply_update`, in place, with the gradient and the update in one pass."""
        xp, fuse = self.xp, self.backend.fuse
        # Dividing by a batch's expected weight is unbiased, and never divides by 0.
        row_weight = 1 / (self.total_row_count if batch is None else batch.rows.shape[0])
        vectors = [array for array in arrays if array.ndim]
        arguments = *map(self.split_by_member, vectors), *arrays[len(vectors) :]
        penalty_terms = self.backend.fuse_update(_compute_gradient_and_update)(
            xp, update, sums[..., :-1], row_weight, decay, *arguments
        )
        loss, penalty_terms = cost.compute_totals(xp, sums, penalty_terms)
        fuse(_accumulate_cost)(xp, *accumulators, loss, row_weight, penalty_terms)
        return *accumulators, *vectors

    def sum_losses(self, params: Array) -> Array:
        """Return the sum of the losses, from a forward pass alone."""
        xp, ThetaT = self.xp, self.split_thetas(params)

        def sum_block_losses(*blocks: Array) -> Array:
            return xp.sum(self.network.forward(ThetaT, *self._convert_block(*blocks)).losses)[None]

        if self.workload.row_count:
            total = self.backend.sum_rows(sum_block_losses, self._all_rows_sources, self.workload)
        else:
            total = xp.zeros(1, dtype=self.dtype)
        return self.communicator.allreduce_sum(total, self.backend)

    def compute_logits(self, params: Array) -> Array:
        """Return the last z of this rank's rows on the host, as members x rows x outputs."""
        ThetaT, outputs = self.split_thetas(params), self.architecture.layers[-1]

        def compute_block_logits(X: Array) -> Array:
            z = self.network.forward(ThetaT, self.convert_inputs(X)).z[-1]
            return to_numpy(z).reshape(self.members, -1, outputs)

        if not self.workload.row_count:
            return np.empty((self.members, 0, outputs), self.dtype)
        blocks = self.backend.map_rows(
            compute_block_logits, self._all_rows_sources[:1], self.workload
        )
        return np.concatenate(blocks, axis=1)
