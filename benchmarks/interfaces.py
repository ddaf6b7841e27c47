"""Every function, estimator method and command versus its fastest peer, worst ratio first."""

import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import gpubp
from benchmarks import cases, peers
from benchmarks.harness import (
    filter_installed,
    format_duration,
    print_heading,
    print_row,
    run_isolated,
    time_call,
)
from gpubp.utils.logs import suppress_messages

SHAPES = {
    "tiny": (37, (3, 5, 2)),
    "medium": (3001, (50, 70, 7)),
    "large": (30_011, (50, 70, 7)),
    "one feature": (10_007, (1, 40, 3)),
    "20,000 features": (503, (20_000, 30, 4)),
    "1,000 classes": (5003, (60, 90, 1000)),
    "eight hidden layers": (4001, (30, *[48] * 8, 5)),
}
STORAGE = {
    "Fortran order": np.asfortranarray,
    "integers": lambda X: (20 * X).astype(np.int16),
    "read-only": lambda X: np.broadcast_to(X, X.shape),
}
SIZES = ("tiny", "medium", "large")
# Maps an interface to the peer job that it is compared with, where the names differ.
PEER_JOBS = {
    "cost_and_gradient": "Objective",
    "train": "MLPClassifier.fit",
    "train, hidden given": "MLPClassifier.fit",
    "importance, default model": "importance",
    "Model.predict": "MLPClassifier.predict",
    "Model.predict, hidden given": "MLPClassifier.predict",
    "gpubp predict --keep --spread": "gpubp predict",
}
LONG_CALL_SECONDS = 1.2  # a longer call is timed without warm-up
MIN_WARMUP_SECONDS = 0.12  # BLAS threads spin-wait this long after the data is built
WARMUP_CALL_COUNT = 20  # enough for a fast function to be recorded or compiled
MEASUREMENT_SECONDS = 0.1  # the total duration of the timed calls


def make_bag_of_words(rows=6007, words=15_000, classes=4, length=60):
    """Return sparse word counts, with slightly different frequencies per class, and labels."""
    rng = np.random.default_rng(2)
    word_weights = rng.lognormal(0, 0.5, (classes, words)) / np.arange(1, words + 1)
    word_indices = np.stack(
        [rng.choice(words, (rows, length), p=p / p.sum()) for p in word_weights]
    )
    y = np.arange(rows) % classes
    coordinates = np.repeat(np.arange(rows), length), word_indices[y, np.arange(rows)].ravel()
    return scipy.sparse.csr_array(
        (np.ones(rows * length, np.float32), coordinates), (rows, words)
    ), y


def make_classification(rows, layers):
    """Return float64 Gaussian clusters and their labels."""
    rng = np.random.default_rng(1)
    y = np.arange(rows) % layers[-1]
    return rng.normal(size=(rows, layers[0])) + rng.normal(size=(layers[-1], layers[0]))[y] / 2, y


# Each iter_*_jobs function yields (interface, input name, call) for the jobs of one library.


def iter_gradient_jobs(library):
    for name in [*SHAPES, *STORAGE]:
        case = cases.make_random_case(*SHAPES.get(name, SHAPES["medium"]))
        stored = case._replace(X=STORAGE.get(name, np.asarray)(case.X))
        start = case.make_params()
        if library == "gpubp":
            yield "Objective", name, partial(gpubp.Objective(*stored, "cpu"), start)
            if name in SIZES:
                yield "cost_and_gradient", name, partial(gpubp.cost_and_gradient, start, *case)
        else:  # the peer's dtype conversion is not timed
            gradient = getattr(peers, f"make_{library}_gradient")(stored.astype("float32"), "cpu")
            gradient()  # triggers JIT compilation
            yield "Objective", name, gradient


def iter_estimator_jobs(library):
    from sklearn import neural_network

    module = gpubp if library == "gpubp" else neural_network
    X, y = make_bag_of_words()
    estimator = module.MLPClassifier((40,), random_state=0)
    yield "MLPClassifier.fit", "sparse text", partial(estimator.fit, X, y)
    yield "MLPClassifier.predict", "sparse text", partial(estimator.predict, X)
    for name in [*SHAPES, *STORAGE]:
        rows, layers = SHAPES.get(name, SHAPES["medium"])
        X, y = make_classification(rows, layers)
        X = STORAGE.get(name, np.asarray)(X)
        estimator = module.MLPClassifier(layers[1:-1], random_state=0)
        yield "MLPClassifier.fit", name, partial(estimator.fit, X, y)
        yield "MLPClassifier.predict", name, partial(estimator.predict, X)
        if library == "gpubp":
            train = partial(gpubp.train, X, y, layers[1:-1], task="classification")
            yield "train, hidden given", name, train
        if name in SIZES:
            incremental = module.MLPClassifier(layers[1:-1], random_state=0)
            incremental.partial_fit(X, y, classes=np.unique(y))
            yield "MLPClassifier.partial_fit", name, partial(incremental.partial_fit, X, y)
            yield "MLPClassifier.score", name, partial(estimator.score, X, y)
            yield from (iter_gpubp_model_jobs if library == "gpubp" else iter_sklearn_model_jobs)(
                name, estimator, X, y
            )
        if name == "medium":
            for size, batch in make_batches(X):
                yield "MLPClassifier.predict", size, partial(estimator.predict, batch)
            regressor = module.MLPRegressor(random_state=0)
            yield "MLPRegressor.fit", name, partial(regressor.fit, X, np.sin(X[:, 0]))


def make_batches(X):
    return ("one row", X[:1]), ("100,000 rows", np.resize(X, (100_000, X.shape[1])))


def iter_gpubp_model_jobs(name, estimator, X, y):
    """Yield jobs for the default ensemble, and for a single network like the peer's."""
    trained, single = [], estimator.model_
    yield "train", name, lambda: trained.append(gpubp.train(X, y, task="classification"))
    model = trained[-1]
    yield "Model.predict_proba", name, partial(model.predict_proba, X)
    yield "evaluate", name, partial(gpubp.evaluate, model, X, y)
    if name != "large":
        yield "importance", name, partial(gpubp.importance, single, X, y, repeats=5)
        yield "importance, default model", name, partial(gpubp.importance, model, X, y, repeats=5)
    yield "Model.input_gradient", name, partial(model.input_gradient, X)
    if model.members > 1:
        yield "Model.predict_spread", name, partial(model.predict_spread, X)
    if name == "medium":
        for size, batch in make_batches(X):
            yield "Model.predict", size, partial(model.predict, batch)
            yield "Model.predict, hidden given", size, partial(single.predict, batch)
        yield from iter_file_jobs(model.save, gpubp.load)


def iter_sklearn_model_jobs(name, estimator, X, y):
    import joblib
    from sklearn import inspection, metrics

    yield "Model.predict_proba", name, partial(estimator.predict_proba, X)
    yield "evaluate", name, lambda: metrics.classification_report(y, estimator.predict(X))
    if name != "large":
        compute_importance = partial(
            inspection.permutation_importance, estimator, X, y, n_repeats=5
        )
        yield "importance", name, compute_importance
    if name == "medium":
        yield from iter_file_jobs(partial(joblib.dump, estimator), joblib.load)


def iter_file_jobs(save, load):
    with tempfile.TemporaryDirectory() as directory:
        yield "Model.save", "medium", partial(save, Path(directory, "m"))
        yield "load", "medium", partial(load, Path(directory, "m"))


def iter_encoding_jobs(library):
    """Yield jobs that encode 20 numeric columns with missing values and 5 categorical ones."""
    import pandas as pd
    from sklearn import compose, impute, preprocessing

    for name in SIZES:
        rows, rng = SHAPES[name][0], np.random.default_rng(3)
        numeric = np.where(rng.random((rows, 20)) < 0.05, np.nan, rng.normal(size=(rows, 20)))
        frame = pd.DataFrame(numeric).add_prefix("x")
        categorical = {f"c{j}": rng.choice(["ant", "bee", "fly", "moth"], rows) for j in range(5)}
        steps = (
            (impute.SimpleImputer(add_indicator=True), list(frame)),
            (preprocessing.OneHotEncoder(sparse_output=False), list(categorical)),
        )
        frame = frame.assign(**categorical)
        if library == "gpubp":
            encode = gpubp.train(frame[:500], frame.index[:500] % 2, lam=1, max_iter=1).encode
        else:
            encode = compose.make_column_transformer(*steps).fit(frame[:500]).transform
        yield "Model.encode", name, partial(encode, frame)


def iter_utility_jobs(library):
    from scipy.optimize import check_grad, minimize, rosen, rosen_der
    from sklearn.preprocessing import label_binarize

    def rosenbrock(x):
        return rosen(x), rosen_der(x)

    is_gpubp = library == "gpubp"
    for name in SIZES:
        size = SHAPES[name][0]
        y, x = np.arange(size) % 7, np.linspace(0, 1, size)
        if is_gpubp:
            run = partial(gpubp.minimize, rosenbrock, x, max_iter=50)
            check = partial(gpubp.check_gradient, rosenbrock, x, directions=10)
        else:
            run = partial(
                minimize, rosenbrock, x, jac=True, method="L-BFGS-B", options={"maxiter": 50}
            )
            check = partial(
                call_ten_times, partial(check_grad, rosen, rosen_der, x, direction="random")
            )
        one_hot = gpubp.one_hot if is_gpubp else label_binarize
        yield "one_hot", name, partial(one_hot, y, classes=range(7))
        yield "minimize, any callable", name, run
        yield "check_gradient", name, check


def call_ten_times(call):
    return [call() for _ in range(10)]


def cost_with_unregularized_gradient(params, layers, X, Y, lam):
    """A deliberately incorrect cost function, whose gradient omits the penalty."""
    J, _ = gpubp.cost_and_gradient(params, layers, X, Y, lam)
    return J, gpubp.cost_and_gradient(params, layers, X, Y, 0)[1]


def iter_jobs_without_peer(library):
    case = cases.make_random_case(*SHAPES["medium"])
    thetas = gpubp.roll(case.make_params(), case.layers)
    yield "trace", "medium", partial(gpubp.trace, case.make_params(), *case)
    yield "init_params", "medium", case.start
    yield "roll", "medium", partial(gpubp.roll, case.make_params(), case.layers)
    yield "unroll", "medium", partial(gpubp.unroll, thetas)
    yield "load_digits", "-", gpubp.load_digits
    yield "diagnose", "a correct function", partial(gpubp.diagnose, gpubp.cost_and_gradient)
    yield (
        "diagnose",
        "an incorrect function",
        partial(gpubp.diagnose, cost_with_unregularized_gradient),
    )


def measure_call(call):
    """Return the median duration after warm-up, or the first duration of a long call."""
    first_seconds = time_call(call)[0]
    if first_seconds > LONG_CALL_SECONDS:
        return first_seconds
    warmup_times, times = [first_seconds], []
    while sum(warmup_times) < MIN_WARMUP_SECONDS or (
        len(warmup_times) < WARMUP_CALL_COUNT and first_seconds < MIN_WARMUP_SECONDS / 2
    ):
        warmup_times.append(time_call(call)[0])
    while sum(times) < MEASUREMENT_SECONDS:
        times.append(time_call(call)[0])
    return statistics.median(times)


def measure_jobs(jobs, library):
    warnings.simplefilter("ignore")
    with suppress_messages():
        return {(interface, name): measure_call(call) for interface, name, call in jobs(library)}


PEER_SCRIPT = """
import pickle, sys, pandas
frame = pandas.read_csv("table.csv"); y = frame.pop("y")
if sys.argv[1] == "train":
    from sklearn import neural_network, pipeline, preprocessing
    model = pipeline.make_pipeline(preprocessing.StandardScaler(), neural_network.MLPClassifier())
    pickle.dump(model.fit(frame, y), open("pickle", "wb"))
    sys.exit()
model = pickle.load(open("pickle", "rb"))
if sys.argv[1] == "predict":
    pandas.Series(model.predict(frame)).to_csv(sys.stdout)
elif sys.argv[1] == "evaluate":
    print(model.score(frame, y))
else:
    from sklearn.inspection import permutation_importance
    print(permutation_importance(model, frame, y).importances_mean)
"""


def iter_command_jobs(library):
    """Yield subprocess jobs. A command's peer is a pandas and scikit-learn script."""
    with tempfile.TemporaryDirectory() as directory:

        def make_python_call(*arguments):
            line = [sys.executable, *arguments]
            return partial(subprocess.run, line, cwd=directory, check=True, capture_output=True)

        def make_gpubp_call(line):
            return make_python_call("-m", "gpubp", *line.split())

        for name in SIZES:
            X, y = make_classification(*SHAPES[name])
            header = ",".join([*(f"x{j}" for j in range(X.shape[1])), "y"])
            table = np.c_[X, y]
            np.savetxt(Path(directory, "table.csv"), table, "%.6g", ",", header=header, comments="")
            for command in ["train", "predict", "evaluate"] + ["explain"] * (name != "large"):
                line = "table.csv --out model" if command == "train" else "model table.csv"
                call, script = (
                    make_gpubp_call(f"{command} {line}"),
                    make_python_call("-c", PEER_SCRIPT, command),
                )
                yield f"gpubp {command}", name, call if library == "gpubp" else script
            if library == "gpubp" and name != "large":  # the large input trains no ensemble
                line = "predict model table.csv --keep x0 --spread"
                yield "gpubp predict --keep --spread", name, make_gpubp_call(line)
        if library == "gpubp":
            for line in ("--help", "demo", "check", "export model m.mat", "export model m.onnx"):
                yield f"gpubp {line}", "-", make_gpubp_call(line)


def compare_with_peers(jobs, *libraries):
    """Yield (interface, input name, seconds, fastest peer, peer seconds) for each job."""
    gpubp_times = run_isolated(measure_jobs, jobs, "gpubp")
    peer_times = {
        library: run_isolated(measure_jobs, jobs, library)
        for library in filter_installed(*libraries)
    }
    for (interface, name), seconds in gpubp_times.items():
        job = PEER_JOBS.get(interface, interface), name
        times = {
            library: peer_times[library][job]
            for library in peer_times
            if job in peer_times[library]
        }
        peer = min(times, key=times.get, default="-")
        label = "scipy" if interface.startswith(("minimize", "check_gradient")) else peer
        yield interface, name, seconds, label, times.get(peer)


def print_results(results):
    print_heading(__doc__, "interface", "input", "gpubp", "fastest peer", "peer's time", "ratio")
    for interface, name, seconds, peer, peer_seconds in sorted(
        results, key=lambda r: (r[4] or np.inf) / r[2]
    ):
        ratio = f"{peer_seconds / seconds:.2f}" if peer_seconds else "-"
        print_row(
            f"`{interface}`",
            name,
            format_duration(seconds),
            peer,
            format_duration(peer_seconds),
            ratio,
        )


def main():
    print_results(
        [
            *compare_with_peers(iter_gradient_jobs, "torch", "jax", "sklearn"),
            *compare_with_peers(iter_estimator_jobs, "sklearn"),
            *compare_with_peers(iter_encoding_jobs, "sklearn"),
            *compare_with_peers(iter_utility_jobs, "sklearn"),
            *compare_with_peers(iter_jobs_without_peer),
            *compare_with_peers(iter_command_jobs, "sklearn"),
        ]
    )
