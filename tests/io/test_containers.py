"""Workbooks, Parquet, Arrow, JSON Lines and .mat files read as their own applications show them."""

import json
import re
import struct
import zipfile
from compression import zstd
from datetime import datetime, time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from click.testing import CliRunner
from openpyxl.chart import BarChart

import gpubp
from gpubp.cli import group
from gpubp.io.options import ReadOptions
from gpubp.io.read import read_data
from gpubp.preprocessing.preprocessor import Preprocessor
from tests.io.helpers import make_zip, read_and_transform, save_to_bytes, write_file

ROW_COUNT = 240  # more than the sample of a sheet
A, B = np.random.default_rng(0).random((2, ROW_COUNT)).round(6)
FRAME = pd.DataFrame({"a": A, "b": B, "y": (3 * A + B).round(6)})
CSV = FRAME.to_csv(index=False)
ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
EXPECTED = {"a": A.tolist(), "b": B.tolist()}, FRAME["y"].tolist()
DIRECTORY = Path(__file__).parent


def run_command(*arguments):
    return CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)


def assert_learns(path, tmp_path, y=FRAME["y"], prediction_path=None):
    """Assert that the library and the command both fit `y`, and return the command's messages."""
    out = tmp_path / "model.safetensors"
    result = run_command("train", path, "--target", "y", "--hidden", 8, "--out", out)
    assert result.exit_code == 0, result.stderr
    for model in (gpubp.load(out), gpubp.train(path, "y", hidden=8)):
        assert np.mean((model.predict(prediction_path or path) - y) ** 2) < 0.05 * np.var(y)
    return result.stderr


def assert_rejected(path, tmp_path, message):
    with pytest.raises(ValueError, match=message):
        gpubp.train(path, "y")
    result = run_command("train", path, "--out", tmp_path / "model.safetensors")
    assert result.exit_code != 0 and re.search(message, result.stderr)


def make_workbook(rows=ROWS):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def save_workbook(book, directory):
    return write_file(directory, save_to_bytes(book.save), "data.xlsx")


def test_merged_cells_have_their_value_in_every_row(tmp_path):
    y = np.arange(ROW_COUNT) // 20 % 3 * 5 + A
    rows = [[None, "pqr"[i // 20 % 3], A[i], y[i]] for i in range(ROW_COUNT)]
    book = make_workbook([[], [None, "A title"], [None, "group", "a", "y"], *rows])
    book.active.merge_cells("B2:D2")
    for row in range(4, ROW_COUNT, 20):
        book.active.merge_cells(f"B{row}:B{row + 19}")
    path = save_workbook(book, tmp_path)
    assert list(read_and_transform(path)[0]) == ["group=p", "group=q", "group=r", "a"]
    assert_learns(path, tmp_path, y)


@pytest.mark.parametrize("name", ["merged.xls.gz", "merged.ods"])
def test_merged_cells_in_other_formats(name):
    """The files hold made-up rows, and were written by xlwt and odfpy."""
    inputs = {"group=a": [1, 1, 0, 0], "group=b": [0, 0, 1, 1], "x": [0.5, 1.5, 4.5, 9.5]}
    assert read_and_transform(DIRECTORY / name) == (inputs, [0, 1, 0, 1])


def test_first_visible_worksheet_is_the_default(tmp_path):
    book = make_workbook()
    for state in ("hidden", "veryHidden"):
        sheet = book.create_sheet(state, 0)
        sheet.sheet_state = state
        for row in (["old", "y"], [1, 7], [2, 9]):
            sheet.append(row)
    book.create_chartsheet("chart", 0).add_chart(BarChart())
    path = save_workbook(book, tmp_path)
    assert read_and_transform(path) == EXPECTED
    assert read_data(path, options=ReadOptions(sheet="hidden")).y.tolist() == [7, 9]
    assert_learns(path, tmp_path)


def test_error_cells_and_uncached_formulas_are_reported(tmp_path, log_messages):
    book = make_workbook()
    for address, value in {"B3": "#DIV/0!", "B230": "#DIV/0!", "B9": "=A9*2"}.items():
        book.active[address] = value
    path = save_workbook(book, tmp_path)
    assert read_and_transform(path)[0]["b"][1] == pytest.approx(np.delete(B, [1, 7, 228]).mean())
    for messages in ("\n".join(log_messages), assert_learns(path, tmp_path)):
        assert "'#DIV/0!' in 2 cells, first B3" in messages
        assert re.search("formula with no stored value .* in 1 cell, first B9", messages)


@pytest.mark.parametrize(("stored", "is_used"), [(b"0", False), (b"4", True)])
def test_placeholder_of_an_uncalculated_formula_is_not_a_value(tmp_path, stored, is_used):
    book = make_workbook([["a", "y"], [1, 0], ["=2+2", 1], [3, 0]])
    with zipfile.ZipFile(save_workbook(book, tmp_path)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members = {n: re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % stored, x) for n, x in members.items()}
    inputs, _ = read_and_transform(write_file(tmp_path, make_zip(members)))
    assert inputs == {"a": [1, 4 if is_used else 2, 3]}


def test_stray_cell_is_skipped_or_rejected(tmp_path, log_messages):
    for address in ("H9", "AB900"):
        book = make_workbook()
        book.active[address] = "a note"
        assert read_and_transform(save_workbook(book, tmp_path)) == EXPECTED
        assert f"outside the table in 1 cell, first {address}" in "".join(log_messages)
    book.active["XFD1048576"] = 1
    assert_rejected(save_workbook(book, tmp_path), tmp_path, "stray cell")


def test_time_of_day_is_the_same_in_a_workbook_and_in_csv(tmp_path):
    times = [time(*divmod(int(1439 * a), 60)) for a in A]
    path = save_workbook(make_workbook([["t", "y"], *zip(times, A, strict=True)]), tmp_path)
    text = write_file(tmp_path, pd.DataFrame({"t": times, "y": A}).to_csv(index=False))
    assert read_and_transform(path) == read_and_transform(text)
    assert_learns(path, tmp_path, A, prediction_path=text)


def test_duration_cell_is_its_seconds(tmp_path):
    book = make_workbook([["t", "y"], [timedelta(hours=30), 0], [timedelta(hours=200), 1]])
    assert read_and_transform(save_workbook(book, tmp_path))[0] == {"t": [108_000, 720_000]}


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_table_format_directory_is_rejected(tmp_path, marker, name):
    root = tmp_path / "lake" / "table"
    for path in (root / marker, root / "data" / "k=1" / "0.parquet"):
        path.parent.mkdir(parents=True)
        FRAME.to_parquet(path)
    for directory in (root.parent, root, root / "data", root / "data" / "k=1"):
        assert_rejected(directory, tmp_path, name)


def test_int96_timestamp_keeps_its_year(tmp_path):
    dates = [datetime(9999, 12, 31), datetime(1500, 1, 1)] * (ROW_COUNT // 2)
    y, path = np.tile([9.5, 1.5], ROW_COUNT // 2) + A, tmp_path / "data.parquet"
    pq.write_table(pa.table({"t": dates, "y": y}), path, use_deprecated_int96_timestamps=True)
    assert read_and_transform(path)[0]["t"][:2] == [253_402_214_400, -14_831_769_600]
    assert_learns(path, tmp_path, y)
    assert (
        "9999-12-31"
        in run_command("predict", tmp_path / "model.safetensors", path, "--keep", "t").stdout
    )


def test_intervals_are_seconds_and_infinite_dates_are_missing(tmp_path):
    """The file holds made-up rows, and was written by DuckDB."""
    path = DIRECTORY / "duckdb.parquet"
    assert read_and_transform(path)[0] == {
        "wait": [2_764_803.5, 86_400, 1_425_601.75],
        "day": [2_592_000, 86_400, 5_097_600],
        "moment": [86_400, 2_592_000, 5_097_600],
    }
    assert run_command("train", path, "--out", tmp_path / "model").exit_code == 0
    waits = pa.array([(1, 2, 5 * 10**8), (0, -1, 0)], pa.month_day_nano_interval())
    stream = write_file(tmp_path, save_to_bytes(write_stream, pa.table({"t": waits, "y": [0, 1]})))
    assert read_and_transform(stream)[0] == {"t": [2_764_800.5, -86_400]}


def write_stream(file, table):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


def write_json_lines(file, table):
    file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())


def write_parquet(file, table):
    pq.write_table(table, file, row_group_size=50)


@pytest.mark.parametrize("write", [write_parquet, write_stream, write_json_lines])
def test_list_column_has_an_input_for_each_element(tmp_path, write):
    lists = [None, *np.column_stack([A, B]).tolist()[1:]]
    path = write_file(tmp_path, save_to_bytes(write, pa.table({"e": lists, "y": FRAME["y"]})))
    inputs, _ = read_and_transform(path)
    assert {name: values[1:] for name, values in inputs.items()} == {
        "e[0]": A[1:].tolist(),
        "e[1]": B[1:].tolist(),
    }
    assert inputs["e[0]"][0] == pytest.approx(A[1:].mean())
    assert_learns(path, tmp_path)
    ragged = pa.table({"e": [*lists[:-1], [1.0]], "y": FRAME["y"]})
    assert_rejected(write_file(tmp_path, save_to_bytes(write, ragged)), tmp_path, "'e' holds list")


@pytest.mark.parametrize(
    "content",
    [
        save_to_bytes(write_stream, pa.table(FRAME)),
        struct.pack("<II4s", 0x184D2A5E, 4, b"skip") + zstd.compress(CSV.encode()),
    ],
    ids=["Arrow stream", "zstd skippable frame"],
)
def test_stream_formats(tmp_path, content):
    path = write_file(tmp_path, content)
    assert read_and_transform(path) == EXPECTED
    assert_learns(path, tmp_path)


def test_nan_in_json_lines_is_a_missing_value(tmp_path):
    rows = FRAME.assign(note='"NaN" or Infinity\\').to_dict("records")
    rows[150] |= {"b": np.nan, "note": np.nan}
    path = write_file(tmp_path, "\n".join(map(json.dumps, rows)))
    inputs, _ = read_and_transform(path, target="y")
    assert inputs["b"][150] == pytest.approx(np.delete(B, 150).mean())
    kept = read_data(path, need_target=False, keep="note").passthrough
    assert set(kept.iter_text_rows()) == {('"NaN" or Infinity\\',), ("",)}
    assert_learns(path, tmp_path)
    assert_rejected(
        write_file(tmp_path, '{"a": 1}\n{"a": -Infinity}'), tmp_path, "line 2 .* Infinity"
    )


@pytest.mark.parametrize("template", ['{{"k{}": 1, "y": 1}}\n', '{{"x": {{"k{}": 1}}, "y": 1}}\n'])
def test_json_lines_with_few_of_many_keys_are_rejected(tmp_path, template):
    path = write_file(tmp_path, "".join(map(template.format, range(4000))))
    assert_rejected(path, tmp_path, "4,00[12] different keys")
    assert (
        len(
            read_data(write_file(tmp_path, "".join(map(template.format, range(150)))), target="y").y
        )
        == 150
    )


@pytest.mark.parametrize("X", [A[None], np.array([A, B])], ids=len)
def test_mat_file_with_a_column_for_each_sample(tmp_path, X):
    y = 3 * X[0]
    path = write_file(tmp_path, save_to_bytes(scipy.io.savemat, {"X": X, "y": y[None]}))
    data = read_data(path)
    assert (data.X.tolist(), data.y.tolist()) == (X.T.tolist(), y.tolist())
    assert_learns(path, tmp_path, y)


@pytest.mark.parametrize("labels", [["a", "", "b"], [1.0, np.zeros((0, 0)), 2.0]])
def test_empty_cell_in_a_mat_file_is_a_missing_target(tmp_path, labels):
    variables = {"X": np.ones((3, 2)), "y": np.array(labels, object)}
    path = write_file(tmp_path, save_to_bytes(scipy.io.savemat, variables))
    assert_rejected(path, tmp_path, "missing in row 2")


LABELLED = FRAME.assign(shop=[f"shop {i % 7}" for i in range(ROW_COUNT)])[["shop", *FRAME]]


def append_summary(frame, label, summarize="sum"):
    row = frame.drop(columns="shop").agg(summarize).round(4).to_frame().T.assign(shop=label)
    return pd.concat([frame, row], ignore_index=True)


SUMMARIZED = {
    "English": append_summary(LABELLED, "Total sales"),
    "Japanese": append_summary(LABELLED, "合計"),
    "no label": append_summary(LABELLED, "").drop(columns="shop"),
    "first": append_summary(LABELLED, "Všechny")[::-1],
    "shuffled": append_summary(LABELLED, "World").sample(frac=1, random_state=0),
    "one column": append_summary(LABELLED, "Итого", {"a": "max", "b": "min", "y": "sum"}),
    "means": append_summary(LABELLED, "Moyenne", "mean"),
    "subtotals": append_summary(
        pd.concat([append_summary(LABELLED[i::3], "Zw.") for i in range(3)]), "Alle"
    ),
    "footnote": pd.concat([append_summary(LABELLED, "Toplam"), pd.DataFrame({"shop": ["Kaynak"]})]),
    "long": append_summary(pd.concat([LABELLED] * 30), "Totaal"),
    "currency": append_summary(LABELLED, "Razem").map(
        lambda x: x if isinstance(x, str) else f"${1000 * x:,.2f}"
    ),
}


@pytest.mark.parametrize("name", SUMMARIZED)
def test_summary_row_is_found_by_its_values(tmp_path, name):
    path = write_file(tmp_path, SUMMARIZED[name].to_csv(index=False))
    assert_rejected(path, tmp_path, "is a summary")


@pytest.mark.parametrize("method", ["to_excel", "to_parquet", "to_feather"])
def test_summary_row_in_other_formats(tmp_path, method):
    content = save_to_bytes(getattr(SUMMARIZED["Japanese"], method))
    assert_rejected(write_file(tmp_path, content), tmp_path, "the last row .* is a summary")


@pytest.mark.parametrize(
    "rows",
    [
        [(1, 10), (2, 20), (3, 30)],
        [(2**n, 3 * n) for n in range(30)],
        [(0, 0)] * 20 + [(1, 1), (1, 1)],
        [(1, -1), (-1, 1)] * 10 + [(1, 1), (1, 1)],
    ],
    ids=range(4),
)
def test_coincidental_sum_is_an_observation(tmp_path, rows):
    path = write_file(tmp_path, "x,y\n" + "".join(f"{x},{y}\n" for x, y in rows))
    assert len(read_data(path).y) == len(rows)


@pytest.mark.parametrize(
    "second",
    [CSV, "\N{BYTE ORDER MARK}" + CSV, FRAME[["y", "a", "b"]].to_csv(index=False), CSV.upper()],
    ids=range(4),
)
def test_repeated_header_is_rejected(tmp_path, second):
    assert_rejected(write_file(tmp_path, CSV + second), tmp_path, "row 241 .* repeats the header")


def test_repeated_header_above_text_columns_is_rejected(tmp_path):
    path = write_file(tmp_path, ("colour,y\n" + "red,p\nblue,q\n" * 10) * 2)
    assert_rejected(path, tmp_path, "row 21 .* repeats the header")


def test_value_that_equals_its_column_name_is_not_a_header(tmp_path):
    path = write_file(tmp_path, "tea,y\ntea,y\ntea,n\nnone,y\nnone,n\n")
    assert read_data(path, target="y").y.tolist() == list("ynyn")


def test_key_that_the_first_json_row_lacks_is_not_the_default_target(tmp_path):
    path = write_file(tmp_path, '{"a": 1, "y": 2}\n' + '{"a": 3, "b": 4, "y": 5}\n' * 2)
    assert read_data(path).y.tolist() == [2, 5, 5]


@pytest.mark.parametrize("write", [write_parquet, write_stream, write_json_lines])
def test_list_column_is_ignored_by_its_name(tmp_path, write):
    table = pa.table({"e": np.column_stack([A, B]).tolist(), **FRAME})
    path = write_file(tmp_path, save_to_bytes(write, table))
    assert gpubp.train(path, "y", ignore="e", hidden=2).encoding.input_names == ("a", "b")


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_summary_row_in_a_frame(convert):
    with pytest.raises(ValueError, match="the last row of the frame is a summary"):
        gpubp.train(convert(SUMMARIZED["Japanese"]), "y")


def test_stored_times_of_day_on_excels_day_zero_give_the_same_inputs(tmp_path):
    column = {"name": "t", "kind": "date", "fill": -2_209_032_000.0, "origin": -2_209_071_600.0}
    preprocessor = Preprocessor.from_dict({"width": 1, "columns": [column], "named": True})
    book = make_workbook([["t", "y"], [time(3), 0], [None, 1]])
    inputs, _ = read_and_transform(save_workbook(book, tmp_path), encoding=preprocessor)
    assert inputs == {"t": [7200, 39_600]}
