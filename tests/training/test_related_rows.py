"""Validation with groups, times and duplicate rows, through the library and the command."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpubp
from gpubp.training import defaults
from gpubp.training.config import ReadConfig, TrainConfig
from gpubp.training.dataset import load_dataset
from tests.cli.test_cli import run_command


def make_visits(seed, patient_count=200):
    """Five visits of each patient, whose inputs identify the patient but not the random target."""
    rng = np.random.default_rng(seed)
    patients = rng.permutation(np.repeat(np.arange(patient_count), 5))
    X = rng.normal(size=(patient_count, 8))[patients] + 0.01 * rng.normal(size=(len(patients), 8))
    y = rng.choice(["ill", "well"], patient_count)[patients]
    return pd.DataFrame(X, columns=list("abcdefgh")).assign(patient=patients + 1000 * seed, y=y)


def make_measurements(seed, subject_count=150):
    """Each subject has a random effect on a noisy target."""
    rng = np.random.default_rng(seed)
    subjects = rng.permutation(np.repeat(np.arange(subject_count), 8))
    x, noise = rng.normal(size=(2, len(subjects)))
    y = x + rng.normal(size=subject_count)[subjects] + 0.2 * noise
    return pd.DataFrame({"subject": [f"s{seed}-{s}" for s in subjects], "x": x, "y": y})


def make_series():
    """Two rows for each day, shuffled. The level jumps at random every 20 days."""
    rng = np.random.default_rng(0)
    days, x = rng.permutation(np.repeat(np.arange(400), 2)), rng.normal(size=800)
    y = x + rng.normal(size=20)[days // 20] + 0.1 * rng.normal(size=800)
    return pd.DataFrame({"day": np.datetime64("2020-01-01") + days.astype("m8[D]"), "x": x, "y": y})


VISITS, MEASUREMENTS, SERIES = make_visits(0), make_measurements(0), make_series()


@pytest.fixture(params=["library", "command"])
def get_held_out(request, tmp_path):
    """A function that trains on a frame's column y, and returns `history.held_out`."""

    def train_with_command(frame, **options):
        frame.to_csv(tmp_path / "data.csv", index=False)
        flags = [f"--{name.replace('groups', 'group')}={value}" for name, value in options.items()]
        arguments = "train", "data.csv", "--target", "y", "--out", "model", "--json", *flags
        held_out = json.loads(run_command(*arguments, cwd=tmp_path).stdout)["held_out"]
        assert gpubp.load(tmp_path / "model").history.held_out == held_out
        return held_out

    if request.param == "command":
        return train_with_command
    return lambda frame, **options: gpubp.train(frame, "y", **options).history.held_out


def load_split(frame, **options):
    return load_dataset(frame, "y", TrainConfig(read=ReadConfig(**options))).split


def test_groups_give_the_loss_on_new_groups(get_held_out):
    held_out = get_held_out(MEASUREMENTS, groups="subject")
    assert held_out["scope"] == "new values of 'subject'" and "other_scores" not in held_out
    assert held_out["rmse"] == pytest.approx(np.hypot(1, 0.2), rel=0.15)


def test_time_gives_the_loss_on_later_rows(get_held_out):
    held_out = get_held_out(SERIES, time="day")
    scores = {m["scope"]: m["rmse"] for m in (held_out, *held_out["other_scores"])}
    scope = "later values of 'day'"
    assert scores.keys() == {scope, f"{scope}, in the last 25% of the rows"}
    assert held_out["rmse"] == max(scores.values()) and min(scores.values()) > 0.7


def test_an_identifier_with_a_constant_target_becomes_the_group(get_held_out):
    held_out = get_held_out(VISITS)
    assert held_out["scope"] == "new values of 'patient'"
    assert held_out["accuracy"] < 0.62 and held_out["log_loss"] == pytest.approx(0.69, abs=0.05)


@pytest.mark.parametrize("has_row_numbers", [False, True])
def test_duplicated_noise_scores_as_chance(get_held_out, has_row_numbers):
    frame = pd.concat([VISITS.drop_duplicates("patient").drop(columns="patient")] * 5)
    frame = frame.assign(id=range(len(frame))) if has_row_numbers else frame
    held_out = get_held_out(frame)
    assert held_out["accuracy"] < 0.62 and held_out["log_loss"] > 0.66


@pytest.mark.parametrize("convert", [np.asarray, np.float32, scipy.sparse.csr_array])
@pytest.mark.parametrize("column_count", [10, 201])
def test_duplicate_rows_of_a_matrix_share_a_fold(convert, column_count):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(np.arange(200), 5))
    X, y = rng.normal(size=(200, column_count))[rows], rng.integers(2, size=200)[rows]
    held_out = gpubp.train(convert(X), y).history.held_out
    assert held_out["scope"] == "rows that duplicate no training row"
    assert held_out["accuracy"] < 0.65


@pytest.mark.parametrize(
    ("frame", "scope"),
    [(MEASUREMENTS, "new values of 'subject'"), (SERIES, "later values of 'day'")],
)
def test_the_worse_of_two_scores_is_held_out(get_held_out, frame, scope):
    held_out = get_held_out(frame)
    [other] = held_out["other_scores"]
    assert (held_out["scope"], other["scope"]) == (scope, "random rows")
    assert held_out["rmse"] > 0.7 > other["rmse"]


def test_the_command_prints_each_score_with_its_scope(tmp_path):
    SERIES.to_csv(tmp_path / "data.csv", index=False)
    stdout = run_command("train", "data.csv", "--out", "model", cwd=tmp_path).stdout
    assert "On later values of 'day':\nR2 " in stdout and "On random rows:\nR2 " in stdout


def make_unrelated_frames():
    rng = np.random.default_rng(0)
    a, b = rng.integers(6, size=(2, 600))
    age, x = rng.integers(20, 80, 600), rng.normal(size=600)
    return {
        "discrete function": pd.DataFrame({"a": a, "b": b, "y": (a + b) % 2}),
        "threshold": pd.DataFrame({"age": age, "x": x, "y": age > 50}),
        "line": pd.DataFrame({"age": age, "x": x, "y": 3.5 * age}),
        "age band": pd.DataFrame({"age": age, "b": b, "y": age / 10 + x}),
    }


@pytest.mark.parametrize("name", make_unrelated_frames())
def test_independent_rows_keep_random_folds(name):
    assert "scope" not in gpubp.train(make_unrelated_frames()[name], "y").history.held_out


@pytest.mark.parametrize("options", [{"groups": "patient"}, {"groups": VISITS["patient"]}, {}])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_group_never_spans_folds_or_the_holdout_set(options, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(defaults, "MAX_SEARCH_ROWS", 500)
        monkeypatch.setattr(defaults, "_MIN_TEST_ROWS", 200)
    split = load_split(VISITS, **options, validation=None if is_large else 0.2)
    patients = VISITS["patient"].to_numpy()
    training = patients[split.training_rows]
    assert (
        len(split.holdout_rows) == 200 and not np.isin(patients[split.holdout_rows], training).any()
    )
    fold_patients = training if split.folds.rows is None else training[split.folds.rows]
    encoder_masks = split.make_encoder_masks(np.arange(len(training)))
    for mask, encoder_mask in zip(split.folds.masks, encoder_masks, strict=True):
        assert mask.any() and not np.isin(fold_patients[mask], fold_patients[~mask]).any()
        assert not np.isin(fold_patients[mask], training[~encoder_mask]).any()


@pytest.mark.parametrize("time", ["day", SERIES["day"], SERIES["day"].astype(str).tolist()])
@pytest.mark.parametrize("is_large", [False, True])
def test_validation_rows_are_later_than_training_rows(time, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(defaults, "MAX_SEARCH_ROWS", 500)
        monkeypatch.setattr(defaults, "_MIN_TEST_ROWS", 80)
    split = load_split(SERIES, time=time, validation=None if is_large else 0.1)
    days = SERIES["day"].to_numpy()
    training, (rows, masks, exclusion_masks) = days[split.training_rows], split.folds
    assert len(split.holdout_rows) == 80 and days[split.holdout_rows].min() > training.max()
    days = training if rows is None else training[rows]
    encoder_masks = split.make_encoder_masks(np.arange(len(training)))[::-1]
    for index, mask in enumerate(masks):
        assert days[mask].min() > days[~exclusion_masks[index]].max()
        assert days[mask].min() > training[~encoder_masks[index]].max()
    assert encoder_masks.any(axis=0).all()


def test_groups_and_time_hold_together():
    groups, days = np.arange(len(SERIES)) % 40, SERIES["day"].to_numpy()
    _, masks, exclusion_masks = load_split(SERIES, groups=groups, time="day").folds
    for mask, is_training in zip(masks, ~exclusion_masks, strict=True):
        assert days[mask].min() > days[is_training].max()
        assert not np.isin(groups[mask], groups[is_training]).any()
    with pytest.raises(ValueError, match=r"validation=0\.2 cannot hold out new groups and later"):
        load_split(SERIES, groups=groups, time="day", validation=0.2)


def test_few_groups_in_a_large_table_are_all_trained_on(monkeypatch):
    monkeypatch.setattr(defaults, "MAX_SEARCH_ROWS", 500)
    monkeypatch.setattr(defaults, "_MIN_TEST_ROWS", 20)
    groups = np.arange(len(SERIES)) % 3
    assert load_split(SERIES, groups=groups).holdout_rows is None
    assert gpubp.train(SERIES, "y", groups=groups).history.held_out["scope"] == "new groups"


def test_the_group_column_is_no_input_and_may_be_ignored(tmp_path):
    MEASUREMENTS.to_csv(path := tmp_path / "data.csv", index=False)
    model = gpubp.train(path, "y", groups="subject", ignore="subject")
    assert model.predict({"x": [0.0]}).shape == (1,)
    continued = gpubp.train(path, "y", groups="subject", warm_start=model, validation=0.2)
    assert continued.history.held_out["scope"] == "new values of 'subject'"


def test_an_array_skips_the_rows_without_a_target():
    frame = MEASUREMENTS.assign(y=MEASUREMENTS["y"].where(MEASUREMENTS.index % 7 > 0))
    by_name, by_array = (load_split(frame, groups=g) for g in ("subject", list(frame["subject"])))
    np.testing.assert_array_equal(by_name.folds.masks, by_array.folds.masks)


@pytest.mark.parametrize("options", [{"groups": "subject"}, {}])
def test_a_file_on_disk_gives_the_same_scores(options, tmp_path, monkeypatch):
    expected = gpubp.train(MEASUREMENTS, "y", **options).history.held_out
    MEASUREMENTS.to_parquet(path := tmp_path / "data.parquet", row_group_size=100)
    monkeypatch.setattr("gpubp.preprocessing.matrix.MAX_IN_MEMORY_BYTES", 0)
    actual = gpubp.train(path, "y", **options).history.held_out
    assert actual["scope"] == expected["scope"]
    assert actual["rmse"] == pytest.approx(expected["rmse"], rel=1e-3)


@pytest.mark.parametrize("options", [{"time": "day"}, {}])
def test_a_resumed_job_has_the_same_scores_and_rejects_other_keys(options, tmp_path):
    expected = gpubp.train(SERIES, "y", **options)
    options = options | {"checkpoint": tmp_path / "checkpoint"}
    gpubp.train(SERIES, "y", callback=lambda _: True, **options)
    with pytest.raises(ValueError, match="other data"):
        gpubp.train(SERIES, "y", resume=True, **options | {"time": "x"})
    actual = gpubp.train(SERIES, "y", resume=True, **options)
    np.testing.assert_array_equal(actual.params, expected.params)
    assert actual.history.held_out == expected.history.held_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "site"}, "there is no column 'site' for groups"),
        ({"time": "when"}, "there is no column 'when' for time"),
        ({"groups": "y"}, "groups='y' is the target"),
        ({"time": "subject"}, "time='subject' has 's0-.*' in row 1"),
        ({"groups": "gap"}, "groups='gap' has no value in row 3"),
        ({"time": "gap"}, "time='gap' has no value in row 3"),
        ({"groups": "one"}, "groups='one' is '7' in every row"),
        ({"time": "one"}, "time='one' is '7' in every row"),
    ],
)
def test_a_bad_column_is_named(options, message, tmp_path):
    frame = MEASUREMENTS.assign(one=7, gap=MEASUREMENTS["x"].where(MEASUREMENTS.index != 2))
    with pytest.raises(ValueError, match=message) as error:
        gpubp.train(frame, "y", **options)
    frame.to_csv(tmp_path / "data.csv", index=False)
    [(name, value)] = options.items()
    arguments = "train", "data.csv", "--target", "y", "--out", "model", f"--{name.rstrip('s')}"
    result = run_command(*arguments, value, status=1, cwd=tmp_path)
    assert str(error.value).split(";")[0] in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, r"groups must be .* shape \(30,\), not an array of shape \(2,\)"),
        ({"time": True}, "time must be .*, not True"),
        ({"groups": "a"}, "groups='a' is a column name, but X has no named columns"),
        ({"time": [np.inf, *range(29)]}, "time is invalid: row 1 .* 'inf'"),
        ({"time": range(30), "validation": (np.eye(30), range(30))}, "time has no effect"),
    ],
)
def test_a_bad_array_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        gpubp.train(np.eye(30), np.linspace(0, 1, 30), **options)
