"""The commands as subprocesses: their streams, signals and imports."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpubp
from gpubp.training.checkpoint import lock_checkpoint
from gpubp.utils.progress import open_progress_bar

COMMAND = [sys.executable, "-m", "gpubp"]
ROWS = 3000
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")


def run_command(*arguments, status=0, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    result = subprocess.run([*COMMAND, *map(str, arguments)], text=True, timeout=120, **options)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result


def run_shell(line, cwd):
    script = f'gpubp() {{ "$0" -m gpubp "$@"; }}; {line}'
    return subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=cwd, capture_output=True, text=True, timeout=120
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A table, and a model whose two targets make `predict` log a message."""
    directory = tmp_path_factory.mktemp("processes")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, 4)), columns=list("abcd"))
    table.to_csv(directory / "table.csv", index=False)
    gpubp.train(table, ["c", "d"], hidden=3, lam=1, max_iter=3).save(directory / "model")
    return directory


@needs_posix
def test_short_write_is_an_error(directory):
    line = "ulimit -f 10; export PYTHONUNBUFFERED=1; gpubp predict model table.csv >short.csv"
    result = run_shell(line, directory)
    assert result.returncode == 1 and result.stderr.endswith("Error: File too large\n")


@needs_posix
@pytest.mark.parametrize("redirection", ["2>&1 | head -1", "2>&-", ">&-"])
def test_closed_stream_does_not_prevent_saving(directory, tmp_path, redirection):
    result = run_shell(
        f"gpubp train '{directory}/table.csv' --hidden 3 --out m {redirection}", tmp_path
    )
    assert gpubp.load(tmp_path / "m").layers == (3, 3, 1) and "Traceback" not in result.stderr


@needs_posix
def test_closed_stderr_does_not_corrupt_the_csv(directory):
    header, *rows = run_shell("gpubp predict model table.csv 2>&-", directory).stdout.splitlines()
    assert header == "prediction,prediction_2" and len(rows) == ROWS


@needs_posix
def test_closed_stdout_is_a_one_line_error(directory):
    result = run_shell("gpubp predict model table.csv >&-", directory)
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("Error: stdout is")


def test_progress_bar_works_without_stderr(monkeypatch):
    with Path(os.devnull).open("w") as closed:
        pass
    for stream in (None, closed):
        monkeypatch.setattr(sys, "stderr", stream)
        with open_progress_bar(3, "it", verbose=True) as advance:
            assert advance("cost 1") is None


def test_data_is_read_from_stdin(directory):
    text = (directory / "table.csv").read_text()
    result = run_command("predict", "model", "-", "--keep", "a", input=text, cwd=directory)
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == [
        line.split(",")[0] for line in text.splitlines()
    ]


def test_concurrent_run_on_one_model_is_rejected(directory):
    with lock_checkpoint(directory / "busy.checkpoint"):
        result = run_command("train", "table.csv", "--out", "busy", status=1, cwd=directory)
    assert result.stderr.startswith("Error: another run is writing")


@pytest.mark.parametrize(
    "arguments",
    [
        "predict model table.csv",
        "evaluate model table.csv",
        "explain model table.csv --json",
        "export model piped.mat",
        "train table.csv --hidden 3 --lam 1 --out piped",
        "diagnose --write cases.mat",
        "--help",
    ],
)
def test_a_closed_pipe_ends_quietly(directory, arguments):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as pipe:
        result = run_command(*arguments.split(), status=1, cwd=directory, stdout=pipe)
    assert "Error" not in result.stderr and "Exception" not in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
def test_full_disk_is_reported(directory):
    with Path("/dev/full").open("w") as full:
        result = run_command("predict", "model", "table.csv", status=1, cwd=directory, stdout=full)
    assert result.stderr.splitlines()[1:] == ["Error: No space left on device"]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("long"), np.random.default_rng(0)
    np.savez(directory / "data.npz", X=rng.normal(size=(2000, 20)), y=rng.integers(3, size=2000))
    arguments = ["train", directory / "data.npz", "--solver", "adam", "--max-iter", "150"]
    arguments += ["--hidden", "100", "--lam", "1", "--out"]
    run_command(*arguments, directory / "model")
    return arguments, gpubp.load(directory / "model")


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_resume_after_a_signal(long_run, tmp_path, name):
    (arguments, uninterrupted), out = long_run, tmp_path / "model"
    signal_number, checkpoint = getattr(signal, name), tmp_path / "model.checkpoint"
    uninterrupted.save(out)
    out.chmod(0o600)
    old_content = out.read_bytes()
    command = [*COMMAND, *arguments, out, "--checkpoint-every", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not checkpoint.exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert name == "SIGKILL" or "add --resume" in process.stderr.read()
    assert (
        process.returncode in (128 + signal_number, -signal_number)
        and out.read_bytes() == old_content
    )
    assert checkpoint.stat().st_mode & 0o777 == 0o600
    assert "Resuming after" in run_command(*arguments, out, "--resume").stderr
    np.testing.assert_array_equal(gpubp.load(out).params, uninterrupted.params)
    assert not checkpoint.exists()


def list_loaded_modules(code):
    script = f"import sys\ntry:\n {code}\nfinally:\n print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_heavy_modules_are_imported_lazily(directory):
    assert "numpy" not in list_loaded_modules("import gpubp.cli; gpubp.cli.group(['--help'])")
    arguments = ["train", str(directory / "table.csv"), "--out", str(directory / "light")]
    loaded = list_loaded_modules(f"import gpubp.cli; gpubp.cli.group({arguments})")
    assert "pyarrow" in loaded and not loaded & {"sklearn", "scipy", "pandas", "matplotlib", "cupy"}
