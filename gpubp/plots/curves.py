"""Learning curves and the validation curve."""

from typing import TYPE_CHECKING

from gpubp.model.model import Model
from gpubp.plots.figure import get_or_create_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_MARKERS = 30  # on one curve
_LOG_SCALE_RATIO = 10  # of the largest to the smallest loss, above which the axis is logarithmic


def _format_axes(ax: Axes, model: Model, losses: list[float], xlabel: str) -> Axes:
    if max(losses) > _LOG_SCALE_RATIO * min(losses) > 0:
        ax.set_yscale("log")
    ax.set(xlabel=xlabel, ylabel=f"{model.loss} loss")
    ax.grid(alpha=0.3)
    ax.legend()
    return ax


def learning_curves(model: Model, ax: Axes | None = None) -> Axes:
    """Plot the ensemble's mean training cost, and any validation loss, at each iteration."""
    history, ax = model.history, get_or_create_axes(ax)
    costs = [cost / model.members for cost in history.cost]  # the history has their sum
    losses = costs + history.validation_loss
    if not losses:
        ax.text(0.5, 0.5, "no iterations were recorded", ha="center", transform=ax.transAxes)
        return ax
    curves = {
        "training cost, with the penalty": costs,
        "validation loss": history.validation_loss,
    }
    for name, curve in curves.items():
        if curve:
            marker = "." if len(curve) < _MAX_MARKERS else ""
            ax.plot(range(1, len(curve) + 1), curve, marker=marker, label=name)
    if history.best_iteration:
        ax.axvline(history.best_iteration, color="gray", linestyle=":", label="weights kept")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    by_epoch = history.settings.get("solver") in ("adam", "sgd")
    return _format_axes(ax, model, losses, "epoch" if by_epoch else "iteration")


def validation_curve(model: Model, ax: Axes | None = None) -> Axes:
    """Plot the validation and training loss at each `lam` of the regularization path.

    Raises ValueError if the model was trained without that search.
    """
    path = model.history.path
    if not path:
        raise ValueError("this model has no search over lam; train one without giving lam")
    ax, lams, losses = get_or_create_axes(ax), [step["lam"] for step in path], []
    for key, name in (("loss", "held-out rows"), ("training_loss", "training rows")):
        curve = [step[key] for step in path]
        ax.plot(lams, curve, marker=".", label=name)
        losses += curve
    ax.axvline(model.history.settings["lam"], color="gray", linestyle=":", label="lam chosen")
    ax.set_xscale("log")
    return _format_axes(ax, model, losses, "lam")
