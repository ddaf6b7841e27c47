"""Problems that together cover every captured step and every fused function."""

from itertools import product

import numpy as np

import gpubp
from gpubp.backends.host import to_numpy
from gpubp.network.activations import ACTIVATIONS
from gpubp.network.losses import LOSSES

SHALLOW, DEEP = (6, 5, 3), (6, 5, 1, 4, 5, 4, 5, 4, 5, 4, 3)
NETWORKS = [(SHALLOW, *pair) for pair in product(ACTIVATIONS, LOSSES)]
NETWORKS += [(DEEP, "tanh", "softmax"), ((6, 1), "sigmoid", "logistic")]
METHODS = [
    ("gd", {"learning_rate": 0.1, "momentum": 0.5}),
    ("adam", {"batch_size": 16, "dropout": 0.2, "warmup_epochs": 1, "decay_epochs": 4}),
    ("sgd", {"batch_size": 16, "dropout": 0.2}),
    ("sgd", {"batch_size": 16, "nesterov": True}),
]


def make_problem(layers=SHALLOW, activation="sigmoid", loss="logistic", rows=40, **options):
    """The arguments of an Objective, with weights and a penalty."""
    rng = np.random.default_rng(0)
    return {
        "layers": layers,
        "X": rng.standard_normal((rows, layers[0])),
        "Y": np.eye(layers[-1])[rng.integers(layers[-1], size=rows)],
        "lam": 0.5,
        "activation": activation,
        "loss": loss,
        "sample_weight": rng.uniform(0, 2, rows),
    } | options


def run_optimizer(backend, arguments, method, settings, iterations=3):
    with gpubp.Objective(**arguments, backend=backend) as objective:
        start = np.tile(gpubp.init_params(objective.layers), objective.members)
        return gpubp.minimize(objective, start, method, iterations, **settings)


def assert_matches_reference(objective, arguments, seed=0, tolerance=1e-11):
    """Before the evaluation is recorded, as it is recorded, and afterwards."""
    params = gpubp.init_params(objective.layers, seed)
    on_host = {key: to_numpy(x) if key in "XY" else x for key, x in arguments.items()}
    expected = gpubp.cost_and_gradient(params, **on_host | {"X": on_host["X"].astype(float)})
    for _ in range(3):
        for actual, expected_part in zip(objective(params), expected, strict=True):
            assert np.linalg.norm(actual - expected_part) <= tolerance * np.linalg.norm(
                expected_part
            )
