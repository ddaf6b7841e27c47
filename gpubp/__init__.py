"""Multilayer perceptrons trained by hand-derived backpropagation, on NumPy or CuPy."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# The module of each public name. Imports are lazy, which keeps start-up fast.
_MODULES = {
    "Interrupted": "optimize.result",
    "MLPClassifier": "estimators",
    "MLPRegressor": "estimators",
    "Model": "model.model",
    "Objective": "objective.objective",
    "TabularClassifier": "estimators",
    "TabularRegressor": "estimators",
    "check_gradient": "textbook.gradient_check",
    "cost_and_gradient": "textbook.functions",
    "diagnose": "textbook.diagnosis",
    "evaluate": "model.evaluation",
    "export": "exporters",
    "get_backend": "backends",
    "importance": "model.importance",
    "init_params": "model.parameters",
    "load": "exporters",
    "load_digits": "io.digits",
    "minimize": "optimize.driver",
    "one_hot": "textbook.functions",
    "roll": "model.parameters",
    "trace": "textbook.functions",
    "train": "training.train",
    "unroll": "model.parameters",
}
__all__ = [*_MODULES, "plots"]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("gpubp.plots")
    if name not in _MODULES:
        raise AttributeError(f"module 'gpubp' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gpubp.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
