"""`diagnose` on Python ports of the course's seven-argument nnCostFunction."""

import numpy as np
import pytest

import gpubp


def make_cost_function(order, first_label, penalize_bias=False):
    def nnCostFunction(nn_params, input_size, hidden_size, num_labels, X, y, lambda_=0.0):
        first, second = np.split(nn_params, [hidden_size * (input_size + 1)])
        Theta1 = first.reshape(hidden_size, -1, order=order)
        Theta2 = second.reshape(num_labels, -1, order=order)
        m, Y = len(X), np.eye(num_labels)[y - first_label]
        a1 = np.c_[np.ones(m), X]
        a2 = np.c_[np.ones(m), 1 / (1 + np.exp(-a1 @ Theta1.T))]
        h = 1 / (1 + np.exp(-a2 @ Theta2.T))
        J = -np.sum(Y * np.log(h) + (1 - Y) * np.log(1 - h)) / m
        d2 = ((h - Y) @ Theta2 * a2 * (1 - a2))[:, 1:]
        grads = []
        for Theta, Delta in ((Theta1, d2.T @ a1), (Theta2, (h - Y).T @ a2)):
            penalized = np.c_[penalize_bias * Theta[:, 0], Theta[:, 1:]]
            J += lambda_ / (2 * m) * np.sum(penalized**2)
            grads.append((Delta + lambda_ * penalized).ravel(order) / m)
        return J, np.concatenate(grads)

    return nnCostFunction


@pytest.mark.parametrize("first_label", [0, 1])
@pytest.mark.parametrize(("order", "axis"), [("F", "columns"), ("C", "rows")])
def test_course_signature_is_diagnosed(order, axis, first_label):
    assert gpubp.diagnose(make_cost_function(order, first_label)).passed
    diagnosis = gpubp.diagnose(make_cost_function(order, first_label, penalize_bias=True))
    assert not diagnosis.passed
    assert "the biases" in diagnosis.message
    assert f"labels from {first_label}, and Thetas unrolled by {axis}" in diagnosis.message
