"""Schema inference: derived features, `ignore`, `categorical` and excluded columns."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from gpubp.preprocessing.labels import match_classes
from gpubp.preprocessing.preprocessor import Preprocessor
from tests.io.helpers import (
    fit_on_ranks,
    fit_preprocessor,
    transform_to_dict,
    write_file,
)

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.random(600)
MIXED_FRAME = pd.DataFrame(
    {
        "size": [np.nan, *NOISE[1:]],
        "town": ["Ayr", "Bath", *["Cork", "Derry"] * 299],
        "when": pd.date_range("2020-01-01", periods=600, freq="31h"),
    }
)


def get_kinds(preprocessor):
    return {column["name"]: column["kind"] for column in preprocessor.to_dict()["columns"]}


def test_derived_features_and_their_roles(log_messages):
    preprocessor = fit_preprocessor(MIXED_FRAME, derive_features=True)
    assert [(entry.name, entry.role, entry.column) for entry in preprocessor.inputs] == [
        ("size", "number", "size"),
        ("size (missing)", "flag", "size"),
        ("town=Cork", "category", "town"),
        ("town=Derry", "category", "town"),
        ("town=(other)", "category", "town"),
        ("when", "time", "when"),
        ("when (hour)", "cycle", "when"),
        ("when (weekday)", "cycle", "when"),
        ("when (day of year)", "cycle", "when"),
    ]
    assert preprocessor.input_slices == {
        "size": slice(0, 2),
        "town": slice(2, 5),
        "when": slice(5, 9),
    }
    new = {"size": [None, 2], "town": ["Ely", "cork"], "when": ["2024-02-04 06:30", None]}
    mean, middle = NOISE[1:].mean(), MIXED_FRAME["when"].mean().timestamp()
    expected = [[mean, 1, 0, 0, 1, 1707028200, 6.5, 6, 34], [2, 0, 1, 0, 0, middle, 12, 3, 182]]
    np.testing.assert_allclose(preprocessor.transform(new), expected, rtol=1e-12)
    preprocessor.transform(MIXED_FRAME.assign(town="BATH"))  # rare, but not new
    assert log_messages[1:] == [
        "Categories unseen in training are encoded as unknown: 'Ely' in column 'town'."
    ]
    assert Preprocessor.from_dict(json.loads(json.dumps(preprocessor.to_dict()))) == preprocessor
    assert all(
        e.has_same_schema(preprocessor)
        for e in fit_on_ranks([MIXED_FRAME[:7], MIXED_FRAME[7:]], derive_features=True)
    )
    assert fit_preprocessor(MIXED_FRAME).width == 6


@pytest.mark.parametrize(
    ("step", "cycles"),
    [
        ("1min", ()),
        ("10min", ("hour",)),
        ("1h", ("hour", "weekday")),
        ("1D", ("weekday", "day of year")),
        ("7D", ("day of year",)),
    ],
)
def test_a_cycle_needs_to_vary_and_to_repeat(step, cycles):
    frame = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=600, freq=step)})
    assert fit_preprocessor(frame, derive_features=True).column_encoders[0].cycles == cycles


def test_small_table_keeps_all_categories():
    assert fit_preprocessor({"c": [*"aabcd"]}, derive_features=True).input_names == (
        "c=a",
        "c=b",
        "c=c",
        "c=d",
    )


@pytest.mark.parametrize("derive_features", [False, True])
def test_ten_minutes_of_timestamps_are_exact_in_float32(derive_features):
    frame = pd.DataFrame({"t": pd.date_range("2024-05-01 12:00", periods=600, freq="s")})
    preprocessor = fit_preprocessor(frame, derive_features=derive_features)
    assert preprocessor.transform(frame).astype(np.float32).ravel().tolist() == list(range(600))
    assert preprocessor.inputs[0].imputed_value == 299.5
    assert preprocessor.legend() == ["t is in seconds since 2024-05-01 12:00:00 UTC."]


@pytest.mark.parametrize("trained", [["1945-05-08", "2000-01-01"], ["08-May-45", "01-Jan-00"]])
def test_a_year_of_two_digits_is_near_those_of_training(trained):
    seconds = (
        fit_preprocessor({"born": trained}).transform({"born": ["15-Mar-55", "15-Mar-03"]}).ravel()
    )
    assert seconds.astype("M8[s]").astype("M8[D]").astype(str).tolist() == [
        "1955-03-15",
        "2003-03-15",
    ]


def test_two_digit_years_with_an_ambiguous_century_raise():
    with pytest.raises(ValueError, match="century is ambiguous"):
        fit_preprocessor({"born": [f"15-Mar-{year:02}" for year in range(0, 100, 3)]})


def test_ignore_and_categorical():
    table = {"zip": [2134, 10001, 2134], "note": [[1], [2], [3]], "x": [0.5, 1, 2]}
    preprocessor = fit_preprocessor(table, ignore="NOTE", categorical=["zip"])
    assert get_kinds(preprocessor) == {"zip": "category", "note": "ignored", "x": "number"}
    new = {"zip": ["02134", "10001.0"], "x": [1, 2]}
    assert transform_to_dict(preprocessor, new) == {
        "zip=10001": [0, 1],
        "zip=2134": [1, 0],
        "x": [1, 2],
    }
    with pytest.raises(ValueError, match="no column 'zap' to ignore; the data has 'zip'"):
        fit_preprocessor(table, ignore=["zap"])


def test_ignore_and_categorical_on_a_plain_matrix():
    X = np.array([[9, 1, 0.5], [8, 2, 1.5]])
    preprocessor = fit_preprocessor(X, ignore=1, categorical=2)
    assert preprocessor.transform(X).tolist() == [[1, 0, 0.5], [0, 1, 1.5]]
    with pytest.raises(ValueError, match="need a table"):
        fit_preprocessor(scipy.sparse.csr_array(X), ignore=1)


def test_matrix_that_could_be_raw_or_encoded_raises():
    preprocessor = fit_preprocessor({"id": [1, 2, 3], "x": [0.5, None, 2]}, derive_features=True)
    with pytest.raises(ValueError, match="more than one way"):
        preprocessor.transform(np.array([[4, 0.5]]))
    assert preprocessor.transform(np.array([[np.nan]])).tolist() == [[1.25, 1]]


PRICE = 1 + RANDOM.random(600)
PET = RANDOM.choice(["cat", "dog"], 600)


@pytest.mark.parametrize(
    ("y", "names", "excluded"),
    [
        (PRICE, (), ["price"]),
        (PET, (), ["pet"]),
        (np.log(PRICE), ("price",), ["price"]),
        (PET == "cat", ("pet",), ["pet"]),
        (np.c_[PRICE, NOISE], ("price", "x"), ["x", "price"]),
        (np.roll(PRICE, -1), ("price",), []),
        (np.r_[PRICE[:-1], 0], (), []),
    ],
    ids=["equal", "equal text", "rescaled", "recoded", "several", "tomorrow's", "all but one"],
)
def test_the_target_is_not_an_input(y, names, excluded, log_messages):
    preprocessor = fit_preprocessor(
        {"x": NOISE, "price": PRICE, "pet": PET}, y=y, target_names=names
    )
    assert [name for name, kind in get_kinds(preprocessor).items() if kind == "target"] == excluded
    assert ("target leakage" in log_messages[0]) == bool(excluded)


def test_the_only_column_is_kept():
    assert (
        fit_preprocessor({"x": np.arange(50)}).width
        == fit_preprocessor({"x": NOISE}, y=NOISE).width
        == 1
    )


def test_significant_case_is_preserved(log_messages):
    table = {"gene": ["AABB", "AaBb", "aabb"] * 2, "phone": ["iPhone", "iphone", "Pixel"] * 2}
    preprocessor = fit_preprocessor(table)
    assert transform_to_dict(
        preprocessor, {"gene": ["AaBb", "aabb"], "phone": ["IPHONE", "pixel"]}
    ) == {
        "gene=AABB": [0, 0],
        "gene=AaBb": [1, 0],
        "gene=aabb": [0, 1],
        "phone=Pixel": [0, 1],
        "phone=iPhone": [1, 0],
    }
    assert "merged: 'phone'." in log_messages[0]


def test_an_empty_column_is_reported(log_messages):
    preprocessor = fit_preprocessor({"x": [1, 2], "c": ["a", "b"], "z": [1, 2]})
    preprocessor.transform({"x": [None, None], "c": ["", "NA"], "z": [None, 1]})
    assert log_messages[1:] == ["Every cell is missing in: 'x', 'c'."]


def test_few_missing_values_are_not_reported_if_missing_is_a_category(log_messages):
    preprocessor = fit_preprocessor({"pool": ["", "", "large"]})
    preprocessor.transform({"pool": [""] * 5})
    assert len(log_messages) == 1
    preprocessor.transform({"pool": [""] * 500})
    assert log_messages[1:] == ["Every cell is missing in: 'pool'."]


@pytest.mark.parametrize(
    ("y", "classes", "expected"),
    [
        (["<=50K.", ">50K."], ["<=50K", ">50K"], ["<=50K", ">50K"]),
        (["TRUE", "false", "1"], [False, True], [True, False, True]),
        (["3", "1.0"], [1, 3], [3, 1]),
        ([3, 1], ["1", "3"], ["3", "1"]),
        (["Cat", "emu"], ["cat", "dog"], ["cat", "emu"]),
        (["007", "7"], ["007", "x"], ["007", "7"]),
    ],
)
def test_labels_match_as_categories_do(y, classes, expected):
    assert repr(match_classes(np.array(y), np.array(classes)).tolist()) == repr(expected)


def test_values_that_differ_only_in_case_are_not_merged_into_one():
    assert fit_preprocessor({"gene": ["AABB", "aabb"] * 3}).input_names == (
        "gene=AABB",
        "gene=aabb",
    )


def test_the_target_in_a_plain_matrix_is_reported(log_messages):
    rare = (np.arange(600) == 7) * 1.0
    X = np.c_[np.zeros(600), NOISE, rare]
    assert fit_preprocessor(X, y=rare).width == fit_preprocessor(X, y=PRICE).width == 3
    assert [message[:30] for message in log_messages] == ["Column '3' of X is the target "]


def test_addresses_with_names_are_personal():
    table = {"to": [f"Jo <user{n % 20}@example.com>" for n in range(600)], "x": NOISE}
    assert get_kinds(fit_preprocessor(table))["to"] == "hashed"


ZONED_DATES = pd.Series(
    pd.date_range("2024-01-01", periods=600, freq="13h", tz="America/Los_Angeles")
)
ZONED_DATES[3] = pd.NaT


@pytest.mark.parametrize("file_format", ["frame", "arrow", "text", "csv", "csv with UTC"])
def test_cycles_use_local_time(tmp_path, file_format):
    frame = pd.DataFrame({"t": ZONED_DATES, "x": NOISE})
    csv = frame.to_csv(index=False)
    table = {
        "frame": frame,
        "arrow": pa.Table.from_pandas(frame),
        "text": frame.astype(str),
        "csv": write_file(tmp_path, csv),
        "csv with UTC": write_file(tmp_path, csv + "2024-06-01T00:00Z,0\n", "mixed.csv"),
    }[file_format]
    actual = pd.DataFrame(transform_to_dict(fit_preprocessor(table, derive_features=True), table))[
        :600
    ].drop(3)
    dates = ZONED_DATES.dropna()
    assert actual["t"].tolist() == [date.timestamp() for date in dates]
    assert actual["t (hour)"].tolist() == dates.dt.hour.tolist()
    assert actual["t (weekday)"].tolist() == dates.dt.day_of_week.tolist()
