"""Out-of-core data: the same results as in memory, from a fraction of the memory."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpubp
from gpubp.backends import cpu
from gpubp.data import dataset, splitter
from gpubp.data.rows import Rows
from gpubp.distributed.communicator import Communicator
from gpubp.io.read import read_data, read_inputs
from gpubp.model import moments, targets
from gpubp.objective import shuffle
from gpubp.preprocessing import matrix
from gpubp.utils.memory import is_mapped

rng = np.random.default_rng(0)
y = rng.integers(3, size=3000)
X = (rng.integers(200, size=(3000, 12)) + 25 * y[:, None]).astype(np.uint8)
Y, LAYERS = gpubp.one_hot(y, range(3)), (12, 5, 3)


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """Treat small data as if it were large."""
    monkeypatch.setattr(dataset, "_MAX_DENSE_COPY_BYTES", 0)
    monkeypatch.setattr(splitter, "_SORT_BLOCK_ROWS", 700)
    monkeypatch.setattr(targets, "_BLOCK_LABELS", 700)
    monkeypatch.setattr(matrix, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(cpu, "_BLOCK_BYTES", 1 << 17)


def write_memmap(directory, values):
    np.save(directory / "X.npy", values)
    return np.load(directory / "X.npy", mmap_mode="r")


def write_parquet(path, values):
    pq.write_table(pa.table({f"x{j}": x for j, x in enumerate(values.T)}), path, 700)
    return path


def write_parquet_directory(directory):
    for i, part in enumerate(np.array_split(X, 11)):
        write_parquet(directory / f"part-{i}.parquet", part)
    return directory


STORAGE_FORMATS = {
    "path": lambda directory: str(write_memmap(directory, X).filename),
    "float32": lambda directory: write_memmap(directory, X.astype(np.float32)),
    "big-endian": lambda directory: write_memmap(directory, X.astype(">i2")),
    "column-major": lambda directory: write_memmap(directory, np.asfortranarray(X)),
    "sliced": lambda directory: write_memmap(directory, np.pad(X.repeat(2, axis=0), 2))[
        2:-2:2, 2:-2
    ],
    "viewed": lambda directory: np.asarray(write_memmap(directory, X.reshape(-1, 3, 4))).reshape(
        -1, 12
    ),
    "parquet": lambda directory: write_parquet(directory / "X.parquet", X),
    "parquet directory": write_parquet_directory,
}


@pytest.fixture(params=STORAGE_FORMATS)
def stored(request, tmp_path):
    return STORAGE_FORMATS[request.param](tmp_path)


def test_an_objective_on_disk_matches_the_reference(stored, backend):
    params = gpubp.init_params(LAYERS, 0) / 100
    objective = gpubp.Objective(LAYERS, stored, Y, 0.5, backend=backend, dtype="float64")
    expected = gpubp.cost_and_gradient(params, LAYERS, X.astype(float), Y.astype(float), 0.5)
    for actual, reference in zip(objective(params), expected, strict=True):
        np.testing.assert_allclose(actual.tolist(), reference, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("solver", ["lbfgs", "adam"])
def test_training_on_disk_matches_training_in_memory(stored, solver):
    options = {"hidden": 5, "solver": solver, "max_iter": 3, "dtype": "float64", "validation": 0.2}
    options["lam"] = 3  # a search would magnify the rounding of a mean to float32
    model, expected = gpubp.train(stored, y, **options), gpubp.train(X.astype(float), y, **options)
    np.testing.assert_allclose(model.params, expected.params, atol=1e-6)
    np.testing.assert_allclose(model.predict_proba(stored), expected.predict_proba(X), atol=1e-6)


def test_the_default_model_is_the_same_on_disk(tmp_path):
    options = {"max_iter": 3, "dtype": "float64", "knots": 3}
    model, expected = (gpubp.train(rows, y, **options) for rows in (write_memmap(tmp_path, X), X))
    assert model.history.best_stage == expected.history.best_stage is not None
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def measure_peak_bytes(function):
    function()  # excludes lazy imports from the measurement
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("view", [lambda a: a, np.asarray, lambda a: np.asarray(a)[5:, 1:]])
def test_no_view_of_a_mapped_file_is_copied(tmp_path, view):
    data = view(write_memmap(tmp_path, np.tile(X, (20, 16))))
    labels = np.resize(y, len(data))

    def train_and_predict():
        model = gpubp.train(data, labels, 4, "adam", 1, backend="cpu", validation=0.1)
        assert sum(len(block) for block, _ in model.predict_blocks(data)) == len(data)

    assert measure_peak_bytes(train_and_predict) < data.nbytes / 3


def test_moments_take_one_pass_in_bounded_memory():
    reads, data = [], np.tile(X, (1, 60))

    class CountingRows(Rows):
        def __getitem__(self, rows):
            reads.extend(range(len(data))[rows])
            return super().__getitem__(rows)

    def compute_moments(rows):
        return moments.compute_moments(rows, None, gpubp.get_backend("cpu"), Communicator())

    np.testing.assert_allclose(
        compute_moments(CountingRows(data)).mean, data.mean(axis=0), rtol=1e-12
    )
    assert sorted(reads) == list(range(len(data)))
    assert measure_peak_bytes(lambda: compute_moments(Rows(data))) < 2 << 20


def test_memory_per_row_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_WINDOW_VALUES", 1 << 15)
    monkeypatch.setattr(targets, "_BLOCK_LABELS", 1 << 13)
    monkeypatch.setattr(splitter, "_SORT_BLOCK_ROWS", 1 << 13)
    data, labels = write_memmap(tmp_path, np.tile(X[:, :2], (200, 1))), np.arange(600_000) % 80
    options = {"batch_size": 2000, "backend": "cpu", "validation": 0.1}
    assert measure_peak_bytes(
        lambda: gpubp.train(data, labels, 2, "adam", 1, **options)
    ) < 14 * len(data)


def test_an_unknown_label_is_reported_with_its_global_row_index():
    with pytest.raises(ValueError, match=r"y\[2900\] is 7"):
        gpubp.train(X, np.where(np.arange(3000) == 2900, 7, y), classes=[0, 1, 2])


def test_block_shuffle_is_uniform_and_reads_few_blocks_per_window():
    rows, width = 1_000_003, 1024  # a window has 1024 blocks of 128 rows
    indices = shuffle.make_epoch_permutation(np.random.default_rng(0), rows, width)
    np.testing.assert_array_equal(np.sort(indices), np.arange(rows))
    assert len(np.unique(indices[:100_000] // 128)) <= 1024
    assert len(np.unique(indices[:400] // 128)) > 300
    decile_counts = np.bincount(indices[:100_000] * 10 // rows)
    assert decile_counts.min() > 9500
    other = shuffle.make_epoch_permutation(np.random.default_rng(1), rows, width)
    assert len(np.intersect1d(indices[:100_000], other[:100_000])) < 20_000


def test_parquet_keeps_its_dtype_on_disk(tmp_path):
    path = write_parquet(tmp_path / "X.parquet", X)
    encoded = gpubp.train(path, y, max_iter=1).encoding.transform(read_inputs(path))
    assert (is_mapped(encoded), encoded.dtype) == (True, np.uint8)


def test_a_rank_keeps_only_its_local_rows(tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=y)
    local = read_data(tmp_path / "data.npz", part=(1, 3))
    np.testing.assert_array_equal(local.X, X[1000:2000])
    assert local.X.base is local.y.base is None

    np.savetxt(tmp_path / "data.csv", np.column_stack([X, y]), "%d", ",")
    before = pa.total_allocated_bytes()
    local = read_data(tmp_path / "data.csv", part=(1, 3))
    assert pa.total_allocated_bytes() - before < X.size  # the whole table takes 8 bytes a value
    encoding = gpubp.train(local.X, local.y, max_iter=1).encoding
    np.testing.assert_array_equal(encoding.transform(local.X), X[1000:2000])


def test_predict_writes_the_rows_before_an_invalid_one(tmp_path):
    model, data = gpubp.train(X, y, 4, max_iter=3), np.tile(X, (130, 1)).astype(np.float16)
    model.save(tmp_path / "model")
    data[-1, 0] = np.nan
    files = tmp_path / "model", write_memmap(tmp_path, data).filename
    command = [sys.executable, "-m", "gpubp", "predict", *files]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert f"X[{len(data) - 1}, 0] is nan" in process.stderr
    assert process.stdout.split()[1:3001] == list(map(str, model.predict(X)))
