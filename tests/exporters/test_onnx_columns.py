"""The ONNX graph on raw columns, against `predict` and against Python's string methods."""

import datetime
import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gpubp
from gpubp.cli import group
from gpubp.preprocessing.hashing import HashedEncoder
from tests.models import predict_outputs

onnx = pytest.importorskip("onnx")

ROW_COUNT = 600
CATEGORIES = ["New York", "Zürich", "straße", "Aa", "aa", "No", "O'Hare", "U.S.", "서울", "", "B"]
CATEGORY_VARIANTS = [
    *CATEGORIES,
    *("  new   YORK ", '"New York"', '" New York"', "New\xa0York.", "New York..", "NewYork"),
    *("ZÜRICH", "Zu\u0308rich", "Zurich", "STRASSE", "\uff21a", "AA", "aA", "aa.", " Aa ", "NO"),
    *("O\u2019Hare", "\u201cO'Hare\u201d", "u.s", "U.S..", "\u1109\u1165\u110b\u116e\u11af"),
    *("b", "B.", "b. ", "NA", "n/a", "NULL", "nUll", ".", "-", " ", "\t\n", '""', "unseen", "😀"),
    *('"- "', '" "Aa"', "ß"),
]
WORDS = ["good", "bad", "Café", "ΟΔΟΣ", "İyi", "東京", "24x7", "a_b", *(f"w{i}" for i in range(40))]
TEXT_VARIANTS = [
    *("", " ", "NA", " null ", "!!!", "GOOD good, Good!", "CAFÉ\nbad", "οδος", "ΟΔΟΣ.", "ΟΔΟΣ.ΔΣ"),
    *("Σ", "Δ'Σ w1", "İYI", "never seen", "0", "good " * 300, "\u3000good\u2003", "😀 bad"),
]
DATES = [
    *("2024-02-29", "2000-12-31T23:59:59.5", "1900-03-01 06:30", "1969-12-31T12:00:00Z", ""),
    *("2021-06-01T00:30:00+05:30", "2021-12-31T22:00:00-0800", "2023-01-01", "09:45", "23:00:07"),
]


def make_table(seed):
    """Return a column for each kind of encoder, and a target that depends on all of them."""
    rng = np.random.default_rng(seed)
    codes = {name: rng.integers(size, size=ROW_COUNT) for name, size in [("city", 11), ("id", 40)]}
    codes |= {name: rng.integers(40, size=ROW_COUNT) for name in ("shop", "dose", "postcode")}
    words = rng.integers(len(WORDS), size=(ROW_COUNT, 3)) % rng.choice([8, 48], (ROW_COUNT, 1))
    seconds = rng.integers(4 * 365 * 86_400, size=ROW_COUNT)
    table = pd.DataFrame(
        {
            "size": rng.normal(size=ROW_COUNT),
            "is new": rng.random(ROW_COUNT) < 0.5,
            "city": np.array(CATEGORIES)[codes["city"]],
            "floor": rng.choice([-1, 2.5, 3, np.nan], ROW_COUNT),
            "user": [f"User {code}" if code > 9 else f"U{code}" for code in codes["id"]],
            "shop_id": 10**12 + 7919 * codes["shop"] ** 2 % 1009,
            "dose": codes["dose"] / 8,
            "review": [" ".join(WORDS[index] for index in row) for row in words],
            "date": np.datetime_as_string(
                np.datetime64("2020-01-01T00:00:00") + seconds.astype("m8[s]")
            ),
        }
    )
    effects = np.random.default_rng(0).normal(size=48)
    y = sum(effects[codes[name]] for name in ("city", "id", "shop", "dose"))
    y += table["size"] + table["is new"] + effects[words].sum(axis=1) + seconds % 86_400 / 40_000
    table.loc[::9, "size"], table.loc[::13, "date"] = np.nan, ""
    return table, y.to_numpy()


@cache
def train_model(task):
    table, y = make_table(0)
    y = {"regression": y, "binary": y > np.median(y), "multiclass": np.digitize(y, [0, 3])}[task]
    return gpubp.train(table, y, task=task, categorical=["floor", "dose"], lam=1, max_iter=30)


def open_session(model, directory):
    runtime = pytest.importorskip("onnxruntime")
    gpubp.export(model, path := directory / "m.onnx", inputs="columns")
    return runtime.InferenceSession(path, providers=["CPUExecutionProvider"])


def run_session(session, table):
    feed = {
        spec.name: table[spec.name].to_numpy(object, na_value="")
        if spec.type == "tensor(string)"
        else table[spec.name].to_numpy(float)
        for spec in session.get_inputs()
    }
    return session.run(None, feed)[0]


def assert_matches_model(session, model, table):
    expected = predict_outputs(model, table)
    np.testing.assert_allclose(run_session(session, table), expected, rtol=0, atol=2e-5)


def test_graph_has_a_typed_input_for_each_used_column(tmp_path):
    model = train_model("binary")
    gpubp.export(model, path := tmp_path / "m.onnx", inputs="columns")
    onnx.checker.check_model(path, full_check=True)
    types = {i.name: i.type.tensor_type.elem_type for i in onnx.load(path).graph.input}
    strings = dict.fromkeys(["city", "user", "review", "date"], onnx.TensorProto.STRING)
    assert types == dict.fromkeys(make_table(0)[0], onnx.TensorProto.DOUBLE) | strings
    hashed = {e.name: e for e in model.encoding.active_encoders if isinstance(e, HashedEncoder)}
    assert hashed.keys() == {"user", "shop_id", "dose", "review"} and hashed["review"].word_table


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_graph_matches_the_model_on_new_rows(task, tmp_path):
    model, table = train_model(task), make_table(1)[0]
    session = open_session(model, tmp_path)
    assert_matches_model(session, model, table)
    assert_matches_model(session, model, table[:1])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("city", CATEGORY_VARIANTS),
        ("user", ["User 12", " USER 12\t", "User  12", "U1", "u1", " U1 ", *TEXT_VARIANTS]),
        ("review", TEXT_VARIANTS),
        ("date", DATES),
        ("floor", [-1, 2.5, 3, 4, 0, np.nan]),
        ("dose", [0.125, 1, -0.0, 0.3, 1e-5, -2.5, 2**40, np.nan]),
        ("shop_id", [10**12, 10**12 + 5000, 7, 0.5, np.nan]),
        ("is new", [1, 0, np.nan]),
    ],
)
def test_variants_and_unseen_values_match_the_model(column, values, tmp_path):
    model = train_model("regression")
    table = make_table(1)[0][: len(values)].assign(**{column: values})
    session = open_session(model, tmp_path)
    assert_matches_model(session, model, table)
    for row in range(len(table)):  # alone, a cell may have no characters or words
        assert_matches_model(session, model, table[row : row + 1])


@pytest.mark.parametrize("template", ["{0.day}/{0.month}/{0.year}", "{0:%m/%d/%Y} {0.hour}:{0:%M}"])
def test_dates_may_keep_the_order_of_the_training_data(template, tmp_path):
    dates = pd.date_range("2021-01-01", periods=300, freq="61h")
    table = pd.DataFrame({"date": [*map(template.format, dates)]})
    model = gpubp.train(table, np.sin(dates.day_of_year / 58), lam=0.1, max_iter=30)
    table.loc[:2, "date"] = ["2021-03-04", "2021-04-03 10:00", ""]
    assert_matches_model(open_session(model, tmp_path), model, table)


def test_dates_with_a_time_zone_use_local_time(tmp_path):
    zone = datetime.timezone(datetime.timedelta(hours=-7))
    dates = pd.Series(pd.date_range("2021-01-01", periods=300, freq="61h", tz=zone))
    model = gpubp.train(dates.to_frame("date"), dates.dt.hour / 7, lam=0.1, max_iter=30)
    text = dates.map(pd.Timestamp.isoformat).to_frame("date")
    actual = run_session(open_session(model, tmp_path), text)
    np.testing.assert_allclose(actual[:, 0], model.predict(dates.to_frame("date")), atol=1e-5)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("date", "31/01/2024"),
        ("date", "2023-02-29"),
        ("size", np.inf),
        ("dose", 0.123456789012),
        ("shop_id", 2.0**60),
    ],
)
def test_cell_that_the_graph_cannot_encode_fails_by_name(column, value, tmp_path):
    session = open_session(train_model("binary"), tmp_path)
    with pytest.raises(Exception, match=f"column '{column}' requires"):
        run_session(session, make_table(1)[0][:3].assign(**{column: value}))


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("weight", [*map(str, range(40)), *["unknown"] * 10], "'weight' mixes values with"),
        ("code", pd.Categorical(["01", "1", "2", "3", "4"] * 10), "'code' has numeric categories"),
        ("values", np.arange(50) % 7, "reserves the name of column 'values'"),
    ],
)
def test_column_that_the_graph_cannot_encode_is_rejected(name, cells, message, tmp_path):
    model = gpubp.train(pd.DataFrame({name: cells}), np.sin(np.arange(50)), lam=1, max_iter=2)
    with pytest.raises(ValueError, match=message):
        gpubp.export(model, tmp_path / "m.onnx", inputs="columns")
    assert not list(tmp_path.iterdir())


def test_model_of_format_1_matches_its_stored_predictions(tmp_path):
    stem = Path(__file__).parents[1] / "fixtures" / "format-1-classes"
    stored = json.loads(stem.with_suffix(".json").read_text("utf-8"))
    session = open_session(gpubp.load(stem.with_suffix(".safetensors")), tmp_path)
    table = pd.DataFrame(stored["rows"]).rename(columns=str.lower)
    np.testing.assert_allclose(run_session(session, table), stored["outputs"], atol=1e-5)


def test_matrix_model_has_numbered_inputs(tmp_path):
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = gpubp.train(X, X[:, 0] > 0, 3, max_iter=5)
    session = open_session(model, tmp_path)
    (actual,) = session.run(None, {"1": X[:, 0], "2": X[:, 1]})
    np.testing.assert_allclose(actual, model.predict_proba(X), atol=1e-6)
    with pytest.raises(Exception, match="column '2' requires a finite number"):
        session.run(None, {"1": X[:, 0], "2": X[:, 1] * np.nan})


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [("m.onnx", "rows", r"inputs.*'rows'"), ("m.mat", "columns", r"inputs='columns' requires")],
)
def test_invalid_inputs_raise(name, inputs, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gpubp.export(train_model("binary"), tmp_path / name, inputs=inputs)


def test_command_lists_the_columns_by_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_model("binary").save("m.safetensors")
    result = CliRunner().invoke(group, ["export", "m.safetensors", "m.onnx", "--inputs", "columns"])
    assert result.stdout.splitlines()[1:] == [
        "float64, with NaN for missing: 'size', 'is new', 'floor', 'shop_id', 'dose'.",
        """Strings, with "" for missing: 'city', 'user', 'review'.""",
        """ISO 8601 strings, with "" for missing: 'date'.""",
    ]
    assert len(onnx.load(Path("m.onnx")).graph.input) == 9
