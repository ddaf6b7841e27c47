"""Property tests: for any shape, dtype, scale and label type, a correct result or clear error."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gpubp
from tests import oracle

scales = st.integers(-30, 30).map(lambda power: 10.0**power)
float_dtypes = st.sampled_from(["float32", "float64"])
activations = st.sampled_from(list(oracle.ACTIVATIONS))


def make_read_only(*arrays):
    for array in arrays:
        array.flags.writeable = False
    return arrays


@settings(max_examples=150)
@given(
    layers=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    row_count=st.integers(1, 30),
    scale=scales,
    dtype=float_dtypes,
    activation=activations,
    loss=st.sampled_from(list(oracle.LOSSES)),
    method=st.sampled_from(["lbfgs", "gd", "adam", "sgd"]),
)
def test_objective_and_minimize_at_any_scale(
    layers, row_count, scale, dtype, activation, loss, method
):
    params, X, Y = oracle.make_random_case(layers, row_count, loss)
    params, X, Y = make_read_only(params.astype(dtype), (scale * X).astype(dtype), Y)
    objective = gpubp.Objective(layers, X, Y, 1, activation, loss, "cpu")
    with np.errstate(all="ignore"):
        expected = oracle.cost_and_gradient(params.astype(float), layers, X, Y, 1, activation, loss)
    try:
        J, grad = objective(params)
    except ValueError as error:
        assert f"overflow {dtype}" in str(error)
        if loss == "poisson":  # h = exp(z) can overflow at any scale
            assert not np.abs(np.r_[expected]).max() < np.finfo(dtype).max / 1e3
        else:
            assert dtype == "float32" and scale > 1e15
        return
    np.testing.assert_allclose(J, expected[0], rtol=1e-3)
    result = gpubp.minimize(objective, params, method, 15)
    assert np.isfinite(grad).all() and np.isfinite(result.params).all()
    assert np.isfinite(result.cost) and (method in ("adam", "sgd") or result.cost <= J * 1.00001)


@settings(max_examples=80)
@given(
    column_scales=st.lists(scales, min_size=1, max_size=4),
    row_count=st.integers(40, 90),
    dtype=float_dtypes,
    order=st.sampled_from("CF"),
    labels=st.sampled_from([[False, True], [-1, 1], ["no", "yes"], [0.5, 1e20]]) | scales,
    solver=st.sampled_from(["auto", "adam"]),
)
def test_training_is_scale_invariant(column_scales, row_count, dtype, order, labels, solver):
    x = np.random.default_rng(row_count).normal(size=(row_count, len(column_scales)))
    y = np.array(labels)[1 * (x[:, 0] > 0)] if isinstance(labels, list) else labels * x[:, 0]
    X, y = make_read_only(np.array(x * column_scales, dtype, order=order), y)
    model = gpubp.train(X, y, hidden=10, solver=solver, max_iter=100)
    metrics = gpubp.evaluate(model, X, y).figures
    assert metrics.get("accuracy", metrics.get("r2")) > 0.85


@given(dtype=st.sampled_from(["bool", "int8", "uint8", "float16", "int32", "uint64"]), scale=scales)
def test_prediction_far_from_the_training_data(dtype, scale):
    X = np.random.default_rng(0).integers(0, 2, (40, 3))
    model = gpubp.train(X.astype(dtype), X[:, 0], hidden=5)
    assert model.predict(X).tolist() == X[:, 0].tolist()
    try:
        probabilities = model.predict_proba(X * scale * 1e10)
    except ValueError as error:
        assert "check its units" in str(error) and scale > 1e25
    else:
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
