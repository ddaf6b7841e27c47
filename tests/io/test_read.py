"""Alignment of rows, columns and labels between files and models."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import gpubp
from gpubp.io.options import ReadOptions
from gpubp.io.read import read_data, read_examples
from tests.io.helpers import (
    fit_preprocessor,
    read_and_transform,
    transform_to_dict,
    write_file,
)

ROWS = [[5, 1, 7], [3, 8, 2], [9, 4, 4]]


def fit_on_file(directory, content, **options):
    return fit_preprocessor(read_data(write_file(directory, content, "train.csv"), **options).X)


def transform_file(directory, preprocessor, content, **options):
    data = read_data(
        write_file(directory, content), encoding=preprocessor, need_target=False, **options
    )
    return preprocessor.transform(data.X).tolist()


@pytest.mark.parametrize(
    ("content", "x"),
    [
        ("x,z\n1,5\n,\nNA,NA\n3,7\n", [1, 2, 2, 3]),
        ("x,z\n,\n3,7\n", [2, 3]),
        (",\n3,7\n1,5\n", [2, 3, 1]),
        ("x,z\n1,5\nNA,NA\n", [1, 2]),
    ],
)
def test_a_row_without_values_is_still_predicted(tmp_path, content, x, log_messages):
    preprocessor = fit_preprocessor({"x": [1, 3], "z": [5, 7]})
    assert [row[0] for row in transform_file(tmp_path, preprocessor, content)] == x
    assert "without any value" in log_messages[-1]


@pytest.mark.parametrize("missing_token", ["", '""'])
def test_empty_line_in_a_single_column_is_a_missing_value(tmp_path, missing_token):
    assert transform_file(
        tmp_path, fit_preprocessor({"x": [1, 3]}), f"x\n1\n{missing_token}\n3\n\n"
    ) == [[1], [2], [3]]


def test_short_empty_row_raises_at_prediction(tmp_path):
    with pytest.raises(ValueError, match="3 columns but the row ',' has 2"):
        transform_file(tmp_path, fit_preprocessor(np.eye(3)), "a,b,c\n1,2,3\n,\n4,5,6\n")


@pytest.mark.parametrize("rows", [ROWS, np.divide(ROWS, 2).tolist(), ROWS[:1]])
def test_the_index_that_pandas_writes_is_no_input(tmp_path, rows):
    preprocessor = fit_on_file(tmp_path, "5,1,7,0\n3,8,2,1\n")
    for frame in (pd.DataFrame(rows), pd.DataFrame(rows, columns=[*"abc"])):
        assert transform_file(tmp_path, preprocessor, frame.to_csv()) == rows
    with pytest.raises(ValueError, match="more than one way"):
        transform_file(tmp_path, preprocessor, pd.DataFrame(ROWS).to_csv(header=False))


def test_positional_match_must_be_unambiguous(tmp_path):
    preprocessor = fit_on_file(tmp_path, "id,a,b,c,y\n1,5,1,7,0\n2,3,8,2,1\n")
    assert transform_file(tmp_path, preprocessor, "5,1,7\n") == [[5, 1, 7]]
    assert transform_file(tmp_path, preprocessor, "9,5,1,7,0\n") == [[5, 1, 7]]
    with pytest.raises(ValueError, match="4 columns match the model's in more than one way"):
        transform_file(tmp_path, preprocessor, "5,1,7,0\n")
    scored = read_and_transform(
        write_file(tmp_path, "5,1,7,0\n"), encoding=preprocessor, target="y"
    )
    assert scored == ({"a": [5], "b": [1], "c": [7]}, [0])


@pytest.mark.parametrize("header", ["0,1,2", "400,450,500"])
def test_header_option_selects_a_numeric_header(tmp_path, header, log_messages):
    preprocessor, content = fit_preprocessor(np.eye(3)), header + "\n5,1,7\n3,8,2\n9,4,4\n"
    assert transform_file(tmp_path, preprocessor, content, options=ReadOptions(header=True)) == ROWS
    assert (
        len(transform_file(tmp_path, preprocessor, content, options=ReadOptions(header=False))) == 4
    )
    assert not log_messages
    assert len(transform_file(tmp_path, preprocessor, content)) == 4
    assert "--header" in log_messages[0]


def test_header_option_selects_a_text_row_as_data(tmp_path):
    path = write_file(tmp_path, "low:yes\nhigh:no\n")
    data = read_data(path, options=ReadOptions(header=False, separator=":"))
    assert data.y.tolist() == ["yes", "no"]


@pytest.mark.parametrize("labels", ["1\n0\n", "0\n1\n0\n"])
def test_header_option_applies_to_labels_only_if_the_row_count_requires_it(tmp_path, labels):
    X, y = write_file(tmp_path, "400,450\n5,1\n3,8\n"), write_file(tmp_path, labels, "y.csv")
    assert read_data(X, labels=y, options=ReadOptions(header=True)).y.tolist() == [1, 0]


@pytest.mark.parametrize("key", ["id", "sample"])
def test_labels_are_joined_on_a_shared_column(tmp_path, key, log_messages):
    X = write_file(tmp_path, f"{key},x\n7,0.5\n8,1.5\n9,2.5\n")
    data = read_data(X, labels=write_file(tmp_path, f"{key},y\n9,c\n6,z\n7,a\n8,b\n", "y.csv"))
    assert (data.y.tolist(), data.target_names) == ([*"abc"], ("y",))
    assert "Joined" in log_messages[0]
    with pytest.raises(ValueError, match="cannot be joined on it, since the labels lack '8'"):
        read_data(X, labels=write_file(tmp_path, f"{key},y\n9,c\n6,z\n7,a\n", "y.csv"))
    with pytest.raises(ValueError, match="is not a unique key"):
        read_data(X, labels=write_file(tmp_path, f"{key},y\n9,c\n8,b\n7,a\n7,d\n", "y.csv"))


@pytest.mark.parametrize("missing_token", ["", "NA"])
def test_rows_without_a_target_are_dropped_and_counted(tmp_path, missing_token, log_messages):
    path = write_file(tmp_path, f"x,c,y\n1,a,{missing_token}\n2,b,5\n,,\n4,c,7\n")
    assert read_and_transform(path, target="y") == (
        {"x": [2, 4], "c=b": [1, 0], "c=c": [0, 1]},
        [5, 7],
    )
    assert log_messages[0] == "Dropped 2 rows with no target, first row 1."
    parts = [read_data(path, part=(rank, 2)) for rank in range(2)]
    assert [transform_to_dict(fit_preprocessor({"x": [0]}), part.X) for part in parts] == [
        {"x": [2]},
        {"x": [4]},
    ]


def test_row_numbers_are_found_among_the_rows_with_a_target(tmp_path):
    rows = "".join(f"{n},{n % 7}.5,{'' if n % 5 == 0 else n // 50}\n" for n in range(1, 101))
    assert list(read_and_transform(write_file(tmp_path, "X,size,y\n" + rows))[0]) == ["size"]


TABLE = {"x": [0.5, 1.5, 2.5], "ok": [True, None, False], "n": [3, 1, 2]}


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_y_may_name_columns_of_a_frame(frame):
    data = read_examples(frame(TABLE), "OK")
    assert (data.X.names, data.target_names) == (("x", "n"), ("ok",))
    assert (repr(data.y.tolist()), data.labelled.tolist()) == ("[True, False]", [True, False, True])
    assert read_examples(frame(TABLE), ["n", "x"]).y.tolist() == [[3, 0.5], [1, 1.5], [2, 2.5]]
    assert read_examples(frame(TABLE), ["x", "b", "c"]).y.tolist() == ["x", "b", "c"]
    with pytest.raises(ValueError, match="no column 'price' for the target"):
        read_examples(frame(TABLE), "price")


def test_y_as_a_series_with_missing_values():
    frame = pd.DataFrame(TABLE)
    data = read_examples(frame, frame["ok"])
    assert (len(data.X), data.y.dtype, data.target_names) == (2, bool, ("ok",))
    with pytest.raises(ValueError, match="missing in row 2"):
        read_examples(np.eye(3), frame["ok"])
    with pytest.raises(ValueError, match="X has no named columns"):
        read_examples(np.eye(3), "y")


def test_passthrough_columns_are_verbatim(tmp_path):
    path = write_file(tmp_path, 'id,x,note\n007,1.50," a, b"\n,,\n1e3,NA,=1+1\n')
    preprocessor = fit_preprocessor({"x": [1, 3]})
    data = read_data(path, encoding=preprocessor, need_target=False, keep=["note", "ID", "x"])
    assert data.passthrough.names == ("note", "id", "x")
    expected = [(" a, b", "007", "1.50"), ("", "", ""), ("=1+1", "1e3", "NA")]
    assert list(data.passthrough.iter_text_rows()) == expected
    assert preprocessor.transform(data.X).tolist() == [[1.5], [2], [2]]
    with pytest.raises(ValueError, match="no column 'name' to keep"):
        read_data(path, encoding=preprocessor, need_target=False, keep="name")


def test_a_file_is_parsed_once(tmp_path, monkeypatch):
    parsed, read_csv = [], pyarrow.csv.read_csv
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *a: parsed.append(a) or read_csv(*a))
    path = write_file(tmp_path, "x,y,\n" + "1.5,0,\n,,\n2,1,\n" * 9000 + "2,1,3\n")
    read_data(path, target="y")
    assert len(parsed) == 1
    model = gpubp.train(path, np.arange(27_001) % 2, 2, max_iter=1)
    assert len(parsed) == 2
    model.predict(path)
    assert len(parsed) == 3


def test_permuted_identifiers_with_different_names_raise(tmp_path):
    X = write_file(tmp_path, "id,x\n7,0.5\n8,1.5\n")
    assert read_data(
        X, labels=write_file(tmp_path, "row_id,y\n7,a\n8,b\n", "y.csv")
    ).y.tolist() == [*"ab"]
    with pytest.raises(ValueError, match="same values in different orders"):
        read_data(X, labels=write_file(tmp_path, "row_id,y\n8,b\n7,a\n", "y.csv"))


def test_a_row_of_units_in_unused_columns_is_reported(tmp_path, log_messages):
    assert len(transform_file(tmp_path, fit_preprocessor({"x": [1, 3]}), "x,price\n,$\n3,7\n")) == 2
    assert "1 row without any value to use, first row 1" in log_messages[-1]


def test_class_named_na_is_reported(tmp_path, log_messages):
    assert read_data(write_file(tmp_path, "x,y\n1,EU\n2,NA\n"), target="y").y.tolist() == [
        "EU",
        "NA",
    ]
    assert "'NA' is a class" in log_messages[0]
