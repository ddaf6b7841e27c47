"""The default model's second group, its alternative architectures and its trends."""

import numpy as np
import pandas as pd
import pytest

import gpubp
from benchmarks import functions
from gpubp.training import averaging, defaults


def make_line(noise=5.0):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 100, (200, 1))
    return X, 3 * X[:, 0] + rng.normal(0, noise, 200)


def make_noisy_interaction():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2400, 4))
    return X, X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + rng.normal(size=2400)


def make_wave_with_trend():
    X = np.random.default_rng(0).random((300, 3))
    return X, np.sin(6 * X[:, 0]) * X[:, 1] + 3 * X[:, 2]


def apply_thetas(model, a):
    for Theta in model.thetas:
        z = Theta[:, 0] + a @ Theta[:, 1:].T
        a = np.tanh(z) if model.activation == "tanh" else np.maximum(z, 0)
    return z[:, 0]


def test_the_second_group_lowers_the_test_error():
    X, y = make_noisy_interaction()
    averaged, single = (gpubp.train(X[:400], y[:400], members=size) for size in (None, 5))
    assert (averaged.members, averaged.architecture.layers[1]) == (5, 32)
    errors = [np.mean((model.predict(X[400:]) - y[400:]) ** 2) for model in (averaged, single)]
    assert errors[0] < errors[1]
    assert averaged.predict_spread(X).mean() < 0.3  # each member is a complete predictor
    np.testing.assert_allclose(apply_thetas(averaged, X), averaged.predict(X), atol=1e-6)


def test_a_losing_group_is_dropped():
    rng = np.random.default_rng(0)
    X = rng.random((1000, 2))
    model = gpubp.train(X, np.floor(12 * X[:, 0]) % 2 + rng.normal(0, 0.3, 1000))
    assert model.architecture.layers[1] == 16


def test_ctrl_c_in_the_second_group_keeps_the_first(monkeypatch):
    X, y = (array[:400] for array in make_noisy_interaction())

    def raise_interrupted(*arguments, **options):
        raise gpubp.Interrupted(gpubp.minimize(lambda x: (x @ x, 2 * x), np.ones(2)))

    monkeypatch.setattr(averaging, "search_lam", raise_interrupted)
    with pytest.raises(gpubp.Interrupted) as caught:
        gpubp.train(X, y)
    np.testing.assert_array_equal(caught.value.model.params, gpubp.train(X, y, members=5).params)


def test_embeddings_are_classified_as_well_as_by_a_linear_model():
    linear = functions.compute_score(functions.make_embeddings, hidden=())
    assert functions.compute_score(functions.make_embeddings) > linear - 0.01


def test_embeddings_above_the_limit_for_adam_get_the_linear_model(monkeypatch):
    monkeypatch.setattr(defaults, "select_solver", lambda *sizes: "adam")
    X, y, *_ = functions.make_embeddings(np.random.default_rng(0), 40, 400)
    assert gpubp.train(X, y).architecture.layers == (768, 40)


def test_a_nonlinear_target_of_wide_inputs_keeps_its_hidden_layer():
    X = np.random.default_rng(0).normal(size=(1000, 40))
    assert len(gpubp.train(X, np.abs(X[:, 0]) > 0.7).thetas) == 2


@pytest.mark.parametrize(
    ("name", "max_error"),
    [("ideal gas", 0.005), ("Gaussian", 0.005), ("Friedman", 0.005), ("damped oscillator", 0.01)],
)
def test_a_smooth_function_has_a_small_relative_error(name, max_error):
    assert functions.compute_relative_error(functions.SIMULATORS[name]) < max_error


def test_a_smooth_model_continues_its_trend_and_resumes(tmp_path):
    X, y = make_wave_with_trend()
    model = gpubp.train(X, y)
    assert model.activation == "tanh"
    assert model.predict([[0.5, 0.5, 10]]) == pytest.approx(30 + np.sin(3) / 2, rel=0.005)
    np.testing.assert_allclose(apply_thetas(model, X), model.predict(X), atol=1e-6)
    gpubp.train(X, y, checkpoint=tmp_path / "c", callback=lambda state: state.iteration == 5)
    resumed = gpubp.train(X, y, checkpoint=tmp_path / "c", resume=True)
    np.testing.assert_array_equal(resumed.params, model.params)


@pytest.mark.parametrize("noise", [0, 5])
@pytest.mark.parametrize("has_sentinel", [False, True])
def test_a_linear_trend_continues(noise, has_sentinel, tmp_path):
    X, y = make_line(noise)
    if has_sentinel:
        X[3] = 99999
    gpubp.train(X, y).save(tmp_path / "model")
    model, x = gpubp.load(tmp_path / "model"), np.array([[-200.0], [50], [300], [1000]])
    np.testing.assert_allclose(model.predict(x), 3 * x[:, 0], rtol=0.05 if has_sentinel else 0.02)
    np.testing.assert_allclose(apply_thetas(model, x), model.predict(x), rtol=1e-6)


def test_a_warm_start_keeps_the_trend():
    X, y = make_line()
    model = gpubp.train(X, y, warm_start=gpubp.train(X, y), max_iter=50)
    assert model.predict([[1000]]) == pytest.approx(3000, rel=0.02)


def test_an_unseen_sentinel_is_predicted_as_the_bound_of_the_range():
    predictions = gpubp.train(*make_line()).predict([[-99999], [99999]])
    np.testing.assert_allclose(predictions, [0, 300], atol=15)


def test_a_curve_is_not_extrapolated():
    X, y = make_line()
    model = gpubp.train(X, y - 3 * np.maximum(X[:, 0] - 60, 0))
    assert model.predict([[1000]]) == pytest.approx(180, abs=30)


@pytest.mark.parametrize("day_count", [200, 730])
def test_a_trend_over_dates_continues(day_count):
    days = pd.DataFrame({"day": pd.date_range("2020-01-06", periods=2 * day_count)})
    y = 1.5 * np.arange(2 * day_count) + np.random.default_rng(0).normal(size=2 * day_count)
    model = gpubp.train(days[:day_count], y[:day_count])
    np.testing.assert_allclose(model.predict(days[day_count:]), y[day_count:], rtol=0.03)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_no_weight_or_moment_stays_subnormal(solver):
    X, y = make_line()
    settings = {"lam": 200, "batch_size": 4, "max_iter": 60, "learning_rate": 0.01}
    model = gpubp.train(np.c_[X, np.ones(200)], y, 8, solver, **settings)
    magnitudes = np.abs([model.params, *model.run.state.moments])
    assert (magnitudes[0] == 0).any()
    assert not ((magnitudes > 0) & (magnitudes < np.finfo(np.float32).smallest_normal)).any()


@pytest.mark.parametrize("make_data", [make_line, make_wave_with_trend])
def test_an_exported_trend_matches_the_model(make_data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y = make_data()
    model, X = gpubp.train(X, y), (5 * X).astype(np.float32)
    gpubp.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: X})[0]
    np.testing.assert_allclose(exported.ravel(), model.predict(X), rtol=1e-3, atol=1e-2)
