"""Default hyperparameters as functions of the problem size. docs/library.md states each rule.

The constants were tuned with the benchmarks `accuracy` and `defaults`.
"""

from math import ceil, sqrt
from typing import Any

from gpubp.network.architecture import Architecture

ACTIVATION = "relu"
PATIENCE = 10
VALIDATION_FRACTION = 0.1
MAX_ITER = {"lbfgs": 200, "gd": 1000}

MAX_SEARCH_ROWS = 16_000  # the maximum for the search for lam; a dataset with more counts as large
_TEST_FRACTION, _MIN_TEST_ROWS, _MAX_TEST_ROWS = 0.02, 1000, 5000

# (ensemble size, hidden units of all members), for a small and for a large dataset. The
# piecewise-linear encoding is already nonlinear in each column, so it needs fewer units. With more
# rows, averaging matters less and the width of a member more.
_PIECEWISE_LINEAR_ENSEMBLES = (5, 80), (2, 80)
_STANDARDIZED_ENSEMBLES = (2, 128), (1, 100)
_MIN_UNITS = 16
_UNITS_PER_OUTPUT, _MAX_UNITS_FOR_OUTPUTS = 3, 64

# Above both limits, an epoch of Adam reduces the cost more than an iteration of L-BFGS.
_MAX_FULL_BATCH_ROWS, _MAX_FULL_BATCH_MULTIPLICATIONS = 10_000, 1e9
# Dense inputs with this many outputs keep L-BFGS, whose search also tries a linear model.
MIN_EMBEDDING_OUTPUTS, MAX_EMBEDDING_ROWS = 20, 50_000
_TOL = 0.05  # a smaller relative decrease in ten iterations barely changes the test loss
_TOL_ROWS = 4000  # more rows resolve smaller improvements

# An activation with a smaller slope needs larger weights, hence a weaker penalty.
_LAM_FACTORS = {"relu": 1.0, "identity": 1.0, "tanh": 0.3, "sigmoid": 0.05}
_FULL_LAM_ROWS = 100  # with fewer rows, the full penalty would dominate the loss

_BATCH_COUNT, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 20, 32, 400
_STEP_COUNT, _MIN_EPOCHS, _MAX_EPOCHS = 1800, 3, 200
_STEP_COUNT_AFTER_SEARCH = 7200  # fine-tuning the weights from the search converges slowly
_ADAM_RATE = 0.1  # divided by the square root of the largest fan-in
_MAX_ADAM_RATE, _SGD_RATE = 0.01, 0.03
_WARMUP_FRACTION, _MAX_WARMUP_EPOCHS = 0.1, 0.5


def count_multiplications(architecture: Architecture, row_count: int, sparse_cost: float) -> float:
    """Count those of one forward pass, excluding the ones that a sparse X skips."""
    input_count, unit_count = architecture.layers[:2]
    return row_count * (architecture.size - (1 - sparse_cost) * input_count * unit_count)


def select_solver(row_count: int, multiplication_count: float) -> str:
    is_large = multiplication_count > _MAX_FULL_BATCH_MULTIPLICATIONS
    return "adam" if is_large and row_count > _MAX_FULL_BATCH_ROWS else "lbfgs"


def select_ensemble(
    row_count: int, output_count: int, is_piecewise_linear: bool, ensemble_size: int | None
) -> tuple[int, int]:
    """Return the ensemble size, unless it is given, and the hidden units of each member."""
    small, large = _PIECEWISE_LINEAR_ENSEMBLES if is_piecewise_linear else _STANDARDIZED_ENSEMBLES
    default_size, total_units = small if row_count <= MAX_SEARCH_ROWS else large
    ensemble_size = ensemble_size or default_size
    units_for_outputs = min(_UNITS_PER_OUTPUT * output_count, _MAX_UNITS_FOR_OUTPUTS)
    return ensemble_size, max(total_units // ensemble_size, units_for_outputs, _MIN_UNITS)


def compute_test_fraction(row_count: int) -> float | None:
    """Only a large dataset has a test set, which measures the final model itself."""
    if row_count <= MAX_SEARCH_ROWS:
        return None
    test_rows = min(max(round(_TEST_FRACTION * row_count), _MIN_TEST_ROWS), _MAX_TEST_ROWS)
    return test_rows / row_count


def compute_base_lam(architecture: Architecture, input_variance: float) -> float:
    """More inputs give each weight less signal, and the shrinkage compounds with depth."""
    depth = max(len(architecture.layers) - 2, 1)
    return _LAM_FACTORS[architecture.activation] * sqrt(input_variance) / depth


def compute_default_lam(architecture: Architecture, total_weight: float) -> float:
    """Return lam from the sizes alone, for training without a search."""
    base_lam = compute_base_lam(architecture, architecture.layers[0])
    return base_lam * min(total_weight / _FULL_LAM_ROWS, 1)


def compute_default_tol(total_weight: float) -> float:
    return _TOL * min(sqrt(_TOL_ROWS / total_weight), 1)


def compute_batch_size(row_count: int) -> int:
    """Return the size of about 20 equal batches, of 32 to 400 rows."""
    max_size = min(max(row_count // _BATCH_COUNT, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    return ceil(row_count / ceil(row_count / max_size))


def compute_epoch_count(row_count: int, batch_size: int, follows_search: bool = False) -> int:
    """Return the epochs for a fixed number of steps."""
    step_count = _STEP_COUNT_AFTER_SEARCH if follows_search else _STEP_COUNT
    return min(max(round(step_count / ceil(row_count / batch_size)), _MIN_EPOCHS), _MAX_EPOCHS)


def compute_peak_rate(solver: str, architecture: Architecture, sparse_cost: float) -> float:
    """Return the learning rate at the end of the warm-up."""
    if solver == "sgd":
        return _SGD_RATE
    input_count, *hidden, _ = architecture.layers
    max_fan_in = max(sparse_cost * input_count, *hidden, 1)
    return min(_ADAM_RATE / sqrt(max_fan_in), _MAX_ADAM_RATE)


def make_decay_settings(epoch_count: int) -> dict[str, Any]:
    """Return the settings for a short warm-up and a linear decay to 0 at the last epoch."""
    warmup_epochs = min(epoch_count * _WARMUP_FRACTION, _MAX_WARMUP_EPOCHS)
    return {"warmup_epochs": warmup_epochs, "decay_epochs": epoch_count}
