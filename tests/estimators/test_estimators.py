import copy
import inspect
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import datasets, neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import gpubp
from gpubp import MLPClassifier, MLPRegressor
from gpubp.backends.cpu import threads
from gpubp.training import row_space

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

Z = np.random.default_rng(0).normal(size=(300, 4))
X = Z * [1, 10, 0.1, 2] + [0, 5, 1, -3]
TARGETS = {
    "binary": np.where(Z[:, 0] > Z[:, 1], "yes", "no"),
    "multiclass": Z.argmax(axis=1),
    "multilabel": (Z[:, :3] > 0).astype(int),
    "regression": 3 * Z[:, 0] + Z[:, 1] ** 2 + 7,
    "several values": Z[:, :2] * [1, 5],
}
y = TARGETS["multiclass"]


def get_estimator_classes(task):
    name = "MLPRegressor" if TARGETS[task].dtype.kind == "f" else "MLPClassifier"
    return getattr(gpubp, name), getattr(neural_network, name)


def make_classifier(**parameters):
    return MLPClassifier(**{"hidden_layer_sizes": 8, "random_state": 0, **parameters})


def flatten_weights(estimator):
    return np.concatenate([w.ravel() for w in estimator.coefs_ + estimator.intercepts_])


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_scikit_learns_checks(estimator_class):
    results = estimator_checks.check_estimator(estimator_class(), on_skip=None, on_fail=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failures and len(results) > 50


@pytest.mark.parametrize("estimator_class", [MLPClassifier, MLPRegressor])
def test_column_names_are_checked(estimator_class):
    estimator_checks.check_dataframe_column_names_consistency(
        estimator_class.__name__, estimator_class()
    )


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_signatures_match_scikit_learn(task):
    actual, reference = (
        inspect.signature(estimator_class).parameters
        for estimator_class in get_estimator_classes(task)
    )
    assert reference.keys() <= actual.keys()
    positional_names = [
        [n for n, p in s.items() if p.kind != p.KEYWORD_ONLY] for s in (actual, reference)
    ]
    assert positional_names[0] == positional_names[1]
    actual, reference = (
        list(inspect.signature(estimator_class().partial_fit).parameters)
        for estimator_class in get_estimator_classes(task)
    )
    assert actual[: len(reference)] == reference
    for solver in ("adam", "sgd", "lbfgs"):
        all_parameters = get_estimator_classes(task)[1](
            solver=solver, max_iter=2, random_state=0
        ).get_params()
        assert get_estimator_classes(task)[0](**all_parameters).fit(X, TARGETS[task]).n_iter_ == 2


def test_the_package_and_commands_do_not_load_scikit_learn():
    code = "import sys, gpubp.cli; gpubp.train, gpubp.load, gpubp.export; print(*sys.modules)"
    assert "sklearn" not in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("activation", ["logistic", "tanh", "relu", "identity"])
@pytest.mark.parametrize("task", TARGETS)
def test_the_same_weights_predict_the_same(task, activation):
    parameters = {"hidden_layer_sizes": (5, 4), "activation": activation, "max_iter": 3}
    actual, reference = (
        k(**parameters, random_state=0).fit(X, TARGETS[task]) for k in get_estimator_classes(task)
    )
    method = "predict_proba" if hasattr(actual, "predict_proba") else "predict"
    weights = reference.coefs_, reference.intercepts_
    for receiver, given in ((reference, (actual.coefs_, actual.intercepts_)), (actual, weights)):
        reference.coefs_, reference.intercepts_ = weights
        receiver.coefs_, receiver.intercepts_ = given
        np.testing.assert_allclose(
            getattr(actual, method)(X), getattr(reference, method)(X), atol=1e-10
        )
        assert actual.score(X, TARGETS[task]) == pytest.approx(reference.score(X, TARGETS[task]))
    assert actual.out_activation_ == reference.out_activation_


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize(
    "parameters",
    [
        {"solver": "sgd", "momentum": 0, "batch_size": 300},
        {"solver": "sgd", "batch_size": 100},
        {"solver": "sgd", "momentum": 0.5, "nesterovs_momentum": False, "batch_size": 50},
        {"solver": "adam", "beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-12, "batch_size": 100},
    ],
)
def test_the_same_weights_give_the_same_loss_and_steps(task, parameters):
    """A step of plain SGD on a full batch is the gradient itself."""
    shared = {"hidden_layer_sizes": 5, "alpha": 2.0, "learning_rate_init": 0.01, "shuffle": False}
    shared |= {"max_iter": 1, "warm_start": True, "random_state": 0, **parameters}
    actual, reference = (
        get_estimator_classes(task)[0](**shared, scale=False),
        get_estimator_classes(task)[1](**shared),
    )
    for estimator in (actual, reference):
        estimator.fit(Z, TARGETS[task])
    actual.coefs_, actual.intercepts_ = reference.coefs_, reference.intercepts_
    for estimator in (actual, reference):
        estimator.fit(Z, TARGETS[task])
    np.testing.assert_allclose(flatten_weights(actual), flatten_weights(reference), atol=1e-9)
    if task != "several values":  # whose loss scikit-learn averages over the outputs
        assert actual.loss_ == pytest.approx(reference.loss_, rel=1e-9)


def test_weights_are_read_only_but_assignable():
    estimator = make_classifier().fit(X, y)
    with pytest.raises(ValueError, match="read-only"):
        estimator.coefs_[0][0] = 0
    with pytest.raises(ValueError, match="must have the shapes"):
        estimator.coefs_ = estimator.coefs_[::-1]
    copy.deepcopy(estimator.coefs_)[1] = None  # a copy has no reference to the estimator
    estimator.coefs_[1] = np.zeros((8, 4))
    estimator.intercepts_[1] = np.log([0.1, 0.2, 0.3, 0.4])
    np.testing.assert_allclose(estimator.predict_proba(X[:2]), [[0.1, 0.2, 0.3, 0.4]] * 2)


@pytest.mark.parametrize(
    "parameters",
    [
        {"solver": "lbfgs", "dropout": 0.1},
        {"solver": "lbfgs", "batch_size": 0},
        {"learning_rate": "optimal"},
        {"validation_fraction": 1},
        {"loss": "huber"},
        {"hidden_layer_sizes": (3, 0)},
        {"activation": "sigmoid"},
        {"alpha": -1},
        {"beta_2": 1},
        {"max_iter": 0},
        {"learning_rate_init": 0},
        {"early_stopping": "no"},
        {"backend": "tpu"},
    ],
)
def test_errors_name_the_invalid_parameter(parameters):
    with pytest.raises(ValueError, match=list(parameters)[-1]):
        MLPRegressor(**parameters).fit(X, y)


def test_invscaling_follows_scikit_learn():
    shared = {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.5}
    shared |= {"momentum": 0, "alpha": 0, "batch_size": 300, "hidden_layer_sizes": 5}
    actual, reference = (
        make_classifier(**shared, scale=False),
        neural_network.MLPClassifier(**shared),
    )
    for estimator in (actual, reference.set_params(random_state=0)):
        estimator.partial_fit(Z, y, classes=range(4))
    actual.coefs_, actual.intercepts_ = reference.coefs_, reference.intercepts_
    for estimator in 3 * [actual, reference]:
        estimator.partial_fit(Z, y)
    np.testing.assert_allclose(flatten_weights(actual), flatten_weights(reference), atol=1e-10)


@pytest.mark.parametrize("solver", ["auto", "adam", "sgd", "lbfgs"])
def test_max_iter_is_an_upper_bound_and_every_solver_has_a_loss_curve(solver):
    default, high = (
        make_classifier(solver=solver, max_iter=n).fit(X, y) for n in ("auto", 100_000)
    )
    assert high.loss_curve_ == default.loss_curve_
    assert len(high.loss_curve_) == high.n_iter_
    assert high.score(X, y) > 0.85


def test_reaching_max_iter_warns(capsys):
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        make_classifier(max_iter=2, verbose=True).fit(X, y)
    assert "Iteration 2, loss" in capsys.readouterr().out


@pytest.mark.parametrize("parameters", [{}, {"solver": "adam"}, {"learning_rate": "adaptive"}])
@pytest.mark.parametrize("task", ["binary", "multilabel", "regression"])
def test_early_stopping_reports_the_score_of_the_weights_it_keeps(task, parameters):
    X_train, X_test, y_train, y_test = train_test_split(
        pd.DataFrame(X).add_prefix("x"), TARGETS[task], random_state=0
    )
    estimator = get_estimator_classes(task)[0](
        early_stopping=True, tol=0.01, random_state=0, **parameters
    )
    estimator.fit(X_train, y_train, X_val=X_test, y_val=y_test)
    assert len(estimator.validation_scores_) == estimator.n_iter_ < 200
    assert estimator.best_validation_score_ == pytest.approx(estimator.score(X_test, y_test))


@pytest.mark.parametrize("solver", ["lbfgs", "adam", "sgd"])
def test_warm_starts_equal_one_run(solver):
    single_run, incremental = (
        make_classifier(solver=solver, warm_start=True, max_iter=n) for n in (10, 1)
    )
    for _ in range(10):
        incremental.fit(X, y)
    np.testing.assert_allclose(
        flatten_weights(incremental), flatten_weights(single_run.fit(X, y)), atol=1e-9
    )
    assert len(incremental.loss_curve_) == 10
    assert len(incremental.fit(X[y > 0], y[y > 0]).classes_) == 4
    with pytest.raises(ValueError, match="the model's own architecture"):
        incremental.set_params(hidden_layer_sizes=3).fit(X, y)


@pytest.mark.parametrize("first_batch_size", [1, 2])
@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_a_tiny_first_batch_does_not_fix_the_scaling(task, first_batch_size):
    estimator, target, wide = (
        get_estimator_classes(task)[0](random_state=0),
        TARGETS[task],
        X * 1000,
    )
    classes = {} if task == "regression" else {"classes": range(4 if target.ndim == 1 else 3)}
    estimator.partial_fit(wide[:first_batch_size], target[:first_batch_size], **classes)
    for rows in 25 * np.split(np.arange(300), 6):
        estimator.partial_fit(wide[rows], target[rows])
    assert estimator.score(wide, target) > 0.9
    np.testing.assert_allclose(estimator.model_.scaler.scale, 1 / wide.std(axis=0), rtol=0.1)


def test_partial_fit_rejects_unsupported_arguments():
    assert not hasattr(make_classifier(solver="lbfgs"), "partial_fit")
    with pytest.raises(ValueError, match="classes must be passed"):
        make_classifier().partial_fit(X, y)
    with pytest.raises(ValueError, match="class_weight='balanced'"):
        make_classifier(class_weight="balanced").partial_fit(X, y, classes=range(4))
    estimator = make_classifier().partial_fit(X, y, classes=range(4))
    with pytest.raises(ValueError, match="not among the 4 classes"):
        estimator.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="not the same"):
        estimator.partial_fit(X, y, classes=range(5))


def test_defaults_need_no_scaler():
    X_train, X_test, y_train, y_test = train_test_split(
        *datasets.load_wine(return_X_y=True), random_state=0
    )
    assert MLPClassifier(random_state=0).fit(X_train, y_train).score(X_test, y_test) > 0.95


def test_sparse_input_is_never_all_dense():
    wide = scipy.sparse.random_array((20_000, 5000), density=1e-3, format="csr", rng=0)
    tracemalloc.start()
    estimator = make_classifier(max_iter=1, solver="adam").fit(wide, wide.sum(axis=1) > 2.5)
    probabilities = estimator.predict_proba(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 20_000 * 5000 / 2
    dense = estimator.predict_proba(wide[-50:].toarray())
    np.testing.assert_allclose(probabilities[-50:], dense, atol=1e-5)
    wide.data[-1] = -np.inf
    with pytest.raises(ValueError, match="infinity"):
        estimator.predict(wide)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_the_row_space_solver_reaches_the_same_minimum(monkeypatch, early_stopping):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 200)) + rng.normal(size=(60, 200)) + 5
    wide[1], target, weights = wide[0], wide[:, :5].sum(axis=1), 1 + np.arange(30) % 3
    parameters = {"hidden_layer_sizes": (), "solver": "lbfgs", "alpha": 20, "tol": 1e-12}
    estimator = MLPRegressor(**parameters, early_stopping=early_stopping, random_state=0)
    fit = partial(
        estimator.fit, wide[:30], target[:30], weights, X_val=wide[30:], y_val=target[30:]
    )
    with monkeypatch.context() as patch:
        patch.setattr(row_space, "is_profitable", lambda *_: False)
        expected = flatten_weights(fit())
    projection = Mock(wraps=row_space.RowSpace)
    monkeypatch.setattr(row_space, "RowSpace", projection)
    fit()
    assert projection.call_count == 1
    score = estimator.best_validation_score_ or estimator.validation_scores_[-1]
    assert score == pytest.approx(estimator.score(wide[30:], target[30:]))
    if not early_stopping:
        np.testing.assert_allclose(flatten_weights(estimator), expected, atol=1e-5)


def test_the_saved_model_finds_columns_by_name(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    estimator = make_classifier().fit(frame, y)
    estimator.model_.save(tmp_path / "m")
    predicted = gpubp.load(tmp_path / "m").predict(frame[list("dcba")])
    assert list(predicted) == list(estimator.predict(frame))


def test_input_stays_on_its_device_and_pickles_have_no_gpu_arrays(backend):
    device_arrays = backend.asarray(X), backend.asarray(y)
    estimator = make_classifier(backend=backend.name).fit(*device_arrays)
    assert backend.is_resident(estimator.predict_proba(device_arrays[0]))
    assert b"cupy" not in (stored := pickle.dumps(estimator))
    assert pickle.loads(stored).score(X, y) == estimator.score(*device_arrays) > 0.85


def test_auto_probes_for_a_gpu_only_for_a_large_job(monkeypatch):
    def reject_auto(name, *arguments):
        if name == "auto":
            raise LookupError("probed for a GPU")
        return original(name, *arguments)

    original = gpubp.backends._open_backend
    monkeypatch.delenv("GPUBP_BACKEND", raising=False)
    monkeypatch.setattr("gpubp.backends._open_backend", reject_auto)
    assert make_classifier().fit(X, y).model_.history.settings["backend"] == "cpu"
    with pytest.raises(LookupError):
        make_classifier(learning_rate_init=0.01, max_iter=10**8).fit(X, y)


def count_worker_threads(estimator, X, y):
    with threads.cores.acquire():
        return threads.cores.count_available()


def test_a_parallel_search_shares_the_cores():
    pipeline = clone(make_pipeline(StandardScaler(), make_classifier()))
    scoring = {"accuracy": "accuracy", "threads": count_worker_threads}
    grid = {"mlpclassifier__alpha": [1, 1000]}
    search = GridSearchCV(pipeline, grid, scoring=scoring, refit="accuracy", cv=2, n_jobs=2)
    assert search.fit(X, y).best_params_ == {"mlpclassifier__alpha": 1}
    assert search.cv_results_["mean_test_threads"].max() <= max(joblib.cpu_count() // 2, 1)
