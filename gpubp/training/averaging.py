"""Averaging the default ensemble with a second group of members, which reads no bins.

Bins resolve steps but add variance, so the two groups make different errors. Each member of the
result holds the hidden units of one member of each group, with the groups' weights in its last
layer. It therefore remains a complete predictor, as `predict_spread` and a warm start require.
"""

from functools import partial

import numpy as np

from gpubp.model.model import Model
from gpubp.model.scaler import Scaler
from gpubp.training import defaults
from gpubp.training.alternatives import make_candidate
from gpubp.training.context import TrainingContext
from gpubp.training.path_search import search_lam
from gpubp.training.regularization_path import ChallengerPath
from gpubp.training.solver import ResolvedSolver

_TEMPERATURE = 0.07  # of the softmax of -log(validation loss), for the RMSE or the log loss
_MIN_WEIGHT = 0.2  # a group with less would cost prediction time for no measurable gain
_MIN_LOSS = 1e-30


def average_groups(
    model: Model, initial_scaler: Scaler, solver: ResolvedSolver, context: TrainingContext
) -> Model:
    """Search for the second group on the folds of `model`, and merge it if it is competitive.

    `initial_scaler` is the one before the search, whose scales hold nothing from the folds.
    """
    if model.scaler.affine or context.dataset.row_count > defaults.MAX_SEARCH_ROWS:
        return model
    assert initial_scaler.source is not None
    _, value_inputs = np.unique(initial_scaler.source, return_index=True)
    if len(value_inputs) == initial_scaler.width:
        return model
    scaler, hidden = initial_scaler.select_outputs(value_inputs), model.architecture.layers[1:-1]
    group = make_candidate(model, scaler, hidden, model.activation, solver.seed)
    path_type = partial(
        ChallengerPath, incumbent_step=model.history.path[model.history.best_stage or 0]
    )
    group = search_lam(group, solver, context.exclude_checkpoints(), path_type=path_type)
    losses = np.maximum([model.history.best_path_loss, group.history.best_path_loss], _MIN_LOSS)
    log_ratio = np.diff(np.log(losses)).item() / (2 if model.loss == "squared" else 1)
    weight = (1 - np.tanh(log_ratio / _TEMPERATURE / 2)) / 2  # the softmax of two values
    if group.history.reason == "time_limit" or weight < _MIN_WEIGHT:
        return model

    members = []
    for own, other in zip(model.get_member_thetas(), group.get_member_thetas(), strict=True):
        units = np.zeros_like(own[0])
        units[:, 0] = other[0][:, 0]
        gains = group.scaler.scale / model.scaler.scale[value_inputs]
        units[:, 1 + value_inputs] = other[0][:, 1:] * gains
        Theta2 = np.hstack([(1 - weight) * own[1], weight * other[1][:, 1:]])
        Theta2[:, 0] += weight * other[1][:, 0]
        members.append([np.vstack([own[0], units]), Theta2])
    return model.replace_members(members)
