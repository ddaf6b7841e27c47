"""Heuristics that distinguish row numbers from a sequential variable, such as a sampled x.

The values are alike, so the target decides: row numbers are independent of it or, in a sorted
file, leak it. A column that predicts the target otherwise is kept, whatever its name.
"""

import re
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpubp.preprocessing.identifiers import is_identifier_name

_MAX_SAMPLE_SIZE = 10_000
_ORDINAL_NAME = re.compile(
    r"(?i)(.*[\W_])?(t|(time|second|minute|hour|day|week|month|quarter|year|age|period|step"
    r"|epoch|round|rank|dose)s?)([\W_].*)?"
)
# The names that pandas and R give the index of a frame, which is never a variable.
_INDEX_NAMES = ("Unnamed: 0", "rownames", "...1", "__index_level_0__")
# Row numbers cover this fraction of their range, even after a test split. 20 measurements are
# rarely all distinct and that dense by chance; fewer values must be consecutive.
_MIN_DENSITY = 0.6
_MIN_SPARSE_LENGTH = 20
MIN_SEQUENCE_LENGTH = 10
_MAX_FIRST_NUMBER = 5  # a test split rarely removes more leading rows
# A correlation is significant above three standard errors or, in a small sample, above 0.7.
_SIGNIFICANT_STANDARD_ERRORS, _SIGNIFICANT_CORRELATION = 3, 0.7
# In sorted random values, 3 of 4 pairs of consecutive steps differ by this fraction of their sum.
_MIN_STEP_VARIATION = 0.25


def _is_sorted(targets: np.ndarray) -> bool:
    """Return whether classes form runs, or values are monotonic with irregular steps."""
    _, counts = np.unique(targets, return_counts=True)
    expected_change_rate = 1 - np.sum((counts / len(targets)) ** 2)
    if np.mean(targets[1:] != targets[:-1]) <= expected_change_rate / 2:
        return True
    if targets.dtype.kind != "f" or not np.isfinite(targets).all():
        return False
    steps = np.diff(targets)
    irregular = np.abs(np.diff(steps)) >= _MIN_STEP_VARIATION * np.abs(steps[1:] + steps[:-1])
    return bool((steps.min() >= 0 or steps.max() <= 0) and irregular.mean() > 0.5)


def _has_trend_or_autocorrelation(targets: np.ndarray) -> bool:
    ranks = np.unique(targets, return_inverse=True)[1].astype(np.float64)
    ranks -= ranks.mean()
    trend = np.corrcoef(np.arange(len(ranks)), ranks)[0, 1]
    autocorrelation = ranks[1:] @ ranks[:-1] / (ranks @ ranks)
    threshold = min(_SIGNIFICANT_STANDARD_ERRORS / np.sqrt(len(ranks)), _SIGNIFICANT_CORRELATION)
    return bool(max(abs(trend), abs(autocorrelation)) > threshold)


@dataclass(frozen=True)
class IntegerSample:
    """The smallest values of an integer column in row order, and the targets of those rows."""

    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))  # float64 or str

    @classmethod
    def from_rows(cls, values: np.ndarray, targets: np.ndarray) -> Self:
        if len(values) > _MAX_SAMPLE_SIZE:
            rows = np.sort(np.argpartition(values, _MAX_SAMPLE_SIZE)[:_MAX_SAMPLE_SIZE])
            values, targets = values[rows], targets[rows]
        return cls(values, targets.astype(np.float64 if targets.dtype.kind in "biuf" else str))

    def concatenate(self, later: Self) -> Self:
        values = np.concatenate([self.values, later.values])
        return self.from_rows(values, np.concatenate([self.targets, later.targets]))

    def is_row_number(self, name: str) -> bool:
        """Return whether the values only identify the rows, or number those of a sorted file."""
        count = len(self.values)
        if count < 2 or len(np.unique(self.values)) < count:
            return False
        if name in _INDEX_NAMES or count < MIN_SEQUENCE_LENGTH:
            return is_identifier_name(name) or name in _INDEX_NAMES
        min_density = _MIN_DENSITY if count >= _MIN_SPARSE_LENGTH else 1
        is_dense = count >= min_density * (np.ptp(self.values) + 1)
        starts_low = 0 <= self.values.min() <= _MAX_FIRST_NUMBER
        is_sequence = is_dense and (starts_low or name.lower().endswith("id"))
        if not (is_sequence or is_identifier_name(name)) or _ORDINAL_NAME.fullmatch(name.strip()):
            return False
        targets = self.targets[np.argsort(self.values)]
        is_file_order = is_sequence or (np.diff(self.values) > 0).all()
        if (targets == targets[0]).all() or (is_file_order and _is_sorted(targets)):
            return True
        return not _has_trend_or_autocorrelation(targets)
