"""Sample weights from a column, and the weighted metrics."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.metrics import mean_poisson_deviance

import gpubp

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.normal(size=300), "w": RNG.integers(4, size=300) / 2})
FRAME["y"] = RNG.poisson(np.exp(FRAME["x"] + 1)).astype(float)
FRAME.loc[7, "y"] = np.nan
LABELLED = FRAME.dropna()


@pytest.mark.parametrize("suffix", [None, "csv", "parquet"])
def test_a_column_equals_an_array_and_is_no_input(suffix, tmp_path):
    data = FRAME
    if suffix:
        getattr(FRAME, f"to_{suffix}")(data := tmp_path / f"data.{suffix}", index=False)
    model = gpubp.train(data, "y", sample_weight="w")
    expected = gpubp.train(FRAME[["x", "y"]], "y", sample_weight=FRAME["w"])
    assert model.encoding.input_names == ("x",)
    assert model.predict(FRAME[["x"]]) == approx(expected.predict(FRAME), rel=1e-3)
    held_out = model.history.held_out
    assert held_out["total_weight"] == LABELLED["w"].sum()
    assert held_out["baseline"]["guess"] == approx(np.average(LABELLED["y"], weights=LABELLED["w"]))
    metrics = gpubp.evaluate(model, data, "y", sample_weight="w").figures
    repeated = LABELLED.loc[LABELLED.index.repeat(2 * LABELLED["w"])]
    assert metrics["rmse"] == approx(gpubp.evaluate(model, repeated, "y").figures["rmse"])


def test_a_validation_table_has_its_own_weights():
    options = {"sample_weight": "w", "class_weight": "balanced"}
    frame = LABELLED.assign(y=LABELLED["y"] > 4)
    model = gpubp.train(frame[:200], "y", validation=frame[200:], **options)
    expected = gpubp.evaluate(model, frame[200:], "y", sample_weight="w").figures
    for key in ("total_weight", "accuracy", "log_loss", "weighted_log_loss"):
        assert model.history.held_out[key] == approx(expected[key], rel=1e-5)
    with pytest.raises(ValueError, match="no column 'w' for sample_weight"):
        gpubp.train(frame, "y", validation=frame[["x", "y"]], **options)


def test_class_weights_alone_do_not_weight_the_metrics():
    model = gpubp.train(LABELLED[["x"]], LABELLED["y"] > 4, class_weight="balanced")
    assert "total_weight" not in model.history.held_out


def test_a_poisson_model_reports_its_deviance():
    model = gpubp.train(FRAME, "y", loss="poisson", sample_weight="w")
    evaluation = gpubp.evaluate(model, FRAME, "y", sample_weight=FRAME["w"])
    metrics, y, weights = evaluation.figures, LABELLED["y"], LABELLED["w"]
    constant = np.full(len(y), np.average(y, weights=weights))
    for actual, predicted in ((metrics, model.predict(LABELLED)), (metrics["baseline"], constant)):
        expected = mean_poisson_deviance(y, predicted, sample_weight=weights)
        assert actual["deviance"] == approx(expected)
    assert "Poisson deviance" in str(evaluation) and "Poisson deviance" in str(model)


@pytest.mark.parametrize(("weight", "text"), [(-2.0, "-2.0"), (np.nan, "nan"), ("high", "high")])
def test_a_bad_weight_is_named(weight, text):
    frame = FRAME.assign(w=[*FRAME["w"][:9], weight, *FRAME["w"][10:]])
    with pytest.raises(ValueError, match=f"sample_weight column 'w' has '{text}' in row 10"):
        gpubp.train(frame, "y", sample_weight="w")


def test_bad_arguments_are_named():
    model = gpubp.train(FRAME, "y", 2)
    with pytest.raises(ValueError, match=r"sample_weight\[0\] is -1"):
        gpubp.evaluate(model, FRAME, "y", sample_weight=-np.ones(300))
    with pytest.raises(ValueError, match="sample_weight is zero for every row"):
        gpubp.evaluate(model, FRAME, "y", sample_weight=np.zeros(300))
    with pytest.raises(ValueError, match="sample_weight='y' is the target"):
        gpubp.train(FRAME, "y", sample_weight="y")
    with pytest.raises(ValueError, match="sample_weight='w' is an input"):
        gpubp.train(FRAME, "y", sample_weight="w", warm_start=model)
