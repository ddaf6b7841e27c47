"""The optimizers on networks: the K-FAC preconditioner, minibatches and resuming a run."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

import gpubp
from gpubp.backends.cpu import updates
from gpubp.backends.host import to_numpy
from gpubp.network.backprop import Network
from gpubp.network.dropout import Dropout, make_dropout_mask
from gpubp.network.kfac import KFAC
from gpubp.optimize.problem import Batch
from gpubp.utils.arrays import skip_fusion
from tests import oracle

LAYERS = (6, 8, 3)


def make_objective(backend="cpu", rows=50, lam=1.0, **options):
    params, X, Y = oracle.make_random_case(LAYERS, rows, "softmax")
    return gpubp.Objective(LAYERS, X, Y, lam, "tanh", "softmax", backend, **options), params


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lbfgs", {}),
        ("lbfgs", {"precondition": False, "history": 4}),
        ("gd", {"momentum": 0.5}),
        ("gd", {"learning_rate": 0.1, "momentum": 0.5}),
        ("adam", {"batch_size": 16, "dropout": 0.2, "warmup_epochs": 2, "decay_epochs": 20}),
        ("sgd", {"batch_size": 16}),
    ],
)
def test_twenty_runs_of_one_iteration_equal_one_of_twenty(backend, method, settings):
    objective, params = make_objective(backend, rows=700)
    uninterrupted = gpubp.minimize(objective, params, method, 20, **settings)
    run = first = gpubp.minimize(objective, params, method, 1, **settings)
    for _ in range(19):
        run = gpubp.minimize(objective, run, max_iter=1)
    assert (run.history, run.evaluations) == (uninterrupted.history, uninterrupted.evaluations)
    np.testing.assert_array_equal(to_numpy(run.params), to_numpy(uninterrupted.params))
    assert gpubp.minimize(objective, first, max_iter=19).history == uninterrupted.history


def test_a_run_continues_on_another_objective():
    objective, params = make_objective(lam=0.01)
    regularized, _ = make_objective(lam=30)
    run = gpubp.minimize(regularized, gpubp.minimize(objective, params, max_iter=30), max_iter=100)
    assert run.cost == pytest.approx(gpubp.minimize(regularized, params).cost, rel=1e-5)


def test_kfac_needs_a_third_of_the_evaluations(backend):
    X, y = load_digits(return_X_y=True)
    layers = (64, 32, 10)
    objective = gpubp.Objective(layers, np.float32(X / 16), gpubp.one_hot(y), 1, backend=backend)
    reference = gpubp.minimize(
        objective, gpubp.init_params(layers), max_iter=120, precondition=False
    )
    run = gpubp.minimize(objective, gpubp.init_params(layers), target_cost=reference.cost)
    assert run.reason == "target_cost" and run.evaluations < reference.evaluations / 3
    assert run.params.dtype == np.float32 and run.cost == float(objective(run.params)[0])


def test_kfac_solve_inverts_the_kronecker_product():
    rng = np.random.default_rng(0)
    a, G, V = rng.normal(3, 1, (50, 4)), np.cov(rng.normal(size=(2, 50))), rng.normal(size=(5, 2))
    factors = [a.mean(0)[None], np.linalg.inv(np.cov(a.T, bias=True)), np.linalg.inv(G)]
    A = np.c_[np.ones(50), a].T @ np.c_[np.ones(50), a] / 50
    kfac = KFAC(Network(np, "relu", "squared"), skip_fusion, [], None)
    np.testing.assert_allclose(np.kron(A, G) @ kfac.solve(factors, [V]), V.ravel())


DEGENERATE_INPUTS = {
    "constant columns": lambda X: np.c_[X[:, :3], np.full((len(X), 3), 7.0)],
    "all zero": lambda X: 0 * X,
    "duplicated columns": lambda X: X[:, [0, 0, 0, 1, 1, 2]],
    "badly scaled columns": lambda X: X * [1e-3, 1, 1, 10, 100, 1e3],
    "few rows": lambda X: X[:4],
    "very wide": lambda X: np.tile(X, 400) / 20,
}


@pytest.mark.parametrize("name", DEGENERATE_INPUTS)
@pytest.mark.parametrize(
    ("activation", "loss", "lam"),
    [
        ("sigmoid", "logistic", 0),
        ("relu", "softmax", 1),
        ("tanh", "squared", 0),
        ("identity", "squared", 10),
    ],
)
def test_kfac_handles_degenerate_inputs(name, activation, loss, lam):
    _, X, Y = oracle.make_random_case(LAYERS, 120, loss)
    X = DEGENERATE_INPUTS[name](X).astype(np.float32)
    layers, weights = (X.shape[1], 8, 8, 3), np.arange(len(X)) % 3
    objective = gpubp.Objective(
        layers, X, Y[: len(X)], lam, activation, loss, sample_weight=weights
    )
    start = gpubp.init_params(layers)
    run, reference = (
        gpubp.minimize(objective, start, max_iter=60, precondition=p) for p in (True, False)
    )
    assert run.cost <= 1.15 * reference.cost + 1e-3
    assert np.all(np.diff(run.history) <= 1e-6 * np.array(run.history[:-1]))


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_updates_match_the_published_rule(backend, method):
    params, X, Y = oracle.make_random_case(LAYERS, 50, "softmax")
    objective, _ = make_objective(backend)
    run = gpubp.minimize(
        objective, params, method, 2, batch_size=16, learning_rate=0.01, shuffle=False
    )
    m = v = 0
    for t, start in enumerate([0, 16, 32, 48] * 2, start=1):
        x, y = X[start : start + 16], Y[start : start + 16]
        _, g = oracle.cost_and_gradient(params, LAYERS, x, y, len(x) / 50, "tanh", "softmax")
        if method == "sgd":
            params = params - 0.01 * (m := 0.9 * m + g)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            params = params - 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(to_numpy(run.params), params, atol=1e-12)


def test_adam_matches_pytorch():
    torch = pytest.importorskip("torch")
    from benchmarks import cases, peers

    params, X, Y = oracle.make_random_case(LAYERS, 50, "softmax")
    case = cases.Case(LAYERS, X, Y, 1.0, "tanh", "softmax")
    leaves, X, Y, loss, penalty = peers.make_torch_model(case, params, "cpu")
    optimizer = torch.optim.Adam(leaves, lr=0.01)
    for rows in torch.arange(50).split(16) * 3:
        optimizer.zero_grad()
        (loss(X[rows], Y[rows]) + penalty()).backward()
        optimizer.step()
    run = gpubp.minimize(
        make_objective()[0], params, "adam", 3, batch_size=16, learning_rate=0.01, shuffle=False
    )
    for actual, expected in zip(
        peers.list_weights_and_biases(case, run.params), leaves, strict=True
    ):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-12)


def test_shuffling_is_seeded_and_visits_every_row_once(backend):
    objective, params = make_objective(backend)
    history, same_seed, other_seed = (
        gpubp.minimize(objective, params, "sgd", 2, batch_size=16, seed=seed).history
        for seed in (1, 1, 2)
    )
    assert history == same_seed != other_seed
    frozen_run = gpubp.minimize(objective, params, "sgd", 1, batch_size=16, learning_rate=1e-300)
    assert frozen_run.cost == pytest.approx(float(objective(params)[0]), abs=1e-12)


def test_learning_rate_warmup_and_decay():
    trajectory = [0.0]

    def record_params(progress):
        trajectory.append(progress.params[0])

    settings = {"learning_rate": 1, "momentum": 0, "warmup_epochs": 2, "decay_epochs": 6}
    run = gpubp.minimize(lambda x: (0.0, -np.ones(1)), [0.0], "sgd", 99, record_params, **settings)
    assert np.diff(trajectory).tolist() == [0.5, 1, 1, 0.75, 0.5, 0.25] and "decayed" in run.stop


def test_training_tolerates_zero_weight_batches(backend):
    objective, params = make_objective(backend, lam=0, sample_weight=np.arange(50) >= 32)
    run = gpubp.minimize(objective, params, "adam", 30, batch_size=16, shuffle=False)
    assert float(objective(run.params)[0]) < float(objective(params)[0])


def test_dropout_gradient_matches_finite_differences():
    objective, params = make_objective()

    def evaluate_batch(params, dropout=0.4):
        batch, gradients = Batch(np.arange(20), np.array([5], np.uint32), dropout), []
        accumulators = np.zeros(1), np.zeros(1, int)
        J, *_ = objective.apply_update(
            lambda xp, grad, _: gradients.append(grad), batch, accumulators, params
        )
        return J[0], gradients[0]

    assert gpubp.check_gradient(evaluate_batch, params).relative_difference < 1e-8
    assert evaluate_batch(params)[0] != evaluate_batch(params, 0)[0]


def test_dropout_masks_are_unbiased_and_uncorrelated():
    rows, units = np.arange(20_000)[:, None], np.arange(1, 41, dtype=np.uint32)
    first, second = (
        make_dropout_mask(np, Dropout.from_rate(0.7, rows, units, key), float) for key in (0, 1)
    )
    assert abs(first.mean(0) - 1).max() < 0.05 and (first > 0).mean() == pytest.approx(0.3, 0.01)
    correlations = np.corrcoef(np.c_[first, second, np.roll(first, 1, 0)].T)
    assert abs(correlations - np.eye(120)).max() < 0.04


def test_inverse_scaling_learning_rate():
    objective, params = make_objective()
    scheduled = gpubp.minimize(objective, params, "sgd", 2, learning_rate=0.5, inverse_power=0.5)
    first = gpubp.minimize(objective, params, "sgd", 1, learning_rate=0.5)
    second = gpubp.minimize(objective, first, max_iter=1, learning_rate=0.5 / 51**0.5)
    np.testing.assert_allclose(scheduled.params, second.params, atol=1e-14)


@pytest.mark.parametrize("method", ["lbfgs", "adam"])
def test_ensemble_training_matches_separate_training(backend, method):
    _, X, Y = oracle.make_random_case(LAYERS, 200, "softmax")
    starts = [gpubp.init_params(LAYERS, seed) for seed in range(3)]
    weights = [np.arange(200) % 3 != fold for fold in range(3)]

    def compute_final_cost(start, **options):
        objective = gpubp.Objective(LAYERS, X, Y, 8, "tanh", "softmax", backend, **options)
        return gpubp.minimize(objective, start, method, 25).cost

    ensemble_cost = compute_final_cost(np.concatenate(starts), members=3, sample_weight=weights)
    separate_cost = sum(
        compute_final_cost(start, sample_weight=w) for start, w in zip(starts, weights, strict=True)
    )
    assert ensemble_cost == pytest.approx(separate_cost, rel=1e-3 if method == "lbfgs" else 1e-10)


def test_nested_run_in_a_callback_is_independent(backend):
    objective, params = make_objective(backend, rows=700)
    separate_runs = [gpubp.minimize(objective, start, max_iter=14) for start in (params, -params)]
    inner = []

    def run_nested(progress):
        if progress.iteration == 11:
            inner.append(gpubp.minimize(objective, -params, max_iter=14))

    outer = gpubp.minimize(objective, params, "lbfgs", 14, run_nested)
    assert [outer.history, inner[0].history] == [run.history for run in separate_runs]
    uninterrupted = gpubp.minimize(objective, params, max_iter=20)
    assert gpubp.minimize(objective, separate_runs[0], max_iter=6).history == uninterrupted.history


@pytest.mark.parametrize("lam", [0, 1])
@pytest.mark.parametrize(
    ("method", "settings", "dtype"),
    [("adam", {}, "float32"), ("sgd", {"nesterov": True}, "float64")],
)
def test_compiled_update_is_bit_identical_to_numpy(monkeypatch, method, settings, dtype, lam):
    pytest.importorskip("numba")

    def run_twice(break_even_elements):
        monkeypatch.setattr(updates, "_BREAK_EVEN_ELEMENTS", break_even_elements)
        monkeypatch.setattr(updates, "loops", updates.LoopCache())
        objective, params = make_objective(lam=lam, dtype=dtype)
        first = gpubp.minimize(objective, params, method, 5, batch_size=8, **settings)
        return gpubp.minimize(objective, first, max_iter=5), list(updates.loops._loops.values())

    monkeypatch.setattr(updates, "_MIN_VECTOR_SIZE", 1)
    reference, reference_loops = run_twice(np.inf)
    switched, loops = run_twice(83 * 7 * 8)  # break-even is reached in the second run
    assert not reference_loops and len(loops) == 1 and all(loops)
    assert switched.history == reference.history
    np.testing.assert_array_equal(switched.params, reference.params)


def test_a_short_run_does_not_load_numba():
    code = "import sys, gpubp as g; g.train(*g.load_digits(), 100, 'adam', 2); print(*sys.modules)"
    assert "numba" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_convergence_window_resets_after_set_penalty():
    objective, params = make_objective(lam=0.01)
    first = run = gpubp.minimize(objective, params, max_iter=30)
    objective.set_penalty(3)
    uninterrupted = gpubp.minimize(objective, first, max_iter=20)
    for _ in range(20):
        run = gpubp.minimize(objective, run, max_iter=1)
    assert run.history == uninterrupted.history and uninterrupted.iterations == 50

    converged = gpubp.minimize(objective, params, "adam", 2000, tol=1e-3, learning_rate=0.05)
    objective.set_penalty(0.01)
    assert converged.reason == "converged"
    assert gpubp.minimize(objective, converged, max_iter=2000, tol=1e-3).cost < converged.cost / 3


def test_a_callback_may_change_the_penalty_but_not_the_parameters():
    (objective, params), (regularized, _) = make_objective(lam=0.01), make_objective(lam=3)

    def mutate_state(progress):
        progress.params[:] = 0
        if progress.iteration == 15:
            objective.set_penalty(3)

    run = gpubp.minimize(objective, params, max_iter=300, callback=mutate_state)
    assert run.cost == objective(run.params)[0]
    assert run.cost == pytest.approx(gpubp.minimize(regularized, params).cost, rel=0.02)
