"""The splitter: a holdout split, and K-fold masks of the training rows.

Splits are stratified, or follow the rows' groups and times. The splitter runs before anything is
fitted to X. Every result is independent of the number of MPI ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpubp.backends.base import split_range
from gpubp.data.dataset import sample_rows
from gpubp.data.keys import RowKeys
from gpubp.distributed.communicator import Communicator
from gpubp.utils.arrays import Array

MIN_FOLD_COUNT = 5
_SORT_BLOCK_ROWS = 1 << 20  # sorting by class takes several times the memory of the labels
_NO_FOLD = -1
_MIN_TRAINING_FRACTION = 0.5  # of the rows outside a holdout set that has both keys
# An optional holdout set needs this many groups, and at most this multiple of the requested rows.
_MIN_HOLDOUT_GROUPS, _MAX_HOLDOUT_RATIO = 30, 2


class Folds(NamedTuple):
    rows: Array | None  # indices, among the training rows, of the rows in the folds; None for all
    masks: Array  # boolean, shape (fold_count, row_count); True marks a validation row
    exclusion_masks: Array  # likewise, the rows not to train on: those of `masks` and later ones


@dataclass(frozen=True)
class Split:
    """Local row indices. Without a holdout set both are None, and all rows are for training.

    The properties and methods are collective operations.
    """

    training_rows: Array | None
    holdout_rows: Array | None
    _splitter: Splitter
    _y: Array  # the first target of all rows
    _weights: Array | None

    def _select_training(self, values: Array) -> Array:
        return values if self.training_rows is None else values[self.training_rows]

    @cached_property
    def keys(self) -> RowKeys:
        """The keys of the training rows."""
        return self._splitter.get_keys().select_rows(self.training_rows)

    @cached_property
    def _group_folds(self) -> Array:
        return self._splitter.assign_folds(self._select_training(self._y), self.keys.groups)

    @cached_property
    def _periods(self) -> Array:
        """The fold of each training row by its time. 0 is the latest; early rows have the most."""
        fold_count, time = self._splitter.fold_count, self.keys.time
        assert time is not None
        fractions = np.arange(1, fold_count + 1) / (fold_count + 1)
        cutoffs = self._splitter.compute_cutoffs(time, fractions)
        periods = len(cutoffs) - np.searchsorted(cutoffs, time, side="right")
        return np.where(periods < len(cutoffs), periods, fold_count).astype(np.int32)

    def _make_keyed_masks(self, rows: Array | slice) -> tuple[Array, Array]:
        """Return the validation and the exclusion masks of `rows`, which have at least one key."""
        indices = np.arange(self._splitter.fold_count)[:, None]
        if self.keys.time is None:
            masks = self._group_folds[rows] == indices
            return masks, masks
        masks, exclusion_masks = self._periods[rows] == indices, self._periods[rows] <= indices
        if self.keys.groups is None:
            return masks, exclusion_masks
        group_masks = self._group_folds[rows] == indices
        return masks & group_masks, exclusion_masks | group_masks

    @cached_property
    def folds(self) -> Folds:
        """The cross-validation folds."""
        splitter, y = self._splitter, self._select_training(self._y)
        weights = None if self._weights is None else self._select_training(self._weights)
        max_rows = splitter.max_fold_rows
        rows = sample_rows(len(y), weights, max_rows, splitter.seed, splitter.communicator)
        selection = slice(None) if rows is None else rows
        if self.keys.scope:
            return Folds(rows, *self._make_keyed_masks(selection))
        masks = splitter.assign_folds(y[selection], None) == np.arange(splitter.fold_count)[:, None]
        return Folds(rows, masks, masks)

    def make_encoder_masks(self, rows: Array) -> Array:
        """Return exclusion masks for cross-fitting an encoder to the training rows at `rows`.

        They agree with `folds`, and cover each row. The last mask that has a row is its own fold.
        """
        splitter, keys = self._splitter, self.keys
        indices = np.arange(splitter.fold_count)[:, None]
        offset, row_count = splitter.communicator.locate_rows(len(rows))
        positions = np.random.default_rng([splitter.seed, 4]).permutation(row_count)
        positions = positions[offset : offset + len(rows)]
        fallback = positions if keys.groups is None else keys.groups[rows]
        masks = (fallback % splitter.fold_count).astype(int) == indices
        if not keys.scope:
            folds = self.folds
            has_fold = np.flatnonzero(folds.masks.any(axis=0))
            fold_rows = has_fold if folds.rows is None else folds.rows[has_fold]
            _, own, other = np.intersect1d(rows, fold_rows, True, return_indices=True)
            masks[:, own] = folds.masks[:, has_fold[other]]
            return masks
        _, exclusion_masks = self._make_keyed_masks(rows)
        if keys.time is None:
            return np.where(exclusion_masks.any(axis=0), exclusion_masks, masks)
        # The early rows are cross-fitted among themselves.
        return np.vstack([masks | (self._periods[rows] < len(indices)), exclusion_masks[::-1]])


@dataclass(frozen=True)
class Splitter:
    stratify: bool  # whether the first column of y holds class indices
    seed: int
    communicator: Communicator
    max_fold_rows: int  # above this many training rows, the folds cover a random sample
    fold_count: int = MIN_FOLD_COUNT
    holdout_fraction: float | None = None  # of the rows, for the validation set or the test set
    is_holdout_optional: bool = False  # if so, keys that are too coarse for it omit it
    get_keys: Callable[[], RowKeys] = RowKeys  # collective; not called unless a split is needed

    def split_rows(self, y: Array, weights: Array | None, holdout: Array | None = None) -> Split:
        """Split the rows with targets `y`, of shape (row_count, columns).

        The boolean mask `holdout` replaces `holdout_fraction`.
        """
        training_rows: Array | None = None
        holdout_rows: Array | None = None
        if holdout is not None:
            training_rows, holdout_rows = np.flatnonzero(~holdout), np.flatnonzero(holdout)
        elif self.holdout_fraction and self.get_keys().scope:
            rows = self.split_by_keys(y[:, 0], self.holdout_fraction)
            if rows is None and not self.is_holdout_optional:
                raise ValueError(
                    f"validation={self.holdout_fraction:g} cannot hold out "
                    f"{self.get_keys().scope} and keep enough training rows; omit validation"
                )
            training_rows, holdout_rows = rows or (None, None)
        elif self.holdout_fraction:
            strata = y[:, 0] if self.stratify else np.zeros(len(y), np.uint8)
            training_rows, holdout_rows = self._split_holdout(strata, self.holdout_fraction)
        return Split(training_rows, holdout_rows, self, y[:, 0], weights)

    def _gather_rows(self, values: Array) -> Array:
        return np.concatenate(self.communicator.allgather(values))

    def _order_groups(self, y: Array, groups: Array | None) -> tuple[Array, Array]:
        """Sort the groups of all ranks by their first target, and at random among equal ones.

        Returns the position of each local row's group and, for each position, whether that group
        may be held out. The only group of a class may not.
        """
        offset, _ = self.communicator.locate_rows(len(y))
        targets = self._gather_rows(y)
        first_rows = codes = np.arange(len(targets), dtype=np.min_scalar_type(len(targets)))
        if groups is not None:  # they are numbered by first occurrence
            distinct, first_rows = np.unique(groups := self._gather_rows(groups), True)
            numbers = np.argsort(np.argsort(first_rows)).astype(codes.dtype)
            codes, first_rows = numbers[np.searchsorted(distinct, groups)], np.sort(first_rows)
        keys, is_eligible = targets[first_rows], np.ones(len(first_rows), bool)
        if self.stratify:  # classes are ordered by first occurrence, not by their labels
            classes, rows = np.unique(targets, return_index=True)
            class_rows = np.zeros(int(classes[-1]) + 1, int)
            class_rows[classes] = rows
            is_eligible = np.isin(keys, targets[codes != codes[class_rows][targets]])
            keys = class_rows[keys]
        order = np.lexsort((np.random.default_rng([self.seed, 2]).random(len(keys)), keys))
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        return positions[codes[offset : offset + len(y)]], is_eligible[order]

    def assign_folds(self, y: Array, groups: Array | None) -> Array:
        """Assign folds round-robin in the order of `y`, which stratifies a regression too."""
        positions, is_eligible = self._order_groups(y, groups)
        shift = MIN_FOLD_COUNT // 2 if len(is_eligible) >= self.fold_count else 0
        return np.where(is_eligible[positions], (positions + shift) % self.fold_count, _NO_FOLD)

    def compute_cutoffs(self, time: Array, late_fractions: Array) -> Array:
        """Return the distinct times at which those fractions start. Each has an earlier row."""
        times = np.sort(self._gather_rows(time))
        indices = len(times) - np.maximum(np.round(late_fractions * len(times)), 1).astype(int)
        indices = np.maximum(indices, np.searchsorted(times, times[0], side="right"))
        return np.unique(times[indices[indices < len(times)]])

    def split_by_keys(self, y: Array, fraction: float) -> tuple[Array, Array] | None:
        """Return the training and holdout indices, or None if the keys allow no such split.

        The holdout set has the latest rows, or else whole groups. With both keys, the earlier rows
        of its groups are in neither set.
        """
        groups, time, _ = self.get_keys()
        if time is None:
            positions, is_eligible = self._order_groups(y, groups)
            eligible = np.flatnonzero(is_eligible)
            count = min(max(round(fraction * len(is_eligible)), 1), len(eligible) - 1)
            if count < (_MIN_HOLDOUT_GROUPS if self.is_holdout_optional else 1):
                return None
            edges = np.arange(count + 1) * len(eligible) // count
            selected = np.random.default_rng([self.seed, 1]).integers(edges[:-1], edges[1:])
            is_excluded = is_holdout = np.isin(positions, eligible[selected])
        else:
            [cutoff] = self.compute_cutoffs(time, np.array([fraction]))
            is_excluded = is_holdout = time >= cutoff
            if groups is not None:
                is_excluded = np.isin(groups, self._gather_rows(np.unique(groups[is_holdout])))
        local_counts = is_holdout.sum(), (~is_holdout).sum(), (~is_excluded).sum()
        held_out, others, training = np.sum(self.communicator.allgather(local_counts), axis=0)
        is_oversized = 1 - training / (held_out + others) > _MAX_HOLDOUT_RATIO * fraction
        if training < _MIN_TRAINING_FRACTION * others or (
            is_oversized and self.is_holdout_optional
        ):
            return None
        return np.flatnonzero(~is_excluded), np.flatnonzero(is_holdout)

    def _split_holdout(self, strata: Array, fraction: float) -> tuple[Array, Array]:
        """Return the training and holdout indices. Each stratum keeps at least one training row."""
        communicator = self.communicator
        blocks = list(split_range(0, len(strata), _SORT_BLOCK_ROWS))
        stratum_count = 1 + max(communicator.allgather(int(strata.max(initial=0))))
        counts = np.zeros(stratum_count, np.int64)
        for block in blocks:
            counts += np.bincount(strata[block], minlength=stratum_count)
        rank_counts = np.array(communicator.allgather(counts))
        totals = rank_counts.sum(axis=0)
        holdout = _sample_positions(totals, fraction, np.random.default_rng([self.seed, 1]))
        # The position of each stratum's next row, among the rows of all ranks sorted by stratum.
        cursors = np.cumsum(totals) - totals + rank_counts[: communicator.rank].sum(axis=0)
        dtype = np.int32 if len(strata) < 1 << 31 else np.int64
        training_rows, holdout_rows = [np.empty(0, dtype)], [np.empty(0, dtype)]
        for block in blocks:
            order = np.argsort(strata[block], kind="stable")
            counts = np.bincount(strata[block], minlength=stratum_count)
            offsets, positions = cursors - (np.cumsum(counts) - counts), np.empty_like(order)
            positions[order] = np.arange(len(order)) + np.repeat(offsets, counts)
            cursors += counts
            mask = holdout.take(np.searchsorted(holdout, positions), mode="clip") == positions
            indices = np.arange(block.start, block.stop, dtype=dtype)
            training_rows.append(indices[~mask])
            holdout_rows.append(indices[mask])
        return np.concatenate(training_rows), np.concatenate(holdout_rows)


def _sample_positions(totals: Array, fraction: float, rng: np.random.Generator) -> Array:
    """Return ascending positions among rows sorted by stratum, one from each equal interval."""
    row_count = int(totals.sum())
    eligible = np.cumsum(np.maximum(totals - 1, 0))  # all rows of each stratum but one
    count = min(max(round(fraction * row_count), 1), int(eligible[-1]))
    if not count:
        raise ValueError(
            f"validation={fraction:g} leaves no training row for some class, since X has only "
            f"{row_count} rows; omit validation"
        )
    # Rounding the cumulative sum makes the quotas add up to `count`.
    quotas = np.diff((2 * count * eligible + eligible[-1]) // (2 * eligible[-1]), prepend=0)
    positions = []
    for offset, total, quota in zip(np.cumsum(totals) - totals, totals, quotas, strict=True):
        edges = offset + np.arange(quota + 1) * total // max(quota, 1)
        positions.append(rng.integers(edges[:-1], edges[1:]))
    return np.concatenate(positions)
