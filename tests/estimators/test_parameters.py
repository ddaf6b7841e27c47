"""Each parameter of the estimators has the effect that scikit-learn documents for it."""

import pickle
from itertools import count

import numpy as np
import pytest
from sklearn import linear_model, metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ParameterGrid
from sklearn.multioutput import MultiOutputClassifier

from gpubp import MLPClassifier, MLPRegressor, Objective
from gpubp.optimize.lbfgs import Lbfgs
from tests.estimators.test_estimators import (
    TARGETS,
    X,
    flatten_weights,
    get_estimator_classes,
    make_classifier,
    y,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FULL_BATCH_SGD = {"solver": "sgd", "momentum": 0, "batch_size": 300, "learning_rate_init": 0.01}


def fit_classifier(**parameters):
    return make_classifier(**{"max_iter": 30, "alpha": 1, **parameters}).fit(X, y)


def compute_improvements(estimator):
    """Return the decrease of the best loss at each iteration after the first."""
    losses = np.array(estimator.loss_curve_)
    return np.minimum.accumulate(losses)[:-1] - losses[1:]


def test_alpha_shrinks_the_weights():
    sizes = [np.linalg.norm(fit_classifier(alpha=alpha).coefs_[1]) for alpha in (0.5, 5, 20)]
    assert sizes[0] > 1.3 * sizes[1] > 1.3**2 * sizes[2]


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
@pytest.mark.parametrize(("tol", "stall_limit"), [(0.1, 10), (0.1, 2), (0.01, 2)])
def test_a_run_stops_after_n_iter_no_change_improvements_below_tol(solver, tol, stall_limit):
    estimator = fit_classifier(solver=solver, tol=tol, n_iter_no_change=stall_limit, max_iter=200)
    stall_pattern = "".join(
        "x" if improvement < tol else "." for improvement in compute_improvements(estimator)
    )
    assert stall_pattern.index("x" * (stall_limit + 1)) == len(stall_pattern) - stall_limit - 1


def test_max_fun_limits_the_evaluations_and_the_warning_names_the_limit():
    with pytest.warns(ConvergenceWarning, match="raise max_fun if"):
        assert fit_classifier(
            max_fun=5, warm_start=True, solver="lbfgs"
        ).model_.run.evaluations in (5, 6)
    with pytest.warns(ConvergenceWarning, match="raise max_iter if"):
        assert fit_classifier(learning_rate_init=0.001, max_iter=3).n_iter_ == 3


def test_auto_alpha_suits_both_clean_and_noisy_data_where_no_fixed_one_does():
    rng = np.random.default_rng(0)
    inputs, new = rng.normal(size=(2, 500, 3))
    clean, expected = (np.sin(2 * rows[:, 0]) * rows[:, 1] for rows in (inputs, new))

    def compute_error(alpha, target):
        estimator = MLPRegressor(solver="lbfgs", alpha=alpha, random_state=0).fit(inputs, target)
        assert [w.shape for w in estimator.coefs_] == [(3, 100), (100, 1)]
        return 1 - estimator.score(new, expected)

    noisy = clean + 0.7 * rng.normal(size=500)
    assert compute_error("auto", clean) < compute_error(2, clean) / 2
    assert compute_error("auto", noisy) < compute_error(0.001, noisy) / 2


@pytest.mark.filterwarnings("error")
def test_a_deep_network_does_not_overfit_after_the_search():
    rng = np.random.default_rng(0)
    labels = np.arange(2000) % 4
    inputs = rng.normal(size=(2000, 20)) + rng.normal(size=(4, 20))[labels] / 2
    deep = make_classifier(hidden_layer_sizes=[24] * 5).fit(inputs[:1000], labels[:1000])
    validation_loss = deep.model_.history.path[deep.model_.history.best_stage]["loss"]
    assert (
        metrics.log_loss(labels[1000:], deep.predict_proba(inputs[1000:])) < 1.3 * validation_loss
    )


@pytest.mark.parametrize("solver", ["auto", "lbfgs"])
def test_the_selected_alpha_round_trips_and_persists_across_warm_starts(solver):
    selected = fit_classifier(alpha="auto", solver=solver, warm_start=True)
    lam = selected.model_.history.settings["lam"]
    assert lam in [stage["lam"] for stage in selected.model_.history.path]
    explicit = fit_classifier(alpha=selected.alpha_, solver=solver).model_.history
    assert explicit.settings["lam"] == pytest.approx(lam) and not explicit.path
    assert selected.fit(X[:200], y[:200]).model_.history.settings["lam"] == lam


@pytest.mark.parametrize("alpha", ["auto", 1])
def test_ctrl_c_keeps_the_partially_trained_model(monkeypatch, alpha):
    steps, step = count(), Lbfgs.step

    def interrupt_step(*arguments):
        if next(steps) == 20:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Lbfgs, "step", interrupt_step)
    estimator = make_classifier(alpha=alpha, tol=0)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert estimator.score(X, y) > 0.85


def test_random_state_may_be_a_generator():
    generator = np.random.RandomState(1)
    first, second = (flatten_weights(fit_classifier(random_state=generator)) for _ in range(2))
    np.testing.assert_array_equal(
        first, flatten_weights(fit_classifier(random_state=np.random.RandomState(1)))
    )
    assert not np.allclose(first, second)


def test_class_weight_is_a_weight_on_the_rows_of_that_class():
    by_row = make_classifier(max_iter=30, alpha=1).fit(X, y, sample_weight=np.where(y == 0, 5, 1))
    np.testing.assert_array_equal(
        flatten_weights(fit_classifier(class_weight={0: 5})), flatten_weights(by_row)
    )
    assert (by_row.predict(X) == 0).sum() > (fit_classifier().predict(X) == 0).sum()


def test_a_scalar_sample_weight_applies_to_all_rows():
    doubled = make_classifier(solver="lbfgs", max_iter=9, alpha=2).fit(X, y, sample_weight=2)
    np.testing.assert_allclose(
        flatten_weights(doubled), flatten_weights(fit_classifier(solver="lbfgs", max_iter=9))
    )


@pytest.mark.parametrize("scale", [True, False])
def test_only_scaling_makes_the_units_irrelevant(scale):
    one, other = (
        make_classifier(scale=scale, alpha=1, max_iter=9).fit(X * unit, y) for unit in (1, 100)
    )
    assert np.allclose(one.predict_proba(X), other.predict_proba(X * 100), atol=1e-6) == scale


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_dtype_is_that_of_training_and_results_follow_the_data(task, dtype):
    for stored in (np.float32, np.float64):
        estimator = get_estimator_classes(task)[0](hidden_layer_sizes=4, max_iter=2, dtype=dtype)
        estimator.fit(X.astype(stored), TARGETS[task])
        results = getattr(estimator, "predict_proba", estimator.predict)(X.astype(stored))
        assert estimator.model_.params.dtype == dtype
        assert {a.dtype.type for a in [results, *estimator.coefs_, *estimator.intercepts_]} == {
            stored
        }


def test_validation_fraction_is_excluded_from_training():
    for fraction in (0.1, 0.3):
        estimator = fit_classifier(early_stopping=True, validation_fraction=fraction)
        assert estimator.t_ == estimator.n_iter_ * round(300 * (1 - fraction))
    with pytest.raises(ValueError, match="The validation set is too small"):
        MLPRegressor(early_stopping=True).fit(X[:10], y[:10])


def test_batch_size_sets_the_steps_of_an_epoch():
    for size, steps in ((16, 19), ("auto", 2)):
        assert (
            fit_classifier(
                batch_size=size, max_iter=1, warm_start=True, solver="adam"
            ).model_.run.evaluations
            == steps
        )


@pytest.mark.parametrize(
    ("change", "is_random"), [({}, False), ({"shuffle": True}, True), ({"dropout": 0.2}, True)]
)
def test_from_the_same_weights_only_shuffling_and_dropout_are_random(change, is_random):
    shared = {"solver": "adam", "warm_start": True, "max_iter": 1, "shuffle": False, **change}
    one, other = (fit_classifier(random_state=seed, **shared) for seed in (0, 1))
    for estimator in (other, one):
        estimator.coefs_, estimator.intercepts_ = one.coefs_, one.intercepts_
    assert (
        np.allclose(flatten_weights(one.fit(X, y)), flatten_weights(other.fit(X, y))) != is_random
    )


def test_a_large_epsilon_shortens_adams_steps():
    improvements = [
        compute_improvements(fit_classifier(learning_rate_init=0.01, epsilon=e, max_iter=5)).sum()
        for e in (1e-8, 10)
    ]
    assert improvements[0] > 10 * improvements[1] > 0


@pytest.mark.parametrize("power", [0, 0.1, 0.5])
def test_invscaling_divides_the_rate_by_a_power_of_the_rows_seen(power):
    """With small steps on a full batch, the loss decreases in proportion to the rate."""
    improvements = compute_improvements(
        fit_classifier(**FULL_BATCH_SGD, learning_rate="invscaling", power_t=power, max_iter=4)
    )
    np.testing.assert_allclose(
        improvements / improvements[0], np.array([1, 301, 601.0]) ** -power, rtol=0.05
    )


def test_the_rate_decays_unless_it_is_constant():
    for schedule, ratio in (("constant", 1), ("auto", 0)):
        parameters = {"solver": "sgd", "momentum": 0, "batch_size": 300, "learning_rate": schedule}
        improvements = compute_improvements(fit_classifier(**parameters))
        assert improvements[-1] / improvements[0] == pytest.approx(ratio, abs=0.4)


def test_an_adaptive_rate_is_divided_by_five_at_each_stall():
    estimator = fit_classifier(
        **FULL_BATCH_SGD, learning_rate="adaptive", tol=1, n_iter_no_change=1
    )
    improvements = compute_improvements(estimator)
    np.testing.assert_allclose(improvements[3::2] / improvements[1:-2:2], 1 / 5, rtol=0.05)
    assert estimator.n_iter_ == 1 + 2 * 7  # seven rates, down to the first below 1e-6


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("schedule", ["auto", "constant", "invscaling", "adaptive"])
def test_any_schedule_makes_one_training_objective(monkeypatch, schedule, early_stopping):
    row_counts, initialize = [], Objective.__init__

    def record_row_count(self, *arguments, **options):
        initialize(self, *arguments, **options)
        row_counts.append(self.rows)

    monkeypatch.setattr(Objective, "__init__", record_row_count)
    estimator = fit_classifier(
        solver="sgd", learning_rate=schedule, tol=1, early_stopping=early_stopping
    )
    assert estimator.n_iter_ > 11 and row_counts == ([270, 30] if early_stopping else [300])


def test_a_parameter_that_the_solver_does_not_use_is_ignored():
    grid = {"learning_rate": ["constant", "invscaling", "adaptive"], "momentum": [0.5, 0.9]}
    for solver, extra in (("lbfgs", {"learning_rate_init": [0.1]}), ("adam", {"max_fun": [1]})):
        plain = flatten_weights(fit_classifier(solver=solver, learning_rate="constant", max_iter=3))
        for unused in ParameterGrid(grid | extra | {"validation_fraction": [0.5]}):
            np.testing.assert_array_equal(
                flatten_weights(fit_classifier(solver=solver, max_iter=3, **unused)), plain
            )


@pytest.mark.filterwarnings("error")
def test_a_single_class_is_learned():
    assert MLPClassifier(random_state=0).fit(X[:30], ["same"] * 30).loss_ < 1e-4
    estimator = make_classifier().fit(X, ["same"] * 300)
    assert estimator.predict(X[:2]).tolist() == ["same"] * 2 and estimator.classes_.tolist() == [
        "same"
    ]
    np.testing.assert_array_equal(estimator.predict_proba(X[:2]), 1)
    Y = np.c_[y, np.ones(300, int)]
    assert MultiOutputClassifier(make_classifier()).fit(X, Y).score(X, Y) > 0.85


def test_the_poisson_loss_with_a_linear_network_is_the_poisson_regression():
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0] / 2 + 3))
    expected = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky").fit(X, counts)
    estimator = MLPRegressor(
        loss="poisson", hidden_layer_sizes=(), alpha=0, tol=1e-9, solver="lbfgs", random_state=0
    )
    np.testing.assert_allclose(estimator.fit(X, counts).predict(X), expected.predict(X), rtol=1e-3)
    assert estimator.out_activation_ == "exp"
    with pytest.raises(ValueError, match="at least 0"):
        estimator.fit(X, counts - 20)


@pytest.mark.parametrize("seed", range(3))
def test_an_initial_plateau_is_not_convergence(seed):
    x = np.random.default_rng(seed).uniform(-1.7, 1.7, (300, 1))
    wave = np.sin(6 * x[:, 0] + 1)
    estimator = MLPRegressor(solver="lbfgs", activation="tanh", alpha=1e-4, max_iter=1000)
    assert estimator.set_params(random_state=seed).fit(x, wave).score(x, wave) > 0.99


def test_a_pickle_has_the_optimizer_state_only_if_it_is_reusable():
    plain, warm = (
        MLPClassifier(random_state=0, warm_start=w, solver="lbfgs") for w in (False, True)
    )
    weights = flatten_weights(plain.fit(X, y)).nbytes
    assert len(pickle.dumps(plain)) < 2 * weights < 5 * weights < len(pickle.dumps(warm.fit(X, y)))


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("weights", [None, np.arange(300) % 4])
def test_the_score_is_scikit_learns(task, weights):
    target = TARGETS[task]
    estimator = get_estimator_classes(task)[0](hidden_layer_sizes=4, alpha=1, max_iter=3).fit(
        X, target
    )
    metric = metrics.r2_score if target.dtype.kind == "f" else metrics.accuracy_score
    expected = metric(target, estimator.predict(X), sample_weight=weights)
    assert estimator.score(X, target.tolist(), weights) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        estimator.score(X, target[:1])


def test_input_on_a_second_gpu_stays_there(backend):
    cupy = pytest.importorskip("cupy")
    if backend.name == "cpu" or cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        device_arrays = cupy.asarray(X[:60]), cupy.asarray(y[:60])
    estimator = make_classifier(early_stopping=True, max_iter=3, alpha=1).fit(*device_arrays)
    logarithms = estimator.predict_log_proba(device_arrays[0])
    assert logarithms.device.id == 1 and len(estimator.validation_scores_) == 3
    np.testing.assert_allclose(logarithms.get(), estimator.predict_log_proba(X[:60]), atol=1e-5)
