from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn import datasets

import gpubp
from gpubp.backends.host import to_numpy

IRIS, SPECIES = datasets.load_iris(return_X_y=True)
NOISE = np.random.default_rng(0).normal(size=(300, 4))
SOLVERS = ["lbfgs", "gd", "adam", "sgd"]


def compute_test_score(X, y, **settings):
    is_test = np.random.default_rng(0).random(len(y)) < 0.3
    scores = gpubp.evaluate(
        gpubp.train(X[~is_test], y[~is_test], **settings), X[is_test], y[is_test]
    ).figures
    return scores.get("accuracy", scores.get("r2"))


@pytest.mark.parametrize("solver", SOLVERS)
def test_unscaled_wine_trains_well(backend, solver):
    assert (
        compute_test_score(*datasets.load_wine(return_X_y=True), solver=solver, backend=backend)
        > 0.94
    )


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
@pytest.mark.parametrize("hidden", [(50,), (20, 20), (16,) * 8])
def test_defaults_suit_any_depth_and_activation(activation, hidden):
    X, y = datasets.make_moons(400, noise=0.15, random_state=0)
    assert compute_test_score(X, y, hidden=hidden, activation=activation) > 0.94


def test_four_rows_of_xor_are_learned():
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert gpubp.train(X, [0, 1, 1, 0]).predict(X).tolist() == [0, 1, 1, 0]


def test_a_small_data_set_is_not_fitted_to_zero_loss():
    model = gpubp.train(NOISE[:100], NOISE[100:200, 0] > 0)
    assert model.predict_proba(NOISE[:100]).max(axis=1).mean() < 0.85
    assert compute_test_score(*datasets.load_diabetes(return_X_y=True)) > 0.35


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (NOISE[:, 0] > 0, "binary"),
        (np.where(NOISE[:, 0] > 0, 2.5, -1.5), "binary"),
        (np.arange(300) % 5, "multiclass"),
        (np.arange(300.0) % 50, "multiclass"),
        (NOISE[:, :3] > 0, "multilabel"),
        (NOISE[:, 0], "regression"),
        (np.round(50 + 20 * NOISE[:, 0]), "regression"),
        (np.round(20 * abs(NOISE[:, 0])), "regression"),
        (np.arange(300), "regression"),
        (NOISE[:, :2], "regression"),
    ],
)
def test_the_task_is_inferred(y, task):
    model = gpubp.train(NOISE, y, hidden=4, max_iter=1)
    assert model.task == task and model.predict(NOISE).shape == y.shape


def test_the_task_can_be_overridden():
    assert gpubp.train(IRIS, SPECIES, task="regression").predict(IRIS).dtype == np.float64
    halves = gpubp.train(IRIS, SPECIES / 2, task="classification")
    assert halves.classes.tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y[:, None],
        lambda y: y.astype(np.uint8),
        lambda y: y + 10.0,
        lambda y: np.array(["007", "NA", "true"])[y],
        lambda y: np.array([b"a", b"b", b"c"])[y],
        lambda y: np.datetime64("2020-01-01") + y.astype("m8[D]"),
        lambda y: pd.Series(np.array(["a", "b", "c"])[y], dtype="category"),
        lambda y: pl.Series(np.array(["a", "b", "c"])[y]),
        lambda y: y.tolist(),
    ],
)
def test_labels_keep_their_type(convert, tmp_path):
    plain, model = (gpubp.train(IRIS, y, max_iter=5) for y in (SPECIES, convert(SPECIES)))
    np.testing.assert_array_equal(model.params, plain.params)
    model.save(tmp_path / "m")
    expected = np.asarray(convert(plain.predict(IRIS))).ravel()
    for predicted in (model.predict(IRIS), gpubp.load(tmp_path / "m").predict(IRIS)):
        np.testing.assert_array_equal(predicted, expected)
        assert predicted.dtype == expected.dtype or expected.dtype.kind in "OU"


def test_multilabel_and_several_targets_of_any_size():
    labels = NOISE[:, :3] > 0
    model = gpubp.train(NOISE, labels)
    assert (model.predict(NOISE) == labels).mean() > 0.97
    np.testing.assert_array_equal(model.predict_proba(NOISE) > 0.5, model.predict(NOISE))
    y = np.c_[1.7e9 + NOISE[:, 0], 1e-9 * NOISE[:, 1] ** 2, np.full(300, 3.0)]
    predicted = gpubp.train(NOISE, y).predict(NOISE)
    assert ((predicted - y).std(0)[:2] < 0.15 * y.std(0)[:2]).all()
    np.testing.assert_allclose(predicted[:, 2], 3, rtol=1e-5)


def test_a_small_variance_around_a_large_mean_is_preserved():
    assert compute_test_score(1.7e12 + NOISE, NOISE[:, 0] > 0) > 0.95


def test_nearly_constant_pixels_are_not_amplified(digits):
    X, y = digits[0][::10], digits[1][::10]
    model, perturbed = gpubp.train(X, y, hidden=25), X.copy()
    perturbed[:, :20] = 0.3
    assert (model.predict(perturbed) == model.predict(X)).mean() > 0.98


def test_a_small_scale_column_is_standardized_among_homogeneous_ones():
    X = np.random.default_rng(0).random((400, 50)) * np.r_[1e-4, np.ones(49)]
    assert compute_test_score(X, X[:, 0] > 5e-5) > 0.85


@pytest.mark.parametrize(
    "convert", [np.asfortranarray, pd.DataFrame, pl.DataFrame, scipy.sparse.coo_matrix]
)
def test_any_container_gives_the_same_model(convert):
    X = convert(IRIS)
    expected = gpubp.train(IRIS, SPECIES, max_iter=5).predict_proba(IRIS)
    np.testing.assert_allclose(
        gpubp.train(X, SPECIES, max_iter=5).predict_proba(X), expected, atol=1e-4
    )


def test_predictions_stay_on_the_input_device(backend):
    X = backend.asarray(IRIS)
    model = gpubp.train(X, backend.asarray(SPECIES), backend=backend)
    assert type(model.predict(X)) is type(model.predict_proba(X)) is type(X)
    np.testing.assert_allclose(
        to_numpy(model.predict_proba(X)), model.predict_proba(IRIS), atol=1e-5
    )
    assert model.predict(IRIS[:0]).shape == (0,)


@pytest.mark.parametrize("solver", SOLVERS)
def test_early_stopping_restores_the_best_weights(solver):
    frame = pd.DataFrame(NOISE, columns=list("abcd"))
    y = np.where(NOISE[:, 0] + NOISE[::-1, 1] > 0, "yes", "no")
    model = gpubp.train(
        frame[:80], y[:80], solver=solver, lam=0, max_iter=300, validation=(frame[80:], y[80:])
    )
    history = model.history
    assert history.reason == "early_stopping"
    assert len(history.cost) == len(history.validation_loss) == history.best_iteration + 10
    loss = -np.log(model.predict_proba(frame[80:])[np.arange(220), 1 * (y[80:] == "yes")]).mean()
    assert loss == pytest.approx(min(history.validation_loss), rel=1e-5)
    np.testing.assert_array_equal(
        model.scaler.training_range, [NOISE[:80].min(0), NOISE[:80].max(0)]
    )
    assert history.held_out["log_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_validation_fraction_leaves_every_class_in_training(seed):
    y = np.r_[np.arange(40) // 2, 20:30, np.full(120, 30)]  # classes of two rows, one, and many
    options, callback = {"task": "multiclass", "validation": 0.5, "seed": seed}, Mock()
    gpubp.train(NOISE[:170], y, 4, max_iter=1, on_validation=callback, **options)
    _, validation, _ = callback.call_args.args
    class_counts = np.bincount(validation.y[:, 0], minlength=31)
    assert class_counts.sum() == 85 and (class_counts < np.bincount(y)).all()


def test_an_initial_plateau_is_not_convergence():
    X = np.random.default_rng(0).uniform(0, 4, (2000, 2))
    assert compute_test_score(X, np.floor(X).sum(axis=1) % 2, hidden=100) > 0.9
    x = np.random.default_rng(1).uniform(-1.7, 1.7, (300, 1))
    assert (
        compute_test_score(x, np.sin(6 * x[:, 0] + 1), hidden=100, activation="tanh", lam=1e-4)
        > 0.99
    )


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_the_loss_can_be_chosen(loss):
    model = gpubp.train(IRIS, SPECIES, 8, lam=0, max_iter=5, loss=loss, activation="sigmoid")
    Y = gpubp.one_hot(SPECIES, [0, 1, 2])
    J, _ = gpubp.cost_and_gradient(gpubp.unroll(model.thetas), (4, 8, 3), IRIS, Y, loss=loss)
    assert model.loss == loss and model.history.cost[-1] == pytest.approx(J, rel=1e-4)


def test_classes_may_be_on_the_device_and_history_records_the_backend(backend):
    classes = backend.asarray(np.arange(4))
    model = gpubp.train(IRIS, SPECIES, 4, max_iter=1, classes=classes, backend=backend)
    assert model.classes.tolist() == [0, 1, 2, 3]
    assert model.history.settings["backend"] == backend.name


def test_class_weights_equal_the_corresponding_sample_weights():
    y = NOISE[:, 0] + NOISE[::-1, 1] > 2.3
    weights = 150 / np.where(y, y.sum(), (~y).sum())
    expected = gpubp.train(NOISE, y, sample_weight=weights)
    for class_weight in ("balanced", {True: weights.max(), False: weights.min()}):
        np.testing.assert_array_equal(
            gpubp.train(NOISE, y, class_weight=class_weight).params, expected.params
        )
    assert expected.predict(NOISE)[y].mean() > gpubp.train(NOISE, y).predict(NOISE)[y].mean()


def test_integer_weights_equal_repeated_or_dropped_rows():
    X, y, counts = IRIS[::5], SPECIES[::5], np.arange(30) % 3
    weighted = gpubp.train(X, y, sample_weight=counts, dtype="float64", lam=1, max_iter=15)
    X, y = X.repeat(counts, 0), y.repeat(counts)
    repeated = gpubp.train(X, y, dtype="float64", lam=1, max_iter=15)
    np.testing.assert_allclose(
        weighted.predict_proba(IRIS), repeated.predict_proba(IRIS), atol=1e-8
    )


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "gd"}, {"solver": "adam", "learning_rate": 0.01}]
)
def test_twenty_warm_starts_equal_one_run(settings):
    model = None
    for _ in range(20):
        model = gpubp.train(IRIS, SPECIES, max_iter=1, warm_start=model, **settings)
    expected = gpubp.train(IRIS, SPECIES, max_iter=20, **settings)
    np.testing.assert_array_equal(model.params, expected.params)
    assert model.history.cost == expected.history.cost


def test_a_warm_start_accepts_an_absent_class_but_not_other_layers():
    model = gpubp.train(IRIS, SPECIES, hidden=8)
    assert gpubp.train(IRIS[:100], SPECIES[:100], warm_start=model).classes.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"\(4, 8, 3\) with relu, not \(4, 9, 3\)"):
        gpubp.train(IRIS, SPECIES, hidden=9, warm_start=model)


@pytest.mark.parametrize(
    ("name", "same", "other"),
    [
        ("dtype", "float32", "float64"),
        ("task", "classification", "regression"),
        ("classes", [2, 1, 0], [0, 1, 2, 3]),
        ("loss", "softmax", "logistic"),
        ("scale", True, False),
    ],
)
def test_a_warm_start_rejects_conflicting_parameters(name, same, other):
    model = gpubp.train(IRIS, SPECIES, 4, max_iter=1)
    continued = gpubp.train(IRIS, SPECIES, max_iter=1, warm_start=model, **{name: same})
    assert len(continued.history.cost) == 2
    with pytest.raises(ValueError, match=f"keeps the model's own {name}"):
        gpubp.train(IRIS, SPECIES, warm_start=model, **{name: other})


def test_thetas_apply_to_raw_inputs():
    model = gpubp.train(IRIS[:, :3], IRIS[:, 3])
    raw = gpubp.Model.from_thetas(model.thetas, activation="relu", loss="squared")
    np.testing.assert_allclose(raw.predict(IRIS[:, :3]), model.predict(IRIS[:, :3]), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.zeros(150)}, "only one class"),
        ({"y": SPECIES[1:]}, "X has 150 rows, but y has 149"),
        ({"y": None}, "y is missing"),
        ({"y": np.r_[SPECIES[1:], np.inf]}, r"y\[149\] is inf"),
        ({"y": [1, "a"] * 75}, "mixes int and str"),
        ({"y": [f"row {i}" for i in range(150)]}, "150 different labels"),
        ({"y": ["a", "b"] * 75, "task": "regression"}, "regression needs numbers"),
        ({"X": np.where(IRIS == 7.9, np.nan, IRIS)}, r"X\[131, 0\] is nan"),
        ({"X": IRIS[:0], "y": []}, "no rows"),
        ({"task": "binary"}, "more than 2 classes"),
        ({"task": "multilabel"}, "does not suit"),
        ({"hidden": (10, 0)}, "hidden size"),
        ({"solver": "newton"}, "unknown solver"),
        ({"lam": -1}, "lam must be"),
        ({"validation": 1.5}, "validation must be below 1"),
        ({"validation": (IRIS, SPECIES + 1)}, r"y\[100\] is 3"),
        ({"class_weight": {7: 2}}, "class_weight has 7"),
        ({"solver": "lbfgs", "dropout": 0.1}, "line search"),
        ({"solver": "sgd", "learning_rate": 1e6}, "diverged at iteration"),
        ({"hiden": 3}, "no argument 'hiden'; did you mean 'hidden'"),
        ({"solver": "lbfgs", "beta1": 0.5}, "lbfgs has no setting 'beta1'"),
        ({"scale": "no"}, "scale must be True or False"),
        ({"early_stopping": "no"}, "early_stopping must be True or False"),
        ({"patience": 10}, "patience requires early stopping"),
        (
            {"validation": 0.2, "early_stopping": False, "min_delta": 0.1},
            "min_delta requires early",
        ),
        ({"on_validation": print}, "on_validation requires validation"),
        ({"checkpoint_every": 5}, "checkpoint_every requires a checkpoint path"),
        ({"task": "regression", "classes": [0, 1, 2]}, "classes requires a classification task"),
        ({"task": "multiclass", "loss": "squared"}, "squared loss"),
        ({"resume": True}, "resume requires a checkpoint path"),
    ],
)
def test_errors_name_the_invalid_input(change, message):
    with pytest.raises(ValueError, match=message):
        gpubp.train(**{"X": IRIS, "y": SPECIES} | change)


def test_an_oversized_network_raises_with_its_memory_size():
    with pytest.raises(MemoryError, match=r"parameters needs .* TB of memory and .* is available"):
        gpubp.train(IRIS, SPECIES, hidden=(10**6, 10**6))


def test_evaluation_matches_scikit_learn():
    from sklearn import metrics

    model = gpubp.train(IRIS[:, :1], SPECIES)
    y = np.r_[SPECIES[:-1], 7]  # a label that the model has never seen
    scores, predicted = gpubp.evaluate(model, IRIS[:, :1], y).figures, model.predict(IRIS[:, :1])
    assert scores["accuracy"] == metrics.accuracy_score(y, predicted)
    assert scores["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    actual = [
        [row[k] for row in scores["per_class"]] for k in ("precision", "recall", "f1", "support")
    ]
    np.testing.assert_allclose(
        actual, metrics.precision_recall_fscore_support(y, predicted, average=None, zero_division=0)
    )
    model = gpubp.train(IRIS[:, :2], IRIS[:, 2:])
    scores = gpubp.evaluate(model, IRIS[:, :2], IRIS[:, 2:]).figures
    predicted = model.predict(IRIS[:, :2])
    assert scores["r2"] == pytest.approx(metrics.r2_score(IRIS[:, 2:], predicted))
    assert scores["rmse"] ** 2 == pytest.approx(metrics.mean_squared_error(IRIS[:, 2:], predicted))


@pytest.mark.parametrize(("hidden", "expected_count"), [(8, 1), (None, 4)])
def test_the_validation_set_is_transferred_once_per_scaler(monkeypatch, hidden, expected_count):
    """The default model has a scaler for its search, its run, its second group and its metrics."""
    row_counts, initialize = [], gpubp.Objective.__init__

    def record_row_count(self, *arguments, **options):
        initialize(self, *arguments, **options)
        row_counts.append(self.rows)

    monkeypatch.setattr(gpubp.Objective, "__init__", record_row_count)
    model = gpubp.train(IRIS, SPECIES, hidden, validation=0.2)
    assert model.history.path and row_counts.count(30) == expected_count
