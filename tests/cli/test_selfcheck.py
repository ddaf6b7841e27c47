"""`gpubp check` passes on a sound machine, and fails on each kind of fault."""

import json
import re

import pytest
from click.testing import CliRunner

import gpubp
from gpubp.backends.cpu import Cpu
from gpubp.cli import group, selfcheck, timing


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "_SHAPES", (((8, 4, 2), 10), ((16, 8, 2), 20)))
    monkeypatch.setattr(timing, "_MIN_SECONDS", 1e-9)


def check(*options):
    return CliRunner().invoke(group, ["check", "--backend", "cpu", *options])


def test_json_report():
    result = check("--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["passed"] and report["backend"] == "cpu"
    names = [found["name"] for found in report["checks"] if found["passed"]]
    assert names == ["plain", "recorded", "threaded", "lbfgs", "gd", "adam", "sgd"]
    assert report["versions"]["gpubp"] == gpubp.__version__
    assert [timing["layers"] for timing in report["timings"]] == [[8, 4, 2], [16, 8, 2]]


def test_text_report_says_why_the_backend_was_chosen():
    result = check()
    assert result.exit_code == 0 and "FAILED" not in result.stdout
    assert "cpu: the caller asked for cpu" in result.stdout
    assert re.search(r"\| +cpu \| +16-8-2 \| +20( \| +[\d.]+ ms){3} \|", result.stdout)


@pytest.mark.parametrize(
    ("factor", "detail"), [(1 + 1e-9, "loss is off by 1.0e-09 in float64"), (float("nan"), "Error")]
)
def test_a_wrong_sum_fails(factor, detail, monkeypatch):
    sum_rows = Cpu.sum_rows
    monkeypatch.setattr(Cpu, "sum_rows", lambda *args: sum_rows(*args) * factor)
    result = check()
    assert result.exit_code == 1 and "failed: cpu plain, cpu recorded, cpu thr" in result.stderr
    assert detail in result.stdout


@pytest.mark.filterwarnings("ignore")
def test_a_fall_back_fails_although_the_results_are_right(monkeypatch):
    monkeypatch.setattr(Cpu, "record", lambda *_: 1 / 0)
    result = check("--json")
    report = json.loads(result.stdout)
    failed = {found["name"]: found["detail"] for found in report["checks"] if not found["passed"]}
    assert result.exit_code == 1 and not report["passed"] and report["timings"] == []
    assert "ZeroDivisionError" in failed["recorded"] and "plain" not in failed


@pytest.mark.parametrize("rows", [selfcheck._SMALL_ROW_COUNT, selfcheck._THREADED_ROW_COUNT])
def test_no_relu_is_so_near_its_kink_that_rounding_would_fail_a_sound_device(rows):
    problem, params, *_ = selfcheck._compute_reference("relu", "softmax", rows)
    steps = gpubp.trace(params, **problem)
    assert min(abs(steps[z]).min() for z in ("z2", "z3")) > 3e-6
