"""`gpubp.train`: its keywords become the dataset, the config and the callbacks of `fit_model`."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import fields
from numbers import Real
from typing import Any

from gpubp.backends import Backend
from gpubp.data.dataset import Dataset
from gpubp.distributed.communicator import Communicator, with_collective_guard
from gpubp.model.metrics import add_class_weighted_loss
from gpubp.model.model import Model
from gpubp.optimize.result import Progress
from gpubp.optimize.settings import SETTINGS
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.preprocessing.table import Names
from gpubp.training import defaults
from gpubp.training.callbacks import Deadline, TrainingCallbacks
from gpubp.training.checkpoint import Checkpointer
from gpubp.training.config import (
    ModelConfig,
    ReadConfig,
    SolverConfig,
    TrainConfig,
    Validation,
    reject_unused,
)
from gpubp.training.dataset import load_dataset
from gpubp.training.early_stopping import EarlyStopping
from gpubp.training.fit import fit_model
from gpubp.training.generalization import add_generalization_scores
from gpubp.utils import checks
from gpubp.utils.paths import PathLike

# MPI ranks must pass equal values for the first group. For the second, each rank has its own
# object, so all or none must pass one.
_GLOBAL_KEYWORDS = ("task", "positive", "class_weight", "resume", "lam", "max_iter", "date_order")
_PER_RANK_KEYWORDS = ("validation", "warm_start", "checkpoint", "encoding", "groups", "time")
# These expose or continue the optimizer's iterates, which must then be in the original basis.
_ITERATE_KEYWORDS = ("max_iter", "checkpoint", "callback", "on_validation")


@with_collective_guard
def train(
    X: Any,
    y: Any,
    hidden: Sequence[int] | int | None = None,
    solver: str = "auto",
    max_iter: int | None = None,
    seed: int | None = 0,
    *,
    task: str = "auto",
    classes: Any = None,
    positive: Any = None,
    ignore: Names = (),
    categorical: Names = (),
    date_order: str | None = None,
    activation: str | None = None,
    members: int | None = None,
    knots: int | None = None,
    loss: str | None = None,
    lam: float | None = None,
    scale: bool = True,
    sample_weight: Any = None,
    class_weight: Any = None,
    validation: Validation = None,
    groups: Any = None,
    time: Any = None,
    early_stopping: bool | None = None,
    patience: int | None = None,
    min_delta: float | None = None,
    tol: float | None = None,
    time_limit: float | None = None,
    warm_start: Model | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: float | None = None,
    resume: bool = False,
    backend: str | Backend = "auto",
    dtype: Any = None,
    precision: str = "float32",
    comm: Any = None,
    encoding: Preprocessor | None = None,
    target_names: Sequence[str] | None = None,
    verbose: bool | None = None,
    callback: Callable[[Progress], Any] | None = None,
    on_validation: Callable[[Model, Dataset, bool], Any] | None = None,
    **settings: Any,
) -> Model:
    """Train a model on rows X and targets y. docs/library.md describes every parameter.

    Defaults are selected from the data, and give an ensemble; with `hidden` the model is that one
    network. `settings` go to the solver, as in `minimize`. Ctrl-C raises `Interrupted`, which has
    a `model`.
    """
    keywords, communicator = dict(locals()), Communicator(comm)
    _validate_setting_names(settings, keywords)
    early_stopping_rule = _build_early_stopping(validation, early_stopping, patience, min_delta)
    if early_stopping and validation is None:
        keywords["validation"] = defaults.VALIDATION_FRACTION
    reject_unused("validation", keywords["validation"] is not None, on_validation=on_validation)
    resume = checks.check_boolean("resume", resume)
    dependents = {"resume": resume or None, "checkpoint_every": checkpoint_every}
    reject_unused("a checkpoint path", checkpoint is not None, **dependents)

    config = _build_config(keywords, communicator)
    _check_ranks_consistent(keywords, config, early_stopping_rule)
    checkpointer = None
    if checkpoint is not None:
        checkpointer = Checkpointer(checkpoint, checkpoint_every, resume, communicator)
    callbacks = TrainingCallbacks(
        early_stopping=early_stopping_rule,
        checkpointer=checkpointer,
        time_limit=None if time_limit is None else checks.check_number("time_limit", time_limit),
        verbose=verbose,
        on_iteration=callback,
        on_validation=on_validation,
    )
    with checkpointer or nullcontext():
        dataset = load_dataset(X, y, config, checkpointer)
        deadline = Deadline(callbacks.time_limit)
        model = fit_model(dataset, config, callbacks)
        add_generalization_scores(model, dataset, config, deadline)
    if dataset.class_weights is not None:
        model.history.settings["class_weights"] = class_weights = dataset.class_weights.tolist()
        if held_out := model.history.held_out:
            for metrics in (held_out, *held_out.get("other_scores", ())):
                add_class_weighted_loss(metrics, class_weights)
    return model


def _build_config(keywords: dict[str, Any], communicator: Communicator) -> TrainConfig:
    """Pass each keyword of `train` to the config field of the same name."""

    def select_keywords(config_class: Any) -> dict[str, Any]:
        return {f.name: keywords[f.name] for f in fields(config_class) if f.name in keywords}

    seed = int.from_bytes(os.urandom(4)) if keywords["seed"] is None else keywords["seed"]
    allow_row_space = all(keywords[name] is None for name in _ITERATE_KEYWORDS)
    resolved: dict[str, Any] = {
        "read": ReadConfig(**select_keywords(ReadConfig)),
        "model": ModelConfig(**select_keywords(ModelConfig)),
        "solver": SolverConfig(**select_keywords(SolverConfig), allow_row_space=allow_row_space),
        "seed": communicator.broadcast(seed),
        "communicator": communicator,
    }
    return TrainConfig(**select_keywords(TrainConfig) | resolved)


def _build_early_stopping(
    validation: Validation, is_enabled: bool | None, patience: int | None, min_delta: float | None
) -> EarlyStopping:
    """Early stopping is enabled by default if there is a validation set."""
    if is_enabled is None:
        is_enabled = validation is not None
    is_enabled = checks.check_boolean("early_stopping", is_enabled)
    requirement = "early stopping, which validation enables"
    reject_unused(requirement, is_enabled, patience=patience, min_delta=min_delta)
    if not is_enabled:
        return EarlyStopping()
    patience = defaults.PATIENCE if patience is None else checks.check_count("patience", patience)
    return EarlyStopping(patience, checks.check_number("min_delta", min_delta or 0.0))


def _validate_setting_names(settings: Collection[str], keywords: Collection[str]) -> None:
    """Raise for a keyword that neither `train` nor any solver accepts."""
    for name in settings:
        if name not in SETTINGS:
            from difflib import get_close_matches

            matches = get_close_matches(name, [*keywords, *SETTINGS], n=1)
            hint = f"did you mean {matches[0]!r}?" if matches else "see help(gpubp.train)"
            raise ValueError(f"train has no argument {name!r}; {hint}")


def _check_ranks_consistent(
    keywords: dict[str, Any], config: TrainConfig, early_stopping: EarlyStopping
) -> None:
    values: dict[str, Any] = {}
    for name in _PER_RANK_KEYWORDS:
        value = keywords[name]
        values[name] = "absent" if value is None else value if isinstance(value, Real) else "given"
    values |= {name: keywords[name] for name in _GLOBAL_KEYWORDS} | vars(config.model)
    values |= {"dtype": config.working_dtype} | vars(early_stopping)
    config.communicator.check_consistent(
        {name: value if isinstance(value, Real) else str(value) for name, value in values.items()}
    )
