"""The commands, run in-process. Tests that need a subprocess are in test_cli_process.py."""

import csv
import io
import json
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import scipy.io
import sklearn.metrics
from click.testing import CliRunner
from sklearn.datasets import load_iris

import gpubp
from gpubp.cli import group
from gpubp.network.backprop import Network

X, Y = load_iris(return_X_y=True)


def run_command(*arguments, status=0, cwd="."):
    with chdir(cwd):
        result = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def run_for_json(*arguments, cwd):
    return json.loads(run_command(*arguments, "--json", cwd=cwd).stdout)


def parse_csv(result):
    return list(csv.reader(io.StringIO(result.stdout)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A table with an identifier, a category and a missing value, and a model trained on it."""
    directory = tmp_path_factory.mktemp("commands")
    frame = pd.DataFrame(X, columns=list("abcd")).assign(
        id=range(150), site=["north", "south"] * 75, kind=np.array(["=1+1", "-7", 'a, "b"'])[Y]
    )
    frame.loc[3, "a"] = None
    frame.to_csv(directory / "table.csv", index=False)
    result = run_command(
        "train", "table.csv", "--target", "kind", "--out", "model", "--json", cwd=directory
    )
    assert json.loads(result.stdout)["task"] == "multiclass" and "'site'" in result.stderr
    assert sorted(path.name for path in directory.iterdir()) == ["model", "table.csv"]
    return directory


def test_demo_exceeds_the_course_accuracy():
    metrics = json.loads(run_command("demo", "--json", "--backend", "cpu").stdout)
    assert metrics["backend"] == "cpu" and metrics["accuracy"] > 0.953
    assert metrics["gradient_check"] < 1e-8 and metrics["cost"] < 0.35


def test_predict_writes_one_row_per_input_and_escapes_formulas(directory):
    header, *rows = parse_csv(
        run_command("predict", "model", "table.csv", "--proba", cwd=directory)
    )
    assert header == ["prediction", "proba_-7", "proba_=1+1", 'proba_a, "b"']
    assert [row[0] for row in rows[::60]] == ["'=1+1", "-7", 'a, "b"'] and len(rows) == 150
    expected = gpubp.load(directory / "model").predict_proba(directory / "table.csv")
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, rtol=1e-6)
    assert parse_csv(run_command("predict", "model", "table.csv", "--verbatim", cwd=directory))[
        1
    ] == ["=1+1"]


def test_evaluate_finds_the_target_by_its_name(directory):
    frame = pd.read_csv(directory / "table.csv").rename(columns=str.upper)
    frame.iloc[:, ::-1].to_csv(directory / "other.csv", sep=";", decimal=",", index=False)
    metrics = json.loads(
        run_command("evaluate", "model", "other.csv", "--json", cwd=directory).stdout
    )
    assert metrics["accuracy"] == np.trace(metrics["confusion"]) / 150 > 0.95
    assert (
        f"{metrics['accuracy']:.2%}"
        in run_command("evaluate", "model", "table.csv", cwd=directory).stdout
    )


def test_regression_with_two_targets_a_validation_file_and_plots(directory, tmp_path):
    model, curves, residuals = (tmp_path / name for name in ("m", "c.png", "r.png"))
    arguments = "--target", "c", "--target", "d", "--validation", "table.csv", "--plot", curves
    result = run_command(
        "train",
        "table.csv",
        "--out",
        model,
        "--hidden",
        "16,8",
        "--json",
        *arguments,
        cwd=directory,
    )
    assert json.loads(result.stdout)["validation_loss"] < 0.1
    result = run_command(
        "evaluate", model, "table.csv", "--json", "--plot", residuals, cwd=directory
    )
    assert json.loads(result.stdout)["r2"] > 0.9
    assert curves.read_bytes()[1:4] == residuals.read_bytes()[1:4] == b"PNG"
    header, *rows = parse_csv(run_command("predict", model, "table.csv", cwd=directory))
    assert header == ["prediction", "prediction_2"]
    np.testing.assert_allclose(
        np.array(rows, float), gpubp.load(model).predict(directory / "table.csv")
    )


def test_course_file_trains_unmodified(digits, tmp_path):
    y = np.where(digits[1], digits[1], 10).astype(np.uint8)[::10, None]
    scipy.io.savemat(tmp_path / "ex4data1.mat", {"X": digits[0][::10], "y": y})
    course_options = (
        "--hidden",
        25,
        "--activation",
        "sigmoid",
        "--loss",
        "logistic",
        "--lam",
        1,
        "--no-scale",
    )
    metrics = run_for_json("train", "ex4data1.mat", "--out", "m", *course_options, cwd=tmp_path)
    model = gpubp.load(tmp_path / "m")
    assert (model.layers, model.loss) == ((400, 25, 10), "logistic")
    params = gpubp.unroll(model.thetas)
    J, _ = gpubp.cost_and_gradient(params, model.layers, digits[0][::10], gpubp.one_hot(y), lam=1)
    assert metrics["cost"] == pytest.approx(J, rel=1e-4)
    assert parse_csv(run_command("predict", "m", "ex4data1.mat", cwd=tmp_path))[1] == ["10"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv --out model", "missing.csv does not exist"),
        ("train table.csv --out nowhere/model", "its directory does not exist"),
        ("train table.csv --out table.csv", "is also an input"),
        ("train table.csv --out .", "it is a directory"),
        ("train table.csv --out model --target nope", "nope"),
        ("train table.csv --out model --hidden 999999,999999", "of memory"),
        ("train table.csv --out model --backend cuda:99", "cuda"),
        ("train table.csv --out model --plot curves.xyz", "xyz"),
        ("train table.csv --out other.csv", "is not a gpubp model"),
        ("train table.csv --out -", "stdout"),
        ("train table.csv --out m.onnx", "export"),
        ("train table.csv --out m.mat", "export"),
        ("train table.csv --out same.png --plot same.png", "is also an input"),
        ("train table.csv --out model --plot notes.png", "it exists and is not"),
        ("train table.csv --out model --ignore nope", "nope"),
        ("train table.csv --out model --separator ab", "one ascii character"),
        ("train table.csv --out model --loss poisson", "needs numbers"),
        ("export model digits.mat", "it exists and is not"),
        ("explain model table.csv --plot notes.png", "it exists and is not"),
        ("predict model table.csv --keep nope", "nope"),
        ("predict table.csv table.csv", "not a gpubp model"),
        ("evaluate model table.csv --target id", "check that it is the right column"),
    ],
)
def test_user_error_is_one_line_and_modifies_no_file(directory, tmp_path, arguments, message):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    sources = {"model": "model"} | dict.fromkeys(
        ["table.csv", "other.csv", "notes.png"], "table.csv"
    )
    for name, source in sources.items():
        (tmp_path / name).write_bytes((directory / source).read_bytes())
    scipy.io.savemat(tmp_path / "digits.mat", {"X": X, "y": Y})
    before = read_files()
    result = run_command(*arguments.split(), status=1, cwd=tmp_path)
    assert message in result.stderr.splitlines()[-1].lower() and not result.stdout
    assert "Training" not in result.stderr and read_files() == before


def test_part_of_a_parquet_directory_is_not_overwritten(directory, tmp_path):
    part = tmp_path / "part-0.parquet"
    pd.read_csv(directory / "table.csv").to_parquet(part)
    assert "not a gpubp model" in run_command("train", tmp_path, "--out", part, status=1).stderr
    assert len(pd.read_parquet(part)) == 150


def test_unexpanded_tilde_is_the_home_directory(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "d.csv").write_bytes((directory / "table.csv").read_bytes())
    assert (
        "also an input"
        in run_command("train", tmp_path / "d.csv", "--out=~/d.csv", status=1).stderr
    )
    arguments = "train", "~/d.csv", "--validation=~/d.csv", "--hidden", 5, "--lam", 1, "--out=~/m"
    run_command(*arguments, "--time-limit", 0)
    assert "Resuming after" in run_command(*arguments, "--resume").stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.csv", "m"]


def test_unwritable_checkpoint_does_not_prevent_saving(directory, tmp_path):
    (tmp_path / "m.checkpoint").mkdir()
    result = run_command(
        "train", directory / "table.csv", "--out", "m", "--checkpoint-every", 0, cwd=tmp_path
    )
    assert result.stderr.count("m.checkpoint") == 1
    assert gpubp.load(tmp_path / "m").task == "multiclass"


def test_checkpoint_of_a_longer_run_survives_two_reruns(directory, tmp_path):
    arguments = "train", directory / "table.csv", "--out", tmp_path / "m", "--hidden", 5, "--lam", 1
    table = pd.read_csv(directory / "table.csv")
    gpubp.train(
        table,
        "kind",
        5,
        lam=1,
        checkpoint=tmp_path / "m.checkpoint",
        callback=lambda progress: progress.iteration == 8,
    )
    longer_checkpoint = (tmp_path / "m.checkpoint").read_bytes()
    for _ in range(2):
        run_command(*arguments, "--time-limit", 0)
    assert longer_checkpoint in [path.read_bytes() for path in tmp_path.glob("m.checkpoint.old*")]


def test_email_addresses_are_not_stored_in_the_model_file(tmp_path):
    rng = np.random.default_rng(0)
    addresses = [f"person{i}@example.org" for i in rng.integers(200, size=900)]
    x = rng.normal(size=900)
    pd.DataFrame({"mail": addresses, "x": x, "y": x > 0}).to_csv(tmp_path / "d.csv", index=False)
    assert "'mail'" in run_command("train", "d.csv", "--out", "m", cwd=tmp_path).stderr
    assert b"example.org" not in (tmp_path / "m").read_bytes()


def test_train_prints_validation_metrics_and_the_baseline(directory, tmp_path):
    metrics = run_for_json(
        "train", directory / "table.csv", "--out", "m", "--members", 3, cwd=tmp_path
    )
    held_out = metrics["held_out"]
    assert metrics["members"] == 3 and held_out == gpubp.load(tmp_path / "m").history.held_out
    assert held_out["accuracy"] > 0.9 and held_out["log_loss"] < 0.3
    result = run_command(
        "train", directory / "table.csv", "--out", "m", "--members", 3, cwd=tmp_path
    )
    assert (
        f"accuracy {held_out['accuracy']:.2%} on {held_out['rows']} held-out rows" in result.stdout
    )
    assert "gets 33.33%" in result.stdout and "install" not in result.stderr


def test_evaluate_matches_sklearn_for_two_classes(directory, tmp_path):
    table = pd.read_csv(directory / "table.csv").assign(kind=Y == 1)[["a", "b", "kind"]]
    table.to_csv(tmp_path / "d.csv", index=False)
    assert run_for_json("train", "d.csv", "--out", "m", cwd=tmp_path)["held_out"]["auc"] > 0.7
    metrics = run_for_json("evaluate", "m", "d.csv", cwd=tmp_path)
    probabilities = gpubp.load(tmp_path / "m").predict_proba(table)[:, 1]
    assert metrics["auc"] == pytest.approx(
        sklearn.metrics.roc_auc_score(Y == 1, probabilities), abs=1e-3
    )
    assert metrics["log_loss"] == pytest.approx(
        sklearn.metrics.log_loss(Y == 1, probabilities), rel=1e-4
    )
    assert "gets 66.67%" in run_command("evaluate", "m", "d.csv", cwd=tmp_path).stdout


@pytest.mark.parametrize("validation", [(), ("--validation", "d.csv")])
def test_columns_can_be_ignored_or_made_categories(tmp_path, validation):
    table = pd.DataFrame({"a": X[:, 0], "leak": Y + 0.5, "code": 10 * Y, "y": X[:, 3]})
    table.to_csv(tmp_path / "d.csv", index=False)
    column_options = "--ignore", "leak", "--categorical", "code", "--dtype", "float64", *validation
    run_command("train", "d.csv", "--out", "m", *column_options, cwd=tmp_path)
    model = gpubp.load(tmp_path / "m")
    assert list(model.encoding.input_names) == ["a", "code=0", "code=10", "code=20"]
    assert model.params.dtype == np.float64


@pytest.mark.parametrize(
    ("options", "csv_options"),
    [
        ("--no-header", {"header": False}),
        ("--header", {"header": ["1", "2", "3", "4", "5"]}),
        ("--separator ~", {"sep": "~"}),
        ("--separator tab --decimal ,", {"sep": "\t", "decimal": ","}),
        ("--text-encoding cp1251", {"encoding": "cp1251"}),
    ],
)
def test_every_command_accepts_read_options(tmp_path, options, csv_options):
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=np.array(["дуб", "вяз", "липа"])[Y])
    table.to_csv(tmp_path / "d.csv", index=False, **csv_options)
    data = "d.csv", *options.split()
    run_command("train", *data, "--out", "m", "--hidden", 8, "--lam", 0.1, cwd=tmp_path)
    _, *rows = parse_csv(run_command("predict", "m", *data, cwd=tmp_path))
    assert len(rows) == 150 and rows[0] == ["дуб"]
    assert run_for_json("evaluate", "m", *data, cwd=tmp_path)["accuracy"] > 0.95
    assert len(run_for_json("explain", "m", *data, cwd=tmp_path)["importance"]) == 4


def test_boolean_targets_each_get_their_output_columns(tmp_path):
    table = pd.DataFrame(X, columns=list("abcd")).assign(p=Y == 0, q=X[:, 1] > 3)
    table.to_csv(tmp_path / "d.csv", index=False)
    run_command("train", "d.csv", "--target", "p", "--target", "q", "--out", "m", cwd=tmp_path)
    header, first, *_ = parse_csv(
        run_command("predict", "m", "d.csv", "--proba", "--spread", cwd=tmp_path)
    )
    assert header == ["prediction", "prediction_2", "proba_p", "proba_q", "spread", "spread_2"]
    assert min(map(float, first[2:4])) > 0.9
    assert run_for_json("evaluate", "m", "d.csv", cwd=tmp_path)["accuracy"] > 0.95


def test_archive_arrays_are_selected_by_name(tmp_path):
    np.savez(tmp_path / "d.npz", X=X[::2], y=Y[::2], Xval=X[1::3], yval=Y[1::3])
    run_command("train", "d.npz", "--out", "m", cwd=tmp_path)
    names = "--x-name", "Xval", "--y-name", "yval"
    assert run_for_json("evaluate", "m", "d.npz", *names, cwd=tmp_path)["rows"] == 50


def test_kept_columns_are_verbatim_except_for_formulas(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("gpubp.model.model._BLOCK_OUTPUTS", 9)
    cells = ["007", "1.50", "-1,5", "", "NA", "=A1", " @x", 'two\n"lines"', "100%", "-1+1"]
    table = pd.read_csv(directory / "table.csv")[::15].assign(note=cells, b="3.00")
    table.to_csv(tmp_path / "d.csv", index=False)
    arguments = "predict", directory / "model", tmp_path / "d.csv", "--keep", "note", "--keep", "b"
    header, *rows = parse_csv(run_command(*arguments, "--verbatim"))
    assert header == ["note", "b", "prediction"]
    predictions = gpubp.load(directory / "model").predict(tmp_path / "d.csv")
    assert rows == [[cell, "3.00", label] for cell, label in zip(cells, predictions, strict=True)]
    escaped = ["'" + cell if cell in ("=A1", " @x", "-1+1") else cell for cell in cells]
    assert [row[0] for row in parse_csv(run_command(*arguments))[1:]] == escaped


def test_spread_column_matches_predict_spread(directory, tmp_path):
    header, *rows = parse_csv(
        run_command("predict", "model", "table.csv", "--proba", "--spread", cwd=directory)
    )
    expected = gpubp.load(directory / "model").predict_spread(directory / "table.csv")
    assert header[-1] == "spread" and expected.max() > 0
    np.testing.assert_allclose([float(row[-1]) for row in rows], expected, rtol=1e-6)
    run_command("train", "table.csv", "--hidden", 3, "--out", tmp_path / "m", cwd=directory)
    result = run_command(
        "predict", tmp_path / "m", "table.csv", "--spread", status=1, cwd=directory
    )
    assert "single network" in result.stderr and not result.stdout


def test_probabilities_need_no_second_forward_pass(directory, tmp_path, monkeypatch):
    run_command("train", "table.csv", "--hidden", 3, "--out", tmp_path / "m", cwd=directory)
    rows, forward = [], Network.forward

    def count_forward(self, ThetaT, X, *more):
        rows.append(X.shape[0])
        return forward(self, ThetaT, X, *more)

    monkeypatch.setattr(Network, "forward", count_forward)
    run_command("predict", tmp_path / "m", "table.csv", "--proba", cwd=directory)
    assert rows == [150]


def test_explain_ranks_the_table_columns(directory, tmp_path):
    result = run_command(
        "explain", "model", "table.csv", "--plot", tmp_path / "i.png", cwd=directory
    )
    title, first, second, *_ = result.stdout.splitlines()
    assert "log loss" in title and {first[0], second[0]} == {"c", "d"}
    assert (tmp_path / "i.png").read_bytes()[1:4] == b"PNG"
    importances = run_for_json("explain", "model", "table.csv", cwd=directory)["importance"]
    assert importances == gpubp.importance(
        gpubp.load(directory / "model"), directory / "table.csv", "kind"
    )


def test_export_lists_the_inputs(directory, tmp_path):
    for _ in range(2):  # the second replaces the first
        result = run_command("export", directory / "model", tmp_path / "m.mat")
    assert "site=north" in result.stdout and "max(z, 0)" in result.stderr
