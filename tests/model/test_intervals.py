"""Prediction intervals."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

import gpubp
from gpubp.model import file as model_file
from gpubp.model import model as model_module
from tests.models import make_random_model


def make_rows(row_count, seed):
    """The first column determines the mean, and the second the noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(row_count, 3))
    return X, 5 * X[:, 0] + (0.2 + X[:, 1]) * rng.normal(size=row_count)


X, Y = make_rows(1500, 0)
X_TEST, Y_TEST = make_rows(5000, 1)


def compute_coverage(bounds, y):
    return np.mean((bounds[0] <= y) & (y <= bounds[1]), axis=0)


@pytest.fixture(scope="module")
def model():
    return gpubp.train(X, Y)


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.95])
def test_coverage_matches_the_request(model, coverage):
    bounds = model.predict_interval(X_TEST, coverage)
    assert compute_coverage(bounds, Y_TEST) == approx(coverage, abs=0.03)


def test_the_width_follows_the_noise(model):
    lower, upper = model.predict_interval([[0.5, 0.1, 0.5], [0.5, 0.9, 0.5]])
    assert upper - lower == approx(2 * 1.645 * np.array([0.3, 1.1]), rel=0.25)


def test_every_input_type_gives_the_same_bounds(model, backend, tmp_path, monkeypatch):
    expected = model.predict_interval(X)
    model.save(tmp_path / "model")
    assert_array_equal(gpubp.load(tmp_path / "model").predict_interval(X), expected)
    assert_allclose(model.predict_interval(scipy.sparse.csr_array(X)), expected, atol=1e-5)
    assert_allclose(model.predict_interval(X, backend=backend), expected, atol=1e-5)
    inputs = backend.asarray(X)
    lower, _ = model.predict_interval(inputs)
    assert type(lower) is type(inputs)
    assert_allclose(lower.tolist(), expected[0], atol=1e-5)
    assert_allclose(model.predict_interval(inputs, backend="cpu"), expected, atol=1e-5)
    assert model.predict_interval(X[:0])[0].shape == (0,)
    monkeypatch.setattr(model_module, "_BLOCK_OUTPUTS", 400)
    blocks = [block[2:] for block in model.predict_blocks(X, coverage=0.9)]
    assert_allclose(np.hstack(blocks), expected)


def test_a_stored_calibration_keeps_its_bounds():
    path = Path(__file__).parents[1] / "fixtures" / "format-3-regression.safetensors"
    expected = json.loads(path.with_suffix(".json").read_text("utf-8"))
    bounds = gpubp.load(path).predict_interval(expected["rows"], 0.8)
    assert_allclose(bounds, expected["interval"], atol=1e-4)


def test_calibration_is_independent_of_the_backend(backend):
    options = {"hidden": (), "lam": 1, "validation": 0.5, "dtype": "float64"}
    expected = gpubp.train(X, Y, backend="cpu", **options).predict_interval(X)
    model = gpubp.train(backend.asarray(X), Y, backend=backend, **options)
    assert_allclose(model.predict_interval(X), expected, atol=1e-3)


def test_each_target_has_its_own_interval():
    model = gpubp.train(X, np.c_[Y, -1000 * Y])
    bounds = model.predict_interval(X_TEST, 0.8)
    assert compute_coverage(bounds, np.c_[Y_TEST, -1000 * Y_TEST]) == approx([0.8, 0.8], abs=0.04)


def test_a_poisson_interval_is_not_negative():
    counts = np.random.default_rng(2).poisson(0.1 + 3 * X[:, 0])
    bounds = gpubp.train(X, counts, loss="poisson").predict_interval(X)
    assert bounds[0].min() == 0 and compute_coverage(bounds, counts) == approx(0.9, abs=0.04)


def test_a_constant_target_has_a_narrow_interval():
    model = gpubp.train(X[:200], np.full(200, 7.0), task="regression")
    assert_allclose(model.predict_interval(X), 7, rtol=1e-4)


def test_calibration_uses_the_validation_set():
    noisy = Y_TEST + np.random.default_rng(3).normal(0, 3, len(Y_TEST))
    model = gpubp.train(X, Y, 4, validation=(X_TEST[:2000], noisy[:2000]))
    bounds = model.predict_interval(X_TEST[2000:])
    assert compute_coverage(bounds, noisy[2000:]) == approx(0.9, abs=0.03)


def test_calibration_is_weighted():
    is_noisy = np.arange(len(Y)) % 2 == 0
    y = Y + is_noisy * np.random.default_rng(3).normal(0, 3, len(Y))
    model = gpubp.train(X, y, sample_weight=np.where(is_noisy, 0.001, 1))
    assert compute_coverage(model.predict_interval(X_TEST), Y_TEST) == approx(0.9, abs=0.04)


@pytest.mark.parametrize("is_declared", [True, False])
def test_calibration_follows_groups(is_declared):
    rng = np.random.default_rng(4)
    patients = np.arange(4000) // 10
    frame = pd.DataFrame(rng.normal(size=(400, 4))[patients], columns=list("abcd"))
    frame = frame.assign(x=rng.normal(size=4000), patient=[f"p{index}" for index in patients])
    y = frame["x"] + rng.normal(size=400)[patients] + rng.normal(0, 0.1, 4000)
    model = gpubp.train(frame[:2000], y[:2000], groups="patient" if is_declared else None)
    assert compute_coverage(model.predict_interval(frame[2000:]), y[2000:]) > 0.8


def test_calibration_follows_time():
    rng = np.random.default_rng(6)
    drift = np.sin(np.arange(3000) / 25)  # which only interpolation in time can predict
    frame = pd.DataFrame({"step": np.arange(3000) // 5, "x": rng.normal(size=3000)})
    y = frame["x"] + drift + rng.normal(0, 0.1, 3000)
    model = gpubp.train(frame[:1000], y[:1000], time="step")
    assert compute_coverage(model.predict_interval(frame[1000:]), y[1000:]) > 0.75


def test_wide_data_is_calibrated_in_its_row_space():
    wide = np.random.default_rng(5).normal(size=(160, 600))
    y = wide.sum(axis=1)
    lower, upper = gpubp.train(wide, y, 8, validation=0.25).predict_interval(wide, 0.8)
    assert np.mean(upper - lower) == approx(2 * 1.28 * y.std(), rel=0.4)


def test_a_resumed_run_has_the_same_intervals(model, tmp_path):
    gpubp.train(X, Y, checkpoint=tmp_path / "c", callback=lambda state: state.iteration == 2)
    resumed = gpubp.train(X, Y, checkpoint=tmp_path / "c", resume=True)
    assert_array_equal(resumed.predict_interval(X), model.predict_interval(X))


def test_bad_requests_are_named(model):
    for coverage in (0, 1, 90, -0.5, np.nan, "0.9"):
        with pytest.raises(ValueError, match=f"coverage must .* not {coverage!r}"):
            model.predict_interval(X, coverage)
    with pytest.raises(ValueError, match=r"coverage=0\.9999 is above 0\.99"):
        model.predict_interval(X, 0.9999)
    with pytest.raises(ValueError, match="no calibration"):
        gpubp.train(X, Y, 4, lam=1).predict_interval(X)
    with pytest.raises(ValueError, match=r"coverage=0\.9 requires a regression"):
        make_random_model("binary", "plain").predict_interval(X)


@pytest.mark.parametrize("name", ["source", "low", "Theta", "scores"])
def test_inconsistent_calibration_tensors_are_rejected(model, name, tmp_path):
    description, tensors = model_file.pack_ensemble(model)
    tensors[f"interval_{name}"] = tensors[f"interval_{name}"][..., 1:]
    model_file.write_file(tmp_path / "model", description, tensors)
    with pytest.raises(ValueError, match="calibration are inconsistent"):
        gpubp.load(tmp_path / "model")
