from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse

import gpubp
from gpubp.backends.host import to_numpy
from gpubp.model import model as model_module
from gpubp.model.prediction import BoundModel
from gpubp.network.backprop import Network
from tests.conftest import require_gpu
from tests.models import TASKS, VARIANTS, X, Z, make_random_model, predict_outputs, split_ensemble

parametrize_task = pytest.mark.parametrize("task", TASKS)
parametrize_variant = pytest.mark.parametrize("variant", VARIANTS)


@parametrize_variant
def test_ensemble_averages_member_logits(variant):
    model = make_random_model("regression", variant)
    member_predictions = [member.predict(X) for member in split_ensemble(model)]
    assert len(member_predictions) == model.members == VARIANTS[variant][0]
    np.testing.assert_allclose(model.predict(X), np.mean(member_predictions, axis=0), atol=1e-12)


@parametrize_task
@parametrize_variant
def test_merged_thetas_give_the_same_predictions(task, variant):
    model = make_random_model(task, variant)
    merged = gpubp.Model.from_thetas(
        model.thetas, model.targets.classes, "relu", model.loss, task == "multilabel"
    )
    assert merged.layers == model.layers and merged.members == 1
    np.testing.assert_allclose(
        predict_outputs(merged, X), predict_outputs(model, X), rtol=1e-9, atol=1e-12
    )


def test_piecewise_linear_encoding_without_relu_has_no_thetas():
    with pytest.raises(ValueError, match="is a relu layer but its activation is tanh"):
        _ = make_random_model("binary", "piecewise", "tanh").thetas


@parametrize_task
@parametrize_variant
def test_input_gradient_matches_finite_differences(task, variant):
    model, rows = (
        make_random_model(task, variant, "relu" if variant == "piecewise" else "tanh"),
        X[:20],
    )
    steps = 1e-6 * X.std(axis=0)
    differences = [
        predict_outputs(model, rows + h) - predict_outputs(model, rows - h) for h in np.diag(steps)
    ]
    expected = np.stack(differences, axis=-1) / 2
    if model.targets.width == 1:
        expected = expected[:, -1]
    actual = model.input_gradient(rows) * steps
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())


@parametrize_task
def test_spread_is_the_ensemble_standard_deviation(task):
    model = make_random_model(task, "deep")
    expected = np.std([predict_outputs(member, X) for member in split_ensemble(model)], axis=0)
    if model.classes is not None:
        expected = expected[np.arange(len(X)), model.predict_proba(X).argmax(axis=1)]
    spread = model.predict_spread(X)
    assert spread.shape == model.predict(X).shape
    np.testing.assert_allclose(spread, expected.reshape(spread.shape), atol=1e-9)
    ((_, probabilities, in_blocks),) = model.predict_blocks(X, spread=True)
    assert probabilities is None and (in_blocks == spread).all()


def test_single_network_has_no_spread():
    with pytest.raises(ValueError, match="train an ensemble, with members > 1"):
        make_random_model("binary", "plain").predict_spread(X)


def test_labels_and_probabilities_share_one_forward_pass(monkeypatch):
    model, rows, forward = make_random_model("multiclass", "piecewise"), [], Network.forward
    expected = model.predict(X), model.predict_proba(X)

    def count_forward(self, ThetaT, X):
        rows.append(len(X))
        return forward(self, ThetaT, X)

    monkeypatch.setattr(Network, "forward", count_forward)
    ((labels, probabilities),) = model.predict_blocks(X, proba=True)
    assert sum(rows) == len(X)
    assert (labels == expected[0]).all() and (probabilities == expected[1]).all()


@pytest.mark.parametrize(
    "predict",
    [
        lambda model: model.predict_spread(X),
        lambda model: list(model.predict_blocks(X, proba=True, spread=True)),
    ],
)
def test_spread_scales_the_inputs_once(predict, monkeypatch):
    row_counts, scale_inputs = [], BoundModel.scale_inputs

    def count_rows(self, block):
        row_counts.append(len(block))
        return scale_inputs(self, block)

    monkeypatch.setattr(BoundModel, "scale_inputs", count_rows)
    predict(make_random_model("multiclass", "piecewise"))
    assert sum(row_counts) == len(X)


def test_float64_is_predicted_in_float64():
    model = gpubp.train(Z[:, :2], np.sum((Z[:, :2] - 0.5) ** 2, axis=1), 20, activation="tanh")
    assert model.params.dtype == np.float32
    result = scipy.optimize.minimize(lambda x: model.predict(x[None])[0], [-1.0, -1.0])
    np.testing.assert_allclose(result.x, 0.5, atol=0.2)
    classifier = make_random_model("binary", "piecewise")
    for dtype in (np.float32, np.float64):
        assert classifier.predict_proba(X.astype(dtype)).dtype == dtype


@parametrize_variant
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_input_is_located(variant, non_finite):
    rows = X.copy()
    rows[7, 2] = non_finite
    with pytest.raises(ValueError, match=rf"X\[7, 2\] is {non_finite}"):
        make_random_model("binary", variant, "tanh").predict(rows)


def test_poisson_overflow_is_rejected():
    with pytest.raises(ValueError, match="check its units"):
        make_random_model("poisson", "linear").predict(np.vstack([X, -X]) * 1e9)


@parametrize_variant
def test_sparse_and_empty_matrices(variant):
    dense = np.where(np.abs(Z) > 2, Z, 0)
    model = make_random_model("multiclass", variant, X=Z)
    for method in (model.predict_proba, model.input_gradient):
        expected = method(dense)
        np.testing.assert_allclose(method(scipy.sparse.csr_array(dense)), expected, atol=1e-12)
        assert method(dense[:0]).shape == expected[:0].shape


@pytest.mark.parametrize("copies", [1, 500])
def test_out_of_range_column_is_logged_once(copies, log_messages, monkeypatch):
    frame = pd.DataFrame(Z, columns=["a", "mass", "c", "d"])
    model = gpubp.train(frame, Z[:, 0] > 0, 4, max_iter=2, lam=1)
    frame = pd.concat([frame] * copies)
    model.predict(frame * 3)
    assert not log_messages
    frame["mass"] *= 1000
    model.predict(frame)
    monkeypatch.setattr(model_module, "_BLOCK_OUTPUTS", 50 * copies)
    assert len(list(model.predict_blocks(frame))) == 4
    assert len(log_messages) == 2 and all("in column 'mass'." in text for text in log_messages)


def test_single_outlier_is_logged_despite_clipping(log_messages):
    rows = np.tile(X, (100, 1))
    rows[12_347, 3] = 99999
    make_random_model("regression", "piecewise").predict(rows)
    assert "column '4'" in log_messages[0]


def test_out_of_range_column_of_a_large_matrix_is_detected_by_sampling(log_messages):
    make_random_model("regression", "plain").predict(np.tile(X * [1, 1, 1000, 1], (500, 1)))
    assert "column '3'." in log_messages[0]


def test_border_pixels_are_not_out_of_range(digits, log_messages):
    images, y = digits
    model = gpubp.train(images[::10], y[::10], 4, max_iter=1, lam=1, verbose=False)
    for rows in np.split(images, 125):
        model.predict(rows)
    assert not log_messages


def test_str_and_repr_describe_the_model():
    model = make_random_model("binary", "piecewise")
    assert repr(model) == "<gpubp model 3 x 16-6-1, relu: 2 classes (no, sí)>"
    metrics = gpubp.evaluate(model, X, model.predict(X)).figures
    lines = str(replace(model, history=replace(model.history, held_out=metrics))).splitlines()
    assert lines[0] == "A model for 2 classes (no, sí), from 4 columns."
    assert lines[1].startswith("An ensemble of 3 networks")
    assert lines[2].startswith("accuracy 100.00% on 200 held-out rows")


@pytest.mark.parametrize("task", ["binary", "one-vs-rest", "poisson"])
def test_prediction_on_any_gpu_and_stream(task, request):
    require_gpu(request.config)
    import cupy

    model = make_random_model(task, "piecewise")
    y = model.predict(X)
    with cupy.cuda.Device(cupy.cuda.runtime.getDeviceCount() - 1):
        rows = cupy.asarray(X)
        targets = y if y.dtype.kind == "U" else cupy.asarray(y) + 0  # the sum may still be queued
    with cupy.cuda.Stream(non_blocking=True):
        metrics = gpubp.evaluate(model, rows, targets).figures
        assert metrics.get("accuracy", metrics.get("r2")) == pytest.approx(1)
        for method in (
            model.predict_spread,
            model.input_gradient,
            lambda X: predict_outputs(model, X),
        ):
            actual = method(rows)
            assert actual.device == rows.device
            np.testing.assert_allclose(to_numpy(actual), method(X), atol=1e-9)
        assert (model.encode(rows) == model.encode(X)).all()
        np.testing.assert_allclose(model.input_gradient(X, "cuda"), model.input_gradient(X), 1e-6)
        importances = gpubp.importance(model, rows, y)
    assert importances == pytest.approx(gpubp.importance(model, X, y), rel=1e-3)
