import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.io
from click.testing import CliRunner
from scipy.special import expit

import gpubp
from gpubp.cli import group
from gpubp.model.scaler import Scaler
from tests import models
from tests.models import make_messy_table, make_random_model, predict_outputs

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(200, 4))
X = np.column_stack([Z * [1, 1e3, 1e-3, 1] + [0, 0, 5, 1e5], np.ones(200)]).astype(np.float32)
TARGETS = {
    "binary": np.where(Z[:, 0] > Z[:, 3], "sí", "no"),
    "multiclass": 10 * Z.argmax(axis=1),
    "multilabel": Z[:, :3] > 0,
    "regression": 50 * Z[:, 1] + 300,
    "multi-output": Z[:, :2] * [1, 100],
}
ACTIVATIONS = ["sigmoid", "tanh", "relu", "identity"]
TABLE = pd.DataFrame({"size": Z[:, 0], "colour": np.where(Z[:, 1] > 0, "red", "blue")})


@cache
def train_model(task, activation):
    return gpubp.train(X, TARGETS[task], (6, 5), max_iter=15, activation=activation, lam=0.01)


def export_onnx(model, directory):
    """Export a model, validate the file and return it parsed."""
    onnx = pytest.importorskip("onnx")
    gpubp.export(model, path := directory / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def get_metadata(proto):
    return {entry.key: entry.value for entry in proto.metadata_props}


def open_onnx_session(model, directory):
    runtime = pytest.importorskip("onnxruntime")
    content = export_onnx(model, directory).SerializeToString()
    return runtime.InferenceSession(content, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("task", TARGETS)
def test_onnx_runtime_matches_predict(task, activation, tmp_path):
    model = train_model(task, activation)
    (actual,) = open_onnx_session(model, tmp_path).run(None, {"X": X})
    expected = predict_outputs(model, X)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_onnx_runtime_runs_a_one_vs_rest_sigmoid_network(tmp_path):
    rng = np.random.default_rng(1)
    model = gpubp.Model.from_thetas([rng.normal(size=(5, 5)), rng.normal(size=(3, 6)) - 5])
    (actual,) = open_onnx_session(model, tmp_path).run(None, {"X": Z.astype(np.float32)})
    np.testing.assert_allclose(actual, model.predict_proba(Z), rtol=0, atol=1e-5)


parametrize_variant = pytest.mark.parametrize("variant", ["piecewise", "deep", "linear"])
parametrize_task = pytest.mark.parametrize("task", models.TASKS)


@parametrize_variant
@parametrize_task
def test_mat_holds_an_ensemble(task, variant, tmp_path):
    model = make_random_model(task, variant)
    rows = model.encode(models.X)
    gpubp.export(model, tmp_path / "m.mat")
    actual = predict_outputs(gpubp.load(tmp_path / "m.mat"), rows)
    expected = predict_outputs(model, rows.astype(float))
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@parametrize_variant
@parametrize_task
def test_onnx_graph_of_an_ensemble_is_valid(task, variant, tmp_path):
    model = make_random_model(task, variant)
    (output,) = export_onnx(model, tmp_path).graph.output
    assert output.name == ("values" if model.task == "regression" else "probabilities")
    assert output.type.tensor_type.shape.dim[1].dim_value == predict_outputs(model, Z).shape[1]


@parametrize_variant
@parametrize_task
def test_onnx_runtime_runs_an_ensemble(task, variant, tmp_path):
    model = make_random_model(task, variant)
    rows = model.encode(models.X)
    expected = predict_outputs(model, rows.astype(float))
    (actual,) = open_onnx_session(model, tmp_path).run(None, {"X": rows})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.fixture(scope="module", params=[None, 8])
def table_case(request):
    """A model, a test frame with an unseen category, and its encoding from reversed columns."""
    (frame, y), (test_frame, _) = make_messy_table(), make_messy_table(seed=1)
    test_frame.loc[3, "colour"] = "never seen"
    model = gpubp.train(frame, y, request.param, verbose=False)
    return model, test_frame, model.encode(test_frame[test_frame.columns[::-1]])


def test_encode_gives_the_inputs_that_onnx_lists(table_case, tmp_path):
    model, frame, rows = table_case
    names = json.loads(get_metadata(export_onnx(model, tmp_path))["input_names"])
    assert tuple(names) == model.encoding.input_names
    assert rows.dtype == np.float32 and rows.shape == (len(frame), len(names))


def test_onnx_runtime_predicts_an_encoded_table_and_imputes_nan(table_case, tmp_path):
    model, frame, rows = table_case
    session, with_nan = open_onnx_session(model, tmp_path), rows.copy()
    with_nan[frame["size"].isna(), model.encoding.input_slices["size"]] = 0
    with_nan[frame["size"].isna(), model.encoding.input_names.index("size")] = np.nan
    for inputs in (rows, with_nan):
        (actual,) = session.run(["values"], {"X": inputs})
        np.testing.assert_allclose(actual[:, 0], model.predict(frame), rtol=0, atol=2e-4)


@cache
def train_on_timestamps(kind, hidden):
    """Return a model and its table, of timestamps that span ten minutes."""
    seconds = np.linspace(0, 600, 200)
    table = 1.7e9 + seconds[:, None]
    if kind == "dates":
        table = pd.DataFrame({"at": pd.to_datetime(table[:, 0], unit="s")})
    model = gpubp.train(table, seconds, hidden, verbose=False)
    if hidden:  # a file of format 1 does not hold the training range
        model = replace(model, scaler=Scaler(model.scaler.shift, model.scaler.scale))
    return model, table


@pytest.mark.parametrize("hidden", [None, 8])
@pytest.mark.parametrize(("kind", "dtype"), [("dates", np.float32), ("numbers", np.float64)])
def test_encode_uses_float64_only_for_numeric_timestamps(kind, dtype, hidden):
    model, table = train_on_timestamps(kind, hidden)
    assert model.encode(table).dtype == dtype


@pytest.mark.parametrize("hidden", [None, 8])
@pytest.mark.parametrize("kind", ["dates", "numbers"])
def test_onnx_runtime_resolves_seconds_in_timestamps(kind, hidden, tmp_path):
    model, table = train_on_timestamps(kind, hidden)
    (actual,) = open_onnx_session(model, tmp_path).run(None, {"X": model.encode(table)})
    np.testing.assert_allclose(actual[:, 0], model.predict(table), rtol=0, atol=0.01)


def test_onnx_metadata_lists_the_classes(tmp_path):
    metadata = get_metadata(export_onnx(train_model("binary", "relu"), tmp_path))
    assert metadata == {"task": "binary", "classes": json.dumps(["no", "sí"])}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("task", TARGETS)
def test_mat_round_trips(task, activation, tmp_path):
    gpubp.export(model := train_model(task, activation), tmp_path / "m.mat")
    loaded = gpubp.load(tmp_path / "m.mat")
    assert loaded.task == model.task
    assert np.array_equal(loaded.classes, model.classes)
    np.testing.assert_allclose(
        predict_outputs(loaded, X), predict_outputs(model, X), rtol=1e-4, atol=1e-4
    )


def test_single_class_model_round_trips(tmp_path):
    model = gpubp.Model.from_thetas([np.ones((1, 6))], ["only"], loss="softmax")
    gpubp.export(model, tmp_path / "m.mat")
    assert set(gpubp.load(tmp_path / "m.mat").predict(X)) == {"only"}


def test_mat_preserves_the_preprocessor_and_target_names(tmp_path):
    model = gpubp.train(TABLE, pd.Series(TARGETS["binary"], name="answer"), 4, verbose=False)
    gpubp.export(model, tmp_path / "m.mat")
    loaded = gpubp.load(tmp_path / "m.mat")
    assert list(loaded.predict(TABLE[["colour", "size"]])) == list(model.predict(TABLE))
    assert loaded.targets.names == ("answer",)


def test_large_logits_do_not_saturate_the_output_sigmoid(tmp_path):
    thetas = [np.eye(4, 5, 1), 30 * np.eye(4, 5, 1) + 20]
    gpubp.export(model := gpubp.Model.from_thetas(thetas, loss="softmax"), tmp_path / "m.mat")
    saved, h = scipy.io.loadmat(tmp_path / "m.mat"), Z
    for name in ("Theta1", "Theta2"):
        h = expit(np.insert(h, 0, 1, axis=1) @ saved[name].T)
    assert list(h.argmax(axis=1) + 1) == list(model.predict(Z))


@pytest.mark.skipif(not shutil.which("octave-cli"), reason="Octave is not installed")
def test_octave_predicts_the_same_classes(tmp_path):
    script, expected = "load X.mat; sigmoid = @(z) 1 ./ (1 + exp(-z)); o = ones(rows(X), 1);", []
    scipy.io.savemat(tmp_path / "X.mat", {"X": X.astype(float)})
    for task, printf_arguments in (
        ("binary", "'%s ', classes{p}"),
        ("multiclass", "'%d ', classes(p)"),
    ):
        for activation in ("sigmoid", "tanh", "relu"):
            gpubp.export(
                model := train_model(task, activation), tmp_path / f"{task}{activation}.mat"
            )
            g, h = ("@(z) max(z, 0)", "") if activation == "relu" else ("sigmoid", "sigmoid")
            script += f"""
                load {task}{activation}.mat; g = {g};
                [~, p] = max({h}([o g([o g([o X] * Theta1')] * Theta2')] * Theta3'), [], 2);
                printf({printf_arguments});"""
            expected += map(str, model.predict(X))
    script += "save -v7 back.mat Theta1 Theta2 Theta3 classes activation loss"
    command = ["octave-cli", "--norc", "--no-history", "--eval", script]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True
    )
    assert result.stdout.split() == expected
    assert list(gpubp.load(tmp_path / "back.mat").predict(X)) == list(model.predict(X))


@pytest.mark.skipif(not shutil.which("octave-cli"), reason="Octave is not installed")
def test_octave_predicts_a_messy_table_with_the_default_model(tmp_path):
    (frame, y), (test_frame, _) = make_messy_table(), make_messy_table(seed=1)
    gpubp.export(model := gpubp.train(frame, y, verbose=False), tmp_path / "m.mat")
    scipy.io.savemat(tmp_path / "X.mat", {"X": model.encode(test_frame).astype(float)})
    script = """
        load X.mat; m = load("m.mat"); a = X; l = 1;
        while isfield(m, sprintf("Theta%d", l))
          z = [ones(rows(a), 1) a] * m.(sprintf("Theta%d", l))'; a = max(z, 0); l++;
        end
        printf("%.9g ", z);"""
    command = ["octave-cli", "--norc", "--no-history", "--eval", script]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True
    )
    expected = model.predict(test_frame)
    np.testing.assert_allclose(np.array(result.stdout.split(), float), expected, rtol=0, atol=2e-4)
    np.testing.assert_allclose(
        gpubp.load(tmp_path / "m.mat").predict(test_frame), expected, atol=1e-4
    )


@pytest.mark.parametrize("suffix", [".mat", ".onnx"])
def test_export_overwrites_only_an_export(suffix, tmp_path):
    if suffix == ".onnx":
        pytest.importorskip("onnx")
    model, path = train_model("binary", "relu"), tmp_path / f"m{suffix}"
    gpubp.export(model, path)
    gpubp.export(model, path)
    scipy.io.savemat(data := io.BytesIO(), {"X": Z, "Theta1": Z})
    for content in (data.getvalue(), b"a,b\n1,2\n", b"\x08\x07\x12\x07pytorch"):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="that gpubp exported"):
            gpubp.export(model, path)
        assert path.read_bytes() == content


def test_course_weights_reach_the_published_accuracy(course_weights, digits, tmp_path):
    images, y = digits[0], np.where(digits[1] == 0, 10, digits[1])
    assert gpubp.evaluate(gpubp.load(course_weights), images, y).figures["accuracy"] == 0.9752
    scipy.io.savemat(data := tmp_path / "ex4data1.mat", {"X": images, "y": y[:, None]})
    result = CliRunner().invoke(group, ["evaluate", str(course_weights), str(data)])
    assert "accuracy 97.52%" in result.stdout


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"X": Z}, r"has no Theta1 \(it has .*X"),
        ({"Theta1": Z, "Theta3": Z}, "has no Theta2"),
        ({"Theta1": Z, "Theta2": Z}, "Theta2 needs 201 columns"),
        ({"Theta1": Z * np.nan}, "NaN"),
        ({"Theta1": Z, "activation": "swish"}, "unknown activation"),
        ({"Theta1": Z, "classes": [1, 2]}, "classes must list 200"),
    ],
)
def test_invalid_mat_files_are_rejected(variables, message, tmp_path):
    scipy.io.savemat(tmp_path / "m.mat", variables)
    with pytest.raises(ValueError, match=message):
        gpubp.load(tmp_path / "m.mat")


def test_model_file_with_a_mat_suffix_loads(tmp_path):
    train_model("binary", "relu").save(tmp_path / "m")
    (tmp_path / "m").rename(tmp_path / "m.mat")
    assert gpubp.load(tmp_path / "m.mat").history.cost == train_model("binary", "relu").history.cost


def test_export_command_lists_the_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpubp.train(TABLE, TARGETS["binary"], 4, verbose=False).save("m")
    result = CliRunner().invoke(group, ["export", "m", "m.mat"])
    assert "size, colour=blue, colour=red" in result.stdout
    assert "max(z, 0)" in result.stderr
    monkeypatch.setitem(sys.modules, "onnx", None)
    for out, message in (("m.onnx", "extra 'onnx'"), ("m.h5", ".mat or .onnx"), ("m", "an input")):
        assert message in CliRunner().invoke(group, ["export", "m", out]).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "m.mat"]
