"""L-BFGS with the K-FAC preconditioner (the default) versus unpreconditioned L-BFGS."""

import statistics

import numpy as np
from sklearn import datasets as sklearn_datasets

import gpubp
from benchmarks import datasets
from benchmarks.cases import Case
from benchmarks.harness import format_duration, print_heading, print_row, run_isolated, time_call

REAL_DATASETS = datasets.CLASSIFICATION | datasets.REGRESSION
SYNTHETIC_DATASETS = {
    "Friedman 3": lambda: sklearn_datasets.make_friedman3(6000, noise=0.05, random_state=1),
    "Hastie 10.2": lambda: sklearn_datasets.make_hastie_10_2(250_000, random_state=1),
}
PROBLEMS = [
    ("iris", (12,), 0.3, "sigmoid", "softmax"),
    ("penguins (sex)", (16, 8), 2, "tanh", "logistic"),
    ("auto mpg", (24,), 10, "tanh", "squared"),
    ("election 1996", (16,), 5, "relu", "logistic"),
    ("breast cancer", (40, 20), 0.5, "tanh", "logistic"),
    ("health insurance", (20, 20), 2, "relu", "squared"),
    ("8x8 digits", (48, 32, 24, 16), 0.1, "relu", "softmax"),
    ("8x8 digits", (24,), 1, "identity", "logistic"),
    ("Friedman 3", (24, 24, 24), 0, "tanh", "squared"),
    ("affairs", (32,), 3, "sigmoid", "logistic"),
    ("diamonds", (32, 16), 1, "relu", "squared"),
    ("Hastie 10.2", (16,), 0.01, "sigmoid", "logistic"),
]


def measure_problem(name, hidden, lam, activation, loss):
    """Return the row count, the layers and, per seed, both methods' times, costs and scores."""
    X, y = (REAL_DATASETS | SYNTHETIC_DATASETS)[name]()
    X = ((X - X.mean(0)) / np.maximum(X.std(0), 0.1 * np.ptp(X, axis=0) + 1e-9)).astype("float32")
    y = (y - y.mean()) / y.std() if loss == "squared" else np.unique(y, return_inverse=True)[1]
    Y = y[:, None] if loss == "squared" or y.max() == 1 else gpubp.one_hot(y)
    test_mask = np.arange(len(y)) % 5 == 0 if len(y) > 150 else np.zeros(150, bool)
    case = Case(
        (X.shape[1], *hidden, Y.shape[1]), X[~test_mask], Y[~test_mask], lam, activation, loss
    )
    classes = None if loss == "squared" else range(y.max() + 1)

    def time_minimize(seed, **options):
        def fit():
            return gpubp.minimize(gpubp.Objective(*case, "cpu"), case.make_params(seed), **options)

        return min((time_call(fit) for _ in range(3 if len(y) < 10_000 else 1)), key=lambda r: r[0])

    def compute_score(result):
        thetas = gpubp.roll(result.params, case.layers)
        model = gpubp.Model.from_thetas(thetas, classes, activation, loss)
        metrics = (
            gpubp.evaluate(model, X[test_mask], y[test_mask]).figures if test_mask.any() else {}
        )
        return metrics.get("accuracy", metrics.get("r2", np.nan))

    results = []
    for seed in range(3):
        plain_seconds, plain = time_minimize(seed, precondition=False)
        seconds, kfac = time_minimize(seed, target_cost=plain.cost * (1 + 1e-5), max_iter=1000)
        seconds_to_target = seconds if kfac.reason == "target_cost" else np.inf
        results.append(
            (
                plain_seconds,
                seconds_to_target,
                plain.cost,
                kfac.cost,
                compute_score(plain),
                compute_score(kfac),
            )
        )
    return len(case.X), case.layers, results


def main():
    print_heading(
        "Time to the cost that plain L-BFGS has after 200 iterations (float32, three seeds).",
        "data, rows",
        "network, lam",
        "plain",
        "plain / K-FAC, per seed",
        "cost: plain, K-FAC",
        "test score: plain, K-FAC",
    )
    for name, hidden, lam, activation, loss in PROBLEMS:
        row_count, layers, results = run_isolated(
            measure_problem, name, hidden, lam, activation, loss
        )
        plain_seconds, _, *medians = map(statistics.median, zip(*results, strict=True))
        ratios = [
            f"{plain_time / kfac_time:.1f}"
            if kfac_time < np.inf
            else f"ends {J / target_cost - 1:.2%} higher"
            for plain_time, kfac_time, target_cost, J, *_ in results
        ]
        print_row(
            f"{name}, {row_count:,}",
            f"{'-'.join(map(str, layers))} {activation}, {lam}",
            format_duration(plain_seconds),
            ", ".join(ratios),
            "{:.4g}, {:.4g}".format(*medians[:2]),
            "{:.3f}, {:.3f}".format(*medians[2:]).replace("nan, nan", "-"),
        )
