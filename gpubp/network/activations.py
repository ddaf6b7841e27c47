"""The activation functions g and their derivatives.

A derivative is computed from the activation a = g(z). Each `apply_*_derivative` returns d .* g'(z),
and may overwrite d.
"""

from typing import NamedTuple

from gpubp.utils.arrays import Array, Function, Namespace


def sigmoid(xp: Namespace, z: Array) -> Array:
    return 1 / (1 + xp.exp(-z))  # if exp overflows, 1/inf gives the correct limit, 0


def apply_sigmoid_derivative(xp: Namespace, d: Array, a: Array) -> Array:
    d *= a * (1 - a)
    return d


def tanh(xp: Namespace, z: Array) -> Array:
    return xp.tanh(z)


def apply_tanh_derivative(xp: Namespace, d: Array, a: Array) -> Array:
    d *= 1 - a * a
    return d


def relu(xp: Namespace, z: Array) -> Array:
    return xp.maximum(z, 0.0)


def apply_relu_derivative(xp: Namespace, d: Array, a: Array) -> Array:
    d *= xp.astype(a > 0, d.dtype)
    return d


def identity(xp: Namespace, z: Array) -> Array:
    return z


def apply_identity_derivative(xp: Namespace, d: Array, a: Array) -> Array:
    return d


class Activation(NamedTuple):
    g: Function
    apply_derivative: Function


ACTIVATIONS = {
    "sigmoid": Activation(sigmoid, apply_sigmoid_derivative),
    "tanh": Activation(tanh, apply_tanh_derivative),
    "relu": Activation(relu, apply_relu_derivative),
    "identity": Activation(identity, apply_identity_derivative),
}
