import numpy as np
import pytest

from gpubp.data import splitter
from gpubp.distributed.communicator import Communicator

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 3, 4], [1, 201, 1801, 2]))


def split_rows(y=LABELS, weights=None, **options):
    defaults = {"stratify": True, "seed": 0, "max_fold_rows": 10_000}
    instance = splitter.Splitter(communicator=Communicator(), **defaults | options)
    return instance.split_rows(y[:, None], weights)


def test_holdout_is_stratified_and_partitions_the_rows():
    split = split_rows(holdout_fraction=0.1)
    assert np.bincount(LABELS[split.holdout_rows], minlength=5).tolist() == [0, 20, 0, 180, 0]
    assert sorted([*split.training_rows, *split.holdout_rows]) == list(range(len(LABELS)))
    assert set(split.holdout_rows) != set(split_rows(holdout_fraction=0.1, seed=1).holdout_rows)


def test_holdout_leaves_one_training_row_per_class():
    assert sorted(LABELS[split_rows(holdout_fraction=0.9999).training_rows]) == [0, 1, 3, 4]
    with pytest.raises(ValueError, match=r"validation=0\.5 leaves no training row"):
        split_rows(np.arange(3), holdout_fraction=0.5)


def test_holdout_is_independent_of_the_block_size(monkeypatch):
    expected = split_rows(holdout_fraction=0.1).holdout_rows
    monkeypatch.setattr(splitter, "_SORT_BLOCK_ROWS", 700)
    np.testing.assert_array_equal(split_rows(holdout_fraction=0.1).holdout_rows, expected)


@pytest.mark.parametrize("fold_count", [5, 8])
def test_folds_are_stratified_and_exclude_a_singleton_class(fold_count):
    rows, masks, _ = split_rows(fold_count=fold_count).folds
    assert rows is None and masks.shape == (fold_count, len(LABELS))
    np.testing.assert_array_equal(masks.sum(axis=0), LABELS != 0)
    assert all(np.ptp(masks[:, label == LABELS].sum(axis=1)) <= 1 for label in (1, 3, 4))


def test_regression_folds_have_similar_target_distributions():
    y = np.random.default_rng(0).permutation(1000).astype(float)
    assert np.ptp([y[mask].mean() for mask in split_rows(y, stratify=False).folds.masks]) < 5


def test_folds_sample_only_training_rows_of_nonzero_weight():
    weights = np.arange(len(LABELS)) % 2
    split = split_rows(weights=weights, holdout_fraction=0.2, max_fold_rows=300)
    rows = split.training_rows[split.folds.rows]
    assert len(set(rows)) == 300 and weights[rows].all()
    assert split.folds.masks.shape == (5, 300)
