"""Prediction intervals against LightGBM's conformalized quantile regression, on tuning tables."""

import numpy as np

import gpubp
from benchmarks.tables import TUNING_TABLES, make_split

COVERAGES = (0.8, 0.9)
_CALIBRATION_FRACTION = 0.2  # of LightGBM's training rows


def predict_gpubp(split):
    """Return the test rows' lower and upper bounds for each coverage."""
    model = gpubp.train(split.X, split.y, task="regression", backend="cpu")
    return [model.predict_interval(split.X_test, coverage) for coverage in COVERAGES]


def predict_lightgbm(split):
    """Fit two quantile models for each coverage, and calibrate them (Romano et al., 2019)."""
    import pandas as pd
    from lightgbm import LGBMRegressor

    frame = pd.concat([split.X, split.X_test]).rename(columns=lambda name: name.encode().hex())
    frame = frame.astype({name: "category" for name in frame if frame[name].dtype.kind == "O"})
    row_count = round(len(split.y) * (1 - _CALIBRATION_FRACTION))
    y_calibration, intervals = split.y[row_count:], []
    count = len(y_calibration)
    for coverage in COVERAGES:
        lower, upper = (
            LGBMRegressor(objective="quantile", alpha=level, n_jobs=1, verbose=-1)
            .fit(frame[:row_count], split.y[:row_count])
            .predict(frame[row_count:])
            for level in ((1 - coverage) / 2, (1 + coverage) / 2)
        )
        scores = np.maximum(lower[:count] - y_calibration, y_calibration - upper[:count])
        margin = np.sort(scores)[int(np.ceil((count + 1) * coverage)) - 1]
        intervals.append((lower[count:] - margin, upper[count:] + margin))
    return intervals


def score_intervals(intervals, y):
    """Return the test coverage and the mean width of each interval."""
    coverages = [np.mean((lower <= y) & (y <= upper)) for lower, upper in intervals]
    return np.array(coverages), np.array([np.mean(upper - lower) for lower, upper in intervals])


def main():
    headers = ["gpubp's coverage", "LightGBM's coverage", "width over LightGBM's"]
    print(f"\nPrediction intervals at {COVERAGES}.\n\n| table | {' | '.join(headers)} |")
    print("|---|---|---|---|")
    rows = {}
    for name, source in TUNING_TABLES.items():
        if (split := make_split(source)).regression:
            coverage, width = score_intervals(predict_gpubp(split), split.y_test)
            peer_coverage, peer_width = score_intervals(predict_lightgbm(split), split.y_test)
            rows[name] = [coverage, peer_coverage, width / peer_width]
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    for name, cells in rows.items():
        text = (", ".join(f"{value:.3f}" for value in cell) for cell in cells)
        print(f"| {name} | {' | '.join(text)} |")
