""".npy, .npz, .mat and idx files."""

import gzip
import lzma
import pickle
import struct

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from gpubp.io.options import ReadOptions
from gpubp.io.read import read_data, read_inputs
from tests.io.helpers import (
    fit_preprocessor,
    make_zip,
    save_to_bytes,
    write_file,
)

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
X = IMAGES.reshape(4, 6)
Y = np.array([3, 10, 1, 3], np.uint8)


def make_idx(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


PAIRS = {
    "a.npy": (save_to_bytes(np.save, IMAGES), save_to_bytes(np.save, Y[:, None])),
    "a.npz": (save_to_bytes(np.savez, IMAGES), save_to_bytes(np.savez_compressed, X=X, y=Y)),
    "a.mat": (save_to_bytes(scipy.io.savemat, {"X": X}), save_to_bytes(scipy.io.savemat, {"y": Y})),
    "a-ubyte": (make_idx(IMAGES), make_idx(Y)),
    "a-ubyte.gz": (gzip.compress(make_idx(IMAGES)), gzip.compress(make_idx(Y))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_inputs_and_labels_keep_their_dtype(tmp_path, name):
    inputs, labels = (
        write_file(tmp_path, PAIRS[name][0], name),
        write_file(tmp_path, PAIRS[name][1], "y"),
    )
    data = read_data(inputs, labels=labels)
    np.testing.assert_array_equal(data.X, X, strict=True)
    np.testing.assert_array_equal(data.y, Y, strict=True)
    assert read_data(inputs, labels=labels, text_target=True).y.tolist() == ["3", "10", "1", "3"]
    assert read_data(inputs, need_target=False).y is None
    with pytest.raises(ValueError, match="labels"):
        read_data(inputs)
    parts = [read_data(inputs, labels=labels, part=(rank, 5)) for rank in range(5)]
    assert np.array_equal(np.concatenate([part.X for part in parts]), X)
    assert np.array_equal(np.concatenate([part.y for part in parts]), Y)


@pytest.mark.parametrize("name", PAIRS)
def test_truncated_file_raises(tmp_path, name):
    full = PAIRS[name][0]
    for size in (0, 3, 10, len(full) // 2, len(full) - 9):
        with pytest.raises(ValueError, match=r"truncated|no rows|no array"):
            read_data(write_file(tmp_path, full[:size], name), need_target=False)


def test_npy_is_memory_mapped(tmp_path):
    path = write_file(tmp_path, save_to_bytes(np.save, IMAGES), "a.npy")
    data = read_data(path, target=["1"], part=(1, 2))
    assert isinstance(data.X, np.memmap)
    assert (data.X.tolist(), data.y.tolist()) == (X[2:, 1:].tolist(), [12, 18])
    assert read_data(path, target=["2"]).X.tolist() == np.delete(X, 1, axis=1).tolist()
    assert isinstance(fit_preprocessor(path).transform(read_inputs(path)), np.memmap)


@pytest.mark.parametrize(
    ("content", "y"),
    [
        (save_to_bytes(np.savez, X=X, y=Y), Y.tolist()),
        (save_to_bytes(np.savez, x=X, Y=np.eye(4)), np.eye(4).tolist()),
        (save_to_bytes(np.savez, X=X, y=[b"a", b"b", b"a", b"c"]), list("abac")),
        (save_to_bytes(scipy.io.savemat, {"X": X, "y": Y[:, None]}), Y.tolist()),
        (
            save_to_bytes(scipy.io.savemat, {"X": scipy.sparse.csc_array(X * 1.0), "y": Y}),
            Y.tolist(),
        ),
        (
            save_to_bytes(scipy.io.savemat, {"X": X, "y": ["a", "bb", "a", "c"]}),
            ["a", "bb", "a", "c"],
        ),
        (save_to_bytes(scipy.io.savemat, {"X": X, "y": np.array([*"abac"], object)}), list("abac")),
    ],
    ids=range(7),
)
def test_labels_are_read_from_the_same_archive(tmp_path, content, y):
    data = read_data(write_file(tmp_path, content, "data"))
    assert (data.X.tolist(), data.y.tolist()) == (X.tolist(), y)


def test_a_target_in_an_archive_is_a_column_of_X(tmp_path):
    path = write_file(tmp_path, save_to_bytes(np.savez, X=X, y=Y))
    assert read_data(path, target=["6"]).y.tolist() == X[:, 5].tolist()
    with pytest.raises(ValueError, match="no column 'price' for the target"):
        read_data(path, target=["price"])
    assert (
        read_data(path, target=["price"], encoding=fit_preprocessor({"a": [1]})).y.tolist()
        == Y.tolist()
    )


@pytest.mark.parametrize("name", PAIRS)
def test_compressed_arrays(tmp_path, name):
    path = write_file(tmp_path, lzma.compress(PAIRS[name][0]), "packed")
    np.testing.assert_array_equal(read_data(path, need_target=False).X, X, strict=True)


def test_x_name_and_y_name_select_arrays(tmp_path):
    arrays = {"X": X, "y": Y, "Xval": X[:2], "yval": Y[:2], "other": Y[::-1]}
    path = write_file(tmp_path, save_to_bytes(np.savez, **arrays))
    assert read_data(path, options=ReadOptions(x_name="Xval")).y.tolist() == [3, 10]
    assert read_data(path, options=ReadOptions(y_name="other")).y.tolist() == [3, 1, 10, 3]
    with pytest.raises(ValueError, match=r"no array named 'Xtest' .*'Xval'"):
        read_data(path, options=ReadOptions(x_name="Xtest"))
    data = read_data(
        write_file(tmp_path, save_to_bytes(scipy.io.savemat, {"Xtest": X, "ytest": Y}))
    )
    assert (data.X.tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())


def test_idx_is_big_endian(tmp_path):
    X = read_data(
        write_file(tmp_path, make_idx(np.array([[1.5, -2]], ">f4"), 0x0D)), need_target=False
    ).X
    np.testing.assert_array_equal(X, np.array([[1.5, -2]], np.float32), strict=True)


def test_a_structured_array_is_a_table(tmp_path):
    rows = np.array([(1.5, "a"), (2.5, "b")], [("x", "f4"), ("y", "U1")])
    data = read_data(write_file(tmp_path, save_to_bytes(np.save, rows)))
    assert fit_preprocessor(data.X).transform(data.X).tolist() == [[1.5], [2.5]]
    assert data.y.tolist() == ["a", "b"]


class UnpicklingSentinel:
    def __reduce__(self):
        return pytest.fail, ("code from the file ran",)


OVERSIZED_HEADER = save_to_bytes(
    np.lib.format.write_array_header_1_0,
    {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)},
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (save_to_bytes(np.save, np.array([UnpicklingSentinel()])), "pickled"),
        (save_to_bytes(np.savez, X=np.array([UnpicklingSentinel()]), y=Y), "pickled"),
        (pickle.dumps(UnpicklingSentinel()), "pickle"),
        (b"MATLAB 7.3 MAT-file".ljust(600), r"save\('-v7'"),
        (b"# Created by Octave 9\n# name: X\n", r"save\('-v7'"),
        (save_to_bytes(scipy.io.savemat, {"X": {"a": 1}, "y": 1}), "struct"),
        (save_to_bytes(np.savez, images=X, labels=Y), "no array named 'X' .*'images', 'labels'"),
        (save_to_bytes(np.savez, X=X, y=Y[:3]), "4 rows but there are 3 labels"),
        (save_to_bytes(np.savez, X=X, y=[1, np.nan, 2, 3]), "missing in row 2"),
        (save_to_bytes(np.savez, X=X * 1j, y=Y), "complex"),
        (save_to_bytes(np.save, X[:0]), "no rows"),
        (make_zip({"a.csv": "", "b.csv": ""}), "archive of 2 files"),
        (
            gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"x\n1")))),
            "3 layers of compression",
        ),
        (OVERSIZED_HEADER, "damaged"),
        (make_zip({"X.npy": OVERSIZED_HEADER, "y.npy": OVERSIZED_HEADER}), "damaged"),
        (struct.pack(">4I", 0x803, 2**31, 2**31, 2**31), "header declares"),
        (gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)), "header declares"),
        (make_idx(IMAGES) + b"more", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_with_its_cause(tmp_path, content, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        read_data(write_file(tmp_path, content, "data"))


@pytest.mark.parametrize(
    ("type_code", "cause"),
    [(code, f"byte 176 has the undefined type {code}") for code in (0, 8, 20, 64, 255)]
    + [(14, "")],  # a defined type that is not numeric, on which SciPy crashes
)
def test_an_altered_type_in_a_mat_file_is_an_error_not_a_crash(tmp_path, type_code, cause):
    content = bytearray(save_to_bytes(scipy.io.savemat, {"X": X * 1.0}))
    content[176] = type_code
    with pytest.raises(ValueError, match=f"damaged.*{cause}"):
        read_data(write_file(tmp_path, bytes(content), "a.mat"), need_target=False)


@pytest.mark.parametrize("options", [{"do_compression": True}, {"format": "4"}], ids=str)
def test_compressed_and_level_4_mat_files(tmp_path, options):
    content = save_to_bytes(scipy.io.savemat, {"X": X * 1.0, "y": Y}, **options)
    data = read_data(write_file(tmp_path, content, "a.mat"))
    assert (data.X.tolist(), data.y.tolist()) == (X.tolist(), Y.tolist())


def test_missing_file_or_empty_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_data(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="no Parquet files"):
        read_data(tmp_path)
