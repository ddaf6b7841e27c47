"""Validation of a method's name and keyword settings."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from gpubp.optimize.descent import FixedRateDescent, LineSearchDescent
from gpubp.optimize.lbfgs import Lbfgs
from gpubp.optimize.method import Method
from gpubp.optimize.minibatch import Adam, Sgd
from gpubp.utils import checks

_METHOD_CLASSES: dict[str, Any] = {"lbfgs": Lbfgs, "gd": FixedRateDescent, "adam": Adam, "sgd": Sgd}
METHODS = tuple(_METHOD_CLASSES)
SETTINGS = tuple(
    dict.fromkeys(
        field.name for method_class in _METHOD_CLASSES.values() for field in fields(method_class)
    )
)
DEFAULT_BATCH_SIZE = 200

_check_fraction = partial(checks.check_number, below=1)
_check_positive = partial(checks.check_number, positive=True)
_VALIDATORS: dict[str, Any] = {
    "learning_rate": _check_positive,
    "epsilon": _check_positive,
    "momentum": _check_fraction,
    "dropout": _check_fraction,
    "beta1": _check_fraction,
    "beta2": _check_fraction,
    "warmup_epochs": checks.check_number,
    "inverse_power": checks.check_number,
    "decay_epochs": checks.check_count,
    "batch_size": checks.check_count,
    "history": checks.check_count,
    "seed": partial(checks.check_count, minimum=0),
}


def get_method_name(method: Method) -> str:
    return next(
        (
            name
            for name, method_class in _METHOD_CLASSES.items()
            if isinstance(method, method_class)
        ),
        "gd",
    )


def make_method(
    name: str, settings: dict[str, Any], rows: int, previous: Method | None = None
) -> Method:
    """Return the method `name` with validated `settings`; omitted ones come from `previous`.

    `rows` is the problem's row count, or 0 for a plain callable.
    """
    checks.check_name("method", name, METHODS)
    method_class = _METHOD_CLASSES[name]
    explicit = {key: value for key, value in settings.items() if value is not None}
    if name in ("lbfgs", "gd") and explicit.pop("dropout", 0):
        raise ValueError(
            f"dropout changes the cost at each evaluation, which {name} and its line search cannot "
            "follow; use adam or sgd"
        )
    valid_names = [field.name for field in fields(method_class)]
    for key, value in explicit.items():
        if key not in valid_names:
            raise ValueError(
                f"{name} has no setting {key!r}; its settings are {', '.join(valid_names)}"
            )
        explicit[key] = _VALIDATORS.get(key, checks.check_boolean)(key, value)
    if not rows and (explicit.get("batch_size") or explicit.get("dropout")):
        raise ValueError("batch_size and dropout need a gpubp.Objective, whose rows can be sampled")

    if (
        name == "gd"
        and "learning_rate" not in explicit
        and not isinstance(previous, FixedRateDescent)
    ):
        method_class = LineSearchDescent
    if isinstance(previous, method_class):
        method = replace(previous, **explicit)
    elif name in ("adam", "sgd"):
        method = method_class(**{"batch_size": DEFAULT_BATCH_SIZE if rows else None, **explicit})
    else:
        method = method_class(**explicit)
    if getattr(method, "decay_epochs", None) and method.warmup_epochs >= method.decay_epochs:
        raise ValueError(
            f"warmup_epochs must be less than decay_epochs ({method.decay_epochs}), "
            f"not {method.warmup_epochs:g}"
        )
    return method
