"""Cross-fitted sparse ridge regression, and the tests by which it ignores features without signal.

Model k is fitted to the rows outside fold k, and the last model to all rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

_MIN_STANDARD_ERRORS = 3  # of the correlation between out-of-fold scores and targets
_INTERACTION_STANDARD_ERRORS = 5  # higher, since every covariate is tested
_PENALTIES = (100, 30, 10, 3, 1, 0.3, 0.1)  # the order of the search
_MAX_ITERATIONS, _TOLERANCE = 30, 0.01  # of conjugate gradients; of the relative residual norm
_COVARIATE_PENALTY = 10.0  # on standardized columns
# An integer column is an identifier if its group means are rougher than noise by this ratio and
# by this many standard errors, and the excess is this fraction of the target's variance.
_MIN_ROUGHNESS, _ROUGHNESS_STANDARD_ERRORS, _MIN_ROUGH_VARIANCE = 1.5, 5, 0.02
_ROUGHNESS_VARIANCE = 4  # of one squared contrast, with its neighbours' covariances


@dataclass(frozen=True)
class RidgeProblem:
    targets: np.ndarray  # shape (row_count, output_count)
    weights: np.ndarray  # shape (row_count,), with mean 1
    masks: np.ndarray  # shape (fold_count, row_count); True excludes a row from that fold's model
    covariates: np.ndarray  # shape (row_count, column_count); NaN is missing

    @cached_property
    def model_weights(self) -> np.ndarray:
        """The weight of each row in each model."""
        return np.vstack([~self.masks * self.weights, self.weights])

    @cached_property
    def scored_rows(self) -> list[np.ndarray]:
        """The rows that each fold's model scores. A row in several folds belongs to the last."""
        folds = len(self.masks) - 1 - self.masks[::-1].argmax(axis=0)
        return [np.flatnonzero(folds == fold) for fold in range(len(self.masks))]

    @cached_property
    def _design_matrix(self) -> np.ndarray:
        """A column of ones, and the standardized covariates that vary."""
        columns = [np.ones(len(self.targets))]
        for column in self.covariates.T:
            present = column[~np.isnan(column)]
            if len(present) and (deviation := present.std()) > 0:
                columns.append(np.nan_to_num((column - present.mean()) / deviation))
        return np.column_stack(columns)

    @cached_property
    def residuals(self) -> list[np.ndarray]:
        """Each model's targets less their linear fit to the covariates, which removes noise."""
        Z = self._design_matrix
        penalty = np.diag([1e-9] + [_COVARIATE_PENALTY] * (Z.shape[1] - 1))
        residuals = []
        for weights in self.model_weights:
            weighted = Z.T * weights
            fit = Z @ np.linalg.solve(weighted @ Z + penalty, weighted @ self.targets)
            residuals.append((self.targets - fit).astype(np.float32))
        return residuals

    def has_interactions(self, groups: np.ndarray) -> bool:
        """Return whether the slope of some covariate differs between `groups`.

        The statistic sums residual times covariate, multiplied over all pairs of rows in a group.
        """
        for column in self._design_matrix.T[1:]:
            statistic = variance = 0.0
            for products in self.residuals[-1].T * column:
                products = products - products.mean()
                sums, squares, fourths = (np.bincount(groups, products**n) for n in (1, 2, 4))
                statistic += np.sum(sums**2 - squares)
                variance += 2 * np.sum(squares**2 - fourths)
            if statistic > _INTERACTION_STANDARD_ERRORS * np.sqrt(max(variance, 0)) > 0:
                return True
        return False

    def solve(self, X: Any, penalties: Any, model: int, start: Any = None) -> np.ndarray:
        """Return one model's coefficients, by Jacobi-preconditioned conjugate gradients."""
        weights = self.model_weights[model].astype(np.float32)[:, None]
        penalties = np.reshape(penalties, (-1, 1)).astype(np.float32)
        diagonal = X.power(2).T @ weights + penalties
        residual = X.T @ (weights * self.residuals[model])
        threshold = _TOLERANCE**2 * np.sum(residual**2 / diagonal, axis=0)
        solution = np.zeros_like(residual) if start is None else start.copy()
        residual -= X.T @ (weights * (X @ solution)) + penalties * solution
        direction, previous = np.zeros_like(residual), np.ones(1, np.float32)
        for _ in range(_MAX_ITERATIONS):
            norm = np.sum(residual**2 / diagonal, axis=0)
            if (norm <= threshold).all():
                break
            direction = residual / diagonal + _divide(norm, previous) * direction
            product = X.T @ (weights * (X @ direction)) + penalties * direction
            step, previous = _divide(norm, np.sum(direction * product, axis=0)), norm
            solution += step * direction
            residual -= step * product
        return solution

    def select_penalty(self, X: Any, min_gain: float) -> float | None:
        """Return the penalty with the least out-of-fold error, or None if X has no signal.

        X must also explain `min_gain` of the targets' variance, unless that is 0.
        """
        if X.nnz <= X.shape[1]:  # no feature occurs in two rows
            return None
        models = range(len(self.masks))
        weights = self.weights[:, None]
        targets, scores = np.zeros((2, *self.targets.shape))
        best_error, best_penalty, best_scores = np.inf, 0.0, scores
        solutions: list[Any] = [None for _ in models]
        for penalty in _PENALTIES:
            for model, rows in zip(models, self.scored_rows, strict=True):
                solutions[model] = self.solve(X, penalty, model, solutions[model])
                scores[rows] = X[rows] @ solutions[model]
                targets[rows] = self.residuals[model][rows]
            if (error := np.sum(weights * (targets - scores) ** 2)) >= best_error:
                break
            best_error, best_penalty, best_scores = error, penalty, scores.copy()
        products = np.sum(weights * targets * best_scores, axis=1)
        # Each pair of similar rows occurs twice in the sum, which doubles its variance.
        standard_error = np.sqrt(2 * np.sum(products**2))
        gain = np.sum(weights * targets**2) - best_error
        if min_gain and gain < min_gain * len(targets) * self.targets.var(axis=0).sum():
            return None
        return best_penalty if products.sum() > _MIN_STANDARD_ERRORS * standard_error else None


def _divide(numerator: np.ndarray, denominator: Any) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


def has_group_effects(values: np.ndarray, targets: np.ndarray, min_group_count: int) -> bool:
    """Return whether rows with equal `values` share more than a smooth function of them explains.

    Each group's mean target is compared with the average of its two neighbours' means.
    """
    present = ~np.isnan(values)
    _, groups, counts = np.unique(values[present], return_inverse=True, return_counts=True)
    if not min_group_count < len(counts) <= len(groups) / 2:
        return False
    targets = targets[present]
    means = np.column_stack([np.bincount(groups, target) / counts for target in targets.T])
    noise = np.sum((targets - means[groups]) ** 2) / (len(groups) - len(counts))
    contrasts = np.sum((means[1:-1] - (means[:-2] + means[2:]) / 2) ** 2, axis=1)
    ratios = contrasts / (1 / counts[1:-1] + (1 / counts[:-2] + 1 / counts[2:]) / 4)
    margin = _ROUGHNESS_STANDARD_ERRORS * np.sqrt(_ROUGHNESS_VARIANCE / len(ratios))
    excess = (ratios.mean() - noise) * len(counts) / len(groups)
    is_rough = ratios.mean() > noise * max(_MIN_ROUGHNESS, 1 + margin)
    return bool(is_rough and excess > _MIN_ROUGH_VARIANCE * targets.var(axis=0).sum())
