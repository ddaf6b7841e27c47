"""Text encodings, workbooks, pipes and the limits on a file's size."""

import gzip
import io
import os
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from gpubp.io import data_file, text
from gpubp.io.options import ReadOptions
from gpubp.io.read import read_data
from gpubp.utils import memory
from tests.io.helpers import (
    fit_preprocessor,
    read_and_transform,
    save_to_bytes,
    write_file,
)

NUMBERS = "".join(f"{n * 7.25:.2f};-{n}%;$1.5;red\n" for n in range(3000))


@pytest.mark.parametrize("codec", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("rows", ["", "1;2;3;x\n", NUMBERS], ids=len)
def test_windows_encodings_are_detected(tmp_path, codec, rows, log_messages):
    path = write_file(tmp_path, f"größe;b;c;y\n{rows}1;2;3;rosé\n".encode(codec))
    data = read_data(path, target="y")
    assert (data.X.names[0], data.y[-1]) == ("größe", "rosé")
    assert any("Windows-1252" in message for message in log_messages) == (codec == "cp1252")


def test_text_encoding_option_overrides_detection(tmp_path):
    path = write_file(tmp_path, "x,y\n1,Київ\n2,Львів\n".encode("cp1251"))
    assert read_data(path, options=ReadOptions(text_encoding="cp1251")).y.tolist() == [
        "Київ",
        "Львів",
    ]
    with pytest.raises(ValueError, match="is not utf-8 text"):
        read_data(path, options=ReadOptions(text_encoding="utf-8"))


@pytest.mark.parametrize(
    "invalid",
    [{"separator": "::"}, {"decimal": ";"}, {"text_encoding": "klingon"}, {"text_encoding": "hex"}],
    ids=str,
)
def test_invalid_option_raises(invalid):
    with pytest.raises(ValueError, match=repr(*invalid.values())):
        ReadOptions(**invalid)


def make_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return save_to_bytes(book.save)


@pytest.mark.parametrize("title_rows", [[], [[]], [[], ["Survey of pets"], []]], ids=len)
def test_workbook_types_and_sheet_selection(tmp_path, title_rows, log_messages):
    rows = [
        ["x", "code", "day", "ok", "y"],
        [1.5e-12, "007", datetime(1970, 1, 2), True, 1],
        ["?", 7, datetime(1970, 3, 1, 12), False, 0],
        [],
        [2.5e-12, "None", datetime(1970, 1, 2), False, 1],
    ]
    path = write_file(
        tmp_path, make_workbook(pets=title_rows + rows, more=[["a", "b"], [1, "NA"], [2, "EU"]])
    )
    X = read_data(path, categorical="code").X
    preprocessor = fit_preprocessor(X, categorical="code")
    assert preprocessor.input_names == ("x", "code=007", "code=7", "code=None", "day", "ok")
    expected = [
        [1.5e-12, 1, 0, 0, 86400, 1],
        [2e-12, 0, 1, 0, 5140800, 0],
        [2.5e-12, 0, 0, 1, 86400, 0],
    ]
    np.testing.assert_allclose(preprocessor.transform(X), expected)
    assert repr(read_data(path).y.tolist()) == "[1, 0, 1]"
    assert "first sheet" in log_messages[0]
    assert read_and_transform(path, options=ReadOptions(sheet="more")) == (
        {"a": [1, 2]},
        ["NA", "EU"],
    )
    with pytest.raises(ValueError, match="no sheet 'cats'; it has 'pets', 'more'"):
        read_data(path, options=ReadOptions(sheet="cats"))


def test_invalid_workbook_raises(tmp_path):
    with pytest.raises(ValueError, match="row 3 of column 'x' holds 'tall'"):
        read_and_transform(
            write_file(tmp_path, make_workbook(a=[["x", "y"], [1.5, 0], [2.5, 1], ["tall", 0]]))
        )
    with pytest.raises(ValueError, match="no rows"):
        read_and_transform(write_file(tmp_path, make_workbook(a=[])))
    with pytest.raises(ValueError, match="not a workbook"):
        read_and_transform(write_file(tmp_path, b"\xd0\xcf\x11\xe0" + bytes(600)))


def test_standard_input_and_pipes(monkeypatch):
    content = gzip.compress(b"x,y\n1,a\n3,b\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_and_transform("-") == ({"x": [1, 3]}, ["a", "b"])
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    assert read_and_transform(f"/dev/fd/{reader}") == ({"x": [1, 3]}, ["a", "b"])
    os.close(reader)


def test_decompression_raises_before_memory_is_exhausted(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**6)
    path = write_file(tmp_path, gzip.compress(b"1,2\n" * (data_file._CHUNK_BYTES // 4)) * 100)
    with pytest.raises(MemoryError, match=r"needs 33\.6 MB"):
        read_data(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: ("1," * text.MAX_COLUMNS + "1\n") * 3, "100,001 columns"),
        (lambda: "1," * text.MAX_LINE_BYTES, "too long a line"),
        (
            lambda: "x,y\n" + "1,2\n" * 20_000 + "1" * 3 * text.MAX_LINE_BYTES + ",2",
            "too long a line",
        ),
    ],
    ids=["columns", "first line", "late line"],
)
def test_text_file_above_the_size_limits_raises(tmp_path, content, message):
    with pytest.raises(
        ValueError, match=f"{message}.* may have 100,000 columns and lines of 4 MiB"
    ):
        read_data(write_file(tmp_path, content()))


@pytest.mark.parametrize("name", ["pets.xls.gz", "pets.ods"])
def test_xls_and_ods_workbooks(name):
    """The files hold made-up rows, and were written by xlwt and odfpy."""
    inputs = {"x": [1.5, 2.5], "day": [86400, 5140800], "ok": [1, 0]}
    assert read_and_transform(Path(__file__).with_name(name)) == (inputs, ["cat", "dog"])


def test_json_lines_may_quote_their_numbers(tmp_path):
    path = write_file(tmp_path, '{"x": "1.5", "y": "2.5"}\n{"x": "3", "y": "4"}\n')
    assert read_and_transform(path) == ({"x": [1.5, 3]}, [2.5, 4])
