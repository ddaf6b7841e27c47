"""A network's layer sizes, activation and loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gpubp.network import layout
from gpubp.network.activations import ACTIVATIONS
from gpubp.network.losses import LOSSES
from gpubp.utils import checks
from gpubp.utils.arrays import Array, Namespace


@dataclass(frozen=True)
class Architecture:
    layers: tuple[int, ...]  # the unit count of each layer, from input to output
    activation: str  # of every hidden layer
    loss: str

    @classmethod
    def make_validated(cls, layers: Sequence[int], activation: str, loss: str) -> Self:
        """Validate a caller's or a model file's values and return the architecture."""
        layers = checks.check_layers(layers)
        checks.check_name("activation", activation, ACTIVATIONS)
        checks.check_name("loss", loss, LOSSES)
        return cls(layers, activation, loss)

    @property
    def size(self) -> int:
        """The length of the parameter vector."""
        return layout.count_parameters(self.layers)

    def split_by_member(self, xp: Namespace, params: Array) -> list[Array]:
        """Return views of each Theta' in concatenated vectors, with a leading ensemble axis."""
        return layout.split_thetas(xp, xp.reshape(params, (-1, self.size)), self.layers)
