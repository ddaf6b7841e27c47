"""`gpubp.importance`: permutation feature importance."""

from math import ceil
from typing import Any

import numpy as np

from gpubp.backends import Backend
from gpubp.backends.host import to_numpy
from gpubp.data.rows import Rows, as_matrix, check_finite
from gpubp.model.evaluation import encode_with_unseen_labels, read_labelled_rows
from gpubp.model.metrics import make_scorer
from gpubp.model.model import Model
from gpubp.model.prediction import BoundModel, choose_backend
from gpubp.network.activations import ACTIVATIONS
from gpubp.utils import checks
from gpubp.utils.arrays import Array

_MAX_INPUT_VALUES = 1 << 25  # rows times network inputs; two copies are held in memory
# Beyond these limits the error is dominated by the row sample, not by the permutations.
_MAX_REPEATS = 5
_MAX_PERMUTED_ROWS = 10_000


class _PermutationScorer:
    """Computes losses with one column at a time permuted.

    A column reaches the network only through its own weights in Theta1, so permuting it adds a
    low-rank product to the first layer's pre-activations, which are computed once.
    """

    def __init__(self, model: Model, bound: BoundModel, X: Array, actual: Array) -> None:
        self._bound, self._actual, self._scorer = bound, actual, make_scorer(model.targets)
        self._g = ACTIVATIONS[model.activation].g
        # Sorting the network inputs by source column makes those of each column contiguous.
        source = model.scaler.source
        source = np.arange(model.scaler.width) if source is None else source
        order = np.argsort(source, kind="stable")
        self._spans = [
            slice(*np.searchsorted(source[order], [span.start, span.stop]).tolist())
            for span in model.encoding.input_slices.values()
        ]
        with bound.backend.open_session(model.predictor.workload):
            self._order = bound.backend.asarray(order)
            self._weights = [ThetaT[0][1:][self._order] for ThetaT in bound.networks]
        first_layer = model.predictor.apply(self._run_first_layer, X, bound.backend, precise=False)
        with bound.backend.open_session(model.predictor.workload):
            self._inputs, *self._z = map(bound.backend.asarray, first_layer)

    def _run_first_layer(self, bound: BoundModel, block: Array) -> list[Array]:
        """Return the sorted inputs, followed by each network's first pre-activations."""
        inputs = bound.scale_inputs(block)
        passes = bound.forward(bound.networks, inputs)
        return [bound.xp.take(inputs, self._order, axis=1), *[forward.z[0] for forward in passes]]

    def _sum_losses(self, preactivations: list[Array], actual: Array) -> float:
        bound = self._bound
        logits = [
            bound.network.forward(ThetaT[1:], self._g(bound.xp, z)).z[-1] if ThetaT[1:] else z
            for ThetaT, z in zip(bound.networks, preactivations, strict=True)
        ]
        z = to_numpy(bound.average_logits(logits))
        return float(self._scorer.compute_losses(z, actual).sum())

    def sum_permuted_losses(self, rows: Array, permuted_rows: Array) -> Array:
        """Return the total loss of `rows` with each column permuted, and last with none."""
        xp, actual = self._bound.xp, self._actual[to_numpy(rows)]
        differences = self._inputs[permuted_rows]
        differences -= self._inputs[rows]
        is_changed = to_numpy(xp.any(differences != 0, axis=0))
        originals = [z[rows] for z in self._z]
        sums = np.full(len(self._spans) + 1, self._sum_losses(originals, actual))
        for column, span in enumerate(self._spans):
            if is_changed[span].any():
                permuted = [differences[:, span].dot(weights[span]) for weights in self._weights]
                for z, original in zip(permuted, originals, strict=True):
                    z += original
                sums[column] = self._sum_losses(permuted, actual)
        return sums


def importance(
    model: Model,
    X: Any,
    y: Any,
    repeats: int | None = None,
    seed: int | None = 0,
    backend: str | Backend | None = None,
    max_rows: int = 10_000,
) -> dict[str, float]:
    """Compute the permutation importance of each column of X.

    Parameters
    ----------
    model, X, y, backend
        As in `evaluate`.
    repeats : int, optional
        Permutations of each column: by default 5, or as few as permute 10,000 rows.
    seed : int or None
        Seeds the row sample and the permutations.
    max_rows : int
        A larger X is sampled.

    Returns
    -------
    dict of str to float
        For each column, the increase in log loss or RMSE when it is permuted, in descending order.

    Raises
    ------
    ValueError
        If X has fewer than two rows, and as in `evaluate`.
    """
    max_rows = checks.check_count("max_rows", max_rows, minimum=2)
    X, y = read_labelled_rows(model, X, y)
    if len(y) < 2:
        raise ValueError("X has one row, but permutation importance needs at least two")
    actual, _ = encode_with_unseen_labels(model.targets, y)
    matrix = as_matrix("X", model.preprocess_rows(X))
    check_finite("X", matrix)

    rng = np.random.default_rng(seed)
    row_count = min(len(actual), max_rows, max(_MAX_INPUT_VALUES // model.scaler.width, 2))
    sample_indices = np.sort(rng.choice(len(actual), row_count, replace=False))
    sample = Rows(matrix)[sample_indices]
    if repeats is None:
        repeats = min(ceil(_MAX_PERMUTED_ROWS / row_count), _MAX_REPEATS)
    repeats = checks.check_count("repeats", repeats)
    rows = np.tile(np.arange(row_count), repeats)
    permuted_rows = np.concatenate([rng.permutation(row_count) for _ in range(repeats)])

    backend = choose_backend(sample, backend)
    bound = model.predictor.bind_model(backend, model.params.dtype)
    workload = model.predictor.workload.with_row_count(len(rows))
    workload = workload._replace(row_flops=workload.row_flops * len(model.encoding.input_slices))
    scorer = _PermutationScorer(model, bound, sample, actual[sample_indices])
    sums = backend.map_rows(scorer.sum_permuted_losses, [rows, permuted_rows], workload)

    mean_losses = (np.sum(sums, axis=0) / len(rows)).tolist()
    *losses, original_loss = map(make_scorer(model.targets).to_loss_metric, mean_losses)
    importances = dict.fromkeys((encoder.name for encoder in model.encoding.column_encoders), 0.0)
    for name, loss in zip(model.encoding.input_slices, losses, strict=True):
        importances[name] = loss - original_loss
    return dict(sorted(importances.items(), key=lambda item: -item[1]))
