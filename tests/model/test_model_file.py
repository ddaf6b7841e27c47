import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.datasets import load_iris

import gpubp
from gpubp.model import file as model_file
from tests import models

FIXTURES = Path(__file__).parents[1] / "fixtures"
X, Y = load_iris(return_X_y=True)

METADATA_KEYS = {"format", "format_version", "written_by", "description", "crc32"}
DESCRIPTION_KEYS = [
    "layers",
    "activation",
    "loss",
    "task",
    "classes",
    "target_names",
    "inputs",
    "history",
]
HISTORY_KEYS = [
    "settings",
    "cost",
    "validation_loss",
    "best_iteration",
    "reason",
    "stop",
    "path",
    "best_stage",
    "held_out",
]
FORMAT_1_TENSORS = "Theta1 Theta2 input_shift input_scale"
FORMAT_2_TENSORS = f"{FORMAT_1_TENSORS} input_seen input_source input_low input_high"
TENSOR_NAMES = {
    "format-1-classes": FORMAT_1_TENSORS,
    "format-1-regression": f"{FORMAT_1_TENSORS} target_shift target_scale",
    "format-2-classes": FORMAT_2_TENSORS,
    "format-3-classes": FORMAT_2_TENSORS,
    "format-3-regression": f"{FORMAT_2_TENSORS} target_shift target_scale interval_source "
    "interval_low interval_high interval_Theta interval_scores",
    "format-2-regression": f"{FORMAT_2_TENSORS} Theta3 target_shift target_scale",
}


@pytest.fixture
def model_path(tmp_path):
    gpubp.train(X, Y, hidden=3, max_iter=3).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("version", range(1, model_file.FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["classes", "regression"])
def test_fixtures_of_every_format_give_the_expected_predictions(kind, version):
    """The files of a released format and their expected results are never regenerated."""
    name = f"format-{version}-{kind}"
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    model = gpubp.load(FIXTURES / f"{name}.safetensors")
    predict_outputs = model.predict(expected["rows"])
    if model.task != "regression":
        assert predict_outputs.tolist() == expected["labels"]
        predict_outputs = model.predict_proba(expected["rows"])
    np.testing.assert_allclose(predict_outputs, expected["outputs"], rtol=1e-5)
    assert model.history.cost == expected["cost"]
    assert model.targets.names == tuple(expected["names"])


@pytest.mark.parametrize(("version", "value"), [(1, None), (2, 0)])
def test_accounting_dash_is_read_as_in_the_release_of_the_format(version, value, tmp_path):
    name = f"format-{version}-regression"
    rows = json.loads((FIXTURES / f"{name}.json").read_text())["rows"]
    gpubp.load(FIXTURES / f"{name}.safetensors").save(tmp_path / "model")
    model, column = gpubp.load(tmp_path / "model"), next(iter(rows))
    row_count = len(rows[column])
    np.testing.assert_array_equal(
        model.predict(rows | {column: [" - "] * row_count}),
        model.predict(rows | {column: [value] * row_count}),
    )


def test_description_above_the_header_limit_round_trips(model_path):
    description, tensors = model_file.read_file(model_path)
    description["target_names"] = ["y" * 100_000_001]
    model_file.write_file(model_path, description, tensors)
    model = gpubp.load(model_path)
    assert model.targets.names == tuple(description["target_names"])
    model.save(model_path)


def read_raw(path):
    """Return the metadata, description and tensors of a file, read without gpubp."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return metadata, json.loads(metadata["description"]), safetensors.numpy.load_file(path)


@pytest.mark.parametrize("name", TENSOR_NAMES)
def test_resaved_fixture_has_the_same_keys_and_values(name, tmp_path):
    path = FIXTURES / f"{name}.safetensors"
    gpubp.load(path).save(tmp_path / "model")
    _, expected_description, expected_tensors = read_raw(path)
    metadata, description, tensors = read_raw(tmp_path / "model")
    assert set(metadata) == METADATA_KEYS and list(description) == DESCRIPTION_KEYS
    assert list(description["history"]) == HISTORY_KEYS
    assert set(tensors) == set(expected_tensors) == set(TENSOR_NAMES[name].split())
    if name.startswith("format-1"):
        expected_description["history"] |= {"path": [], "best_stage": None, "held_out": None}
        for column in expected_description["inputs"]["columns"]:
            column |= {"fill_dash": True} if column["kind"] == "number" else {}
        for key in ("Theta1", "Theta2"):
            expected_tensors[key] = expected_tensors[key][None]
    assert description == expected_description
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(tensor, expected_tensors[key], strict=True)


def test_newly_trained_model_has_the_keys_of_format_2(tmp_path):
    gpubp.train(X, Y, verbose=False).save(tmp_path / "model")
    _, description, tensors = read_raw(tmp_path / "model")
    history = description["history"]
    expected = read_raw(FIXTURES / "format-2-classes.safetensors")[1]["history"]
    assert set(tensors) == set(TENSOR_NAMES["format-2-classes"].split())
    assert list(description) == DESCRIPTION_KEYS and list(history) == HISTORY_KEYS
    assert set(description["classes"]) == {"dtype", "values"}
    assert set(history["path"][0]) == {"lam", "loss", "training_loss", "iteration"}
    assert set(history["held_out"]) == set(expected["held_out"]) - {"auc", "average_precision"}
    assert set(history["settings"]) >= {"lam", "solver"}


@pytest.mark.parametrize(
    "change",
    [
        {"input_source": np.arange(1, 17)},
        {"input_source": np.zeros(16)},
        {"input_source": None},
        {"input_low": np.zeros(3)},
        {"input_high": None},
        {"input_seen": np.zeros((3, 4))},
        {"input_seen": None},
        {"input_scale": np.full(16, np.nan)},
    ],
)
def test_inconsistent_scaler_tensors_are_rejected(change, tmp_path):
    models.make_random_model("binary", "piecewise").save(path := tmp_path / "model")
    description, tensors = model_file.read_file(path)
    tensors = {name: tensor for name, tensor in (tensors | change).items() if tensor is not None}
    model_file.write_file(path, description, tensors)
    with pytest.raises(ValueError, match=r"is damaged \(the tensors of its scaler"):
        gpubp.load(path)


@pytest.mark.parametrize("y", [Y, Y > 0, X[:, :2] > 3, X[:, 0], X[:, :2]])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_trained_model_round_trips(tmp_path, y, dtype):
    model = gpubp.train(X, y, hidden=(4, 3), max_iter=5, validation=0.2, dtype=dtype)
    model.save(tmp_path / "model")
    for loaded in gpubp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
        assert loaded.history == model.history and repr(loaded) == repr(model)


@pytest.mark.parametrize("variant", models.VARIANTS)
@pytest.mark.parametrize("task", models.TASKS)
def test_ensemble_and_piecewise_linear_encoding_round_trip(tmp_path, task, variant):
    model = models.make_random_model(task, variant)
    model.save(tmp_path / "model")
    loaded = gpubp.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.params, model.params, strict=True)
    np.testing.assert_array_equal(loaded.scaler.training_range, model.scaler.training_range)
    np.testing.assert_array_equal(
        models.predict_outputs(loaded, models.X), models.predict_outputs(model, models.X)
    )


def test_save_overwrites_only_a_model_file_even_if_truncated(model_path):
    model, original = gpubp.load(model_path), model_path.read_bytes()
    model_path.write_bytes(original[:-20])
    model.save(model_path)
    assert gpubp.load(model_path).history == model.history
    for content in (b"a,b\n1,2\n", safetensors.numpy.save({"w": np.ones(3)})):
        model_path.write_bytes(content)
        with pytest.raises(FileExistsError, match="is not a gpubp model"):
            model.save(model_path)
        assert model_path.read_bytes() == content


@pytest.mark.parametrize("name", ["m.onnx", "m.MAT"])
def test_save_rejects_an_export_suffix(model_path, name):
    with pytest.raises(ValueError, match="export the model"):
        gpubp.load(model_path).save(model_path.with_name(name))
    assert list(model_path.parent.iterdir()) == [model_path]


def test_truncation_and_corruption_are_detected(model_path):
    original, expected = model_path.read_bytes(), gpubp.load(model_path).predict_proba(X)
    for offset in range(0, len(original), 7):
        model_path.write_bytes(original[:offset])
        with pytest.raises(ValueError, match="not a gpubp model, or is truncated"):
            gpubp.load(model_path)
        model_path.write_bytes(
            original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :]
        )
        try:
            model = gpubp.load(model_path)
        except ValueError as error:
            assert str(model_path) in str(error)
        else:
            np.testing.assert_array_equal(model.predict_proba(X), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"a": 1}), "not a gpubp model"),
        (b"a,b\n1,2\n3,4\n", "not a gpubp model"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "not a gpubp model"),
        (safetensors.numpy.save({"w": np.ones(3)}), "not a model written by gpubp"),
        (safetensors.numpy.save({}, {"format": "gpubp", "format_version": "99"}), "upgrade gpubp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "contents",
)
def test_foreign_and_newer_files_are_rejected(model_path, content, message):
    model_path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        gpubp.load(model_path)


@pytest.mark.parametrize(
    "change",
    [{"layers": [4, 10**12, 3]}, {"activation": "eval"}, {"task": "binary"}, {"inputs": 3}],
)
def test_inconsistent_description_is_rejected(model_path, change):
    description, tensors = model_file.read_file(model_path)
    model_file.write_file(model_path, description | change, tensors)
    with pytest.raises(ValueError, match="is damaged"):
        gpubp.load(model_path)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_failed_save_preserves_the_old_file(model_path, monkeypatch, failure):
    def raise_failure(descriptor):
        raise failure

    before = model_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        gpubp.train(X, Y, max_iter=1).save(model_path)
    assert model_path.read_bytes() == before and list(model_path.parent.iterdir()) == [model_path]


def test_save_preserves_symlink_and_permissions(model_path):
    model_path.chmod(0o600)
    (link := model_path.with_name("latest")).symlink_to(model_path)
    gpubp.train(X, Y, hidden=5, max_iter=1).save(link)
    assert gpubp.load(model_path).layers == (4, 5, 3) and model_path.stat().st_mode & 0o777 == 0o600
