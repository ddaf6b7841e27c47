import numpy as np

import gpubp
from gpubp.model.scaler import Scaler

X = np.random.default_rng(0).normal(size=(50, 3))
SCALER = Scaler(
    shift=np.array([0.1, -0.5, 0.5, 0.0]),
    scale=np.array([1.0, 2.0, 3.0, 4.0]),
    training_range=np.array([X.min(0), X.max(0)]),
    source=np.array([0, 0, 0, 2]),
    low=np.array([-4.0, -1.0, 0.0, -1.0]),
    high=np.array([4.0, 0.0, 1.0, 1.0]),
)


def apply_scaler(scaler, X):
    return scaler.make_converter(gpubp.get_backend("cpu"), np.float64)(X)


def test_piecewise_linear_encoding_equals_a_relu_layer():
    expected = (np.clip(X[:, SCALER.source], SCALER.low, SCALER.high) - SCALER.shift) * SCALER.scale
    np.testing.assert_allclose(apply_scaler(SCALER, X), expected)
    Theta, readout = SCALER.to_relu_layer()
    units = np.maximum(Theta[:, 0] + X @ Theta[:, 1:].T, 0)
    np.testing.assert_allclose(readout[:, 0] + units @ readout[:, 1:].T, expected, atol=1e-12)


def test_backward_matches_finite_differences():
    d = np.random.default_rng(1).normal(size=(50, 4))
    differences = [
        ((apply_scaler(SCALER, X + step) - apply_scaler(SCALER, X - step)) * d).sum(1) / 2e-7
        for step in 1e-7 * np.eye(3)
    ]
    np.testing.assert_allclose(SCALER.backward(X, d), np.transpose(differences), atol=1e-6)
