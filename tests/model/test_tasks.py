import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor

import gpubp
from gpubp.distributed.communicator import Communicator
from gpubp.model.task_inference import infer_targets
from tests.models import Z

RNG = np.random.default_rng(0)
SCORES = np.concatenate([np.arange(1, 52), RNG.integers(1, 52, 116)])


def infer_task(y, task="auto", **options):
    return infer_targets(np.asarray(y), task, None, None, Communicator(), **options)


@pytest.mark.parametrize(
    ("y", "task", "message"),
    [
        (np.repeat(np.arange(101, 126), 8), "regression", "set the task to classification"),
        (SCORES, "regression", "set the task to classification"),
        (np.repeat([0.5, 1, 1.5], 9), "regression", "set the task to classification"),
        (np.repeat(np.arange(40), 8), "multiclass", "40 classes, 0 to 39"),
        (np.repeat([3, 5, 8], 9), "multiclass", "set the task to regression"),
        (Z > 0, "multilabel", "4 target columns"),
    ],
)
def test_ambiguous_task_is_logged(y, task, message, log_messages):
    assert infer_task(y, task).task == task and not log_messages
    assert infer_task(y).task == task
    assert len(log_messages) == 1 and message in log_messages[0]


@pytest.mark.parametrize(
    ("y", "task"),
    [(list("abcabc"), "multiclass"), ([0, 1, 1], "binary"), (Z[:, 0], "regression")],
)
def test_unambiguous_task_is_not_logged(y, task, log_messages):
    assert infer_task(y).task == task and not log_messages


@pytest.mark.parametrize(
    ("y", "loss", "task"),
    [
        ([0, 1, 2] * 9, "poisson", "regression"),
        ([0, 1] * 9, "squared", "regression"),
        ([0, 1] * 9, "softmax", "multiclass"),
        (SCORES, "logistic", "multiclass"),
    ],
)
def test_loss_determines_the_task(y, loss, task):
    targets = infer_task(y, loss=loss)
    assert (targets.task, targets.loss) == (task, loss)


def test_unsupported_loss_is_rejected():
    with pytest.raises(ValueError, match="does not suit the task regression; use squared or pois"):
        infer_task(Z[:, 0], "regression", loss="logistic")


def test_poisson_regression_matches_sklearn_and_rejects_negative_counts():
    counts = np.random.default_rng(0).poisson(50 * np.exp(Z[:, 0] / 2))
    model = gpubp.train(Z, counts, (), max_iter=100, loss="poisson", lam=0)
    glm = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(Z, counts)
    np.testing.assert_allclose(model.predict(Z), glm.predict(Z), rtol=5e-3)
    np.testing.assert_allclose(model.thetas[0], [[glm.intercept_, *glm.coef_]], atol=2e-3)
    counts[3] = -1
    with pytest.raises(ValueError, match=r"y\[3\] is -1, but the poisson loss"):
        gpubp.train(Z, counts, loss="poisson")


def test_single_class_is_rejected_by_default():
    with pytest.raises(ValueError, match="only one class, 'a'"):
        infer_task(["a"] * 5)
    targets = infer_task(["a"] * 5, min_class_count=1)
    assert targets.decode(np, Z[:2, :1]).tolist() == ["a", "a"]
    assert targets.compute_probabilities(np, Z[:2, :1]).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("classes", "variants"),
    [
        (["<=50K", ">50K"], [" <=50K.", " >50K."]),
        ([False, True], ["FALSE", "True"]),
        ([1, 2], ["1", "2.0"]),
        (["1", "2"], [1, 2]),
    ],
)
def test_label_variants_are_normalized(classes, variants):
    model = gpubp.Model.from_thetas([np.eye(1, 5, 1)], classes)
    y = np.array(variants)[(Z[:, 0] > 0).astype(int)]
    metrics = gpubp.evaluate(model, Z, y).figures
    assert metrics["accuracy"] == 1 and len(metrics["per_class"]) == 2
