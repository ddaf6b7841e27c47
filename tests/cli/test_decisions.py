"""The options --positive, --threshold, --weight, --interval and --curve."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import gpubp
from tests.cli.test_cli import parse_csv, run_command, run_for_json

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(size=400), "w": RNG.uniform(size=400).round(3)})
FRAME["y"] = FRAME["x"] + RNG.normal(size=400)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("decisions")
    FRAME.to_csv(directory / "values.csv", index=False)
    FRAME.assign(y=np.where(FRAME["y"] > 1.5, "bad", "ok")).to_csv(directory / "classes.csv")
    for name in ("values", "classes"):
        run_command("train", f"{name}.csv", "--weight", "w", "--out", name, cwd=directory)
    return directory


def test_train_prints_both_thresholds_for_the_positive_class(directory):
    options = "--positive", "ok", "--weight", "w", "--validation", "classes.csv", "--out", "other"
    output = run_command("train", "classes.csv", *options, cwd=directory).stdout
    assert "400 weighted held-out rows" in output and "class 'ok' at threshold 0.5\n" in output
    assert f"threshold {gpubp.load(directory / 'other').best_threshold} (the best" in output


def test_predict_and_evaluate_apply_the_threshold(directory):
    model, data = gpubp.load(directory / "classes"), directory / "classes.csv"
    arguments = "classes", data, "--threshold", 0.1
    _, *rows = parse_csv(run_command("predict", *arguments, cwd=directory))
    assert [label for (label,) in rows] == model.predict(FRAME, threshold=0.1).tolist()
    metrics = run_for_json("evaluate", *arguments, "--weight", "w", cwd=directory)
    assert metrics == gpubp.evaluate(model, data, "y", sample_weight="w", threshold=0.1).figures
    assert metrics["total_weight"] == approx(FRAME["w"].sum())


def test_predict_writes_the_interval(directory):
    options = "--interval", 0.8, "--spread"
    header, *rows = parse_csv(
        run_command("predict", "values", "values.csv", *options, cwd=directory)
    )
    assert header == ["prediction", "spread", "lower", "upper"]
    expected = gpubp.load(directory / "values").predict_interval(FRAME, 0.8)
    np.testing.assert_allclose(np.array(rows, float).T[2:], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("curve", "text"), [("precision-recall", "recall"), ("calibration", "observed frequency")]
)
def test_evaluate_plots_the_curve(directory, curve, text):
    pytest.importorskip("matplotlib")
    options = "--plot", "curve.svg", "--curve", curve
    run_command("evaluate", "classes", "classes.csv", *options, cwd=directory)
    assert text in (directory / "curve.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict values values.csv --interval 90", "coverage must be below 1, not 90"),
        ("predict values values.csv --threshold 0.2", "threshold=0.2 requires two classes"),
        ("evaluate classes classes.csv --weight x", "sample_weight column 'x' has '-"),
        ("evaluate classes classes.csv --curve calibration", "requires --plot"),
        ("train classes.csv --positive ugly --out other", "positive='ugly' is not among"),
    ],
)
def test_bad_values_are_named(directory, command, message):
    result = run_command(*command.split(), status=1, cwd=directory)
    assert message in result.stderr and not result.stdout
