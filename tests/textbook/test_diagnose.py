"""A correct cost function passes, and an incorrect one gets its first mistake described."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

import gpubp
from gpubp.cli import group
from tests import oracle

REFERENCE_SOURCE = """
def g(z):
    return 1 / (1 + np.exp(-z))

def slope(z):
    return g(z) * (1 - g(z))

def function(params, layers, X, Y, lam):
    n, s, K = layers
    m = len(X)
    Theta1 = params[: s * (n + 1)].reshape(s, n + 1, order="F")
    Theta2 = params[s * (n + 1) :].reshape(K, s + 1, order="F")
    a1 = np.c_[np.ones(m), X]
    z2 = a1 @ Theta1.T
    a2 = np.c_[np.ones(m), g(z2)]
    h = g(a2 @ Theta2.T)
    J = -np.sum(Y * np.log(h) + (1 - Y) * np.log(1 - h)) / m
    J += lam / (2 * m) * (np.sum(Theta1[:, 1:] ** 2) + np.sum(Theta2[:, 1:] ** 2))
    d3 = h - Y
    d2 = d3 @ Theta2[:, 1:] * slope(z2)
    Delta1, Delta2 = d2.T @ a1, d3.T @ a2
    grad1, grad2 = Delta1 / m, Delta2 / m
    grad1[:, 1:] += lam / m * Theta1[:, 1:]
    grad2[:, 1:] += lam / m * Theta2[:, 1:]
    return J, np.r_[grad1.ravel("F"), grad2.ravel("F")]
"""


def compile_with_edits(*edits):
    source = REFERENCE_SOURCE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    exec(source, namespace := {"np": np, "kept": []})
    return namespace["function"]


COST, PENALTY = "cost is wrong.*", "its penalty is wrong.*"
THETA1, THETA2 = "but Theta1's gradient.*", "but Theta2's gradient.*"
PENALTY_GRAD1, PENALTY_GRAD2 = "penalty in Theta1's gradient.*", "penalty in Theta2's gradient.*"
MISTAKES = [
    (COST + "1/m is missing", "(1 - h)) / m", "(1 - h))"),
    (COST + "m - 1", "(1 - h)) / m", "(1 - h)) / max(m - 1, 1)"),
    (COST + "sign", "J = -np", "J = np"),
    (COST + "averaged over the outputs", "(1 - h)) / m", "(1 - h)) / Y.size"),
    (COST + "log10", "np.log(", "np.log10("),
    (COST + "term .* is missing", " + (1 - Y) * np.log(1 - h)", ""),
    (COST + "rolled by rows", ', order="F"', "", '"F"', ""),
    (COST + "ones comes last", "np.ones(m), X", "X, np.ones(m)",
     "np.ones(m), g(z2)", "g(z2), np.ones(m)"),
    (COST + "biases are left out", "np.ones(m)", "np.zeros(m)"),
    (COST + "should be", "np.ones(m), g(z2)", "np.ones(m), z2"),
    (COST + "should be", "np.log(h)", "np.log(h + 1e-4)"),
    (COST + "NaN", "return J,", "return np.nan,"),
    (COST + "m = 300", "m = len(X)", "X, Y = X[:256], Y[:256]; m = len(X)"),
    (COST + "m = 300", "-z)", "-np.clip(z, -6, 6))"),
    (COST + "m = 2", "(1 - h)) / m", "(1 - h)) / 11"),
    (PENALTY + "it is missing", "J += lam", "J += 0"),
    (PENALTY + "biases .* are penalised", "[:, 1:] ** 2", " ** 2"),
    (PENALTY + "bias .* of Theta2 is penalised", "Theta2[:, 1:] ** 2", "Theta2**2"),
    (PENALTY + "first row", "[:, 1:] ** 2", "[1:] ** 2"),
    (PENALTY + "Theta2 is left out", " + np.sum(Theta2[:, 1:] ** 2)", ""),
    (PENALTY + "not squared", " ** 2", ""),
    (PENALTY + "twice", "(2 * m)", "m"),
    (PENALTY + "multiplied by m", "(2 * m)", "2 * m"),
    (PENALTY + "penalised, and the factor 1/m", "(2 * m)", "2", "[:, 1:] ** 2", " ** 2"),
    (PENALTY + "should be", "J += lam", "J += int(lam)"),
    (PENALTY + "lam = 0.3", "m = len(X)", "m = len(X); lam = lam and max(lam, 1)"),
    (THETA2 + "1/m is missing", "Delta1 / m, Delta2 / m", "Delta1, Delta2"),
    (THETA1 + "1/m is missing", "Delta1 / m", "Delta1"),
    (THETA2 + "sign", "h - Y", "Y - h"),
    (THETA2 + "multiplied by the slope", "h - Y", "(h - Y) * h * (1 - h)"),
    (THETA2 + "all zeros", "return J, ", "return J, 0 * "),
    (THETA2 + "unrolled by rows", 'ravel("F")', "ravel()"),
    (THETA1 + "unrolled by rows", 'grad1.ravel("F")', "grad1.ravel()"),
    (THETA2 + "last example", "d3.T @ a2", "np.outer(d3[-1], a2[-1])"),
    (THETA2 + "compare your d3", 'grad1.ravel("F"), grad2', 'grad2.ravel("F"), grad1'),
    (THETA2 + "bias", "    return J", "    grad2[:, 0] *= 3\n    return J"),
    (THETA1 + "slope is taken at a2", "slope(z2)", "slope(a2[:, 1:])"),
    (THETA1 + "lacks the slope", " * slope(z2)", ""),
    (THETA1 + "instead of the slope", "slope(z2)", "g(z2)"),
    (THETA1 + "slope .* is wrong", "g(z) * (1 - g(z))", "z * (1 - z)"),
    (THETA1 + "last column", "@ Theta2[:, 1:]", "@ Theta2[:, :-1]"),
    (THETA1 + "compare your d2", "Delta1 / m", "Delta1 / m * 1.00001"),
    (THETA1 + "NaN", "    return J", "    grad1[0, 1] = np.nan\n    return J"),
    (PENALTY_GRAD2 + "it is missing", "+= lam / m", "+= 0"),
    (PENALTY_GRAD1 + "it is missing", "lam / m * Theta1", "0 * Theta1"),
    (PENALTY_GRAD2 + "1/m is missing", "+= lam / m", "+= lam"),
    (PENALTY_GRAD2 + "half", "+= lam / m", "+= lam / m / 2"),
    (PENALTY_GRAD1 + "bias.* penalised",
     "[:, 1:] += lam / m * Theta1[:, 1:]", " += lam / m * Theta1"),
    (PENALTY_GRAD2 + "from Delta2 instead of Theta2", "m * Theta", "m * Delta"),
    (PENALTY_GRAD2 + "from Theta2_grad instead", "m * Theta", "m * grad"),
    (PENALTY_GRAD2 + "should be lam/m", "m * Theta2[:, 1:]", "m * np.sign(Theta2[:, 1:])"),
    ("changes its argument params", "    return J", "    Theta1[:, 0] = 0\n    return J"),
    ("changes its argument Y", "d3 = h - Y", "Y -= h; d3 = -Y"),
    ("second call", "    grad1, g", "    Delta1 += len(kept); kept.append(1)\n    grad1, g"),
    ("raised ValueError: matmul", "np.c_[np.ones(m), X]", "X"),
    ("two values", "return J, ", "return "),
    ("one real number, but has shape", "np.log(1 - h))", "np.log(1 - h), axis=0)"),
    ("one real number, but is None", "return J, ", "return None, "),
    ("not one vector", 'np.r_[grad1.ravel("F"), grad2.ravel("F")]', "[grad1, grad2]"),
    ("vector of 43 real numbers", 'grad1.ravel("F")', 'grad1[:, 1:].ravel("F")'),
]  # fmt: skip


@pytest.mark.parametrize("entry", MISTAKES, ids=lambda entry: entry[0])
def test_mistake_is_identified(entry):
    diagnosis = gpubp.diagnose(compile_with_edits(*entry[1:]))
    assert not diagnosis.passed and not diagnosis
    assert re.search(entry[0], str(diagnosis)), diagnosis
    assert gpubp.trace(*diagnosis.case)["grad"].shape == diagnosis.case.params.shape


@pytest.mark.parametrize(
    "edits",
    [
        (),
        ("np.log(h)", "np.log(h + 1e-8)", "np.log(1 - h)", "np.log(1 - h + 1e-8)"),
        ("1 / (1 + np.exp(-z))", "(1 + np.tanh(z / 2)) / 2"),
        ('grad2.ravel("F")]', 'grad2.ravel("F")][:, None]', "return J", "return np.array([[J]])"),
        ('grad2.ravel("F")]', 'grad2.ravel("F")].tolist()'),
        ("m = len(X)", "m = len(X); Y = np.eye(K)[Y.argmax(axis=1)]"),
        ("np.ones(m)", "np.ones(m, 'f')",
         "m = len(X)", "m = len(X); params, X, Y = map(np.float32, (params, X, Y))"),
        ("n, s, K = layers", "n, s, K = layers[0], layers[1], layers[-1]"),
    ],
)  # fmt: skip
def test_correct_function_for_one_hidden_layer_passes(edits):
    diagnosis = gpubp.diagnose(compile_with_edits(*edits))
    assert diagnosis.passed and "one hidden layer" in str(diagnosis)


def test_per_example_loop_passes_at_any_depth():
    diagnosis = gpubp.diagnose(lambda *case: oracle.cost_and_gradient(*case, "sigmoid", "logistic"))
    assert diagnosis.passed and "all 6" in str(diagnosis)


def test_results_may_be_in_any_array_library(lib):
    def function(params, layers, X, Y, lam):
        if lib.name == "jax":  # which would compile each operation for each shape
            return tuple(map(lib.array, gpubp.cost_and_gradient(params, layers, X, Y, lam)))
        return gpubp.cost_and_gradient(lib.array(params), layers, lib.array(X), lib.array(Y), lam)

    assert gpubp.diagnose(function).passed


def test_function_that_accepts_deep_networks_is_checked_on_them():
    def function(params, layers, X, Y, lam):
        intermediates = gpubp.trace(params, layers, X, Y, lam)
        if len(layers) > 3:
            intermediates["grad"][: layers[1] * (layers[0] + 1)] *= len(X)
        return intermediates["J"], intermediates["grad"]

    diagnosis = gpubp.diagnose(function)
    assert not diagnosis.passed and "Theta1" in str(diagnosis) and len(diagnosis.case.layers) == 4


OCTAVE_SOURCE = """
function [J grad] = nnCostFunction(nn_params, n, s, K, X, y, lambda)
  Theta1 = reshape(nn_params(1:s * (n + 1)), s, n + 1);
  Theta2 = reshape(nn_params(1 + s * (n + 1):end), K, s + 1);
  m = size(X, 1)
  Y = eye(K)(y, :);
  a1 = [ones(m, 1) X];
  z2 = a1 * Theta1';
  a2 = [ones(m, 1) sigmoid(z2)];
  h = sigmoid(a2 * Theta2');
  Theta1(:, 1) = 0;
  Theta2(:, 1) = 0;
  J = -sum(sum(Y .* log(h) + (1 - Y) .* log(1 - h))) / m;
  J = J + lambda / (2 * m) * sumsq([Theta1(:); Theta2(:)]);
  d3 = h - Y;
  d2 = d3 * Theta2(:, 2:end) .* sigmoid(z2) .* (1 - sigmoid(z2));
  grad = [(d2' * a1 + lambda * Theta1)(:); (d3' * a2 + lambda * Theta2)(:)] / m;
end
"""
needs_octave = pytest.mark.skipif(not shutil.which("octave-cli"), reason="needs Octave")


def write_octave_files(directory, old="", new=""):
    (directory / "sigmoid.m").write_text("function g = sigmoid(z)\n g = 1 ./ (1 + exp(-z));\nend\n")
    (directory / "nnCostFunction.m").write_text(OCTAVE_SOURCE.replace(old, new))
    return str(directory / "nnCostFunction.m")


@needs_octave
@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("", "", 0, "are right"),
        ("Theta2(:, 1) = 0;", "", 1, "of Theta2 is penalised"),
        ("[ones(m, 1) X]", "X", 1, "nonconformant"),
    ],
)
def test_command_runs_a_function_in_octave(tmp_path, old, new, status, message):
    result = CliRunner().invoke(group, ["diagnose", write_octave_files(tmp_path, old, new)])
    assert result.exit_code == status and message in result.output


@needs_octave
def test_cases_and_answers_round_trip_through_mat_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_octave_files(tmp_path, " .* (1 - sigmoid(z2))", "")
    script = CliRunner().invoke(group, ["diagnose", "--write", "it's.mat"]).stdout
    script += "assert(J, c.right.J, 1e-12); assert(size(c.right.d2), [300 6])"
    subprocess.run(["octave-cli", "--norc", "--eval", script], check=True, capture_output=True)
    report = json.loads(CliRunner().invoke(group, ["diagnose", "answers.mat", "--json"]).stdout)
    assert not report["passed"] and "instead of the slope" in report["message"]
    assert "not hold an answer" in CliRunner().invoke(group, ["diagnose", "it's.mat"]).stderr
    assert "it exists" in CliRunner().invoke(group, ["diagnose", "--write", "answers.mat"]).stderr
