"""The regularization path: the lam of each step, the best step, and the stopping criteria.

The constants were tuned with the benchmarks `accuracy` and `defaults`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import log, sqrt
from typing import ClassVar

# An entry of `history.path`, with the keys "lam", "loss", "training_loss" and "iteration".
type PathStep = dict[str, float]

MAX_STEPS = 14
_LAM_RATIO = 3.0  # between consecutive steps
_STEP_ITERATIONS = 6

# Steps are compared by the negative log likelihood (NLL) of the validation rows plus a prior, so
# the prior dominates when there are few rows.
_PRIOR_WEIGHT = 2.5  # NLL for each step of distance from the default lam
_MAX_NLL_INCREASE = 6.0  # over the best step; more ends the path
_MAX_UNIMPROVED_STEPS = 2  # after the best step
_PLATEAU_RATIO = 0.94  # a step whose training loss ratio exceeds this is not counted as unimproved
_OVERFIT_RATIO = 0.1  # of training loss to validation loss; below it the model is overfitted
_MIN_GAIN_FACTOR = 0.5  # times sqrt(validation rows): about one standard error of the NLL
_LOG_EPSILON = 1e-30

# A step has stalled if the ratio of its training loss to the previous one exceeds this. It may be
# at a saddle point, so each further stall doubles the iterations.
_STALL_RATIO, _MAX_STEP_ITERATIONS = 0.99, 48
# Consecutive stalls that end the path. A large dataset gets fewer, since its steps cost more and
# its initial lam is too low to hold the weights at a saddle point.
_MAX_STALLS, _MAX_STALLS_IF_LARGE, _LARGE_ROW_COUNT = 5, 3, 1000

# For `InterpolationPath`: each step's lam, relative to the default lam, and its iterations.
_INTERPOLATION_STEPS = (1e-1, 40), (1e-2, 60), (1e-3, 150), (1e-4, 250), (1e-5, 250)
_MAX_INTERPOLATION_LOSS_RATIO = 0.8  # between consecutive steps; a higher one indicates noise
_SUFFICIENT_LOSS = 5e-7  # on standardized targets: a relative error of 0.1%

# For `ChallengerPath`: after each step but the last, the limit on its loss over the incumbent's.
_CHALLENGER_LOSS_RATIOS = 1.25, 1.1


def _get_training_losses(steps: Sequence[PathStep]) -> list[float]:
    return [step["training_loss"] for step in steps]


@dataclass(frozen=True)
class RegularizationPath:
    # Times a new initialization, added at each step to reactivate dead ReLUs.
    reinit_noise_scale: ClassVar = 0.1

    initial_lam: float
    default_lam: float  # the mode of the prior
    baseline_loss: float  # the training loss of the best constant predictor
    validation_row_count: int
    is_regression: bool

    def compute_next_lam(self, steps: Sequence[PathStep]) -> float:
        return self.initial_lam / _LAM_RATIO ** len(steps)

    def compute_next_max_iter(self, steps: Sequence[PathStep]) -> int:
        doublings = max(self._count_stalls(steps) - 1, 0)
        return min(_STEP_ITERATIONS << doublings, _MAX_STEP_ITERATIONS)

    def is_at_baseline(self, step: PathStep) -> bool:
        """Whether the step is no better than a constant. The next step then reinitializes."""
        return step["training_loss"] > _STALL_RATIO * self.baseline_loss

    def find_best_index(self, steps: Sequence[PathStep]) -> int:
        return steps.index(min(steps, key=self._compute_score))

    def should_stop(self, steps: Sequence[PathStep]) -> bool:
        if not steps or len(steps) >= MAX_STEPS:
            return bool(steps)
        if self.is_at_baseline(steps[-1]):
            return False
        best = min(steps, key=self._compute_nll)
        losses = _get_training_losses(steps[steps.index(best) :])
        unimproved = sum(after <= _PLATEAU_RATIO * before for before, after in pairwise(losses))
        is_large = self.validation_row_count >= _LARGE_ROW_COUNT
        return (
            self._compute_nll(steps[-1]) > self._compute_nll(best) + _MAX_NLL_INCREASE
            or unimproved >= _MAX_UNIMPROVED_STEPS
            or self._count_stalls(steps) >= (_MAX_STALLS_IF_LARGE if is_large else _MAX_STALLS)
            or self._is_overfitted(steps)
            or self._is_next_step_dominated(steps)
        )

    def _count_stalls(self, steps: Sequence[PathStep]) -> int:
        """Count the consecutive stalled steps at the end of the path."""
        count = 0
        for before, after in pairwise([self.baseline_loss, *_get_training_losses(steps)]):
            count = count + 1 if after > _STALL_RATIO * before else 0
        return count

    def _compute_nll(self, step: PathStep) -> float:
        """Return the negative log likelihood of the validation rows, up to a constant."""
        row_nll = log(max(step["loss"], _LOG_EPSILON)) / 2 if self.is_regression else step["loss"]
        return self.validation_row_count * row_nll

    def _compute_prior(self, lam: float) -> float:
        return _PRIOR_WEIGHT * abs(log(lam / self.default_lam, _LAM_RATIO))

    def _compute_score(self, step: PathStep) -> float:
        return self._compute_nll(step) + self._compute_prior(step["lam"])

    def _is_overfitted(self, steps: Sequence[PathStep]) -> bool:
        """Whether the training loss is negligible and the last step's gain is insignificant."""
        *previous, last = steps
        if not previous or last["training_loss"] >= _OVERFIT_RATIO * last["loss"]:
            return False
        gain = self._compute_nll(previous[-1]) - self._compute_nll(last)
        return gain < _MIN_GAIN_FACTOR * sqrt(self.validation_row_count)

    def _is_next_step_dominated(self, steps: Sequence[PathStep]) -> bool:
        """Whether the prior alone would reject the next step, even if it halved the log loss."""
        lam = self.compute_next_lam(steps)
        if self.is_regression or self._count_stalls(steps) or lam >= self.default_lam:
            return False
        optimistic_score = self._compute_prior(lam) + self._compute_nll(steps[-1]) / 2
        return optimistic_score > min(map(self._compute_score, steps))


@dataclass(frozen=True)
class ChallengerPath(RegularizationPath):
    """A few steps around another model's best one, which end early if they are far behind it."""

    incumbent_step: PathStep  # on the same folds

    def compute_next_lam(self, steps: Sequence[PathStep]) -> float:
        return self.incumbent_step["lam"] / _LAM_RATIO ** (len(steps) - 1)

    def should_stop(self, steps: Sequence[PathStep]) -> bool:
        if not steps or len(steps) == len(_CHALLENGER_LOSS_RATIOS) + 1:
            return bool(steps)
        ratio = _CHALLENGER_LOSS_RATIOS[len(steps) - 1] ** (2 if self.is_regression else 1)
        losses = [step["loss"] for step in steps]
        return losses[-1] > min(ratio * self.incumbent_step["loss"], *losses)


class InterpolationPath(RegularizationPath):
    """Long steps toward lam = 0, for as long as the validation loss decreases as without noise."""

    reinit_noise_scale: ClassVar = 0.0

    def compute_next_lam(self, steps: Sequence[PathStep]) -> float:
        return self.default_lam * _INTERPOLATION_STEPS[len(steps)][0]

    def compute_next_max_iter(self, steps: Sequence[PathStep]) -> int:
        return _INTERPOLATION_STEPS[len(steps)][1]

    def find_best_index(self, steps: Sequence[PathStep]) -> int:
        return steps.index(min(steps, key=self._compute_nll))

    def should_stop(self, steps: Sequence[PathStep]) -> bool:
        losses = [step["loss"] for step in steps]
        return (
            len(steps) == len(_INTERPOLATION_STEPS)
            or any(loss < _SUFFICIENT_LOSS for loss in losses)
            or any(b > _MAX_INTERPOLATION_LOSS_RATIO * a for a, b in pairwise(losses))
        )
