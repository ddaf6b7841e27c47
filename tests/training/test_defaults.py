"""The default model: its input encoding, its ensemble, and the search for lam."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpubp
from benchmarks import functions
from gpubp.training import defaults, path_search
from gpubp.training.regularization_path import RegularizationPath


def make_regression():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.3, 400)


X, Y = make_regression()


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def model():
    return gpubp.train(X, Y)


@pytest.mark.parametrize(
    ("case", "min_score"),
    [
        (functions.make_sine, 0.999),
        (functions.make_franke, 0.999),
        (functions.make_chessboard, 0.95),
        (functions.make_hourly_series, 0.9),
    ],
)
def test_known_functions_are_learned(case, min_score):
    assert functions.compute_score(case) > min_score


def test_one_sentinel_value_does_not_degrade_its_column():
    clean = functions.compute_score(functions.make_linear)
    assert functions.compute_score(functions.make_linear_with_sentinel) > clean - 0.02


def test_pure_noise_is_not_fitted(rng):
    noise, labels = rng.normal(size=(1200, 30)), rng.random(1200) < 0.5
    model = gpubp.train(noise[:200], labels[:200])
    assert model.history.held_out["log_loss"] > 0.67
    assert gpubp.evaluate(model, noise[200:], labels[200:]).figures["log_loss"] < 0.73


@pytest.mark.parametrize("hidden", [None, 20])
@pytest.mark.parametrize("as_matrix", [False, True])
def test_a_category_is_learned_among_large_scale_columns(rng, hidden, as_matrix):
    frame = pd.DataFrame(rng.uniform(0, 1e4, (600, 32))).add_prefix("sum")
    frame["kind"] = rng.choice(list("abcd"), 600)
    labels = frame["kind"].isin(["a", "c"]).to_numpy()
    rows = pd.get_dummies(frame).to_numpy(float) if as_matrix else frame
    model = gpubp.train(rows[:400], labels[:400], hidden)
    assert (model.predict(rows[400:]) == labels[400:]).all()


def test_history_has_the_path_and_out_of_fold_metrics(model):
    history = model.history
    lams, losses = ([step[name] for step in history.path] for name in ("lam", "loss"))
    assert lams == sorted(lams, reverse=True) and 0 < history.best_stage < len(lams) - 1
    assert history.settings["lam"] == lams[history.best_stage]
    assert history.held_out["rows"] == 400
    rmse = np.sqrt(2 * losses[history.best_stage]) * Y.std()
    assert history.held_out["rmse"] == pytest.approx(rmse) == pytest.approx(0.33, abs=0.04)


def test_an_overfitted_path_truncates_the_final_run():
    history = gpubp.train(X[:150], Y[:150] + Y[150:300], (16,) * 4).history
    assert len(history.cost) == history.path[history.best_stage]["iteration"]
    assert history.reason == "converged"


def test_adaptive_ridge_suppresses_an_irrelevant_column(model):
    slopes = np.abs(model.input_gradient(X)).mean(axis=0)
    assert slopes[2] < 0.1 * slopes[1]


def test_a_validation_set_replaces_the_folds():
    model = gpubp.train(X[:300], Y[:300], validation=(X[300:], Y[300:]))
    metrics = gpubp.evaluate(model, X[300:], Y[300:]).figures
    assert model.history.held_out["rows"] == 100
    assert model.history.held_out["rmse"] == pytest.approx(metrics["rmse"], rel=1e-5)
    misleading = gpubp.train(X[:300], Y[:300], validation=(X[300:], -Y[300:]))
    assert misleading.history.best_stage == 0 < model.history.best_stage


@pytest.mark.parametrize(
    ("overrides", "ensemble_size", "units", "is_piecewise_linear", "searches"),
    [
        ({}, 5, 16, True, True),
        ({"hidden": 7}, 1, 7, False, True),
        ({"hidden": 7, "members": 3}, 3, 7, False, True),
        ({"hidden": 7, "knots": 4}, 1, 7, True, True),
        ({"members": 8}, 8, 16, True, True),
        ({"knots": 0}, 2, 64, False, True),
        ({"activation": "tanh"}, 2, 64, False, True),
        ({"scale": False}, 2, 64, False, True),
        ({"lam": 2}, 5, 16, True, False),
        ({"solver": "adam"}, 5, 16, True, False),
    ],
    ids=str,
)
def test_explicit_parameters_override_defaults(
    overrides, ensemble_size, units, is_piecewise_linear, searches
):
    model = gpubp.train(X, Y, max_iter=3, **overrides)
    assert (model.members, model.architecture.layers[1:]) == (ensemble_size, (units, 1))
    assert (model.scaler.width > 3) == is_piecewise_linear and len(model.history.cost) == 3
    assert bool(model.history.path) == (model.history.held_out is not None) == searches
    assert model.scaler.width <= 3 * (1 + overrides.get("knots", 32))


def test_wide_homogeneous_inputs_get_no_piecewise_linear_encoding(rng, digits):
    words = scipy.sparse.random_array((100, 60), density=0.02, rng=0)
    for rows in (digits[0][::50], rng.normal(size=(100, 48)), words):
        model = gpubp.train(rows, np.arange(100) % 2, lam=1, max_iter=1)
        assert model.scaler.width == rows.shape[1] and len(model.thetas) == 2


@pytest.mark.parametrize("rows", [2, 5, 19, 20, 21])
def test_a_tiny_dataset_skips_the_search(rows):
    x = np.linspace(0, 1, rows)[:, None] ** 2
    model = gpubp.train(x, 3 * x[:, 0], task="regression")
    assert np.abs(model.predict(x) - 3 * x[:, 0]).max() < 0.3
    assert bool(model.history.path) == (rows >= 20)


def test_constant_inputs_and_constant_targets():
    np.testing.assert_allclose(
        gpubp.train(np.ones((50, 2)), Y[:50]).predict(X[:5, :2]), Y[:50].mean(), atol=1e-3
    )
    np.testing.assert_allclose(
        gpubp.train(X, np.full(400, 3.0), task="regression").predict(X), 3, rtol=1e-5
    )


def test_a_singleton_class_is_never_held_out():
    labels = np.r_[np.where(X[:-1, 0] > 0, "a", "b"), ["lone"]]
    metrics = gpubp.train(X, labels).history.held_out
    assert metrics["rows"] == 399 and metrics["accuracy"] > 0.95


def test_scaling_the_sample_weights_only_scales_lam():
    unit_weighted, scaled = (
        gpubp.train(X, Y, sample_weight=np.full(400, size), tol=0.1) for size in (1, 1024)
    )
    assert scaled.history.settings["lam"] == pytest.approx(
        1024 * unit_weighted.history.settings["lam"]
    )
    np.testing.assert_allclose(scaled.predict(X), unit_weighted.predict(X), atol=1e-3)


def test_rows_of_zero_weight_are_ignored():
    weights, corrupted = np.arange(400) < 300, np.r_[Y[:300], np.full(100, 1e3)]
    model = gpubp.train(X, corrupted, sample_weight=weights)
    assert model.history.held_out["rows"] == 300 and model.history.held_out["rmse"] < 0.45


def test_large_data_has_a_search_sample_and_a_test_set(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_SEARCH_ROWS", 200)
    monkeypatch.setattr(defaults, "_MIN_TEST_ROWS", 50)
    row_counts, minimize = [], path_search.minimize

    def record_row_count(objective, *arguments, **options):
        row_counts.append(objective.rows)
        return minimize(objective, *arguments, **options)

    monkeypatch.setattr(path_search, "minimize", record_row_count)
    model = gpubp.train(X, Y)
    assert set(row_counts) == {200} and model.members == 2
    assert model.history.held_out["rows"] == 50 and model.history.held_out["r2"] > 0.8


def test_a_warm_start_keeps_the_searched_lam_and_drops_the_metrics():
    model = gpubp.train(X, Y, members=5)  # whose optimizer state is kept, unlike a merged model's
    continued = gpubp.train(X, Y, warm_start=model, max_iter=2)
    assert continued.history.settings["lam"] == model.history.settings["lam"]
    assert continued.history.cost[:-2] == model.history.cost and continued.history.held_out is None
    for name in ("members", "knots"):
        with pytest.raises(ValueError, match=f"keeps the model's own {name}"):
            gpubp.train(X, Y, warm_start=model, **{name: 2})


def test_a_search_resumed_after_time_limits_equals_an_uninterrupted_one(model, tmp_path):
    steps = []
    for _ in range(len(model.history.path) + 1):
        partial = gpubp.train(X, Y, time_limit=0, checkpoint=tmp_path / "c", resume=True)
        assert partial.history.reason == "time_limit"
        steps.append(len(partial.history.path))
    assert steps[:-1] == list(range(1, len(model.history.path) + 1))
    assert len(partial.history.cost) == 1
    resumed = gpubp.train(X, Y, checkpoint=tmp_path / "c", resume=True)
    np.testing.assert_array_equal(resumed.params, model.params)
    assert resumed.history == model.history


def test_ctrl_c_in_the_search_keeps_the_best_step_and_is_resumable(model, tmp_path, monkeypatch):
    minimize = path_search.minimize

    def raise_interrupt(progress):
        if progress.iteration == 15:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(gpubp.Interrupted) as caught:
        patch.setattr(path_search, "minimize", lambda *a, **k: minimize(*a, raise_interrupt, **k))
        gpubp.train(X, Y, checkpoint=tmp_path / "c")
    assert caught.value.model.history.path == model.history.path[:2]
    assert gpubp.evaluate(caught.value.model, X, Y).figures["r2"] > 0.7
    resumed = gpubp.train(X, Y, checkpoint=tmp_path / "c", resume=True)
    np.testing.assert_array_equal(resumed.params, model.params)


@pytest.mark.parametrize(
    ("losses", "best_index", "should_stop"),
    [
        ([(0.7, 0.7)] * 5, 2, False),  # at the baseline
        ([(0.5, 0.5), (0.49, 0.501), (0.48, 0.502), (0.47, 0.502)], 2, False),  # a plateau
        ([(0.5, 0.5), (0.3, 0.4), (0.2, 0.45)], 1, True),  # a large increase of the loss
        (
            [(0.5, 0.5), (0.3, 0.4), (0.2, 0.401), (0.1, 0.402)],
            2,
            True,
        ),  # two steps without improvement
        ([(0.1 / 3**n, 0.01 / 2**n) for n in range(5)], 2, True),  # the prior rejects the next step
        ([(0.2, 0.4), (0.05, 0.3), (0.01, 0.29)], 2, True),  # overfitted, with little gain
        ([(0.2, 0.4), (0.05, 0.3), (0.01, 0.2)], 2, False),  # overfitted, but still improving
    ],
)
def test_regularization_path_stopping_criteria(losses, best_index, should_stop):
    path = RegularizationPath(
        initial_lam=9,
        default_lam=1,
        baseline_loss=0.7,
        validation_row_count=300,
        is_regression=False,
    )
    steps = []
    for training_loss, validation_loss in losses:
        steps.append(
            {
                "lam": path.compute_next_lam(steps),
                "training_loss": training_loss,
                "loss": validation_loss,
            }
        )
    assert (path.find_best_index(steps), path.should_stop(steps)) == (best_index, should_stop)


def test_ignore_and_categorical_select_the_encoding():
    frame = pd.DataFrame({"a": X[:, 0], "code": np.arange(400) % 3, "b": X[:, 1], "y": Y})
    model = gpubp.train(frame, "y", ignore="b", categorical=["code"], lam=1, max_iter=1)
    assert model.encoding.input_names == ("a", "code=0", "code=1", "code=2")
    assert model.targets.names == ("y",)
    assert "y" not in gpubp.train(frame, frame["y"], lam=1, max_iter=1).encoding.input_names
    with pytest.raises(ValueError, match="omit ignore, categorical and date_order"):
        gpubp.train(frame, "y", ignore="a", warm_start=model)


def test_rows_with_a_missing_target_are_dropped_with_their_weights():
    frame, weights = pd.DataFrame({"a": X[:, 0], "y": Y}), 1.0 + np.arange(400) % 4
    incomplete = frame.assign(y=np.r_[np.full(10, np.nan), Y[10:]])
    expected = gpubp.train(frame[10:], "y", sample_weight=weights[10:], lam=1, max_iter=3)
    model = gpubp.train(incomplete, "y", sample_weight=weights, lam=1, max_iter=3)
    np.testing.assert_array_equal(model.params, expected.params)
