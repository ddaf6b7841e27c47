"""Architectures that replace the default ensemble where their loss on the same folds is lower.

A linear model suits dense embeddings with many classes. A tanh network with almost no penalty suits
a smooth, noise-free function. Each is tried only on data that could be of its kind.
"""

from dataclasses import replace

from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.training import defaults
from gpubp.training.context import TrainingContext
from gpubp.training.dataset import SplitDataset
from gpubp.training.initialization import init_ensemble_params
from gpubp.training.input_scaling import get_input_roles
from gpubp.training.path_search import search_lam
from gpubp.training.regularization_path import InterpolationPath
from gpubp.training.solver import ResolvedSolver

_SMOOTH_HIDDEN = 24, 24
_MAX_SMOOTH_INPUTS = 12
_MAX_SMOOTH_LOSS = 0.025  # of the default ensemble, on standardized targets: an R2 of 0.95
_NOISE_FLOOR_RATIO = 0.7  # a training loss above this fraction of the validation loss is noise
_SMOOTH_LOSS_RATIO = 0.5  # tanh must halve the loss, since its inputs are not clipped
_SMOOTH_REFIT_ITERATIONS = 1000


def select_architecture(model: Model, solver: ResolvedSolver, context: TrainingContext) -> Model:
    """Return `model`, the result of the default ensemble's search, or a better alternative's."""
    seed, moments = solver.seed, context.dataset.get_input_moments(model.params.dtype)
    if model.scaler.affine and moments.is_dense:
        linear = make_candidate(model, model.scaler, (), model.activation, seed)
        linear = search_lam(linear, solver, context.exclude_checkpoints())
        return linear if linear.history.best_path_loss < model.history.best_path_loss else model
    if _may_be_noise_free(model, context.dataset):
        smooth = make_candidate(model, Scaler.fit_inputs(moments), _SMOOTH_HIDDEN, "tanh", seed)
        smooth = search_lam(smooth, solver, context.exclude_checkpoints(), None, InterpolationPath)
        if smooth.history.best_path_loss < _SMOOTH_LOSS_RATIO * model.history.best_path_loss:
            smooth.history.settings |= {"max_iter": _SMOOTH_REFIT_ITERATIONS, "tol": None}
            return smooth
    return model


def _may_be_noise_free(model: Model, dataset: SplitDataset) -> bool:
    """Whether this is a small regression, without dates, whose error is mostly approximation."""
    loss, roles = model.history.best_path_loss, get_input_roles(dataset)
    return (
        model.loss == "squared"
        and loss < _MAX_SMOOTH_LOSS
        and min(step["training_loss"] for step in model.history.path) < _NOISE_FLOOR_RATIO * loss
        and len(roles) <= _MAX_SMOOTH_INPUTS
        and "time" not in roles
        and dataset.row_count <= defaults.MAX_SEARCH_ROWS
    )


def make_candidate(
    model: Model, scaler: Scaler, hidden: tuple[int, ...], activation: str, seed: int
) -> Model:
    """Return an untrained ensemble of the size of `model`, which therefore has the same folds."""
    layers = (scaler.width, *hidden, model.targets.width)
    architecture = replace(model.architecture, layers=layers, activation=activation)
    params = init_ensemble_params(architecture, model.members, seed, model.params.dtype)
    history = replace(model.history, path=[], best_stage=None)
    return Model(architecture, params, model.encoding, scaler, model.targets, history)
