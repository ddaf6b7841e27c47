"""Plots of data, models and evaluations.

Each function draws on the Matplotlib axes `ax`, by default those of a new figure, and returns them.
Without the extra `plot`, it raises ImportError.
"""

from gpubp.plots.confusion import confusion_matrix
from gpubp.plots.curves import learning_curves, validation_curve
from gpubp.plots.errors import importance, residuals
from gpubp.plots.figure import check_output, save
from gpubp.plots.images import digits, hidden_units
from gpubp.plots.probabilities import calibration, precision_recall

__all__ = [
    "calibration",
    "check_output",
    "confusion_matrix",
    "digits",
    "hidden_units",
    "importance",
    "learning_curves",
    "precision_recall",
    "residuals",
    "save",
    "validation_curve",
]
