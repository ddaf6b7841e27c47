"""A column that predicts the target is used, through both the library and the command."""

import numpy as np
import pandas as pd
import pytest

import gpubp
from tests.cli.test_cli import parse_csv, run_command

ROW_COUNT, TRAINING_ROWS = 1500, 1200
RANDOM = np.random.default_rng(0)
AMOUNT = RANDOM.uniform(1, 100, ROW_COUNT).round(2)
INTEGERS = RANDOM.integers(1, 300, ROW_COUNT)
GROUPS = RANDOM.integers(200, size=ROW_COUNT)
EFFECTS = RANDOM.normal(size=200)[GROUPS]
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.integers(700, size=ROW_COUNT), "D")
WEEKEND = 1.0 * (DAYS.day_of_week > 4)
ROWS = np.arange(ROW_COUNT)
DISTINCT = RANDOM.permutation(5000)[:ROW_COUNT]
WORDS = RANDOM.integers(150, size=(ROW_COUNT, 6))
CASES = {
    "currency": ("price", [f"R$ {a:.2f}" for a in AMOUNT], AMOUNT),
    "currency code": ("price", [f"EUR {a:.2f}".replace(".", ",") for a in AMOUNT], AMOUNT),
    "unit": ("mass", [f"{a} kg" for a in AMOUNT], AMOUNT),
    "plural unit": ("wait", [f"{n} day{'s' * int(n > 1)}" for n in INTEGERS], INTEGERS),
    "two units": (
        "wait",
        [f"{a} {'h' if n % 3 else 'min'}" for n, a in enumerate(AMOUNT)],
        AMOUNT * np.where(ROWS % 3, 60, 1),
    ),
    "one suffix": ("house", np.where(ROWS == 9, "136A", INTEGERS.astype(str)), INTEGERS),
    "tokens": (
        "rain",
        np.select([ROWS % 7 == 0, ROWS % 7 == 1], ["T", "other"], AMOUNT.astype(str)),
        np.select([ROWS % 7 == 0, ROWS % 7 == 1], [0, 150], AMOUNT),
    ),
    "long date": ("day", DAYS.strftime("%A, %B %d, %Y"), WEEKEND),
    "compact date": ("day", DAYS.strftime("%Y%m%d").astype(int), WEEKEND),
    "compact time": ("day", DAYS.strftime("%Y%m%d093000").astype(int), WEEKEND),
    "date with a token": (
        "day",
        np.where(ROWS % 5, DAYS.strftime("%Y-%m-%d"), "never"),
        np.where(ROWS % 5, WEEKEND, 3),
    ),
    "two frequent values": (
        "code",
        [f"u{n}" if n % 6 > 1 else "ab"[n % 6] for n in ROWS],
        np.minimum(ROWS % 6, 2),
    ),
    "IP addresses": ("host", [f"192.168.100.{100 + n % 4}" for n in GROUPS], GROUPS % 4),
    "name of an identifier": ("NO", DISTINCT, DISTINCT),
    "names": ("customer", [f"Person{n}" for n in GROUPS], EFFECTS),
    "integer identifier": ("customer", 7 * GROUPS + 1000, EFFECTS),
    "free text": (
        "review",
        [" ".join(f"w{word}" for word in row) for row in WORDS],
        (WORDS % 3).sum(axis=1),
    ),
}


@pytest.fixture(params=["library", "command"])
def train_and_predict(request, tmp_path):
    """Return a function that saves a model as `tmp_path / "model"` and returns its predictions."""

    def run_library(training, new, **options):
        gpubp.train(training, "y", **options).save(tmp_path / "model")
        return gpubp.load(tmp_path / "model").predict(new)

    def run_commands(training, new, **options):
        training.to_csv(tmp_path / "training.csv", index=False)
        new.to_csv(tmp_path / "new.csv", index=False)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        run_command("train", "training.csv", "--out", "model", *flags, cwd=tmp_path)
        rows = parse_csv(run_command("predict", "model", "new.csv", cwd=tmp_path))
        return np.array(rows[1:], float).ravel()

    return run_library if request.param == "library" else run_commands


def make_frame(name, cells, y):
    noise = np.random.default_rng(1).normal(size=(2, ROW_COUNT))
    return pd.DataFrame({name: cells, "other": noise[0], "y": y + 0.01 * noise[1]})


def compute_test_r2(train_and_predict, frame, **options):
    test = frame[TRAINING_ROWS:]
    errors = train_and_predict(frame[:TRAINING_ROWS], test, **options) - test["y"]
    return 1 - np.mean(errors**2) / test["y"].var()


@pytest.mark.parametrize("case", CASES)
def test_only_predictor_is_used(case, train_and_predict):
    assert compute_test_r2(train_and_predict, make_frame(*CASES[case])) > 0.9


@pytest.mark.parametrize(("case", "text"), [("names", b"erson"), ("IP addresses", b"192.168")])
def test_model_file_holds_no_identifier_in_clear(case, text, train_and_predict, tmp_path):
    frame = make_frame(*CASES[case])
    train_and_predict(frame, frame[:1], max_iter=1)
    assert text not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize(("order", "pattern"), [("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y")])
def test_date_order_resolves_ambiguous_dates(order, pattern, train_and_predict, tmp_path):
    days = pd.to_datetime({"year": 2020, "month": ROWS % 12 + 1, "day": GROUPS % 12 + 1})
    frame = make_frame("day", days.dt.strftime(pattern), days.dt.day_of_year)
    with pytest.raises(ValueError, match=r"date_order \(--date-order\)"):
        gpubp.train(frame, "y")
    assert compute_test_r2(train_and_predict, frame, date_order=order) > 0.99
    matrix = gpubp.load(tmp_path / "model").encoding.transform(frame)
    np.testing.assert_array_equal(matrix[:, 0], days.to_numpy("M8[s]").astype(float))


def test_invalid_date_order_raises():
    with pytest.raises(ValueError, match=r"date_order.*'ydm'"):
        gpubp.train(make_frame(*CASES["unit"]), "y", date_order="ydm")


def test_text_that_is_read_as_missing_is_reported(log_messages):
    frame = make_frame(*CASES["one suffix"])
    gpubp.train(frame, "y", max_iter=1).predict(frame[:1].assign(house="7B"))
    for cell in ("136A", "7B"):
        assert f"Unparseable cells are read as missing: {cell!r} in column 'house'." in log_messages


def test_other_unit_at_prediction_raises():
    frame = make_frame(*CASES["unit"])
    with pytest.raises(ValueError, match="row 1 of column 'mass' holds '3 lb'"):
        gpubp.train(frame, "y", max_iter=1).predict(frame[:1].assign(mass="3 lb"))


@pytest.mark.parametrize("case", ["unit", "IP addresses"])
def test_almost_empty_column_is_reported(case, train_and_predict, log_messages):
    frame, name = make_frame(*CASES[case]), CASES[case][0]
    train_and_predict(frame, frame.assign(**{name: frame[name].where(ROWS < 15)}), max_iter=1)
    assert f"Most cells are missing in: {name!r}." in log_messages
