"""The cost, gradient and trace, in the array library, dtype and device of the input."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import device, is_array_api_obj, is_cupy_array

from gpubp.backends import get_backend
from gpubp.backends.cpu.threads import cores
from gpubp.backends.host import get_gpu_index, to_numpy
from gpubp.backends.replay import Replay
from gpubp.model.parameters import as_array
from gpubp.network import layout
from gpubp.network.architecture import Architecture
from gpubp.network.backprop import Network
from gpubp.network.cost import make_decay_rates, regularize_sums
from gpubp.objective.batch_evaluator import estimate_workload
from gpubp.utils import checks
from gpubp.utils.arrays import Array, DType, Namespace, get_namespace
from gpubp.utils.devices import use_device_of

_REPLAY_CACHE_SIZE = 16
_MAX_REPLAY_SIZE = 100_000  # rows times parameters; below it Python overhead dominates


def one_hot(y: Any, classes: Iterable[Any] | None = None, dtype: Any = None) -> Array:
    """One-hot encode labels.

    Parameters
    ----------
    y : array of shape (row_count,) or (row_count, 1)
    classes : iterable, optional
        The label of each column; by default the sorted distinct labels.
    dtype : dtype, optional
        By default the array library's default float.

    Returns
    -------
    array of shape (row_count, class_count)

    Raises
    ------
    ValueError
        If a label is not in `classes`, or `classes` has a duplicate.
    """
    labels = to_numpy(y)
    if labels.ndim != 1 and labels.shape[1:] != (1,):
        raise ValueError(f"y must have one label per row, but has shape {labels.shape}")
    distinct, codes = np.unique(labels.reshape(-1), return_inverse=True)
    if is_array_api_obj(classes):
        classes = to_numpy(classes).tolist()
    class_list = distinct.tolist() if classes is None else list(classes)
    column_by_label = {label: k for k, label in enumerate(class_list)}
    if len(column_by_label) < len(class_list):
        raise ValueError(f"classes lists a label twice: {class_list}")
    for code, label in enumerate(distinct.tolist()):
        if label not in column_by_label or label != label:  # NaN is no class
            row = int(np.argmax(codes == code))
            raise ValueError(f"y[{row}] is {label!r}, which is not among the classes {class_list}")
    columns = np.array([column_by_label[label] for label in distinct.tolist()], dtype=np.intp)[
        codes
    ]
    is_match = columns[:, None] == np.arange(len(class_list))
    xp, y_device = (get_namespace(y), device(y)) if is_array_api_obj(y) else (np, "cpu")
    with use_device_of(y):
        dtype = dtype or xp.asarray(0.0, device=y_device).dtype
        return xp.astype(xp.asarray(is_match, device=y_device), dtype)


class _CostFunction(NamedTuple):
    """The hashable, non-array arguments of a cost evaluation."""

    architecture: Architecture
    lam: float
    m: float  # the row count, or the total sample weight

    def make_network(self, X: Array) -> Network:
        """Return a network for X's library; for NumPy, on the CPU backend's tuned namespace."""
        xp = get_backend("cpu").xp if isinstance(X, np.ndarray) else get_namespace(X)
        return Network(xp, self.architecture.activation, self.architecture.loss)

    def evaluate(self, params: Array, *rows: Array) -> tuple[Array, Array, Array]:
        """Return J, grad and their unnormalized sums. `rows` holds X, Y and any weights."""
        X, layers = rows[0], self.architecture.layers
        network = self.make_network(X)
        xp = network.xp
        compute_sums = partial(network.compute_sums, layout.split_thetas(xp, params, layers))
        if isinstance(X, np.ndarray):
            workload = estimate_workload(layers, len(X), X.itemsize, converted=False)
            sums = get_backend("cpu").sum_rows(compute_sums, rows, workload)
        else:
            sums = compute_sums(*rows)
        decay = make_decay_rates(xp, layers, self.lam, self.m, params) if self.lam else None
        J, grad = regularize_sums(xp, sums, self.m, params, decay)
        return J, grad, sums


@lru_cache(maxsize=_REPLAY_CACHE_SIZE)
def _get_replay(cost: _CostFunction, dtype: DType, row_count: int) -> Replay:
    """Return the cached trace recorder for a small cost that is evaluated repeatedly."""
    return Replay(get_backend("cpu"), cost.evaluate, record=True)


def _evaluate_checked(
    cost: _CostFunction, params: Array, rows: list[Array]
) -> tuple[Array, Array, Array]:
    X = rows[0]
    if isinstance(X, np.ndarray) and len(X) * len(params) <= _MAX_REPLAY_SIZE:
        with cores.acquire():  # one thread at a time may use a recording
            J, grad, sums = _get_replay(cost, X.dtype, len(X))(
                params, *map(np.ascontiguousarray, rows)
            )
        J = J[()]  # a NumPy scalar, whether it was replayed or not
    else:
        J, grad, sums = cost.evaluate(params, *rows)
    xp = get_namespace(X)
    # Every value of X is a factor of Delta1, so this sum detects a non-finite X or parameter.
    if not xp.isfinite(J + xp.sum(grad + params)):
        checks.check_finite(xp, "params", params)
        checks.check_finite(xp, "X", X)
        checks.check_no_overflow(xp, J, grad)
    return J, grad, sums


def _to_working_dtype(xp: Namespace, X: Array, params: Any) -> Array:
    """Return X if it is float32 or float64, and otherwise cast it to the precision of `params`."""
    if X.dtype in (xp.float64, xp.float32):
        return X
    checks.check_real(xp, "X", X)
    is_float32 = _to_device_of(xp, params, X).dtype == xp.float32
    return xp.astype(X, xp.float32 if is_float32 else xp.float64)


def _to_device_of(xp: Namespace, values: Any, X: Array) -> Array:
    if is_cupy_array(values) and get_gpu_index(values) != get_gpu_index(X):
        values = to_numpy(values)  # a direct copy would not wait for the other GPU's work
    return xp.asarray(as_array(values), device=device(X))


def _convert_like(xp: Namespace, name: str, values: Any, X: Array) -> Array:
    if type(values) is type(X) is np.ndarray and values.dtype == X.dtype:
        return values
    values = _to_device_of(xp, values, X)
    checks.check_real(xp, name, values)
    return xp.astype(values, X.dtype, copy=False)


def _validate_arguments(
    architecture: Architecture, params: Any, X: Any, Y: Any, lam: Any, weights: Any
) -> tuple[_CostFunction, Array, list[Array]]:
    """Return the cost function, and `params` and the rows in the library, dtype and device of X."""
    layers, lam = architecture.layers, checks.check_number("lam", lam)
    X = as_array(X)
    xp = get_namespace(X)
    X = _to_working_dtype(xp, X, params)
    params, Y = _convert_like(xp, "params", params, X), _convert_like(xp, "Y", Y, X)
    if Y.ndim == 1 and layers[-1] == 1:
        Y = Y[:, None]
    checks.check_vector(params, architecture.size, layers)
    checks.check_shapes(layers, X.shape, Y.shape)
    checks.check_not_empty(X.shape[0])
    checks.check_targets(xp, Y, architecture.loss)
    rows, m = [X, Y], float(X.shape[0])
    if weights is not None:
        weights = _convert_like(xp, "sample_weight", weights, X)
        checks.check_weights(xp, weights, X.shape[0])
        rows.append(weights[:, None])
        m = float(xp.sum(weights))
        checks.check_total_weight(m)
    return _CostFunction(architecture, lam, m), params, rows


@np.errstate(all="ignore")
def cost_and_gradient(
    params: Array,
    layers: Sequence[int],
    X: Array,
    Y: Array,
    lam: float = 0.0,
    activation: str = "sigmoid",
    loss: str = "logistic",
    sample_weight: Array | None = None,
) -> tuple[Array, Array]:
    """Compute the regularized cost and its gradient by backpropagation.

    Parameters
    ----------
    params : array of shape (parameter_count,)
    layers : sequence of int
        The unit count of each layer, from the inputs to the outputs.
    X : array of shape (row_count, layers[0])
        Without a column of ones.
    Y : array of shape (row_count, layers[-1])
    lam : float
        The L2 regularization strength.
    activation, loss : str
    sample_weight : array of shape (row_count,), optional

    Returns
    -------
    J : array of shape ()
    grad : array of shape (parameter_count,)

    Raises
    ------
    ValueError
        If a shape is wrong, a value is not finite or invalid for the loss, or the cost overflows.
    """
    architecture = Architecture.make_validated(layers, activation, loss)
    with use_device_of(X):
        J, grad, _ = _evaluate_checked(
            *_validate_arguments(architecture, params, X, Y, lam, sample_weight)
        )
    return J, grad


@np.errstate(all="ignore")
def trace(
    params: Array,
    layers: Sequence[int],
    X: Array,
    Y: Array,
    lam: float = 0.0,
    activation: str = "sigmoid",
    loss: str = "logistic",
    sample_weight: Array | None = None,
) -> dict[str, Array]:
    """Compute every intermediate matrix of `cost_and_gradient`, which has the same parameters.

    Returns
    -------
    dict of str to array
        In the order of computation: "a1", "z2", "a2", ..., "d3", "d2", "Delta1", ...,
        "Theta1_grad", ..., "J", "grad". Each a but the last includes its column of ones.
    """
    architecture = Architecture.make_validated(layers, activation, loss)
    with use_device_of(X):
        return _collect_intermediates(
            *_validate_arguments(architecture, params, X, Y, lam, sample_weight)
        )


def _collect_intermediates(
    cost: _CostFunction, params: Array, rows: list[Array]
) -> dict[str, Array]:
    J, grad, sums = _evaluate_checked(cost, params, rows)
    network, layers = cost.make_network(rows[0]), cost.architecture.layers
    xp = network.xp
    ThetaT = layout.split_thetas(xp, params, layers)
    forward = network.forward(ThetaT, *rows)
    d = network.backward(ThetaT, forward, forward.d_last)

    intermediates = {}
    for l, (a, z) in enumerate(zip(forward.a, forward.z, strict=True), start=1):
        intermediates[f"a{l}"] = xp.concat([xp.ones_like(a[:, :1]), a], axis=1)
        intermediates[f"z{l + 1}"] = z
    intermediates[f"a{len(layers)}"] = network.h(forward.z[-1])
    intermediates |= {f"d{l + 2}": d[l] for l in reversed(range(len(d)))}
    for name, vector in ("Delta{}", sums[:-1]), ("Theta{}_grad", grad):
        for l, T in enumerate(layout.split_thetas(xp, vector, layers), start=1):
            intermediates[name.format(l)] = T.T
    return intermediates | {"J": J, "grad": grad}
