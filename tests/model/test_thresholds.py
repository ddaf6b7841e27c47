"""The positive class, decision thresholds and their metrics."""

from dataclasses import replace

import numpy as np
import pytest
import sklearn.metrics
from pytest import approx

import gpubp
from gpubp.model.thresholds import find_best_threshold
from tests.models import make_random_model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1200, 3))
Y = np.where(X[:, 0] + RNG.logistic(size=1200) / 2 > 2, "bad", "good")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("thresholds") / "model"
    gpubp.train(X[:800], Y[:800]).save(path)
    return gpubp.load(path)


def test_the_minority_class_is_positive(model):
    assert model.positive == model.history.held_out["positive"] == "bad"
    metrics = gpubp.evaluate(model, X, Y).figures
    expected = sklearn.metrics.average_precision_score(Y == "bad", model.predict_proba(X)[:, 0])
    assert metrics["average_precision"] == approx(expected)
    assert metrics["baseline"]["average_precision"] == approx(np.mean(Y == "bad"))


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    ("y", "positive", "expected"),
    [(Y, "good", "good"), (Y == "bad", "false", False), ((Y == "bad") * 3, "0", 0)],
)
def test_positive_selects_the_class(y, positive, expected, task):
    model = gpubp.train(X, y, (), positive=positive, task=task)
    assert model.positive == expected
    probabilities = model.predict_proba(X)[:, model.classes.tolist().index(expected)]
    assert np.array_equal(model.predict(X, threshold=0.9) == expected, probabilities >= 0.9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_threshold_is_inclusive(model, backend, dtype):
    inputs = backend.asarray(X.astype(dtype))
    probabilities = np.array(model.predict_proba(inputs)[:, 0].tolist())
    for threshold in (0, probabilities[5], 1):
        expected = np.where(probabilities >= threshold, "bad", "good")
        assert np.array_equal(model.predict(inputs, threshold=threshold), expected)
        ((labels, _),) = model.predict_blocks(inputs, threshold=threshold)
        assert np.array_equal(labels, expected)


@pytest.mark.parametrize("weights", [None, np.arange(400) % 3])
def test_threshold_metrics_match_sklearn(model, weights):
    evaluation = gpubp.evaluate(model, X[800:], Y[800:], sample_weight=weights, threshold=0.1)
    points = evaluation.figures["thresholds"]
    thresholds = {name: point["threshold"] for name, point in points.items()}
    assert thresholds == {"default": 0.5, "best_f1": model.best_threshold, "requested": 0.1}
    for point in points.values():
        predicted = model.predict(X[800:], threshold=point["threshold"])
        *expected, _ = sklearn.metrics.precision_recall_fscore_support(
            Y[800:], predicted, pos_label="bad", average="binary", sample_weight=weights
        )
        assert [point["precision"], point["recall"], point["f1"]] == approx(expected)
    assert np.array_equal(evaluation.predicted, predicted)
    assert evaluation.figures["per_class"][0]["recall"] == approx(points["requested"]["recall"])
    assert f"at threshold {model.best_threshold} (the best validation F1)" in str(evaluation)


def test_the_best_threshold_maximizes_the_validation_f1():
    model = gpubp.train(X[:800], Y[:800], validation=(X[800:], Y[800:]))
    precision, recall, _ = sklearn.metrics.precision_recall_curve(
        Y[800:] == "bad", model.predict_proba(X[800:])[:, 0]
    )
    predicted = model.predict(X[800:], threshold=model.best_threshold)
    best_f1 = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert sklearn.metrics.f1_score(Y[800:], predicted, pos_label="bad") == approx(best_f1)
    assert replace(model, history=replace(model.history, held_out=None)).best_threshold is None


@pytest.mark.parametrize(
    "probabilities", [[0.9, 0.1], [1, np.nextafter(1, 0)], [1e-9, 0], [0.99992, 0.99991]]
)
def test_the_best_threshold_separates_close_probabilities(probabilities):
    threshold = find_best_threshold(np.array(probabilities), np.array([True, False]), None)
    assert probabilities[1] < threshold <= probabilities[0]


def test_bad_values_are_named(model):
    for threshold in (1.5, -0.1, np.nan, "0.2"):
        with pytest.raises(ValueError, match=f"threshold must .* not {threshold!r}"):
            model.predict(X, threshold=threshold)
    for task in ("regression", "multiclass", "multilabel"):
        with pytest.raises(ValueError, match=r"threshold=0\.2 requires two classes"):
            make_random_model(task, "plain").predict(np.zeros((1, 4)), threshold=0.2)
    with pytest.raises(ValueError, match=r"positive='ugly' is not among the 2 classes \(bad, good"):
        gpubp.train(X, Y, positive="ugly")
    with pytest.raises(ValueError, match="positive=1 requires two classes"):
        gpubp.train(X, X.sum(axis=1), positive=1)


def test_resume_rejects_another_positive_class(tmp_path):
    gpubp.train(X, Y, (), checkpoint=tmp_path / "c", callback=lambda _: True)
    with pytest.raises(ValueError, match="positive='good'"):
        gpubp.train(X, Y, (), checkpoint=tmp_path / "c", resume=True, positive="good")


def test_a_warm_start_keeps_the_positive_class():
    model = gpubp.train(X, Y, (), positive="good")
    assert gpubp.train(X, Y, warm_start=model, max_iter=1).positive == "good"
    with pytest.raises(ValueError, match="keeps the model's own positive"):
        gpubp.train(X, Y, warm_start=model, positive="bad")
