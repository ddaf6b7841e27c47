"""The `run` entry and the tensors that a checkpoint adds to a model file."""

from dataclasses import replace
from typing import Any

from gpubp.backends.host import to_numpy
from gpubp.model import file as model_file
from gpubp.model.model import Model
from gpubp.optimize.result import Result
from gpubp.optimize.settings import SETTINGS, get_method_name, make_method
from gpubp.training.early_stopping import EarlyStopping


def serialize_state(
    model: Model, stopping: EarlyStopping
) -> tuple[dict[str, Any], model_file.Tensors]:
    """Return the description and the tensors of a checkpoint.

    `settings` has the public keywords of `minimize`. `state` and `early_stopping` are positional.
    """
    description, tensors = model_file.pack_ensemble(model)
    assert model.run is not None
    method = model.run.method

    def serialize_value(name: str, value: Any) -> Any:
        """Replace each array by the name of its tensor."""
        if isinstance(value, tuple):
            return [serialize_value(f"{name}.{i}", item) for i, item in enumerate(value)]
        if hasattr(value, "shape"):
            tensors[name] = to_numpy(value)
            return name
        return value

    stopping_values = (
        stopping.patience,
        stopping.min_delta,
        stopping.losses,
        stopping.best_loss,
        stopping.best_iteration,
        stopping.best_params,
        stopping.stall_count,
    )
    description["run"] = {
        "solver": get_method_name(method),
        "settings": {key: value for key, value in vars(method).items() if key in SETTINGS},
        "evaluations": model.run.evaluations,
        "state": serialize_value("state", model.run.state),
        "early_stopping": serialize_value("early_stopping", stopping_values),
    }
    return description, tensors


def deserialize_state(
    model: Model, stored: dict[str, Any], tensors: model_file.Tensors
) -> tuple[Model, EarlyStopping]:
    """Add the optimizer state in the `run` entry `stored` to the checkpoint's model."""

    def deserialize_value(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(deserialize_value, value))
        return tensors[value] if isinstance(value, str) else value

    method = make_method(stored["solver"], stored["settings"], rows=1)
    state, costs = method.State(*deserialize_value(stored["state"])), model.history.cost
    counts = len(costs), stored["evaluations"]
    run = Result(state.params, state.cost, *counts, "running", "", costs, method, state)
    values = deserialize_value(stored["early_stopping"])
    patience, min_delta, losses, best_loss, best_iteration, best_params, stall_count = values
    return replace(model, run=run), EarlyStopping(
        patience=patience,
        min_delta=min_delta,
        losses=losses,
        best_loss=best_loss,
        best_iteration=best_iteration,
        best_params=best_params,
        stall_count=stall_count,
    )
