import numpy as np
import pytest
from sklearn.calibration import calibration_curve

import gpubp
from gpubp import plots
from tests.models import X, make_random_model

Figure = pytest.importorskip("matplotlib.figure").Figure
MODEL = make_random_model("binary", "piecewise")
Y = np.random.default_rng(0).choice(MODEL.classes, len(X))


def test_precision_recall_curve_encloses_the_average_precision():
    evaluation = gpubp.evaluate(MODEL, X, Y, sample_weight=np.arange(len(X)) % 3)
    curve, _, marker = plots.precision_recall(evaluation, Figure().subplots()).lines
    (recall, precision), metrics = curve.get_data(), evaluation.figures
    assert np.diff(recall) @ precision[1:] == pytest.approx(metrics["average_precision"])
    point = metrics["thresholds"]["default"]
    assert marker.get_xydata().tolist() == [[point["recall"], point["precision"]]]


def test_calibration_curve_matches_sklearn():
    curve, _ = plots.calibration(gpubp.evaluate(MODEL, X, Y), Figure().subplots()).lines
    observed, predicted = calibration_curve(
        Y, MODEL.predict_proba(X)[:, 1], pos_label=MODEL.positive, n_bins=10, strategy="quantile"
    )
    np.testing.assert_allclose(curve.get_data(), [predicted, observed])


@pytest.mark.parametrize("draw", [plots.precision_recall, plots.calibration])
def test_other_tasks_are_rejected(draw):
    evaluation = gpubp.evaluate(make_random_model("regression", "plain"), X, X[:, 0])
    with pytest.raises(ValueError, match="requires two classes, but the task is regression"):
        draw(evaluation)
