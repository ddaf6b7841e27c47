from unittest.mock import Mock

import numpy as np
import pytest

import gpubp
from gpubp.optimize.lbfgs import Lbfgs
from gpubp.training import row_space

X = np.random.default_rng(0).normal(size=(40, 200)) + 5
y = X[:, :5].sum(axis=1)
RIDGE = {"hidden": (), "lam": 20, "tol": 1e-14, "dtype": "float64", "backend": "cpu"}


@pytest.fixture
def projection(monkeypatch):
    monkeypatch.setattr(row_space, "RowSpace", Mock(wraps=row_space.RowSpace))
    return row_space.RowSpace


def test_train_finds_the_ridge_solution_in_the_row_space(projection):
    model = gpubp.train(X, y, **RIDGE)
    inputs = (X - model.scaler.shift) * model.scaler.scale
    expected = np.linalg.solve(inputs.T @ inputs + 20 * np.eye(200), inputs.T @ (y - y.mean()))
    np.testing.assert_allclose(model.thetas[0][0, 1:], expected * model.scaler.scale, atol=1e-6)
    assert projection.call_count == 1


def test_validation_metrics_are_those_of_the_lifted_model(projection):
    model = gpubp.train(X[:30], y[:30], validation=(X[30:], y[30:]), **RIDGE)
    expected = gpubp.evaluate(model, X[30:], y[30:]).figures["rmse"]
    assert model.history.held_out["rmse"] == pytest.approx(expected)
    assert projection.call_count == 1


def test_callbacks_and_checkpoints_get_the_original_parameters(projection, tmp_path):
    sizes = set()
    gpubp.train(X, y, callback=lambda progress: sizes.add(progress.params.size), **RIDGE)
    gpubp.train(X, y, checkpoint=tmp_path / "c", checkpoint_every=0, **RIDGE)
    assert sizes == {201} and gpubp.load(tmp_path / "c").layers == (200, 1)
    assert not projection.called


def test_an_interrupted_model_takes_the_original_inputs(projection, monkeypatch):
    monkeypatch.setattr(Lbfgs, "step", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(gpubp.Interrupted) as caught:
        gpubp.train(X, y, **RIDGE)
    assert projection.called and caught.value.model.predict(X).shape == y.shape
