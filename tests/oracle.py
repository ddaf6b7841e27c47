"""Per-example reference backpropagation, independent of the package, and random test cases."""

from itertools import pairwise

import numpy as np
from scipy.special import expit, kl_div, log_softmax

ACTIVATIONS = {
    "sigmoid": (expit, lambda z: expit(z) * expit(-z)),
    "tanh": (np.tanh, lambda z: np.cosh(z) ** -2),
    "relu": (lambda z: z * (z > 0), lambda z: z > 0),
    "identity": (lambda z: z, np.ones_like),
}
LOSSES = {
    "logistic": lambda z, y: (np.sum(np.logaddexp(0, z) - y * z), expit(z) - y),
    "softmax": lambda z, y: (-y @ log_softmax(z), np.exp(log_softmax(z)) - y),
    "squared": lambda z, y: ((z - y) @ (z - y) / 2, z - y),
    "poisson": lambda z, y: (np.sum(kl_div(y, np.exp(z))), np.exp(z) - y),
}


def cost_and_gradient(params, layers, X, Y, lam, activation, loss, sample_weight=None):
    split_indices = np.cumsum([(inputs + 1) * outputs for inputs, outputs in pairwise(layers)])
    pieces = np.split(params, split_indices[:-1])
    thetas = [p.reshape(size, -1, order="F") for p, size in zip(pieces, layers[1:], strict=True)]
    g, g_prime = ACTIVATIONS[activation]
    weights = np.ones(len(X)) if sample_weight is None else sample_weight
    J = lam / 2 * sum(np.sum(theta[:, 1:] ** 2) for theta in thetas)
    grads = [lam * theta * (np.arange(theta.shape[1]) > 0) for theta in thetas]
    for x, y, weight in zip(X, Y, weights, strict=True):
        a, z = [np.r_[1, x]], []
        for theta in thetas:
            z.append(theta @ a[-1])
            a.append(np.r_[1, g(z[-1])])
        row_loss, delta = LOSSES[loss](z[-1], y)
        J += weight * row_loss
        for l in reversed(range(len(thetas))):
            grads[l] += weight * np.outer(delta, a[l])
            if l:
                delta = (delta @ thetas[l][:, 1:]) * g_prime(z[l - 1])
    m = weights.sum()
    return J / m, np.concatenate([grad.ravel(order="F") for grad in grads]) / m


def make_random_case(layers, rows, loss, seed=0):
    """Return random params, X and Y that are valid for `loss`."""
    rng = np.random.default_rng(seed)
    params = np.concatenate([rng.normal(0, a**-0.5, (a + 1) * b) for a, b in pairwise(layers)])
    Y = rng.normal(size=(rows, layers[-1]))
    Y = {"logistic": Y > 0, "softmax": Y.max(1, keepdims=True) == Y, "squared": Y}.get(loss)
    Y = rng.poisson(1.5, (rows, layers[-1])) if Y is None else Y
    return params, rng.normal(size=(rows, layers[0])), Y.astype(float)
