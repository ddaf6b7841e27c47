"""Time from a CSV file to the matrix, against the reader library's own time on the same file.

Run as `python -m benchmarks.reading [MEGABYTES]`. The target is at most 1.5 times.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gpubp.io.read import read_data
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.utils.logs import suppress_messages

TARGET_RATIO = 1.5


def write_table(path, megabytes, is_mixed):
    """Write 40 numeric columns and a target; `is_mixed` adds text and missing values."""
    rng, row_count = np.random.default_rng(0), 50_000
    table = {f"x{j}": rng.normal(size=row_count).round(6) for j in range(40)}
    if is_mixed:
        table["x0"] = pa.array(table["x0"], mask=rng.random(row_count) < 0.1)
        table["customer"] = [f"c{n}" for n in range(row_count)]
        table["colour"] = rng.choice(["red", "green", "blue"], row_count)
    table["y"] = (
        rng.choice(["cat", "dog"], row_count) if is_mixed else rng.normal(size=row_count).round(6)
    )
    table = pa.table(table)
    with path.open("wb") as file, pyarrow.csv.CSVWriter(file, table.schema) as writer:
        while file.tell() < megabytes * 1e6:
            writer.write(table)


def read_matrix(path):
    with suppress_messages():
        data = read_data(path)
        encoding = Preprocessor.fit(
            data.X, derive_features=True, y=data.y, target_names=data.target_names
        )
        return encoding.transform(data.X)


def time_read(read, path):
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def main(megabytes=500):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for name in ("numbers", "mixed"):
            write_table(path, float(megabytes), name == "mixed")
            runs = [
                (time_read(pa.csv.read_csv, path), time_read(read_matrix, path)) for _ in range(5)
            ]
            pyarrow_seconds, gpubp_seconds = np.median(runs, axis=0)
            print(
                f"{name}, {path.stat().st_size / 1e6:.0f} MB: pyarrow {pyarrow_seconds:.2f} s, "
                f"gpubp {gpubp_seconds:.2f} s, {gpubp_seconds / pyarrow_seconds:.2f} times "
                f"(target {TARGET_RATIO})"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
