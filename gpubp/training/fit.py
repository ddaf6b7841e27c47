"""`fit_model`: initialize, search for lam, run the optimizer, and evaluate on the holdout set."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from math import inf
from typing import Any

from gpubp.backends import Backend
from gpubp.data.fingerprint import compute_fingerprint, compute_key_fingerprint
from gpubp.model.model import Model
from gpubp.optimize.result import Interrupted
from gpubp.training import row_space
from gpubp.training.alternatives import select_architecture
from gpubp.training.averaging import average_groups
from gpubp.training.callbacks import TrainingCallbacks
from gpubp.training.config import TrainConfig
from gpubp.training.context import TrainingContext
from gpubp.training.dataset import SplitDataset
from gpubp.training.early_stopping import EarlyStopping
from gpubp.training.initialization import (
    initialize_training,
    prepare_warm_start,
    replace_optimizer_rate,
)
from gpubp.training.path_search import is_search_incomplete, search_lam
from gpubp.training.run import TrainingRun
from gpubp.training.solver import ResolvedSolver
from gpubp.training.trend import extend_trends, restore_trends
from gpubp.utils.logs import log_message

# The metrics need all logits in memory at once, so a larger holdout set is subsampled.
_MAX_METRIC_LOGITS, _MIN_METRIC_ROWS = 1 << 17, 1000


def fit_model(dataset: SplitDataset, config: TrainConfig, callbacks: TrainingCallbacks) -> Model:
    """Train a model. Ctrl-C raises `Interrupted`, whose `model` has the best weights so far."""
    model, solver, backend = initialize_training(dataset, config)
    if callbacks.verbose:
        _log_configuration(model, dataset, solver, backend)
    if config.warm_start:
        trained = _train_model(model, solver, TrainingContext(dataset, backend, callbacks))
        return restore_trends(trained, model, dataset)
    # Adam is not invariant under a change of basis.
    can_project = config.solver.allow_row_space and solver.name == "lbfgs"
    if not (can_project and row_space.is_profitable(model, dataset, backend)):
        return _train_model(model, solver, TrainingContext(dataset, backend, callbacks))
    space = row_space.RowSpace(model, dataset, backend)
    try:
        context = TrainingContext(space.dataset, backend, callbacks)
        return space.lift_model(_train_model(space.model, solver, context))
    except Interrupted as interruption:
        interruption.model = space.lift_model(interruption.model)
        raise


def _train_model(model: Model, solver: ResolvedSolver, context: TrainingContext) -> Model:
    """Train from `model`, or from the checkpoint of the same job when resuming."""
    dataset, checkpointer = context.dataset, context.callbacks.checkpointer
    early_stopping, search_best_params = _reset_early_stopping(model, context), None
    needs_search, initial_scaler = solver.searches_lam, model.scaler
    if checkpointer and (saved := checkpointer.start_job(_describe_job(model, solver, context))):
        model, saved_stopping = saved
        model.history.settings["backend"] = context.backend.name
        if is_search_incomplete(model):
            search_best_params = saved_stopping.best_params
        else:
            early_stopping, needs_search = saved_stopping, False
    with closing(context):
        if needs_search:
            model = search_lam(model, solver, context, search_best_params)
            if solver.is_automatic and model.history.path and not model.history.reason:
                with _keep_model_if_interrupted(model):
                    model = select_architecture(model, solver, context)
            if model.history.reason == "time_limit":
                return model
        solver = solver.apply_search_result(model.history)
        model = _run_optimizer(model, solver, context, early_stopping)
        if solver.is_automatic and model.history.reason not in ("callback", "time_limit"):
            if model.history.path:
                with _keep_model_if_interrupted(model):
                    model = average_groups(model, initial_scaler, solver, context)
            model = extend_trends(model, dataset)
        if (holdout := dataset.validation or dataset.test) is None:
            return model  # with the out-of-fold metrics of the search, if there was one
        max_rows = max(_MAX_METRIC_LOGITS // model.targets.width, _MIN_METRIC_ROWS)
        sample = holdout.subsample(max_rows, 0, context.communicator)
        evaluator = context.get_holdout_evaluator(sample, model)
        history = replace(
            model.history,
            held_out=evaluator.compute_metrics(model.params, dataset.class_weights),
            calibration=context.calibrate_intervals(evaluator, model.params),
        )
        return replace(model, history=history)


@contextmanager
def _keep_model_if_interrupted(model: Model) -> Iterator[None]:
    """On Ctrl-C during the search for another candidate, report `model` instead of that one."""
    try:
        yield
    except Interrupted as interruption:
        history = replace(model.history, reason="interrupted", stop=str(interruption))
        interruption.model = replace(model, history=history)
        raise


def _run_optimizer(
    model: Model, solver: ResolvedSolver, context: TrainingContext, early_stopping: EarlyStopping
) -> Model:
    """Run once, and again for each learning rate that the `on_stop` callback returns."""
    on_stop, previous_model, previous_loss = context.callbacks.on_stop, model, inf
    with context.make_objective(context.dataset.training, model, solver.lam) as objective:
        while True:
            run = TrainingRun(model, solver, context, objective, early_stopping)
            model = run.optimize_model()
            if run.early_stopping.restores_best and run.early_stopping.best_loss >= previous_loss:
                return previous_model
            learning_rate = on_stop(model) if on_stop else None
            remaining_iterations = solver.max_iter - run.count_iterations(model.run)
            if learning_rate is None or remaining_iterations <= 0:
                return model
            previous_model, previous_loss = model, run.early_stopping.best_loss
            solver = solver.replace_learning_rate(learning_rate, remaining_iterations)
            model = replace_optimizer_rate(model, learning_rate)
            model = prepare_warm_start(model, solver, context.backend)
            early_stopping = _reset_early_stopping(model, context)


def _reset_early_stopping(model: Model, context: TrainingContext) -> EarlyStopping:
    rule, losses = context.callbacks.early_stopping, tuple(model.history.validation_loss)
    return EarlyStopping(rule.patience, rule.min_delta, losses)


def _describe_job(model: Model, solver: ResolvedSolver, context: TrainingContext) -> dict[str, Any]:
    """Return all that must match for a checkpoint to resume. The keys are the file format."""
    dataset, settings = context.dataset, solver.serialize_settings()
    fingerprints = [compute_fingerprint(source, dataset.communicator) for source in dataset.sources]
    fingerprints.append(compute_key_fingerprint(dataset.examples.keys, dataset.communicator))
    positive = "" if dataset.examples.positive is None else f", positive={model.positive!r}"
    return {
        "data": [entry for fingerprint in fingerprints for entry in fingerprint],
        "activation": model.activation,
        "layers": list(model.architecture.layers),
        "task": dataset.targets.describe() + positive,
        "loss": model.loss,
        "training rows": dataset.row_count,
        "dtype": model.params.dtype.name,
        "scale": model.scaler.training_range is not None,
        "patience": context.callbacks.early_stopping.patience,
        "min_delta": context.callbacks.early_stopping.min_delta,
        "settings": sorted(settings),
        **settings,
        "lam": "chosen from the data" if solver.searches_lam else solver.lam,
    }


def _log_configuration(
    model: Model, dataset: SplitDataset, solver: ResolvedSolver, backend: Backend
) -> None:
    layers = "-".join(map(str, model.architecture.layers))
    ensemble = f"{model.members} networks of " if model.members > 1 else ""
    log_message(
        f"Training {ensemble}{layers} ({model.activation}) for {dataset.targets.describe()} on "
        f"{dataset.row_count:,} rows: {solver.format_summary()}. "
        f"Running on {backend.name}: {backend.reason}."
    )
