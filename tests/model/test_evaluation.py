import json

import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
from pytest import approx
from sklearn.dummy import DummyClassifier, DummyRegressor

import gpubp
from gpubp.model import model as model_module
from gpubp.model.metrics import compute_metrics
from gpubp.model.prediction import compute_logits
from tests.models import TASKS, VARIANTS, X, Z, make_messy_table, make_random_model

TIED = np.vstack([X, X[:50]])  # equal rows have equal scores


def make_noisy_targets(model, X):
    y, rng = model.predict(X), np.random.default_rng(2)
    y[::3] = rng.permutation(y)[::3]
    if model.targets.classes is not None:
        y[::7] = rng.choice(model.targets.classes, y[::7].shape)
    return y


def compute_sklearn_class_metrics(model, y, **w):
    probabilities = model.predict_proba(TIED)
    expected = {
        "accuracy": sklearn.metrics.accuracy_score(y, model.predict(TIED), **w),
        "log_loss": sklearn.metrics.log_loss(y, probabilities, **w),
    }
    if probabilities.shape[1] == 2:
        positive, scores = y == np.unique(y)[1], probabilities[:, 1]
        expected["auc"] = sklearn.metrics.roc_auc_score(positive, scores, **w)
        expected["average_precision"] = sklearn.metrics.average_precision_score(
            positive, scores, **w
        )
    return expected


def compute_sklearn_regression_metrics(model, y, **w):
    predicted = model.predict(TIED)
    return {
        "r2": sklearn.metrics.r2_score(y, predicted, **w),
        "rmse": sklearn.metrics.mean_squared_error(y, predicted, **w) ** 0.5,
        "mae": sklearn.metrics.mean_absolute_error(y, predicted, **w),
    }


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", [task for task in TASKS if task != "multilabel"])
def test_metrics_and_baseline_match_sklearn(task, weighted, monkeypatch):
    monkeypatch.setattr(model_module, "_BLOCK_OUTPUTS", 100)
    model = make_random_model(task, "piecewise")
    y, w = make_noisy_targets(model, TIED), None
    metrics = gpubp.evaluate(model, TIED, y).figures
    if weighted:
        w = np.random.default_rng(3).integers(0, 4, len(y)) / 2
        (z,) = model.predictor.apply(compute_logits, TIED, None)
        metrics = compute_metrics(model.targets, z, model.targets.encode(y), w)
    reference, dummy = compute_sklearn_class_metrics, DummyClassifier()
    if model.task == "regression":
        reference, dummy = compute_sklearn_regression_metrics, DummyRegressor()
    for actual, fitted in ((metrics, model), (metrics["baseline"], dummy.fit(TIED, y, w))):
        expected = reference(fitted, y, sample_weight=w)
        assert {name: actual[name] for name in expected} == approx(expected, rel=1e-9, abs=1e-12)
    assert metrics["baseline"]["guess"] == approx(dummy.predict(TIED)[0].tolist())
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    if model.task != "regression":
        confusion = sklearn.metrics.confusion_matrix(y, model.predict(TIED), sample_weight=w)
        assert metrics["confusion"] == confusion.tolist()


def test_multilabel_metrics_match_sklearn():
    model = make_random_model("multilabel", "piecewise")
    Y = make_noisy_targets(model, X)
    evaluation, probabilities = gpubp.evaluate(model, X, Y), model.predict_proba(X)
    metrics = evaluation.figures
    assert (evaluation.predicted == model.predict(X)).all()
    assert metrics["accuracy"] == sklearn.metrics.accuracy_score(Y, evaluation.predicted)
    assert metrics["log_loss"] == approx(sklearn.metrics.log_loss(Y.ravel(), probabilities.ravel()))
    constant = np.tile(Y.mean(axis=0), len(Y))
    assert metrics["baseline"]["log_loss"] == approx(sklearn.metrics.log_loss(Y.ravel(), constant))


def test_metrics_are_finite_for_zero_probabilities_unseen_labels_and_one_class():
    model = gpubp.Model.from_thetas([1e4 * np.eye(1, 5, 1)], ["no", "yes"])
    metrics = gpubp.evaluate(model, [[1, 0, 0, 0]] * 2, ["no", "maybe"]).figures
    assert metrics["log_loss"] == approx(sklearn.metrics.log_loss([0, 1], [1.0, 0.0]))
    assert metrics["auc"] is None and metrics["accuracy"] == 0
    assert [entry["label"] for entry in metrics["per_class"]] == ["no", "yes", "maybe"]


@pytest.mark.parametrize("rows", [0, 199, 201])
def test_row_count_mismatch_is_rejected(rows):
    with pytest.raises(ValueError, match=f"X has {rows} rows, but y has 200"):
        gpubp.evaluate(make_random_model("regression", "plain"), TIED[:rows], Z[:, 0])


def test_summary_includes_the_constant_baseline():
    model = gpubp.Model.from_thetas([np.eye(1, 5, 1)], ["bad", "good"])
    text = str(gpubp.evaluate(model, Z, np.where(np.arange(200) < 10, "bad", "good")))
    assert "on 200 rows, where always answering 'good' gets 95.00%" in text
    assert text.endswith("no better than a constant guess.") and "AUC" in text
    model = gpubp.Model.from_thetas([np.eye(1, 5, 1)], loss="squared")
    assert str(gpubp.evaluate(model, [[1, 0, 0, 0], [5, 0, 0, 0]], [2, 4])).splitlines()[:2] == [
        "R2 0.0000 on 2 rows",
        "RMSE 1, where always answering 3 gets 1",
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "multi-output"])
def test_importance_equals_the_loss_increase_under_permutation(task, variant):
    model = make_random_model(task, variant)
    y, rng = make_noisy_targets(model, X), np.random.default_rng(0)
    rng.choice(len(X), len(X), replace=False)  # importance first draws its sample
    order = rng.permutation(len(X))

    def compute_loss(rows):
        metrics = gpubp.evaluate(model, rows, y).figures
        return metrics.get("log_loss") or metrics["rmse"]

    expected = {
        str(j + 1): compute_loss(np.where(np.arange(4) == j, X[order], X)) for j in range(4)
    }
    importances = gpubp.importance(model, X, y, repeats=1)
    assert importances == approx(
        {k: v - compute_loss(X) for k, v in expected.items()}, abs=1e-5 * compute_loss(X)
    )
    assert list(importances.values()) == sorted(importances.values(), reverse=True)


def test_importance_is_keyed_by_table_column():
    (frame, y), (test_frame, test_y) = make_messy_table(), make_messy_table(seed=1)
    importances = gpubp.importance(gpubp.train(frame, y, verbose=False), test_frame, test_y)
    assert list(importances)[:3] == ["size", "colour", "moment"] and set(importances) == set(frame)
    assert importances["farm"] == 0 and abs(importances["noise"]) < importances["moment"] / 3


def test_y_may_name_a_column_and_unlabelled_rows_are_dropped(tmp_path, log_messages):
    frame, y = make_messy_table()
    model = gpubp.train(frame, y > 1, 4, max_iter=5, verbose=False)
    expected = gpubp.evaluate(model, frame[1:], y[1:] > 1).figures
    labelled = frame.assign(large=[None, *(y[1:] > 1)])
    labelled.to_csv(tmp_path / "t.csv", index=False)
    for table in (labelled, tmp_path / "t.csv"):
        metrics = gpubp.evaluate(model, table, "large").figures
        assert metrics["confusion"] == expected["confusion"]
        assert metrics["log_loss"] == approx(expected["log_loss"])
        assert set(gpubp.importance(model, table, "large")) == set(frame)
    assert log_messages


def test_importance_samples_sparse_rows():
    model = gpubp.Model.from_thetas([[[0, 3.0, 0, 1, 0]]], loss="squared")
    rows = scipy.sparse.csr_array(np.tile(Z, (20, 1)))
    importances = gpubp.importance(model, rows, model.predict(rows), max_rows=2000)
    weights = {"1": 3, "2": 0, "3": 1, "4": 0}
    assert importances == approx(
        {k: w * 2**0.5 * Z[:, int(k) - 1].std() for k, w in weights.items()}, 0.1
    )
