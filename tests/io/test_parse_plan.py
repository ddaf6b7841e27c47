"""Decimal marks, summary rows and label parsing in text files."""

import pytest

from gpubp.io.options import ReadOptions
from gpubp.io.read import read_data
from tests.io.helpers import (
    fit_preprocessor,
    read_and_transform,
    write_file,
)

PADDING_ROW_COUNT = 20_000  # exceeds the sample for layout detection


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("cells", [["1,2", "3,4"], ["192.168.100.101", "192.168.100.102"]])
def test_unused_column_does_not_determine_the_decimal_mark(tmp_path, separator, cells):
    rows = [("x", "other", "y"), ("1.459", f'"{cells[0]}"', "0"), ("2.125", f'"{cells[1]}"', "1")]
    path = write_file(tmp_path, "".join(separator.join(row) + "\n" for row in rows))
    expected = {"x": [1.459, 2.125]}
    assert (
        read_and_transform(path, encoding=fit_preprocessor({"x": [1]}), need_target=False)[0]
        == expected
    )
    X = read_data(path, ignore="other").X
    assert fit_preprocessor(X, ignore="other").transform(X).tolist() == [[1.459], [2.125]]


def test_text_column_does_not_determine_the_decimal_mark(tmp_path):
    path = write_file(tmp_path, 'x,tags,y\n1.459,"1,2",0\n2.125,none of them,1\n3.125,"1,2,3",1\n')
    assert read_and_transform(path)[0]["x"] == [1.459, 2.125, 3.125]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("separator", "rows", "x"),
    [
        (";", ["1.200;1,5;1"], 1200),
        (";", ["1.200;1.5;1"], 1.2),
        (";", ["1,200;1;0,5"], 1.2),
        (";", ["1.200;1;1", "0.5;1;1"], 1.2),
        (",", ['1.200,"1,5",1'], 1200),
        (",", ["1.200,1,1"], 1.2),
        (";", ["1.200;1;1"], None),
    ],
)
def test_parsed_number_is_independent_of_its_row(tmp_path, separator, rows, x, late):
    padding = [separator.join("730")] * PADDING_ROW_COUNT
    lines = [separator.join("xzy"), *(padding + rows if late else rows + padding)]
    path = write_file(tmp_path, "\n".join(lines))
    if x is None:
        with pytest.raises(ValueError, match=r"whether '1\.200' in column 'x' has a decimal mark"):
            read_and_transform(path)
        assert 1200 in read_and_transform(path, options=ReadOptions(decimal=","))[0]["x"]
    else:
        assert read_and_transform(path)[0]["x"][PADDING_ROW_COUNT if late else 0] == x


def test_training_decimal_mark_applies_unless_it_was_the_default(tmp_path):
    def transform_content(training):
        preprocessor = fit_preprocessor(read_data(write_file(tmp_path, training)).X)
        return read_and_transform(
            write_file(tmp_path, "x;z\n3.000;1\n"), encoding=preprocessor, need_target=False
        )[0]["x"]

    assert transform_content("x;z;y\n0.5;1;1\n") == [3]
    assert transform_content("x;z;y\n0,5;1;1\n") == [3000]
    with pytest.raises(ValueError, match="--decimal"):
        transform_content("x,z,y\n0.5,1,1\n")


@pytest.mark.parametrize("zero", [" -   ", " $-   ", " -   € "])
def test_accounting_dash_is_zero(tmp_path, zero):
    path = write_file(tmp_path, f'x,y\n" 1,250.00 "," 2,000.00 "\n{zero},{zero}\n-, 1.00 \n')
    assert read_and_transform(path) == ({"x": [1250, 0, 625]}, [2000, 0, 1])


def test_dash_in_an_aligned_table_is_a_missing_value(tmp_path):
    path = write_file(tmp_path, "y | x    | z\n0 | 1.25 | 1\n1 | -    | 2\n")
    assert read_and_transform(path, target="y")[0]["x"] == [1.25, 1.25]


def test_tables_that_r_writes(tmp_path):
    X = write_file(tmp_path, '"x"\n"1" 200\n"2" 300\n"3" 450\n')
    for labels, y in (
        ('"1" "a b"\n"2" "c"\n"3" "c"', ["a b", "c", "c"]),
        ('"1" 5\n"2" 0\n"3" 1', [5, 0, 1]),
    ):
        assert read_and_transform(X, labels=write_file(tmp_path, f'"x"\n{labels}\n', "y")) == (
            {"x": [200, 300, 450]},
            y,
        )
    assert read_and_transform(X, encoding=fit_preprocessor({"x": [1]}), need_target=False)[0] == {
        "x": [200, 300, 450]
    }


@pytest.mark.parametrize(
    ("content", "inputs"),
    [
        ('"t" "y"\n"1" 1970-01-02 00:01:00 5\n"2" 1970-03-01 6\n', {"t": [86460, 5097600]}),
        ('"t" "y"\n1970-01-02 00:01:00 5\n1970-03-01 00:00:00 6\n', {"t": [86460, 5097600]}),
        ("d t y\n1970-01-02 00:00 5\n1970-03-01 00:01 6\n", {"d": [86400, 5097600], "t": [0, 60]}),
    ],
)
def test_dates_with_times_between_spaces(tmp_path, content, inputs):
    assert read_and_transform(write_file(tmp_path, content)) == (inputs, [5, 6])


def test_a_last_row_is_a_summary_only_if_its_numbers_are(tmp_path):
    rows = "rating,x,y\ngood,1,10\npoor,2,20\ngood,6,60\n"
    assert read_and_transform(write_file(tmp_path, rows + "average,4,15\n"))[1] == [10, 20, 60, 15]
    for summary in ("Average,3,30\n", "total,9,90\n"):
        with pytest.raises(ValueError, match="is a summary"):
            read_and_transform(write_file(tmp_path, rows + summary))


def test_label_variants_are_merged(tmp_path, log_messages):
    path = write_file(tmp_path, "x,y\n1,>50K\n2,>50K.\n3,<=50K\n4,>50K\n")
    assert read_data(path, target="y").y.tolist() == [">50K", ">50K", "<=50K", ">50K"]
    assert log_messages == ["In the target 'y', '>50K.' is read as '>50K'."]


def test_several_boolean_targets_are_multilabel(tmp_path):
    path = write_file(tmp_path, "x,p,q\n1,TRUE,false\n2,,true\n3,False,True\n")
    assert repr(read_data(path, target=["p", "q"]).y.tolist()) == "[[True, False], [False, True]]"


def test_categorical_columns_are_verbatim(tmp_path):
    X = read_data(write_file(tmp_path, "zip,y\n02134,1\n10001,0\n"), categorical="zip").X
    assert fit_preprocessor(X, categorical="zip").input_names == ("zip=02134", "zip=10001")


def test_ip_addresses_do_not_determine_the_decimal_mark(tmp_path):
    path = write_file(tmp_path, "host,x,y\n192.168.100.101,1.459,a\n192.168.100.102,2.125,b\n")
    assert read_and_transform(path)[0]["x"] == [1.459, 2.125]


def test_accounting_zero_without_decimals(tmp_path):
    assert read_and_transform(write_file(tmp_path, 'x,y\n" 1,250 ",a\n - ,b\n'))[0]["x"] == [
        1250,
        0,
    ]
