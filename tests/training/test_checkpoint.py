import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.datasets import load_wine

import gpubp
from gpubp.training import checkpoint

X, Y = load_wine(return_X_y=True)


def make_interrupt_callback(iteration):
    def callback(progress):
        if progress.iteration == iteration:
            raise KeyboardInterrupt

    return callback


@pytest.fixture
def checkpoint_path(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        gpubp.train(X, Y, checkpoint=tmp_path / "c", callback=make_interrupt_callback(3))
    return tmp_path / "c"


@pytest.mark.parametrize("validation", [None, 0.3])
@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "lbfgs"},
        {"solver": "gd", "momentum": 0.5},
        {"solver": "gd", "learning_rate": 0.1},
        {"solver": "adam", "dropout": 0.1},
        {"solver": "sgd"},
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(backend, tmp_path, settings, validation):
    settings = settings | {"max_iter": 25, "validation": validation, "backend": backend}
    expected, path = gpubp.train(X, Y, **settings), tmp_path / "c"
    for iteration in (3, 7):
        with pytest.raises(gpubp.Interrupted) as caught:
            gpubp.train(
                X,
                Y,
                checkpoint=path,
                resume=True,
                callback=make_interrupt_callback(iteration),
                **settings,
            )
        assert caught.value.model.history.cost == expected.history.cost[:iteration]
        assert gpubp.load(path).history.cost == expected.history.cost[:iteration]
    resumed = gpubp.train(X, Y, checkpoint=path, resume=True, **settings)
    np.testing.assert_array_equal(resumed.params, expected.params)
    assert resumed.history == expected.history


def perturb_one_value():
    perturbed = X.copy()
    perturbed[100, 5] += 1e-9
    return perturbed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": perturb_one_value()}, "other data"),
        ({"X": X[::-1], "y": Y[::-1]}, "other data"),
        ({"y": np.roll(Y, 1)}, "other data"),
        ({"sample_weight": np.arange(178)}, "other data"),
        ({"y": Y + 1}, "task"),
        ({"hidden": 99}, r"layers \[\d+, 16, 3\], not \[13, 99, 3\]"),
        ({"activation": "tanh"}, "activation relu, not tanh"),
        ({"lam": 1}, "lam"),
        ({"seed": 1}, "seed 0, not 1"),
    ],
)
def test_resuming_a_different_job_raises(checkpoint_path, change, message):
    before = checkpoint_path.read_bytes()
    with pytest.raises(ValueError, match=message):
        gpubp.train(**{"X": X, "y": Y} | change, checkpoint=checkpoint_path, resume=True)
    assert checkpoint_path.read_bytes() == before


def test_training_without_resume_backs_up_the_checkpoint(checkpoint_path):
    before = checkpoint_path.read_bytes()
    gpubp.train(X, Y, checkpoint=checkpoint_path, checkpoint_every=0)
    assert checkpoint_path.with_name("c.old").read_bytes() == before != checkpoint_path.read_bytes()


def test_a_plain_model_is_not_a_checkpoint(tmp_path):
    gpubp.train(X, Y).save(tmp_path / "m")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        gpubp.train(X, Y, checkpoint=tmp_path / "m", resume=True)


def train_until(iterations, path, **options):
    """Stop after `iterations`, which saves a checkpoint."""
    options |= {"hidden": 8, "lam": 1, "max_iter": 50, "checkpoint": path}
    return gpubp.train(X, Y, callback=lambda progress: progress.iteration == iterations, **options)


def test_a_path_in_the_home_directory_is_resumed(tmp_path, monkeypatch, log_messages):
    monkeypatch.setenv("HOME", str(tmp_path))
    train_until(3, "~/c")
    train_until(5, "~/c", resume=True)
    assert "Resuming after iteration 3." in log_messages
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_a_backup_never_overwrites_a_longer_run(tmp_path):
    for iterations in (9, 2, 5, 3, 1):
        train_until(iterations, tmp_path / "c")
    iteration_counts = {
        path.name: len(gpubp.load(path).history.cost) for path in tmp_path.iterdir()
    }
    assert iteration_counts == {"c": 1, "c.old": 9, "c.old2": 5, "c.old3": 3}


def test_a_concurrent_run_on_one_checkpoint_raises(tmp_path):
    path = tmp_path / "c"
    train_until(3, path)
    (tmp_path / "link").symlink_to(path)
    with checkpoint.lock_checkpoint(path), ThreadPoolExecutor(1) as executor:
        train_until(4, path, resume=True)  # the lock is reentrant
        for name in ("c", "link"):
            with pytest.raises(FileExistsError, match="another run is writing"):
                executor.submit(train_until, 1, tmp_path / name).result()
    assert len(gpubp.load(path).history.cost) == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c", "link"]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("failure", ["a full disk", "a directory", "a long name"])
def test_training_continues_after_a_write_error(
    tmp_path, monkeypatch, log_messages, failure, resume
):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / ("c" * 260 if failure == "a long name" else "c")
    if failure == "a full disk":
        monkeypatch.setattr(os, "fsync", raise_disk_full)
    elif failure == "a directory":
        path.mkdir()
    model = train_until(4, path, checkpoint_every=0, resume=resume)
    assert len(model.history.cost) == 4
    assert sum("continues without a checkpoint" in text for text in log_messages) == 1


def test_a_file_of_another_format_is_preserved(tmp_path, log_messages):
    path = tmp_path / "data.csv"
    path.write_text("1,2\n")
    train_until(2, path)
    checkpoint.delete_checkpoint(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "1,2\n"
    assert "is not a checkpoint" in log_messages[-1]


@pytest.mark.parametrize("restricted_name", ["model", "model.checkpoint"])
def test_a_checkpoint_inherits_file_permissions(tmp_path, restricted_name):
    path = tmp_path / "model.checkpoint"
    model = train_until(2, path)
    if restricted_name == "model":
        model.save(tmp_path / "model")
    (tmp_path / restricted_name).chmod(0o600)
    train_until(2, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
