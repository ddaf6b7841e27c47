"""scikit-learn's parameters, and their validation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from gpubp.utils import checks

ACTIVATIONS = {"identity": "identity", "logistic": "sigmoid", "tanh": "tanh", "relu": "relu"}
type Validator = Callable[[str, Any], object]


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def resolve_seed(random_state: int | np.random.RandomState | None) -> int:
    if isinstance(random_state, Integral):
        return checks.check_count("random_state", random_state, minimum=0)
    return int(check_random_state(random_state).randint(1 << 31))


def _allow_auto(check: Validator) -> Validator:
    return lambda name, value: is_auto(value) or check(name, value)


def _allow_choices(*choices: str) -> Validator:
    return partial(checks.check_name, choices=choices)


_check_fraction = partial(checks.check_number, below=1)
_check_positive = partial(checks.check_number, positive=True)
# As in scikit-learn, a value is checked even if the solver ignores it.
_VALIDATORS: dict[str, Validator] = {
    "activation": _allow_choices(*ACTIVATIONS),
    "solver": _allow_choices("auto", "lbfgs", "adam", "sgd"),
    "alpha": _allow_auto(checks.check_number),
    "batch_size": _allow_auto(checks.check_count),
    "learning_rate": _allow_choices("auto", "constant", "invscaling", "adaptive"),
    "learning_rate_init": _allow_auto(_check_positive),
    "power_t": checks.check_number,
    "max_iter": _allow_auto(checks.check_count),
    "shuffle": checks.check_boolean,
    "tol": _allow_auto(checks.check_number),
    "warm_start": checks.check_boolean,
    "momentum": checks.check_number,
    "nesterovs_momentum": checks.check_boolean,
    "early_stopping": checks.check_boolean,
    "validation_fraction": _check_fraction,
    "beta_1": _check_fraction,
    "beta_2": _check_fraction,
    "epsilon": _check_positive,
    "n_iter_no_change": lambda name, value: value == inf or checks.check_count(name, value),
    "max_fun": checks.check_count,
    "dropout": _check_fraction,
    "scale": checks.check_boolean,
}


@dataclass(eq=False, repr=False, kw_only=True)
class MLPParameters:
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    solver: str = "auto"
    alpha: float | str = "auto"
    batch_size: int | str = "auto"
    learning_rate: str = "auto"
    learning_rate_init: float | str = "auto"
    power_t: float = 0.5
    max_iter: int | str = "auto"
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float | str = "auto"
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    backend: str = "auto"
    dropout: float = 0.0
    scale: bool = True
    dtype: Any = "auto"

    def _validate_parameters(self) -> None:
        for name, check in _VALIDATORS.items():
            value = getattr(self, name)
            if value is not getattr(MLPParameters, name):
                check(name, value)

    def _validate_hidden_sizes(self) -> tuple[int, ...]:
        sizes = self.hidden_layer_sizes
        sizes = sizes if np.iterable(sizes) and not isinstance(sizes, str) else [sizes]
        return tuple(checks.check_count("each of hidden_layer_sizes", size) for size in sizes)
