"""The row-wise operations between two matrix products. Each function is one GPU kernel."""

from typing import Any, NamedTuple

from gpubp.network.activations import Activation
from gpubp.network.dropout import Dropout, make_dropout_mask
from gpubp.network.losses import Loss
from gpubp.utils.arrays import Array, Namespace


class HiddenValues(NamedTuple):
    z: Array
    g: Array
    dropout_mask: Array | None
    a: Array


def activate_hidden(
    xp: Namespace, activation: Activation, z: Array, bias: Array, *dropout: Any
) -> HiddenValues:
    """Add `bias` to `z` in place and compute a = g(z). `dropout` is a Dropout's fields, if any."""
    z += bias
    g = activation.g(xp, z)
    if not dropout:
        return HiddenValues(z, g, None, g)
    dropout_mask = make_dropout_mask(xp, Dropout(*dropout), g.dtype)
    return HiddenValues(z, g, dropout_mask, g * dropout_mask)


def compute_hidden_delta(
    xp: Namespace, activation: Activation, da: Array, g: Array, dropout_mask: Array | None
) -> Array:
    """Return d = da .* g'(z), overwriting `da`, the loss's derivative with respect to a."""
    if dropout_mask is not None:
        da *= dropout_mask
    return activation.apply_derivative(xp, da, g)


def compute_output(
    xp: Namespace, loss: Loss, z: Array, bias: Array, Y: Array | None, w: Array | None
) -> tuple[Array, Array | None, Array | None]:
    """Return the logits and, if `Y` is given, each row's loss and d(L)."""
    z += bias
    if Y is None:
        return z, None, None
    return z, *compute_loss_and_delta(xp, loss, z, Y, w)


def compute_loss_and_delta(
    xp: Namespace, loss: Loss, z: Array, Y: Array, w: Array | None
) -> tuple[Array, Array]:
    """Return each row's loss, m x 1, and d(L) = h - Y, both multiplied by the weights `w`."""
    h, terms = loss.compute_h_and_terms(xp, z, Y)
    losses = xp.sum(terms, axis=-1, keepdims=True)
    d = h - Y
    if w is not None:
        losses *= w
        d *= w
    return losses, d
