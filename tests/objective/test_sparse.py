"""A sparse matrix gives the same results as its dense equivalent."""

import numpy as np
import pytest
import scipy.sparse

import gpubp
from gpubp.backends.cpu.sparse import SparseMatrix

rng = np.random.default_rng(0)
DENSE = rng.integers(-3, 9, (600, 200)) * (rng.random((600, 200)) < 0.03)
DENSE[:, 0], DENSE[:, 1], DENSE[:, 2] = rng.integers(5, 30, 600), 0, 7
X, y = scipy.sparse.csr_array(DENSE), (DENSE @ rng.normal(size=200)).argsort().argsort() // 200


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cost_and_gradient(dtype, monkeypatch):
    monkeypatch.delattr(SparseMatrix, "__array__")
    layers, Y = (200, 300, 3), gpubp.one_hot(y)
    params = gpubp.init_params(layers, dtype=dtype)
    objective = gpubp.Objective(layers, X, Y, 1.0, backend="cpu", dtype=dtype)
    assert isinstance(objective._evaluator.X.stored, SparseMatrix)
    reference = gpubp.cost_and_gradient(params, layers, DENSE.astype(dtype), Y, 1.0)
    for actual, expected in zip(objective(params), reference, strict=True):
        np.testing.assert_allclose(actual, expected, atol=300 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("rows", [600, 60])
@pytest.mark.parametrize(
    "settings",
    [
        {"precondition": False, "history": 5},
        {"max_iter": 1},
        {"solver": "adam", "dropout": 0.1, "validation": 0.2, "learning_rate": 0.01},
        {"solver": "sgd", "sample_weight": np.arange(600) % 3},
        {"solver": "gd", "scale": False},
    ],
    ids=str,
)
def test_training(settings, rows, monkeypatch):
    monkeypatch.setattr(
        "gpubp.objective.preconditioner.estimate_iteration_flops", lambda passes: 1e7
    )
    settings = {k: v[:rows] if k == "sample_weight" else v for k, v in settings.items()}
    settings = {"max_iter": 4, "lam": 1, "dtype": "float64", "backend": "cpu"} | settings
    sparse, dense = (gpubp.train(matrix[:rows], y[:rows], 8, **settings) for matrix in (X, DENSE))
    np.testing.assert_allclose(sparse.scaler.scale, dense.scaler.scale, rtol=1e-12)
    np.testing.assert_allclose(sparse.params, dense.params, atol=1e-8)


def test_duplicate_entries_are_summed_without_mutating_the_input():
    duplicated = scipy.sparse.csr_array(
        (np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr), X.shape
    )
    original_data = duplicated.data.copy()
    settings = {"dtype": "float64", "learning_rate": 0.01}
    models = [gpubp.train(matrix, y, 8, "adam", 1, **settings) for matrix in (duplicated, X)]
    np.testing.assert_allclose(models[0].params, models[1].params, atol=1e-9)
    np.testing.assert_array_equal(duplicated.data, original_data)


def test_small_variance_with_a_large_mean_keeps_its_precision():
    dense = DENSE.astype(float)
    dense[:, 0] = 1e9 + y
    model = gpubp.train(sparse := scipy.sparse.csr_array(dense), y, 8)
    assert (model.predict(dense) == y).mean() > 0.99
    np.testing.assert_allclose(model.predict_proba(sparse), model.predict_proba(dense), atol=1e-5)


@pytest.mark.parametrize("nonfinite", [np.nan, -np.inf])
def test_predict_reports_a_nonfinite_value_in_an_unused_column(nonfinite):
    dense = DENSE.astype(float)
    dense[3, 1] = nonfinite
    with pytest.raises(ValueError, match=r"X\[3, 1\]"):
        gpubp.train(X, y, 8, max_iter=1).predict(scipy.sparse.csr_array(dense))
