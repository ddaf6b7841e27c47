"""`gpubp.train` with its defaults, against scikit-learn's MLP, and on Fashion-MNIST."""

import warnings

import numpy as np

import gpubp
from benchmarks import cases, datasets
from benchmarks.harness import format_duration, print_heading, print_row, run_isolated, time_call


def fit_and_score(library, name):
    """Return the row count, and the mean training time and test score over 75:25 splits."""
    from sklearn import metrics, model_selection, neural_network, pipeline, preprocessing

    warnings.simplefilter("ignore")
    regression = name in datasets.REGRESSION
    X, y = (datasets.CLASSIFICATION | datasets.REGRESSION)[name]()

    def fit(X, y, seed):
        if library == "gpubp":
            return gpubp.train(X, y, seed=seed, backend="cpu", verbose=False)
        estimator_class = (
            neural_network.MLPRegressor if regression else neural_network.MLPClassifier
        )
        estimator = estimator_class(random_state=seed)
        return pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(X, y)

    fit(X[:: len(X) // 50], y[:: len(X) // 50], 0)
    results = []
    for seed in range(100, 110 if len(X) < 1000 else 103 if len(X) < 10_000 else 101):
        X_train, X_test, y_train, y_test = model_selection.train_test_split(X, y, random_state=seed)
        seconds, model = time_call(lambda: fit(X_train, y_train, seed))  # noqa: B023
        score = metrics.r2_score if regression else metrics.accuracy_score
        results.append((seconds, score(y_test, model.predict(X_test))))
    return len(X), *np.mean(results, axis=0)


def measure_fashion_mnist(**settings):
    X, y = cases.load_fashion()
    gpubp.train(X[:1000], y[:1000], solver="adam", max_iter=1, backend="cpu", verbose=False)
    seconds, model = time_call(lambda: gpubp.train(X, y, backend="cpu", verbose=False, **settings))
    return seconds, gpubp.evaluate(model, *cases.load_fashion("t10k")).figures["accuracy"]


def main():
    print_heading(
        "Test accuracy or R2 with default settings, and training time.",
        "data, rows",
        "gpubp",
        "scikit-learn",
        "gpubp's time",
        "scikit-learn's time",
        "ratio",
    )
    for name in datasets.CLASSIFICATION | datasets.REGRESSION:
        row_count, seconds, score = run_isolated(fit_and_score, "gpubp", name)
        _, peer_seconds, peer_score = run_isolated(fit_and_score, "sklearn", name)
        print_row(
            f"{name}, {row_count:,}",
            f"{score:.3f}",
            f"{peer_score:.3f}",
            format_duration(seconds),
            format_duration(peer_seconds),
            f"{peer_seconds / seconds:.1f}",
        )

    print_heading("Fashion-MNIST.", "run", "test accuracy", "time")
    runs = {
        "defaults": {},
        "hidden=(256, 128)": {"hidden": (256, 128)},
        "the same for 5 epochs": {"hidden": (256, 128), "solver": "adam", "max_iter": 5},
    }
    for name, settings in runs.items():
        seconds, accuracy = run_isolated(measure_fashion_mnist, **settings)
        print_row(name, f"{accuracy:.2%}", format_duration(seconds))
