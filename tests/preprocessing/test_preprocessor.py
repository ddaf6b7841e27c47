"""Conversion of in-memory tables to matrices and labels."""

import json
import pickle
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from gpubp.preprocessing.labels import to_labels
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.utils import memory
from tests.io.helpers import (
    fit_on_ranks,
    fit_preprocessor,
    transform_to_dict,
)

TABLE = {
    "PassengerId": [7, 8, 9],
    "age": [20, None, 40],
    "colour": ["red", None, "blue"],
    "ok": [True, False, None],
    "day": [date(1970, 1, 2), date(1970, 1, 4), None],
    "nothing": [None, None, None],
}
INPUTS = {
    "age": [20, 30, 40],
    "colour=(missing)": [0, 1, 0],
    "colour=blue": [0, 0, 1],
    "colour=red": [1, 0, 0],
    "ok": [1, 0, 0.5],
    "day": [86400, 3 * 86400, 2 * 86400],
}
STORED = {
    "width": 6,
    "named": True,
    "columns": [
        {"name": "PassengerId", "kind": "identifier"},
        {"name": "age", "kind": "number", "fill": 30.0},
        {"name": "colour", "kind": "category", "categories": ["", "blue", "red"]},
        {"name": "ok", "kind": "boolean", "fill": 0.5},
        {"name": "day", "kind": "date", "fill": 172800.0},
        {"name": "nothing", "kind": "constant"},
    ],
}
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda table: pd.DataFrame(table, dtype=object),
    "pandas nullable": lambda table: pd.DataFrame(table).convert_dtypes(),
    "pandas on arrow": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow sliced": lambda table: pa.table({k: [None] * 11 + v for k, v in table.items()})[11:],
    "dict": dict,
    "records": lambda table: pa.table(table).to_pylist(),
}
parametrize_frames = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)


@parametrize_frames
def test_every_frame_library_gives_the_same_preprocessor(frame, log_messages):
    preprocessor = fit_preprocessor(frame(TABLE))
    stored = preprocessor.to_dict()
    assert stored["columns"][4].pop("first_year") == 1921
    assert stored["columns"][2].pop("lenient")
    assert [column.pop("missing") for column in stored["columns"][1:5]] == [0.33] * 4
    assert stored == STORED
    assert preprocessor.feature_names == tuple(TABLE)
    assert transform_to_dict(preprocessor, frame(TABLE)) == INPUTS
    [line] = log_messages
    assert all(repr(name) in line for name in TABLE)


@parametrize_frames
def test_columns_match_by_name(frame, log_messages):
    preprocessor = Preprocessor.from_dict(STORED)
    new = {"DAY": [None], "junk": [[1, 2]], " Ok": [1], "colour": ["green"], "AGE": [5]}
    assert preprocessor.transform(frame(new)).tolist() == [[5, 0, 0, 0, 1, 172800]]
    assert "'green' in column 'colour'" in log_messages[0]
    del new["AGE"]
    with pytest.raises(ValueError, match="lacks the model's column 'age'"):
        preprocessor.transform(frame(new))


@parametrize_frames
@pytest.mark.parametrize("cells", [["1.5", "2", "oops"], [1.5, 2, np.inf], ["1.5", "2", "inf"]])
def test_unparseable_value_is_named_in_the_error(frame, cells):
    message = f"row 3 of column 'x' holds '{cells[2]}'"
    with pytest.raises(ValueError, match=message):
        fit_preprocessor(frame({"x": cells}))
    with pytest.raises(ValueError, match=message):
        fit_preprocessor({"x": [1, 2]}).transform(frame({"x": cells}))


RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("day", list(range(100)), "number"),
        ("lipid", RANDOM.permutation(1000)[:100].tolist(), "number"),
        ("uv_index", list(range(12)) * 9, "number"),
        ("congress_time", list(range(1, 100)), "number"),
        ("built", list(range(1900, 2000)), "number"),
        ("x", [1, 2, 3, 4], "number"),
        ("X", list(range(1, 13)), "identifier"),
        ("...1", [1, 2, 5], "identifier"),
        ("Sample", RANDOM.permutation(400)[:300].tolist(), "identifier"),
        ("customerid", list(range(5001, 5101)), "identifier"),
        ("n", [str(n) for n in range(1, 30_000)], "identifier"),
        ("contact", [f"user{n % 200}@example.com" for n in range(2000)], "identifier"),
        ("contact", [f"+44 20 7946 {n % 20:04}" for n in range(200)], "hashed"),
        ("from", [f"192.168.100.{n % 20}" for n in range(200)], "hashed"),
        ("sold", ["20141013T000000", "20150225T000000"], "date"),
        ("id", RANDOM.random(100).tolist(), "number"),
        ("store_id", [1, 2, 3] * 30, "number"),
        ("x", ["1.5", "n/a", " 2 "], "number"),
        ("customer id", list(range(20_000)), "identifier"),
        ("name", [f"person {n}" for n in range(100)], "identifier"),
        ("name", [f"person {n}" for n in range(20_000)], "identifier"),
        ("ticket", [f"{'PC ' * (n % 4 == 0)}{n}" for n in range(100)], "identifier"),
        ("children", ["0", "1", "2", "3+"] * 20, "category"),
        ("version", ["1.2.10", "1.3.11"] * 2, "category"),
        ("pool", ["None", ""] * 2, "category"),
        ("x", ["TRUE", "false"], "boolean"),
        ("x", ["1/31/2024", "2/1/2024"], "date-mdy"),
        ("x", ["31/1/2024", "1/2/2024"], "date-dmy"),
        ("x", ["same", "same"], "constant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_column_kind_inference(name, cells, kind):
    assert (
        fit_preprocessor({name: cells, "other": np.ones(len(cells))}).to_dict()["columns"][0][
            "kind"
        ]
        == kind
    )


def test_frequent_unparseable_value_does_not_make_numbers_categorical():
    preprocessor = fit_preprocessor({"x": [str(n) for n in range(30)] + ["unknown"] * 70})
    actual = transform_to_dict(preprocessor, {"x": ["7", "Unknown", ""]})
    assert actual == {"x": [7, 14.5, 14.5], "x=unknown": [0, 1, 0]}
    with pytest.raises(ValueError, match="row 1 of column 'x' holds 'oops'"):
        preprocessor.transform({"x": ["oops"]})


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31 14:30",
        "2024-01-31T15:30:00+01:00",
        "2024/1/31 14:30:00",
        "31.01.2024 14:30",
        "1/31/24 2:30 PM",
        "31 Jan 2024 14:30",
        "Wednesday, January 31st, 2024 at 2:30 pm",
        "Wed, 31 Jan 2024 15:30:00 +0100",
        "Wed Jan 31 14:30:00 2024",
        "31JAN2024 14:30",
        "20240131 14:30:00",
        "2024-01-31 14:30:00 GMT",
        "January 31, 2024, 2:30pm",
        pd.Timestamp("2024-01-31 09:30", tz="America/New_York"),
        np.datetime64("2024-01-31T14:30"),
    ],
    ids=str,
)
def test_dates_are_seconds(cell):
    frame = pd.DataFrame({"t": [cell]})
    expected = datetime(2024, 1, 31, 14, 30, tzinfo=UTC)
    assert transform_to_dict(fit_preprocessor(frame), frame) == {"t": [expected.timestamp()]}


@pytest.mark.parametrize("pattern", ["R{}", "THB {}", "{} zł", "{} mg/100g", "{}'", "{} m²", "<{}"])
def test_numbers_with_a_unit_are_numbers(pattern):
    table = {"x": [pattern.format(value) for value in ("1.25", "12.50", "3.75")]}
    assert transform_to_dict(fit_preprocessor(table), table) == {"x": [1.25, 12.5, 3.75]}


def test_category_variants_are_merged():
    table = {"c": ["Café", "Café", "CAFE\u0301", " café.", "Aa", "aa"]}
    assert transform_to_dict(fit_preprocessor(table), table) == {
        "c=Aa": [0, 0, 0, 0, 1, 0],
        "c=Café": [1, 1, 1, 1, 0, 0],
        "c=aa": [0, 0, 0, 0, 0, 1],
    }


def test_typographic_punctuation_matches_but_not_in_format_1():
    trained = fit_preprocessor({"c": ["St. John's", "Ayr", "St. John\u2019s"]})
    column = {"name": "c", "kind": "category", "categories": ["Ayr", "St. John's"]}
    stored = Preprocessor.from_dict({"width": 2, "named": True, "columns": [column]})
    new = {"c": ["St. John\u2019s"]}
    assert (trained.transform(new).tolist(), stored.transform(new).tolist()) == ([[0, 1]], [[0, 0]])


def test_declared_categories_may_be_numbers():
    preprocessor = fit_preprocessor(
        pd.DataFrame({"c": pd.Categorical([3, 1, 3], categories=[1, 2, 3])})
    )
    assert transform_to_dict(preprocessor, pl.DataFrame({"c": [1.0, 3.0]})) == {
        "c=1": [1, 0],
        "c=3": [0, 1],
    }


def test_names_that_differ_only_in_case_are_distinct():
    preprocessor = fit_preprocessor({"x": [1], "X": [2]})
    assert transform_to_dict(preprocessor, {"X": [4], "x": [3]}) == {"x": [3], "X": [4]}
    with pytest.raises(ValueError, match="lacks the model's column 'X'"):
        transform_to_dict(preprocessor, {"x": [3]})


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [("u1", "u1", "u1"), ("f4", "f4", "f4"), ("u1", "f4", "f4"), ("i4", "f4", "f8")],
)
def test_matrix_dtype_is_lossless(frame, first, second, dtype):
    start = 1_700_000_001 if first == "i4" else 0
    table = {"a": (start + np.arange(600) % 251).astype(first), "b": np.ones(600, second)}
    matrix = fit_preprocessor(frame(table)).transform(frame(table))
    assert (matrix.dtype, matrix.flags.c_contiguous) == (dtype, True)
    assert matrix.tolist() == [[a, 1] for a in table["a"].tolist()]


@pytest.mark.parametrize("make", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
def test_a_plain_matrix_passes_through(make):
    X = make(np.eye(2))
    for preprocessor in (fit_preprocessor(X), fit_preprocessor({"a": [1], "b": [2]})):
        assert preprocessor.transform(X) is X
        assert [block is X for block in preprocessor.transform_blocks(X)] == [True]
        with pytest.raises(ValueError, match=r"takes 2 columns.* has 3"):
            preprocessor.transform(make(np.eye(3)))
    assert (fit_preprocessor(X).feature_names, fit_preprocessor(X).to_dict()) == (
        None,
        {"width": 2},
    )
    assert fit_preprocessor(X).transform(pd.DataFrame({"a": [1], "b": [2.5]})).tolist() == [
        [1, 2.5]
    ]


def test_unnamed_columns_match_by_position():
    preprocessor = fit_preprocessor([[1, "a"], [None, "b"], [3, "a"]])
    assert preprocessor.feature_names is None
    assert preprocessor.transform([[None, "b"]]).tolist() == [[2, 0, 1]]
    with_id = fit_preprocessor({"id": [1, 2], "x": [0.5, 1.5]})
    assert with_id.transform(np.array([[9, 2.5]])).tolist() == [[2.5]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones(3), "2 dimensions"),
        (pd.Series([1, 2]), "2 dimensions"),
        (None, "2 dimensions"),
        ([[1, 2], [3]], "differ in length"),
        ([], "no rows"),
        (pd.DataFrame({"a": []}), "no rows"),
        (np.ones((3, 0)), "no input columns"),
        (np.ones((2, 2), complex), "complex"),
        ({"id": [*"abc"]}, "no column is left"),
    ],
)
def test_invalid_inputs_raise(X, message):
    with pytest.raises(ValueError, match=message):
        fit_preprocessor(X)


def test_matrix_of_many_chunks(monkeypatch):
    monkeypatch.setattr("gpubp.preprocessing.matrix._CHUNK_CELLS", 900)
    x = 3 * np.arange(5000)
    table = {"x": x, "c": np.array(["even", "odd"])[x % 2]}
    assert np.array_equal(fit_preprocessor(table).transform(table), np.c_[x, 1 - x % 2, x % 2])


def test_matrix_above_the_available_memory_raises(monkeypatch):
    table = {"c": [f"c{n % 25}" for n in range(400_000)]}
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**6)
    with pytest.raises(MemoryError, match="400,000 rows and 25 inputs needs 40 MB"):
        fit_preprocessor(table).transform(table)


def test_ranks_share_categories_imputed_values_and_errors():
    frame = pd.DataFrame(TABLE)
    assert fit_on_ranks([frame[:1], frame[:0], [], frame[1:]]) == [fit_preprocessor(frame)] * 4
    assert fit_on_ranks([np.ones((0, 2)), np.ones((3, 2))]) == [Preprocessor(2)] * 2
    with pytest.raises(ValueError, match="different columns"):
        fit_on_ranks([np.ones((1, 2)), np.ones((1, 3))])
    with pytest.raises(ValueError, match="2 dimensions"):
        fit_on_ranks([np.ones((1, 2)), np.ones(2)])


def test_preprocessor_round_trips_through_json_and_pickle():
    for preprocessor in (
        fit_preprocessor(TABLE),
        fit_preprocessor(np.eye(2)),
        Preprocessor.from_dict(STORED | {"targets": [6]}),
    ):
        assert (
            Preprocessor.from_dict(json.loads(json.dumps(preprocessor.to_dict()))) == preprocessor
        )
        assert pickle.loads(pickle.dumps(preprocessor)) == preprocessor


@pytest.mark.parametrize(
    "stored",
    [
        None,
        {},
        {"width": 0},
        {"width": "2"},
        STORED | {"width": 5},
        STORED | {"targets": [7]},
        STORED | {"decimal": "x"},
        {"width": 1, "columns": [{"name": "a", "kind": "boolean"}]},
        {"width": 1, "columns": [{"name": "a", "kind": "number", "fill": np.nan}]},
        {"width": 1, "columns": [{"name": "a", "kind": "category", "categories": "b"}]},
        {"width": 1, "columns": [{"name": "a", "kind": "new", "categories": ["b"]}]},
    ],
)
def test_malformed_preprocessor_raises(stored):
    with pytest.raises(ValueError, match="malformed"):
        Preprocessor.from_dict(stored)


SERIES = [list, pd.Series, pd.Categorical, pl.Series, pa.array, lambda y: pa.chunked_array([y])]


@pytest.mark.parametrize("make", SERIES)
@pytest.mark.parametrize("labels", [[3, 1], [0.5, 2.0], ["007", "NA"], [True, False]])
def test_labels_keep_their_type(make, labels):
    np.testing.assert_array_equal(to_labels(make(labels)), np.array(labels), strict=True)
    with pytest.raises(ValueError, match="missing in row 3"):
        to_labels(make([*labels, None]))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_several_targets(frame):
    assert to_labels(frame({"a": [1, 2], "b": [3, 4]})).tolist() == [[1, 3], [2, 4]]
    assert to_labels(frame({"a": [1], "b": ["x"]})).tolist() == [[1, "x"]]


def test_mixed_labels_are_not_converted_to_text():
    assert to_labels([1, "a"]).tolist() == [1, "a"]


@pytest.mark.parametrize("dates", [["05/01/2024", "25/01/2024"], ["1/5/2024", "1/25/2024"]])
def test_day_month_order_is_inferred_from_new_dates(dates):
    iso = {"day": ["2024-01-05", "2024-01-25"]}
    preprocessor = fit_preprocessor(iso)
    assert np.array_equal(preprocessor.transform({"day": dates}), preprocessor.transform(iso))
    with pytest.raises(ValueError, match="unambiguous date"):
        preprocessor.transform({"day": dates[:1]})
