"""Layout detection and parsing of delimited text files."""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpubp.io.read import read_data
from tests.io.helpers import (
    fit_preprocessor,
    make_zip,
    read_and_transform,
    save_to_bytes,
    write_file,
)

CLEAN = "age,height,colour,pet\n34,1.75,red,cat\n1200,-0.5,blue,dog\n27,1234.5,red,cat\n"
INPUTS = {
    "age": [34, 1200, 27],
    "height": [1.75, -0.5, 1234.5],
    "colour=blue": [0, 1, 0],
    "colour=red": [1, 0, 1],
}
PETS = ["cat", "dog", "cat"]
SEMICOLONS = CLEAN.replace(",", ";")
COMMAS = SEMICOLONS.replace(".", ",")
HEADERLESS = CLEAN.partition("\n")[2]

FRAME = pd.read_csv(io.StringIO(CLEAN))

VARIANTS = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "aligned with tabs": CLEAN.replace(",", "\t").replace("34\t", "34\t\t"),
    "space after separator": CLEAN.replace(",", ", "),
    "space before quotes": CLEAN.replace(",red", ', "red"'),
    "all quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "semicolons": SEMICOLONS,
    "decimal commas": COMMAS,
    "decimal commas and spaces": COMMAS.replace(";", " "),
    "quoted decimal commas": '"' + COMMAS.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands points": COMMAS.replace("1200", "1.200").replace("1234", "1.234"),
    "thousands spaces": COMMAS.replace("1200", "1\xa0200").replace("1234", "1 234"),
    "thousands commas": CLEAN.replace("1200", '"1,200"').replace("1234.5", '"1,234.5"'),
    "currency": CLEAN.replace("1.75", "$1.75").replace("-0.5", "-$0.50"),
    "percent": CLEAN.replace("1.75", "175%"),
    "brackets": CLEAN.replace("-0.5", "(0.5)"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "title": "Survey of pets\n\n" + CLEAN,
    "title with commas": "Pets, cats, dogs\n" + CLEAN,
    "padded title": "Pets,,,\nExported,2024-01-02,,\n,,,\n" + CLEAN,
    "comments": "# one\n# two\n# three\n# four\n# five\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "savetxt header": "# " + CLEAN,
    "savetxt header and spaces": "# " + CLEAN.replace(",", " "),
    "code fence": "```csv\n" + CLEAN + "```\n",
    "empty lines": CLEAN.replace("\n", "\n\n  \n"),
    "empty rows at the end": CLEAN + ",,,\n" * 30_000,
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zstd, two frames": zstd.compress(CLEAN[:30].encode()) + zstd.compress(CLEAN[30:].encode()),
    "zip": make_zip({"pets/": "", "pets/a.csv": CLEAN, "__MACOSX/._a.csv": "\0"}),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.replace("1.75", "€1.75").encode("cp1252"),
    "accounting": CLEAN.replace("1234.5", '" 1,234.50 "').replace("-0.5", " $(0.50)"),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "feather": save_to_bytes(FRAME.to_feather),
    "gzipped parquet": gzip.compress(save_to_bytes(FRAME.to_parquet)),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in header": CLEAN.replace("\n", ",\n", 1),
    "trailing separator in rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "pandas index": "".join(
        f"{n},{r}\n" for n, r in zip(["", 0, 1, 2], CLEAN.split(), strict=True)
    ),
    "r row names": "".join(
        f"{n}{r}\n" for n, r in zip(["", "1,", "2,", "3,"], CLEAN.split(), strict=True)
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_parses_like_the_clean_file(tmp_path, variant):
    path = write_file(tmp_path, VARIANTS[variant])
    assert read_and_transform(path) == (INPUTS, PETS)
    preprocessor = fit_preprocessor(read_data(write_file(tmp_path, CLEAN, "clean.csv")).X)
    assert read_and_transform(path, encoding=preprocessor, target=["PET"]) == (INPUTS, PETS)
    assert read_and_transform(path, encoding=preprocessor, need_target=False) == (INPUTS, None)


@pytest.mark.parametrize(
    "name", ['it\'s "mine".csv', "a[1]*.csv", "~draft.csv", "données.TXT", "x.gz"]
)
def test_special_characters_in_file_names_are_literal(tmp_path, monkeypatch, name):
    write_file(tmp_path, CLEAN, name)
    monkeypatch.chdir(tmp_path)
    assert read_and_transform(name) == (INPUTS, PETS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-0.5", "tall"), "row 2 of column 'height' holds 'tall'"),
        (CLEAN.replace("-0.5", "true"), "row 2 of column 'height' holds 'true'"),
        (CLEAN.replace("-0.5", "1_0"), "row 2 of column 'height' holds '1_0'"),
        (CLEAN.replace("-0.5", "-inf"), "row 2 of column 'height' holds '-inf'"),
        (CLEAN.replace("pet\n", "pet\nyears,m,,kind\n"), "row 1 of column 'age' holds 'years'"),
        (HEADERLESS.replace("1.75", "tall"), "row 1 holds the word 'tall'"),
        ("x,y\n1,\n2,\n", "target 'y' is missing in row 1"),
        ("x,y\n1,2.5\n2,inf\n3,1\n", "row 2 of column 'y' holds 'inf'"),
        ("x,y\n1,2.5\n2,lots\n3,1\n", "row 2 of column 'y' holds 'lots'"),
        (CLEAN + "5,1.5,red\n", "4 columns but the row '5,1.5,red' has 3"),
        (CLEAN + "5,1,5,red,cat\n", "4 columns but the row .* has 5"),
        ("a,b\n" + HEADERLESS, "4 columns but the row 'a,b' has 2"),
        (CLEAN + "Total,1235.75,,\n", "last row .* is a summary"),
        (CLEAN.replace("dog", '"dog'), "unbalanced quote"),
        (CLEAN.replace("1.75,red", '1.75,"').replace("blue", '"') + HEADERLESS, "unbalanced quote"),
        ("x;y\n1,200;1\n3,400;0\n", "whether '1,200' in column 'x' has a decimal mark"),
        ("x;y\n1.200;1\n3.400;0\n", "whether '1.200' in column 'x' has a decimal mark"),
        ("day,y\n01/02/2024,1\n03/04/2024,0\n", "row 1 of column 'day' .* unambiguous date"),
        ("x,x,y\n1,2,3\n4,5,6\n", "2 columns are named 'x'"),
        ("", "no rows"),
        ("\n \n", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n,\n", "no rows"),
        (bytes(range(256)), "not text in UTF-8, UTF-16 or Windows-1252"),
        ("1 3:0.5 7:1\n-1 2:1 3:0.25\n", "libsvm"),
        ('[{"x": 1, "y": 2}]', "one JSON array"),
        ('{"x": 1}\n{"x": "a"}\n', "JSON Lines with one type in each column"),
        ("% Iris\n\n@RELATION iris\n", "ARFF"),
        ("<html><table>", "HTML"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged, truncated"),
        (zstd.compress(CLEAN.encode())[:-12], "damaged, truncated"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_invalid_file_raises_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_and_transform(write_file(tmp_path, content))


@pytest.mark.parametrize("missing_token", ["", "NA", "n/a", "#N/A", "NaN", "?", " NA "])
def test_missing_value_is_imputed_and_its_row_kept(tmp_path, missing_token):
    path = write_file(tmp_path, f"x,z,y\n1,5,0\n{missing_token},6,1\n3,7,0\n")
    assert read_and_transform(path) == ({"x": [1, 2, 3], "z": [5, 6, 7]}, [0, 1, 0])


def test_rows_beyond_the_sample_affect_type_inference(tmp_path):
    early = "x,y,\n" + "1,0,\n" * 30_000
    with pytest.raises(ValueError, match="row 30001 of column 'x' holds 'inf'"):
        read_and_transform(write_file(tmp_path, early + "inf,1,\n"))
    inputs, y = read_and_transform(write_file(tmp_path, early + "2.5,007,4\n"), target=["y"])
    assert (inputs["x"][-1], inputs["Unnamed: 2"][-1], y[0], y[-1]) == (2.5, 4, "0", "007")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("007 7 007", ["007", "7", "007"]),
        ("true False true", ["true", "False", "true"]),
        ("NA EU None", ["NA", "EU", "None"]),
        ("0x1F 0x20 0x1F", ["0x1F", "0x20", "0x1F"]),
        ("2024-01-02 2024-01-03 2024-01-02", ["2024-01-02", "2024-01-03", "2024-01-02"]),
        ("3 -1 9007199254740993", [3, -1, 9007199254740993]),
        ("+1 -1 +1", [1, -1, 1]),
        ("1.5 2 1e3", [1.5, 2.0, 1000.0]),
        ("1 2 3+ 3+ 1 2", ["1", "2", "3+", "3+", "1", "2"]),
    ],
)
def test_labels_keep_their_type_and_text(tmp_path, labels, expected):
    path = write_file(tmp_path, "x,y\n" + "".join(f"0.5,{label}\n" for label in labels.split()))
    assert repr(read_data(path).y.tolist()) == repr(expected)
    assert read_data(path, text_target=True).y.tolist() == labels.split()


def test_targets_by_name_number_or_default(tmp_path, log_messages):
    data = read_data(write_file(tmp_path, CLEAN))
    assert data.target_names == ("pet",)
    assert "'pet'" in log_messages[0]
    data = read_data(write_file(tmp_path, CLEAN), target=["HEIGHT", "age"])
    assert data.target_names == ("height", "age")
    assert data.y.tolist() == [[1.75, 34], [-0.5, 1200], [1234.5, 27]]
    assert read_data(write_file(tmp_path, HEADERLESS), target=["1"]).y.tolist() == [34, 1200, 27]
    with pytest.raises(ValueError, match=r"no column 'pet' for the target.*no header: use 1 to 4"):
        read_data(write_file(tmp_path, HEADERLESS), target=["pet"])
    with pytest.raises(ValueError, match="no column 'pets' for the target; the data has 'age'"):
        read_data(write_file(tmp_path, CLEAN), target=["pets"])


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        (HEADERLESS, None, 3),
        ("0,1,2\n3,4,5\n", None, 2),
        ("1,2,3,4\n2,4,1,3\n", None, 2),
        ("NA,2,cat\n3,4,dog\n", None, 2),
        (",,cat\n3,4,dog\n5,6,cat\n", None, 3),
        ("low,big,yes\nhigh,big,no\nlow,small,no\n", None, 3),
        ("1 2\n3 4\n", None, 2),
        ("# made by hand\n1 2\n3 4\n", None, 2),
        ("price,size,sold\nhigh,big,no\nlow,small,no\n", ("price", "size"), 2),
        ("0,1,2\n0.5,1.5,2.5\n3.5,0.1,0.2\n", ("0", "1"), 2),
        ("0,1,label\n0.5,1.5,a\n3.5,0.1,b\n", ("0", "1"), 2),
        ("2019,2020,y\n7,3,1\n2,9,0\n", ("2019", "2020"), 2),
        ("Na,y\n1.5,1\n2.5,0\n", ("Na",), 2),
        ('"weight, kg",y\n1.5,1\n2.5,0\n', ("weight, kg",), 2),
        ("home town\ty\nNew York\t1\nSan Jose\t0\n", ("home town",), 2),
    ],
)
def test_header_detection(tmp_path, content, names, rows):
    data = read_data(write_file(tmp_path, content))
    assert (fit_preprocessor(data.X).feature_names, len(data.y)) == (names, rows)


@pytest.mark.parametrize(
    "content", ["cat\ndog\ncat\n", "pet\ncat\ndog\ncat\n", "id,pet\n1,cat\n2,dog\n3,cat\n"]
)
def test_labels_in_a_second_file(tmp_path, content):
    X = write_file(tmp_path, "a,b\n1,2\n3,4\n5,6\n")
    assert read_and_transform(X, labels=write_file(tmp_path, content, "y.txt")) == (
        {"a": [1, 3, 5], "b": [2, 4, 6]},
        PETS,
    )


def test_labels_with_spaces_are_one_column(tmp_path):
    towns = ["New York", "San Jose", "New York"]
    X = write_file(tmp_path, "a\n1\n3\n5\n")
    assert read_data(X, labels=write_file(tmp_path, "\n".join(towns), "y.txt")).y.tolist() == towns
    pairs = write_file(tmp_path, "class 1\nclass 2\nclass 1\n", "y.txt")
    assert read_data(X, labels=pairs, target=["2"]).y.tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match="2 columns and no header"):
        read_data(X, labels=pairs)
    with pytest.raises(ValueError, match="3 rows but there are 2 labels"):
        read_data(X, labels=write_file(tmp_path, "1\n0\n", "y.txt"))


def test_prediction_reads_columns_as_training_did(tmp_path):
    train = "code;size;day;y\n01;1,5;13/01/2024;1\nA;2,5;14/01/2024;0\n"
    train += "A;2;15/01/2024;0\nB;2;15/01/2024;1\n"
    preprocessor = fit_preprocessor(read_data(write_file(tmp_path, train)).X)

    def transform_content(content):
        X = read_data(write_file(tmp_path, content), need_target=False, encoding=preprocessor).X
        return preprocessor.transform(X).tolist()

    second_of_january = -11 * 86400  # the origin is the first training date
    expected = [[1, 0, 0, 1.234, second_of_january]]
    assert transform_content("code;size;day\n01;1,234;02/01/2024\n") == expected
    assert transform_content("01;1,234;02/01/2024\n") == expected
    assert transform_content("01;1,234;02/01/2024;1\n") == expected
    assert transform_content("Day,junk,SIZE,junk,code\n2024-01-02,inf,1.234,?!,01\n") == expected
    assert transform_content("code,size,day\n01,,2024-01-02\n") == [[1, 0, 0, 2, second_of_january]]
    with pytest.raises(ValueError, match="lacks the model's column 'size'"):
        transform_content("code,day\n01,2024-01-02\n")
    with pytest.raises(ValueError, match=r"takes 3 columns .* has 2"):
        transform_content("01,2.5\n")
    with pytest.raises(ValueError, match="row 1 of column 'day' holds '45293'"):
        transform_content("code,size,day\n01,2,45293\n")


def test_a_headerless_file_may_keep_its_target_column(tmp_path):
    preprocessor = fit_preprocessor(
        read_data(write_file(tmp_path, "7,0.5,1.5\n8,2.5,3.5\n"), target=["1"]).X
    )
    inputs = {"2": [4.5], "3": [5.5]}
    assert read_and_transform(write_file(tmp_path, "9,4.5,5.5"), encoding=preprocessor) == (
        inputs,
        [9],
    )
    for content in ("9,4.5,5.5", "4.5,5.5", "a,b\n4.5,5.5"):
        assert (
            read_and_transform(
                write_file(tmp_path, content), encoding=preprocessor, need_target=False
            )[0]
            == inputs
        )


def test_model_column_names_identify_a_numeric_header(tmp_path):
    preprocessor = fit_preprocessor(
        read_data(write_file(tmp_path, "2019,2020,y\n7,3,1\n2,9,0\n")).X
    )
    new = write_file(tmp_path, "2020,2019\n4,5\n")
    assert read_and_transform(new, encoding=preprocessor, need_target=False)[0] == {
        "2019": [5],
        "2020": [4],
    }


def test_one_column_with_decimal_commas_is_not_two(tmp_path):
    preprocessor = fit_preprocessor(read_data(write_file(tmp_path, "x;y\n1,5;1\n2,5;0\n")).X)
    assert read_and_transform(
        write_file(tmp_path, "x\n3,5\n4,5\n"), encoding=preprocessor, need_target=False
    )[0] == {"x": [3.5, 4.5]}


def test_text_may_hold_line_breaks_and_separators(tmp_path):
    path = write_file(tmp_path, 'note,x,y\n"one, two\nthree",1,0\nfour,2,1\n')
    assert read_and_transform(path)[0] == {
        "note=four": [0, 1],
        "note=one, two\nthree": [1, 0],
        "x": [1, 2],
    }


def test_a_wide_file(tmp_path):
    X = np.random.default_rng(0).integers(100, size=(5, 20_000))
    np.savetxt(tmp_path / "wide.csv", X, "%d", ",")
    data = read_data(tmp_path / "wide.csv")
    assert np.array_equal(fit_preprocessor(data.X).transform(data.X), X[:, :-1])


def test_optional_libraries_are_imported_lazily(tmp_path):
    pd.read_csv(csv := write_file(tmp_path, CLEAN + ",,,\n5,,,dog\n")).dropna(how="all").to_parquet(
        tmp_path / "data.parquet"
    )
    script = f"""
import sys
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.io.read import read_data
Preprocessor.fit([[1, "a"], [2, "b"]])
assert not {{"narwhals", "pyarrow"}} & set(sys.modules)
for path in {[str(csv), str(tmp_path / "data.parquet")]}:
    X = read_data(path).X
    Preprocessor.fit(X).transform(X)
assert not {{"narwhals", "pandas", "scipy", "sklearn"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
