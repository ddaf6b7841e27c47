"""Scores on later dates and on new entities, where random folds would overstate the accuracy.

For each, the same configuration is trained on a sample without those rows, and tested on them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpubp.data.keys import RowKeys
from gpubp.data.splitter import Splitter
from gpubp.data.structure import RowSample, gather_table
from gpubp.distributed.communicator import Communicator
from gpubp.model.history import History
from gpubp.model.intervals import Calibration
from gpubp.model.metrics import Metrics
from gpubp.model.model import Model
from gpubp.optimize.result import Interrupted
from gpubp.training.callbacks import Deadline, TrainingCallbacks
from gpubp.training.config import TrainConfig
from gpubp.training.dataset import Examples, SplitDataset, build_dataset
from gpubp.training.fit import fit_model
from gpubp.utils.arrays import Array
from gpubp.utils.logs import suppress_messages

_TEST_FRACTION = 0.25
_MIN_TEST_ROWS = 20


def add_generalization_scores(
    model: Model, dataset: SplitDataset, config: TrainConfig, deadline: Deadline
) -> None:
    """Set `history.held_out` to the worst score, with the others under "other_scores".

    The prediction intervals get the calibration from the rows of that score.
    """
    history = model.history
    if not history.held_out:
        return
    scope = dataset.split.keys.scope
    scores = [history.held_out | {"scope": scope or "random rows"}]
    if scope:
        history.held_out = scores[0]
    if history.reason in ("callback", "time_limit"):
        return
    try:
        for metrics, calibration in _iter_scores(dataset, config, deadline):
            scores.append(metrics)
            worst, *others = sorted(scores, key=_get_loss, reverse=True)
            history.held_out = worst | {"other_scores": others}
            if worst is metrics and calibration:
                history.calibration = calibration
    except Interrupted as interruption:
        interruption.model = model
        raise


def _get_loss(metrics: Metrics) -> float:
    if len(metrics.get("per_target", ())) > 1:  # the RMSE would mix the targets' units
        return -metrics["r2"]
    return metrics["rmse"] if "rmse" in metrics else metrics["log_loss"]


def _iter_scores(
    dataset: SplitDataset, config: TrainConfig, deadline: Deadline
) -> Iterator[tuple[Metrics, Calibration | None]]:
    """Every rank gathers the sample, and they train on equal shards of it."""
    sample, examples, communicator = dataset.sample, dataset.examples, config.communicator
    if not (sample and sample.is_table) or config.warm_start or config.read.encoding:
        return
    for keys in _find_test_keys(sample, dataset):
        is_test = _select_test_rows(keys, sample.gather_rows(sample.y), dataset, config)
        is_expired = any(communicator.allgather(deadline.remaining_seconds == 0))
        if is_expired or min(is_test.sum(), (~is_test).sum()) < _MIN_TEST_ROWS:
            continue
        rank, size = communicator.rank, communicator.size
        shard = slice(len(is_test) * rank // size, len(is_test) * (rank + 1) // size)
        weights = examples.weights
        subset = replace(
            examples,
            X=gather_table(examples.X, sample.rows, communicator)[shard],
            y=sample.gather_rows(examples.y)[shard],
            weights=None if weights is None else sample.gather_rows(weights)[shard],
            keys=examples.keys and keys.select_rows(shard),
            test_mask=is_test[shard],
        )
        if (history := _train_on_subset(subset, config, deadline)) and history.held_out:
            yield history.held_out | {"scope": keys.scope}, history.calibration


def _find_test_keys(sample: RowSample, dataset: SplitDataset) -> list[RowKeys]:
    """Return keys of the gathered sample. A given time gets a longer horizon than its folds."""
    keys, encoders = dataset.examples.keys, dataset.preprocessor.column_encoders
    if keys is None:
        return list(filter(None, (sample.detect_time(encoders), sample.detect_entities(encoders))))
    if keys.time is None or keys.groups is not None or dataset.validation:
        return []
    scope = f"{keys.scope}, in the last {_TEST_FRACTION:.0%} of the rows"
    return [RowKeys(None, sample.gather_rows(keys.time), scope)]


def _select_test_rows(keys: RowKeys, y: Array, dataset: SplitDataset, config: TrainConfig) -> Array:
    """Return a mask of the gathered sample, which is empty if its keys allow no split."""
    stratify, is_test = dataset.targets.one_class_per_row, np.zeros(len(y), bool)
    splitter = Splitter(stratify, config.seed, Communicator(), len(y), get_keys=lambda: keys)
    if rows := splitter.split_by_keys(y[:, 0], _TEST_FRACTION):
        is_test[rows[1]] = True
    return is_test


def _train_on_subset(examples: Examples, config: TrainConfig, deadline: Deadline) -> History | None:
    config = replace(config, read=replace(config.read, validation=None))
    callbacks = TrainingCallbacks(time_limit=deadline.remaining_seconds)
    with suppress_messages():
        try:
            history = fit_model(build_dataset(examples, config), config, callbacks).history
        except ValueError:  # the sample's training rows have no usable column, or no weight
            return None
    return None if history.reason == "time_limit" else history
