"""Models with random weights, in each variant that training produces."""

from dataclasses import replace

import numpy as np

import gpubp
from gpubp.model.scaler import Scaler
from gpubp.model.targets import make_targets
from gpubp.network.architecture import Architecture
from gpubp.preprocessing.preprocessor import Preprocessor

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(200, 4))
X = Z * [1, 1e3, 1e-3, 1] + [0, 0, 5e-3, 100]
TARGET_SCALER = Scaler(np.array([300.0, 2.0]), np.array([0.02, 3.0]))
TASKS = {
    "binary": make_targets("binary", None, 1, np.array(["no", "sí"])),
    "multiclass": make_targets("multiclass", None, 3, np.array([10, 20, 30])),
    "one-vs-rest": make_targets("multiclass", "logistic", 3, np.array([10, 20, 30])),
    "multilabel": make_targets("multilabel", None, 3, np.array([False, True])),
    "regression": make_targets("regression", None, 1),
    "multi-output": make_targets("regression", None, 2).replace_scaler(TARGET_SCALER),
    "poisson": make_targets("regression", "poisson", 2).replace_scaler(TARGET_SCALER),
}
# The ensemble size, the hidden layers, and the piecewise-linear bins for each column.
VARIANTS = {
    "plain": (1, (6, 5), 0),
    "piecewise": (3, (6,), 4),
    "deep": (3, (6, 5), 4),
    "linear": (2, (), 0),
}


def make_scaler(X, bin_count):
    bounds = np.array([X.min(axis=0), X.max(axis=0)])
    if not bin_count:
        return Scaler(X.mean(axis=0), 1 / X.std(axis=0), bounds)
    bin_edges = np.quantile(X, np.linspace(0.013, 0.987, bin_count + 1), axis=0)
    low, high = bin_edges[:-1].ravel(), bin_edges[1:].ravel()
    source = np.tile(np.arange(X.shape[1]), bin_count)
    return Scaler((low + high) / 2, 2 / (high - low), bounds, source, low, high)


def make_random_model(task, variant, activation="relu", X=X):
    (ensemble_size, hidden, bin_count), targets = VARIANTS[variant], TASKS[task]
    scaler = make_scaler(X, bin_count)
    architecture = Architecture((scaler.width, *hidden, targets.width), activation, targets.loss)
    params = np.random.default_rng(1).normal(0, 0.5, ensemble_size * architecture.size).astype("f4")
    return gpubp.Model(architecture, params, Preprocessor(X.shape[1]), scaler, targets)


def split_ensemble(model):
    return [replace(model, params=params) for params in np.split(model.params, model.members)]


def predict_outputs(model, X):
    """Return the probabilities or values as a matrix."""
    values = model.predict(X) if model.task == "regression" else model.predict_proba(X)
    return values.reshape(X.shape[0], -1)


def make_messy_table(rows=300, seed=0):
    """Return a frame with missing values, dates and category variants, and a numeric target."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    size, noise, minutes = rng.normal(size=rows), rng.normal(size=rows), rng.uniform(0, 10, rows)
    colour = rng.choice(["red", " Red", "blue", "BLUE.", "green", None], rows)
    colour[:2] = ["mauve", "teal"]
    frame = pd.DataFrame({
        "size": np.where(rng.random(rows) < 0.1, np.nan, size),
        "colour": colour,
        "noise": noise,
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 30_000, rows), "h"),
        "moment": pd.Timestamp("2024-05-01 12:00") + pd.to_timedelta(minutes, "min"),
        "ripe": rng.random(rows) < 0.5,
        "farm": "north",
    })  # fmt: skip
    frame.loc[5, "day"] = None
    return frame, 3 * size + 2 * np.isin(colour, ["red", " Red"]) + minutes / 5
