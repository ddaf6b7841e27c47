"""The loss on a realistic test set over the reported one, on tables whose rows are related.

The test set is the latest rows, or whole subjects. The data keeps its R packages' credit.
"""

from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

import gpubp
from benchmarks.harness import print_heading, print_row
from benchmarks.tables import Source, read_table

SPLIT_COUNT = 7
TEST_FRACTION = 0.2
CUTOFF_STEP = 0.03  # of the rows; each split by time ends this much earlier than the previous one


class Case(NamedTuple):
    source: Source
    parameter: str  # of gpubp.train
    column: str


CASES = {
    "elecdemand": Case(Source("fpp2", "elecdemand", "Demand"), "time", "date"),
    "hotel_rates": Case(
        Source("modeldata", "hotel_rates", "avg_price_per_room"), "time", "arrival_date"
    ),
    "txhousing": Case(Source("ggplot2", "txhousing", "median"), "time", "date"),
    "ChickWeight": Case(Source("datasets", "ChickWeight", "weight"), "groups", "Chick"),
    "pbcseq": Case(Source("survival", "pbcseq", "status", "futime"), "groups", "id"),
}


def read_case(name):
    table = read_table(CASES[name].source)
    if name == "elecdemand":  # an R time series, whose index is not a column
        return table.assign(date=pd.date_range("2014-01-01", periods=len(table), freq="30min"))
    return table.assign(status=table["status"] == 2) if name == "pbcseq" else table  # 2 is death


def split_table(table, case, seed):
    """Return the training rows and the test rows."""
    keys = table[case.column]
    if case.parameter == "time":
        fractions = keys.rank(method="min", pct=True) + CUTOFF_STEP * seed
        return table[fractions <= 1 - TEST_FRACTION], table[fractions.between(1 - TEST_FRACTION, 1)]
    subjects = np.random.default_rng(seed).permutation(keys.unique())
    is_test = keys.isin(subjects[: round(TEST_FRACTION * len(subjects))])
    return table[~is_test], table[is_test]


def measure_losses(table, case, seed, has_option):
    """Return the reported loss and the test loss: the RMSE or the log loss."""
    training, test = split_table(table, case, seed)
    options = {case.parameter: case.column} if has_option else {}
    model = gpubp.train(training, case.source.target, seed=seed, verbose=False, **options)
    metrics = gpubp.evaluate(model, test, case.source.target).figures
    key = "rmse" if model.task == "regression" else "log_loss"
    return model.history.held_out[key], metrics[key]


def main(names=CASES):
    columns = "table", "option", "reported loss", "test loss", "test over reported", "its range"
    print_heading(f"Reported losses, as medians of {SPLIT_COUNT} splits", *columns)
    for name in names:
        case, table = CASES[name], read_case(name)
        for has_option in (True, False):
            losses = [measure_losses(table, case, seed, has_option) for seed in range(SPLIT_COUNT)]
            ratios = [test / reported for reported, test in losses]
            print_row(
                name,
                f"{case.parameter}={case.column!r}" if has_option else "none",
                *(f"{median(values):.5g}" for values in zip(*losses, strict=True)),
                f"{median(ratios):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
            )
