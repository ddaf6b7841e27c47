"""The forward pass and the backward recursion, for one block of m rows.

Lists count from 0: a[0] is the textbook's a1 and z[0] its z2. No column of ones is built, since
[1, a] Theta' = bias + a W, with the bias in row 0 of Theta' and the weights W below it.

Axes are counted from the right, so a leading axis of the Thetas indexes ensemble members.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpubp.network import units
from gpubp.network.activations import ACTIVATIONS
from gpubp.network.dropout import Dropout
from gpubp.network.layout import Product, get_bias, get_weights, join_products
from gpubp.network.losses import LOSSES
from gpubp.utils.arrays import Array, Fuse, Namespace, matmul_like, skip_fusion


class ForwardPass(NamedTuple):
    """The intermediate values of the forward pass, which the backward pass needs."""

    a: list[Array]  # the input of each Theta
    z: list[Array]  # the output of each Theta
    g: list[Array]  # g(z) of each hidden layer; equal to the next a without dropout
    dropout_masks: list[Array | None]  # the scaled mask of each hidden layer
    losses: Array | None  # per row, m x 1; None without targets
    d_last: Array | None  # h - Y; None without targets


class Network:
    """An activation and a loss, bound to an array library."""

    def __init__(self, xp: Namespace, activation: str, loss: str, fuse: Fuse = skip_fusion) -> None:
        self.xp = xp
        self.activation, self.loss = ACTIVATIONS[activation], LOSSES[loss]
        self.h = partial(self.loss.h, xp)
        self._activate_hidden = partial(fuse(units.activate_hidden), xp, self.activation)
        self._compute_hidden_delta = partial(fuse(units.compute_hidden_delta), xp, self.activation)
        self._compute_output = partial(fuse(units.compute_output), xp, self.loss)
        self._list_products = partial(fuse(_list_products), xp, activation, loss, fuse)

    def forward(
        self,
        ThetaT: Sequence[Array],
        X: Array,
        Y: Array | None = None,
        w: Array | None = None,
        dropout: Sequence[Dropout] = (),
    ) -> ForwardPass:
        """a1 = X;  z(l+1) = [1, a(l)] Theta(l)';  a(l+1) = g(z(l+1));  d(L) = h - Y."""
        a, z, g, dropout_masks = [X], [], [], []
        *hidden_thetas, output_theta = ThetaT
        for l, T in enumerate(hidden_thetas):
            product = self.xp.matmul(a[l], get_weights(T))  # m x s(l+1)
            layer = self._activate_hidden(product, get_bias(T), *(dropout[l] if dropout else ()))
            z.append(layer.z)
            g.append(layer.g)
            dropout_masks.append(layer.dropout_mask)
            a.append(layer.a)
        product = self.xp.matmul(a[-1], get_weights(output_theta))  # m x s(L)
        logits, losses, d_last = self._compute_output(product, get_bias(output_theta), Y, w)
        return ForwardPass(a, [*z, logits], g, dropout_masks, losses, d_last)

    def backward(self, ThetaT: Sequence[Array], forward: ForwardPass, d_last: Array) -> list[Array]:
        """d(l) = (d(l+1) Theta(l)(:, 2:end)) .* g'(z(l)), for d2 to d(L)."""
        d = [d_last]  # m x s(L)
        for l in reversed(range(len(forward.g))):
            W = get_weights(ThetaT[l + 1])
            da = matmul_like(self.xp, d[0], W.mT, forward.g[l])  # m x s(l+1)
            d.insert(0, self._compute_hidden_delta(da, forward.g[l], forward.dropout_masks[l]))
        return d

    def list_products(
        self,
        ThetaT: Sequence[Array],
        X: Array,
        Y: Array,
        w: Array | None = None,
        dropout: Sequence[Dropout] = (),
    ) -> list[Product]:
        """Delta(l)' = [1, a(l)]' d(l+1) for each layer, and then the sum of the losses."""
        forward = self.forward(ThetaT, X, Y, w, dropout)
        deltas = self.backward(ThetaT, forward, forward.d_last)
        products = []
        for a, d in zip(forward.a, deltas, strict=True):
            products += [
                Product.from_column_sums(d),
                Product(a.mT, d),
            ]  # 1 x s(l+1), and s(l) x s(l+1)
        return [*products, Product.from_column_sums(forward.losses)]

    def compute_sums(self, *arguments: Any) -> Array:
        """Return the products of `list_products`, computed and unrolled into one vector.

        They are sums over rows, so blocks of rows combine by addition.
        """
        return join_products(self.xp, self._list_products(*arguments))


def _list_products(
    xp: Namespace, activation: str, loss: str, fuse: Fuse, *arguments: Any
) -> list[Product]:
    """Run both passes as one fusable function, which is one GPU kernel for a narrow network."""
    return Network(xp, activation, loss, fuse).list_products(*arguments)
