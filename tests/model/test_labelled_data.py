"""Data with labels is matched by label or rejected, through the library and the command."""

import numpy as np
import pandas as pd
import pytest

import gpubp
from tests.cli.test_cli import run_command, run_for_json

LINEAR = {"hidden": (), "lam": 0, "verbose": False}


@pytest.fixture
def frame():
    frame = pd.DataFrame(np.random.default_rng(0).random((120, 2)), columns=["a", "b"])
    return frame.assign(y=3 * frame.a + frame.b, z=1000 * frame.b)


def test_different_indices_are_rejected(frame):
    X, y = frame[["a", "b"]], frame.y
    model, reordered = gpubp.train(X, y, **LINEAR), X.sort_values("a")
    calls = [
        lambda: gpubp.train(reordered, y),
        lambda: gpubp.train(reordered, frame[["y", "z"]]),
        lambda: gpubp.train(X, y, sample_weight=reordered.a),
        lambda: gpubp.train(X.to_numpy(), y, sample_weight=reordered.a),
        lambda: gpubp.train(X, y, validation=(reordered, y)),
        lambda: gpubp.train(dict(reordered), y),
        lambda: gpubp.Objective((2, 1), reordered, y, loss="squared"),
        lambda: gpubp.evaluate(model, reordered, y),
        lambda: gpubp.importance(model, reordered, y),
        lambda: model.predict({"a": X.a, "b": reordered.b}),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="different indices"):
            call()
    assert gpubp.evaluate(model, reordered, y.loc[reordered.index]).figures["r2"] > 0.999


@pytest.mark.parametrize("labels", [[0, 1], [1, 0], [7, 3], [0.5, 1.5], [("a", 1), ("a", 2)]])
def test_column_labels_of_any_type_are_matched(frame, labels):
    X = frame[["a", "b"]].set_axis(labels, axis=1)
    model, reordered = gpubp.train(X, frame.y, **LINEAR), X.iloc[:, ::-1]
    np.testing.assert_allclose(model.predict(reordered), frame.y, atol=0.01)
    np.testing.assert_allclose(model.predict(reordered.to_dict("list")), frame.y, atol=0.01)
    assert gpubp.evaluate(model, reordered, frame.y).figures["r2"] > 0.999


def test_other_integer_labels_are_rejected(frame):
    X = frame[["a", "b"]].set_axis([0, 1], axis=1)
    with pytest.raises(ValueError, match="lacks the model's column '1'"):
        gpubp.train(X, frame.y, **LINEAR).predict(X.set_axis([0, -5], axis=1))
    with pytest.raises(ValueError, match="trained on a plain matrix"):
        gpubp.train(X.to_numpy(), frame.y, **LINEAR).predict(X[[1, 0]])


def test_float_labels_match_equal_integers(frame):
    X = frame[["a", "b"]].set_axis([0, 1], axis=1)
    predictions = gpubp.train(X, frame.y, **LINEAR).predict(X[[1, 0]].rename(columns=float))
    np.testing.assert_allclose(predictions, frame.y, atol=0.01)


@pytest.mark.parametrize("labels", [["y", "z"], [0, 1], [1, 0]])
def test_targets_are_matched_by_name(frame, labels):
    X, Y = frame[["a", "b"]], frame[["y", "z"]].set_axis(labels, axis=1)
    reordered = Y.iloc[:, ::-1]
    model = gpubp.train(X, Y, validation=(X, reordered), early_stopping=False, **LINEAR)
    assert model.history.held_out["r2"] > 0.999
    assert gpubp.evaluate(model, X, reordered).figures["r2"] > 0.999
    assert gpubp.importance(model, X, reordered) == gpubp.importance(model, X, Y)
    continued = gpubp.train(X, reordered, warm_start=model, lam=0, verbose=False)
    assert gpubp.evaluate(continued, X, Y).figures["r2"] > 0.999


def test_other_target_names_are_rejected(frame):
    model = gpubp.train(frame, ["y", "z"], **LINEAR)
    with pytest.raises(ValueError, match="the targets are 'y', 'w', but the model's are 'y', 'z'"):
        gpubp.evaluate(model, frame.rename(columns={"z": "w"}), ["y", "w"])


def test_command_matches_targets_and_reports_each(frame, tmp_path):
    frame.to_csv(tmp_path / "data.csv", index=False)
    frame[["z", "b", "y", "a"]].to_csv(tmp_path / "other.csv", index=False)
    arguments = "data.csv --target y --target z --validation other.csv --lam 0 --out m --hidden"
    report = run_command("train", *arguments.split(), "", cwd=tmp_path).stdout
    assert "'y': R2 1.0000, RMSE" in report
    assert "'z': R2 1.0000, RMSE" in report
    arguments = "evaluate m other.csv --target z --target y"
    assert run_for_json(*arguments.split(), cwd=tmp_path)["r2"] > 0.999


def test_validation_table_has_the_target_column(frame, tmp_path):
    training, validation = frame[:80], frame[80:][["y", "z", "b", "a"]]
    validation.to_csv(tmp_path / "validation.csv", index=False)
    for source in (validation, validation.to_dict("list"), tmp_path / "validation.csv"):
        metrics = gpubp.train(training, "y", validation=source, **LINEAR).history.held_out
        assert (metrics["rows"], round(metrics["r2"], 2)) == (40, 1)
    with pytest.raises(ValueError, match="validation requires a column name as y"):
        gpubp.train(training, training.y, validation=validation)


def test_records_are_predicted(frame):
    model = gpubp.train(frame[["a", "b", "y"]], "y", **LINEAR)
    for X in ({"b": 1.0, "a": np.float32(0.5)}, [pd.Series({"b": 1.0, "a": 0.5})]):
        assert model.predict(X) == pytest.approx([2.5], abs=0.01)
    with pytest.raises(ValueError, match="a dict must hold a list"):
        model.predict(frame.to_dict())


@pytest.mark.parametrize("y", [3, 0.5, np.int64(3)])
def test_number_as_y_is_rejected(frame, y):
    with pytest.raises(ValueError, match="y is the number"):
        gpubp.train(frame, y)
