"""Parquet files and directories, read in blocks and sharded over ranks."""

import errno
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpubp.io.read import read_data
from gpubp.preprocessing import matrix
from tests.io.helpers import (
    fit_on_ranks,
    fit_preprocessor,
    read_and_transform,
    transform_to_dict,
)

PIXELS = np.random.default_rng(0).integers(256, size=(1000, 7), dtype=np.uint8)


def save_parquet(path, table, **options):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


@pytest.fixture
def pixels(tmp_path):
    table = {f"p{j}": PIXELS[:, j] for j in range(7)} | {"y": np.arange(1000)}
    return save_parquet(tmp_path / "pix[el]s*.parquet", table, row_group_size=300)


def test_uint8_columns_keep_their_dtype(pixels):
    data = read_data(pixels)
    preprocessor = fit_preprocessor(data.X)
    np.testing.assert_array_equal(preprocessor.transform(data.X), PIXELS, strict=True)
    blocks = list(preprocessor.transform_blocks(data.X))
    assert [len(block) for block in blocks] == [300, 300, 300, 100]
    assert np.array_equal(np.concatenate(blocks), PIXELS)


def test_a_large_table_is_mapped_from_a_temporary_file(pixels, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_IN_MEMORY_BYTES", 1000)
    X = read_data(pixels).X
    encoded = fit_preprocessor(X).transform(X)
    assert isinstance(encoded, np.memmap)
    assert np.array_equal(encoded, PIXELS)

    class FullDisk(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(matrix.tempfile, "TemporaryFile", FullDisk)
    with pytest.raises(OSError, match=r"7 kB of disk space .*No space left.*TMPDIR"):
        fit_preprocessor(X).transform(X)


def test_a_rank_decodes_only_its_own_rows(pixels):
    first = pq.read_metadata(pixels).row_group(0).column(0)
    with pixels.open("r+b") as file:
        file.seek(first.dictionary_page_offset)
        file.write(b"\xff" * 20)
    data = read_data(pixels, part=(1, 2))
    assert np.array_equal(fit_preprocessor(data.X).transform(data.X), PIXELS[500:])
    assert data.y.tolist() == list(range(500, 1000))
    with pytest.raises(ValueError, match="damaged"):
        fit_preprocessor(read_data(pixels, part=(0, 2)).X)


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_ranks_agree_with_one_process(tmp_path, size, file_format):
    frame = pd.DataFrame(
        {
            "id": [1, 2, 3, 4, 5],
            "n": pd.array([1, 2, 3, None, 6], "UInt8"),
            "code": ["1", "1", "A", "B", None],
            "y": ["1", "1", "b", "c", "b"],
        }
    )
    getattr(frame, f"to_{file_format}")(path := tmp_path / "data", index=False)
    full, parts = read_data(path), [read_data(path, part=(rank, size)) for rank in range(size)]
    preprocessor = fit_preprocessor(full.X)
    assert preprocessor.input_names == ("n", "code=(missing)", "code=1", "code=A", "code=B")
    assert fit_on_ranks([part.X for part in parts]) == [preprocessor] * size
    shards = [preprocessor.transform(part.X) for part in parts]
    assert len({shard.dtype for shard in shards}) == len({part.y.dtype for part in parts}) == 1
    assert np.array_equal(np.concatenate(shards), preprocessor.transform(full.X))
    assert np.concatenate([part.y for part in parts]).tolist() == frame["y"].tolist()


def test_directory_is_read_in_order_with_its_partition_columns(tmp_path):
    for part, town in ((10, "a%20b"), (9, "a%20b"), (1, "c")):
        save_parquet(
            tmp_path / f"town={town}" / f"part-{part}.parquet", {"x": [part], "y": [f"{part}"]}
        )
    (tmp_path / "_SUCCESS").touch()
    inputs = {"x": [9, 10, 1], "town=a b": [1, 1, 0], "town=c": [0, 0, 1]}
    assert read_and_transform(tmp_path, target=["y"]) == (inputs, ["9", "10", "1"])
    save_parquet(tmp_path / "town=d" / "0.parquet", {"z": [1], "y": ["1"]})
    with pytest.raises(ValueError, match="has the column 'x', 'z'"):
        read_data(tmp_path)


def test_stored_column_overrides_a_partition_key(tmp_path):
    for year in (2023, 2024):
        save_parquet(tmp_path / f"year={year}" / "0.parquet", {"year": [year], "y": [0.5]})
    assert read_and_transform(tmp_path) == ({"year": [2023, 2024]}, [0.5, 0.5])


def test_the_pandas_index_is_not_the_target(tmp_path):
    frame = pd.DataFrame({"id": [7, 9, 4], "x": [0.5, 1.5, 2], "y": [1, 0, 1]}, index=[5, 3, 8])
    for indexed in (frame, frame.set_index("id")):
        indexed.to_parquet(tmp_path / "data.parquet")
        assert read_and_transform(tmp_path / "data.parquet") == ({"x": [0.5, 1.5, 2]}, [1, 0, 1])


def test_column_types(tmp_path):
    table = {
        "price": [Decimal("1.25"), None],
        "ok": [True, None],
        "day": pa.array([1, None], pa.date32()),
        "wait": pa.array([1500, 500], pa.duration("ms")),
        "half": np.array([0.5, 2], np.float16),
    }
    preprocessor = fit_preprocessor(save_parquet(tmp_path / "a.parquet", table))
    nested = save_parquet(tmp_path / "b.parquet", table | {"tags": [[1], [2, 3]]})
    assert transform_to_dict(preprocessor, nested) == {
        "price": [1.25, 1.25],
        "ok": [1, 1],
        "day": [86400, 86400],
        "wait": [1.5, 0.5],
        "half": [0.5, 2],
    }
    with pytest.raises(ValueError, match="column 'tags' holds list"):
        fit_preprocessor(nested)


def test_extension_types_are_read_as_what_they_store(tmp_path):
    table = {
        "key": pa.array([bytes([n]) * 16 for n in range(10)], pa.uuid()),
        "ok": pa.array([0, 1] * 5, pa.int8()).cast(pa.bool8()),
        "extra": pa.array([f'{{"n": {n}}}' for n in range(10)], pa.json_()),
    }
    path = save_parquet(tmp_path / "a.parquet", table)
    assert read_and_transform(path, need_target=False)[0] == {"ok": [0, 1] * 5}


def test_passthrough_columns_keep_full_precision(tmp_path):
    table = {"id": [2**60 + 1, None], "x": np.float32([0.1, 2]), "day": pa.array([1, 2], "date32")}
    data = read_data(
        save_parquet(tmp_path / "a.parquet", table), need_target=False, keep=["x", "id", "day"]
    )
    assert list(data.passthrough.iter_text_rows()) == [
        ("0.1", str(2**60 + 1), "1970-01-02"),
        ("2", "", "1970-01-03"),
    ]


def test_partition_keys_are_verbatim_and_a_truncated_fragment_raises(tmp_path):
    for code in ("007", "08", "__HIVE_DEFAULT_PARTITION__"):
        part = save_parquet(tmp_path / f"code={code}" / "0.parquet", {"x": [0.5]})
    (tmp_path / "README.md").write_text("About this data")
    kept = read_data(tmp_path, need_target=False, keep="code").passthrough
    assert list(kept.iter_text_rows()) == [("007",), ("08",), ("",)]
    part.write_bytes(part.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        read_data(tmp_path)


def test_errors_report_the_global_row_number(tmp_path):
    table = {"x": [1, 2, 3, np.inf], "y": [1, 0, None, 1], "z": [1, 2, 3, 4]}
    path = save_parquet(tmp_path / "a.parquet", table, row_group_size=1)
    labelled = [read_data(path, target=["y"], part=(rank, 2)) for rank in range(2)]
    assert [part.y.tolist() for part in labelled] == [[1], [0, 1]]
    with pytest.raises(ValueError, match="row 4 of column 'x'"):
        fit_on_ranks([part.X for part in labelled])
    with pytest.raises(ValueError, match="row 4 of column 'x'"):
        fit_on_ranks([read_data(path, part=(rank, 2)).X for rank in range(2)])


def test_truncated_file_raises(pixels):
    pixels.write_bytes(pixels.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated or not Parquet"):
        read_data(pixels)
