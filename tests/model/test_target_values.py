"""How target values are parsed, which task they imply, and how they are reported."""

import io
import sys

import numpy as np
import pandas as pd
import pytest

import gpubp
from gpubp.cli import group
from tests.cli.test_cli import parse_csv, run_command, run_for_json

LINEAR = {"hidden": (), "lam": 0.01}


def make_frame(y):
    return pd.DataFrame({"a": np.random.default_rng(0).random(len(y)), "y": y})


@pytest.fixture(params=["library", "command"])
def train_table(request, tmp_path):
    """A function that trains a linear model of a frame's column y."""

    def train_by_command(frame):
        frame.to_csv(tmp_path / "data.csv", index=False)
        run_command("train", "data.csv", "--hidden", "", "--lam", 0.01, "--out", "m", cwd=tmp_path)
        return gpubp.load(tmp_path / "m")

    if request.param == "command":
        return train_by_command
    return lambda frame: gpubp.train(frame, "y", **LINEAR)


@pytest.mark.parametrize(
    ("classes", "missing"),
    [
        (["no", "yes"], ["?", "NA", "N/A", "-"]),
        (["+", "-"], ["NA"]),
        (["APAC", "EU", "NA"], ["?"]),
        (["mild", "none", "severe"], ["?"]),
        (["CM7", "Cm7", "G"], []),
        (["AbM", "Abm", "G"], []),
        (["1.1", "1.10", "1.2"], ["?"]),
        (["1.1", "1.10", "1.2"], []),
    ],
)
def test_labels_are_distinct_classes_or_missing(train_table, classes, missing):
    frame = make_frame((classes + missing) * 20)
    model = train_table(frame)
    assert model.classes.tolist() == classes
    records = gpubp.evaluate(model, frame, "y").figures["per_class"]
    assert [record["support"] for record in records] == [20] * len(classes)


def test_unseen_code_is_not_matched_to_a_class():
    model = gpubp.train(make_frame(["CM7", "G"] * 10), "y", **LINEAR)
    records = gpubp.evaluate(model, make_frame(["Cm7", "G"]), "y").figures["per_class"]
    assert [record["support"] for record in records] == [0, 1, 1]


@pytest.mark.parametrize("template", ["{} min", "R$ {}", "{}.5kg"])
def test_amounts_are_a_regression(train_table, template):
    numbers = np.arange(120) % 38
    frame = pd.DataFrame({"a": np.sqrt(numbers), "y": list(map(template.format, numbers))})
    model = train_table(frame)
    assert model.predict(frame).mean() == pytest.approx(numbers.mean(), abs=0.6)
    assert gpubp.evaluate(model, frame[:38], "y").figures["r2"] > 0.9


def test_mixed_units_are_rejected():
    with pytest.raises(ValueError, match="one unit, but y holds '2 h'"):
        gpubp.train(make_frame([f"{n} min" for n in range(40)] + ["2 h"]), "y")


def test_boolean_target_with_nulls_stays_boolean(tmp_path):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"a": np.sin(np.arange(30)), "y": [True, False, None] * 10})
    frame.write_parquet(tmp_path / "data.parquet")
    for source in (frame, frame.lazy(), tmp_path / "data.parquet"):
        assert repr(gpubp.train(source, "y", **LINEAR).classes.tolist()) == "[False, True]"


@pytest.mark.parametrize("from_file", [False, True])
def test_bytes_labels_are_written_as_text(tmp_path, from_file):
    frame = make_frame([b"hi", "né".encode()] * 20)
    frame.to_parquet(tmp_path / "data.parquet")
    source = tmp_path / "data.parquet" if from_file else frame
    gpubp.train(source, "y", **LINEAR).save(tmp_path / "m")
    header, *rows = parse_csv(run_command("predict", "m", "data.parquet", "--proba", cwd=tmp_path))
    assert header == ["prediction", "proba_hi", "proba_né"]
    assert {row[0] for row in rows} <= {"hi", "né"}
    records = run_for_json("evaluate", "m", "data.parquet", cwd=tmp_path)["per_class"]
    assert [(record["label"], record["support"]) for record in records] == [("hi", 20), ("né", 20)]


@pytest.mark.parametrize(
    "frequencies",
    [
        [4141, 782, 174, 30, 24, 9, 12, 12, 5, 1],  # visits in AER's DoctorVisits
        [4716, 278, 84, 14, 26, 6, 10, 37, 6, 8, 2, 3],  # nondocco in Ecdat's DoctorAUS
        [741, 222, 33, 4],
        [3, 17, 42, 70, 88, 88, 73, 52, 33, 18, 9, 4, 2, 1],
        [300, 20, 41, 45, 33, 20, 9, 3],
    ],
)
def test_counts_are_a_regression(train_table, frequencies):
    frame = make_frame(np.repeat(np.arange(len(frequencies)), frequencies))
    assert train_table(frame).predict(frame).mean() == pytest.approx(frame.y.mean(), rel=0.01)


@pytest.mark.parametrize(
    "frequencies", [[30] * 10, [4913, 329, 28, 88, 115], [70, 76, 17, 13, 9, 29], [900, 60, 30, 20]]
)
def test_class_codes_stay_classes(train_table, frequencies):
    frame = make_frame(np.repeat(np.arange(len(frequencies)), frequencies))
    assert train_table(frame).task == "multiclass"


@pytest.mark.parametrize(("value", "count"), [(99999, 1), (-9999, 4), (1e30, 1)])
def test_isolated_target_is_excluded(train_table, log_messages, value, count):
    frame = make_frame(np.zeros(200)).assign(y=lambda frame: 3 * frame.a + frame.a.round(1))
    corrupted = frame.assign(y=frame.y.mask(frame.index < count, value))
    assert gpubp.evaluate(train_table(corrupted), frame, "y").figures["r2"] > 0.99
    assert any(f"Excluded the target {value:g} in {count} " in text for text in log_messages)


def test_isolated_target_is_in_no_metric():
    frame = make_frame(np.zeros(200)).assign(y=lambda frame: 3 * frame.a + frame.a.round(1))
    frame.loc[0, "y"] = 99999
    for validation in (None, frame):
        assert gpubp.train(frame, "y", validation=validation).history.held_out["r2"] > 0.99
    assert gpubp.train(frame, "y", loss="squared", **LINEAR).predict(frame).mean() > 400


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tail_keeps_its_mean(seed):
    rng = np.random.default_rng(seed)
    for y in (rng.lognormal(0, 3, 500), rng.pareto(1, 500) * (rng.random(500) < 0.2)):
        frame = make_frame(y)
        predictions = gpubp.train(frame, "y", **LINEAR).predict(frame)
        assert predictions.mean() == pytest.approx(y.mean(), rel=0.01)


def test_baseline_has_the_class_weights(tmp_path):
    rng = np.random.default_rng(1)
    frame = make_frame(np.zeros(2000)).assign(y=lambda frame: rng.random(2000) < 0.1 * frame.a**3)
    frame.to_csv(tmp_path / "data.csv", index=False)
    model = gpubp.train(frame, "y", class_weight="balanced")
    metrics = gpubp.evaluate(model, frame, "y").figures
    likelihoods = model.predict_proba(frame)[np.arange(2000), frame.y.astype(int)]
    expected = pd.Series(-np.log(likelihoods)).groupby(frame.y).mean().mean()
    assert metrics["weighted_log_loss"] == pytest.approx(expected, rel=1e-4)
    assert metrics["log_loss"] > metrics["baseline"]["log_loss"]
    commands = ["train data.csv --class-weight balanced --out m", "evaluate m data.csv"]
    for text in [str(model), *(run_command(*c.split(), cwd=tmp_path).stdout for c in commands)]:
        assert "class-weighted log loss" in text
        assert "no better" not in text
    assert "no better" in str(gpubp.evaluate(model, frame.assign(a=1 - frame.a), "y"))


def test_terminal_text_is_escaped(tmp_path, monkeypatch):
    name, labels = "a\x1b]0;title\x07\nINJECTED", ["\x1b[2Jlow", "high\nINJECTED\u202e"]
    frame = make_frame(labels * 20).rename(columns={"a": name})
    frame.assign(**{name: frame[name] + frame.index % 2}).to_csv(tmp_path / "d.csv", index=False)
    monkeypatch.chdir(tmp_path)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := Terminal())
        patch.setattr(sys, "stderr", messages := io.StringIO())
        for command in ("train --out m", "evaluate m", "explain m", "predict --proba m"):
            group.main([*command.split(), "d.csv"], standalone_mode=False)
        group.main(["export", "m", "m.mat"], standalone_mode=False)
    text = "\n".join([terminal.getvalue(), messages.getvalue(), repr(gpubp.load("m"))])
    assert text.replace("\n", "").isprintable()
    assert "\nINJECTED" not in text
    assert "high\\nINJECTED" in text
    assert {row[0] for row in parse_csv(run_command("predict", "m", "d.csv"))[1:]} == set(labels)
