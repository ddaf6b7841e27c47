"""The data and networks that the benchmarks run on."""

import gzip
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpubp
from benchmarks.harness import IS_SMALL, SMALL_ROW_COUNT

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Case(NamedTuple):
    layers: tuple
    X: Any
    Y: Any
    lam: float = 1.0
    activation: str = "sigmoid"
    loss: str = "logistic"

    def astype(self, dtype):
        rows = slice(None, None, max(len(self.X) // SMALL_ROW_COUNT, 1) if IS_SMALL else 1)
        X = np.ascontiguousarray(self.X[rows], dtype)
        return self._replace(X=X, Y=self.Y[rows].astype(dtype))

    def make_params(self, seed=0):
        return gpubp.init_params(self.layers, seed, dtype=self.X.dtype)


def get_fashion_paths(part):
    return FASHION / f"{part}-images-idx3-ubyte.gz", FASHION / f"{part}-labels-idx1-ubyte.gz"


def load_fashion(part="train"):
    images, labels = (gzip.decompress(path.read_bytes()) for path in get_fashion_paths(part))
    X = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784)
    return X, np.frombuffer(labels, np.uint8, offset=8)


def make_exercise4_case():
    X, y = gpubp.load_digits()
    return Case((400, 25, 10), X, gpubp.one_hot(y))


def make_fashion_case(hidden=(64,), lam=1.0, activation="sigmoid", loss="logistic"):
    X, y = load_fashion()
    return Case((784, *hidden, 10), X / np.float32(255), gpubp.one_hot(y), lam, activation, loss)


def make_random_case(rows, layers, activation="relu", loss="softmax"):
    rng = np.random.default_rng(0)
    Y = gpubp.one_hot(rng.integers(layers[-1], size=rows), range(layers[-1]), np.float32)
    return Case(
        layers, rng.standard_normal((rows, layers[0]), np.float32), Y, 1.0, activation, loss
    )
