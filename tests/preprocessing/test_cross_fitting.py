"""The hashed encoder neither leaks the target nor keeps a column without signal."""

import numpy as np
import pandas as pd
import pytest

import gpubp
from gpubp.training.config import ReadConfig, TrainConfig
from gpubp.training.dataset import load_dataset

ROW_COUNT = 2000
RANDOM = np.random.default_rng(0)
USERS = RANDOM.integers(600, size=ROW_COUNT)
X, NOISE = RANDOM.normal(size=(2, ROW_COUNT))
Y = X + RANDOM.normal(size=600)[USERS] + NOISE / 2
FRAME = pd.DataFrame({"user": [f"u{n}" for n in USERS], "x": X})
NOISE_COLUMNS = {
    "unique": [f"r{n}" for n in range(ROW_COUNT)],
    "repeated": [f"r{n}" for n in RANDOM.integers(200, size=ROW_COUNT)],
    "text": [" ".join(map("w{}".format, row)) for row in RANDOM.integers(300, size=(ROW_COUNT, 8))],
    "order_id": RANDOM.permutation(10**5)[:ROW_COUNT],
}


def get_random_fold_error(model):
    [metrics] = model.history.held_out["other_scores"]  # the error on new identifiers is higher
    assert metrics["scope"] == "random rows"
    return metrics["rmse"]


def load_split(y, **options):
    return load_dataset(FRAME, y, TrainConfig(read=ReadConfig(**options)))


def test_columns_without_signal_change_nothing():
    model = gpubp.train(FRAME.assign(**NOISE_COLUMNS), Y)
    assert model.encoding.input_names == ("user (score 1)", "user (log count)", "x")
    np.testing.assert_array_equal(model.predict(FRAME), gpubp.train(FRAME, Y).predict(FRAME))


@pytest.mark.parametrize("x", [X, np.where(X > 0, "north", "south")], ids=["number", "category"])
def test_column_with_only_an_interaction_is_used(x):
    table = {"shop": [f"s{n % 70}" for n in USERS], "x": x}
    y = np.where(USERS % 2, 1, -1) * np.sign(X) + NOISE / 10
    assert get_random_fold_error(gpubp.train(table, y)) < 0.7


def test_integer_measurement_stays_a_number():
    model = gpubp.train({"size": USERS, "x": X}, np.sin(USERS / 50) + NOISE / 10, max_iter=1)
    assert model.encoding.input_names == ("size", "x")


def test_integer_identifier_with_a_stray_text_trains():
    cells = np.where(np.arange(ROW_COUNT) == 5, "136A", USERS.astype(str))
    assert gpubp.train({"user": cells}, Y, max_iter=1).encoding.input_names[0] == "user"


def test_validation_targets_do_not_enter_the_fit():
    dataset, y = load_split(Y, validation=0.3), Y.copy()
    y[dataset.split.holdout_rows] *= -1
    assert load_split(y, validation=0.3).preprocessor == dataset.preprocessor


def test_training_rows_have_out_of_fold_scores():
    dataset = load_split(Y)
    scores, occurs_once = dataset.training.X[:][:, 0], np.bincount(USERS)[USERS] == 1
    assert occurs_once.any() and not scores[occurs_once].any()
    assert dataset.preprocessor.transform(FRAME)[occurs_once, 0].all()
    for mask in dataset.split.folds.masks:
        assert not scores[mask & ~np.isin(USERS, USERS[~mask])].any()


def test_reported_error_holds_on_new_rows():
    model = gpubp.train(FRAME[:1500], Y[:1500])
    test_error = gpubp.evaluate(model, FRAME[1500:], Y[1500:]).figures["rmse"]
    assert get_random_fold_error(model) == pytest.approx(test_error, rel=0.15)
    assert test_error < 0.9  # without the users it is 1.1


def test_fitted_encoding_is_cross_fitted_only_on_its_own_rows():
    dataset = load_split(Y)
    same = load_split(Y, encoding=dataset.preprocessor)
    np.testing.assert_array_equal(same.training.X[:], dataset.training.X[:])
    config = TrainConfig(read=ReadConfig(encoding=dataset.preprocessor))
    subset = load_dataset(FRAME[:800], Y[:800], config).training.X[:]
    assert not subset[np.bincount(USERS[:800])[USERS[:800]] == 1, 0].any()
    frame = FRAME[:300].replace({FRAME["user"][0]: "new user"})
    new = load_dataset(frame, Y[:300] + 1, config)
    np.testing.assert_array_equal(new.training.X[:], dataset.preprocessor.transform(frame))


def test_warm_start_and_resume_continue_the_run(tmp_path):
    options = {"lam": 1.0, "checkpoint": tmp_path / "checkpoint"}
    expected = gpubp.train(FRAME, Y, lam=1.0, max_iter=10)
    first = gpubp.train(FRAME, Y, max_iter=5, **options)
    resumed = gpubp.train(FRAME, Y, max_iter=10, resume=True, **options)
    np.testing.assert_array_equal(resumed.params, expected.params)
    continued = gpubp.train(FRAME, Y, lam=1.0, max_iter=5, warm_start=first)
    np.testing.assert_allclose(continued.predict(FRAME), expected.predict(FRAME), atol=0.01)


def test_out_of_core_matrix_has_the_same_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("gpubp.preprocessing.matrix.MAX_IN_MEMORY_BYTES", 0)
    FRAME.to_parquet(path := tmp_path / "data.parquet", row_group_size=300)
    matrix = load_dataset(path, Y, TrainConfig()).training.X.stored
    assert isinstance(matrix, np.memmap)
    np.testing.assert_array_equal(matrix, load_split(Y).training.X.stored)


def test_importance_and_gradients_cover_a_hashed_column():
    model = gpubp.train(FRAME, Y)
    assert gpubp.importance(model, FRAME, Y)["user"] > 0.2
    assert model.input_gradient(FRAME).reshape(ROW_COUNT, 3)[:, 0].mean() > 0.5


def test_many_classes_share_a_bounded_number_of_scores():
    model = gpubp.train(FRAME, USERS % 40, task="multiclass", groups=range(ROW_COUNT))
    assert model.encoding.width == 26
    assert np.mean(model.predict(FRAME) == USERS % 40) > 0.9
