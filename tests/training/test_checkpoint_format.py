"""The fixtures were written by gpubp 0.2.0, with the call in `write_checkpoint`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors

import gpubp

X = (np.arange(180).reshape(60, 3) ** 2 % 17).astype(float)
y = (X[:, 0] + X[:, 1] > 15).astype(int)
SETTINGS = {
    "search": {},
    "lbfgs": {"lam": 1, "validation": 0.25},
    "gd": {"solver": "gd", "momentum": 0.5},
    "adam": {"solver": "adam"},
}
pytestmark = pytest.mark.parametrize("case", SETTINGS)


def train_case(case, **options):
    defaults = {"max_iter": 6, "dtype": "float64", "backend": "cpu", "validation": 0.4}
    return gpubp.train(X, y, 2, **defaults | SETTINGS[case] | options)


def write_checkpoint(case, path):
    if case == "search":
        train_case(case, checkpoint=path, time_limit=0)
    else:
        train_case(case, checkpoint=path, callback=lambda progress: progress.iteration == 3)


def get_fixture_path(case):
    return Path(__file__).with_name("fixtures") / f"format-2-{case}.checkpoint"


def read_layout(path):
    """Return the description with every float replaced by 0, and the tensor names."""
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["description"], parse_float=lambda text: 0)
        return description["job"], description["run"], description["history"], sorted(file.keys())


def test_a_released_checkpoint_resumes(case, tmp_path):
    path, iterations = shutil.copy(get_fixture_path(case), tmp_path), []
    resumed = train_case(
        case, checkpoint=path, resume=True, callback=lambda step: iterations.append(step.iteration)
    )
    expected = train_case(case)
    assert iterations == list(range(1 if case == "search" else 4, 7))
    assert resumed.history.path[:1] == gpubp.load(get_fixture_path(case)).history.path
    np.testing.assert_allclose(resumed.params, expected.params, atol=1e-7)
    np.testing.assert_allclose(resumed.history.validation_loss, expected.history.validation_loss)


def test_a_new_checkpoint_has_the_released_keys(case, tmp_path):
    write_checkpoint(case, tmp_path / "c")
    assert read_layout(tmp_path / "c") == read_layout(get_fixture_path(case))
