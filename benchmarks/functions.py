"""Synthetic data sets with known ground truth. Each returns X, y, X_test and y_test."""

import numpy as np

import gpubp
from benchmarks.harness import format_duration, print_heading, print_row, time_call

TEST_ROWS = 2000


def _split_train_test(X, y, train_row_count):
    return X[:train_row_count], y[:train_row_count], X[train_row_count:], y[train_row_count:]


def make_sine(rng):
    X = rng.random((200 + TEST_ROWS, 1))
    return _split_train_test(X, np.sin(6 * np.pi * X[:, 0]), 200)


def make_franke(rng):
    X = rng.random((500 + TEST_ROWS, 2))
    a, b = 9 * X.T
    y = (
        0.75 * np.exp(-((a - 2) ** 2 + (b - 2) ** 2) / 4)
        + 0.75 * np.exp(-((a + 1) ** 2) / 49 - (b + 1) / 10)
        + 0.5 * np.exp(-((a - 7) ** 2 + (b - 3) ** 2) / 4)
        - 0.2 * np.exp(-((a - 4) ** 2) - (b - 7) ** 2)
    )
    return _split_train_test(X, y, 500)


def make_chessboard(rng):
    X = rng.uniform(0, 4, (1000 + TEST_ROWS, 2))
    return _split_train_test(X, np.floor(X).sum(axis=1) % 2 == 1, 1000)


def make_hourly_series(rng):
    """Return nine months for training and three for testing. Workdays have rush-hour peaks."""
    import pandas as pd

    times = pd.date_range("2023-01-01", periods=365 * 24, freq="h")
    hour, is_workday = times.hour.to_numpy(), times.day_of_week < 5
    rush_hour_peaks = np.exp(-((hour - 8) ** 2) / 4) + np.exp(-((hour - 17) ** 2) / 4)
    y = (
        3 * np.sin(np.pi * hour / 24)
        + 4 * rush_hour_peaks * is_workday
        + rng.normal(0, 0.4, len(times))
    )
    return _split_train_test(pd.DataFrame({"time": times}), y, 273 * 24)


def make_linear(rng):
    X = rng.normal(size=(300 + TEST_ROWS, 3))
    return _split_train_test(
        X, 3 * X[:, 0] + 2 * X[:, 1] + X[:, 2] + rng.normal(0, 0.5, len(X)), 300
    )


def make_linear_with_sentinel(rng):
    X, *rest = make_linear(rng)
    X[5, 0] = 99999
    return X, *rest


def make_embeddings(rng, class_count=100, row_count=1000):
    """Return unit vectors of 768 dimensions, scattered widely around one center for each class."""
    y = rng.integers(class_count, size=row_count + TEST_ROWS)
    X = rng.normal(0, 0.2, (class_count, 768))[y] + rng.normal(size=(len(y), 768))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return _split_train_test(X.astype(np.float32), y.astype(str), row_count)


def make_extrapolated_line(rng):
    """Return y = 3x with noise, for x up to 100 in training and from 300 to 1,000 in testing."""
    X = np.r_[rng.uniform(0, 100, 200), rng.uniform(300, 1000, TEST_ROWS)][:, None]
    return _split_train_test(X, 3 * X[:, 0] + rng.normal(0, 5, len(X)), 200)


def make_date_trend(rng):
    """Return two years of a linear trend with a weekly cycle, and the next two for testing."""
    import pandas as pd

    days = pd.date_range("2020-01-06", periods=1460)
    y = 1.5 * np.arange(len(days)) + 30 * (days.day_of_week >= 5) + rng.normal(0, 10, len(days))
    return _split_train_test(pd.DataFrame({"day": days}), y, 730)


# Smooth, noise-free functions on the unit cube.
SIMULATORS = {
    "ideal gas": lambda a, b, c: (1 + 4 * a) * (200 + 300 * b) / (1 + 4 * c),
    "Gaussian": lambda *x: np.exp(-4 * np.sum((np.array(x) - 0.5) ** 2, axis=0)),
    "Friedman": lambda a, b, c: 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2,
    "damped oscillator": lambda a, b, c: np.exp(-2 * a * c) * np.cos(6 * (1 + b) * c),
    "Ishigami": lambda a, b, c: (
        7 * np.sin(2 * np.pi * b) ** 2
        - np.sin(2 * np.pi * a) * (1 + 0.1 * (np.pi * (2 * c - 1)) ** 4)
    ),
}


def compute_relative_error(simulator, seed=0):
    """Return the test RMSE over the target's standard deviation, after training on 500 rows."""
    X = np.random.default_rng(seed).random((500 + TEST_ROWS, 3))
    X, y, X_test, y_test = _split_train_test(X, simulator(*X.T), 500)
    errors = gpubp.train(X, y, verbose=False).predict(X_test) - y_test
    return np.sqrt(np.mean(errors**2)) / y_test.std()


CASES = {
    "three periods of a sine, 200 points": make_sine,
    "Franke's function, 500 points": make_franke,
    "a 4x4 chessboard, 1,000 points": make_chessboard,
    "the next quarter of an hourly series": make_hourly_series,
    "a line, 300 rows": make_linear,
    "the same with one value of 99999": make_linear_with_sentinel,
    "a line, 2 to 9 ranges beyond the training rows": make_extrapolated_line,
    "the next two years of a linear trend": make_date_trend,
    "100 classes of embeddings, 1,000 rows": make_embeddings,
}


def compute_score(case, seed=0, **settings):
    """Return the R2 or the accuracy on the test set."""
    X, y, X_test, y_test = case(np.random.default_rng(seed))
    metrics = gpubp.evaluate(gpubp.train(X, y, verbose=False, **settings), X_test, y_test).figures
    return metrics.get("r2", metrics.get("accuracy"))


def main(seed_count=3):
    print_heading("R2 or accuracy with the defaults.", "data", "mean", "worst seed", "time")
    for name, case in CASES.items():
        seconds, scores = time_call(
            lambda case=case: [compute_score(case, seed) for seed in range(seed_count)]
        )
        print_row(
            name,
            f"{np.mean(scores):.4f}",
            f"{min(scores):.4f}",
            format_duration(seconds / seed_count),
        )
    print_heading("Relative error on noise-free functions.", "function", "mean", "worst seed")
    for name, simulator in SIMULATORS.items():
        errors = [compute_relative_error(simulator, seed) for seed in range(seed_count)]
        print_row(name, f"{np.mean(errors):.2%}", f"{max(errors):.2%}")
