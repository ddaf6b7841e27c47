"""An ensemble of networks with its preprocessing, and the equivalent single perceptron."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gpubp.model.history import History
from gpubp.model.parameters import unroll
from gpubp.model.scaler import Scaler
from gpubp.model.targets import Targets
from gpubp.network.architecture import Architecture
from gpubp.optimize.result import Result
from gpubp.preprocessing.preprocessor import Preprocessor
from gpubp.utils.arrays import Array

type Thetas = list[Array]

_MAX_ROUNDING_ERROR = 2e-4  # of a cast to float32, as a fraction of the column's range


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """The state of a model: one or more ensemble members whose output logits are averaged.

    A row passes through the preprocessor, the scaler, each member and the target decoder.
    """

    architecture: Architecture  # of one ensemble member
    params: Array  # the members' parameter vectors, concatenated; for scaled inputs and targets
    encoding: Preprocessor
    scaler: Scaler
    targets: Targets
    history: History = field(default_factory=History)
    run: Result | None = None  # the optimizer's state, from which a warm start continues

    @property
    def members(self) -> int:
        """The ensemble size."""
        return len(self.params) // self.architecture.size

    @property
    def stacked_thetas(self) -> Thetas:
        """For each layer, a view of `params` with shape (ensemble_size, s(l+1), s(l) + 1)."""
        return [ThetaT.mT for ThetaT in self.architecture.split_by_member(np, self.params)]

    def get_member_thetas(self, fold_scaler: bool = False) -> list[Thetas]:
        """Return a float64 copy of each member's Thetas.

        With `fold_scaler`, the scaler, which must be affine, is folded into Theta1.
        """
        stacks = [stack.astype(np.float64) for stack in self.stacked_thetas]
        members = [list(thetas) for thetas in zip(*stacks, strict=True)]
        if fold_scaler:
            for Theta1, *_ in members:
                Theta1[:, 1:] *= self.scaler.scale
                Theta1[:, 0] -= Theta1[:, 1:] @ self.scaler.shift
        return members

    def replace_members(self, members: list[Thetas]) -> Self:
        """Return a copy with these Thetas, whose sizes may differ, and no optimizer state."""
        layers = (members[0][0].shape[1] - 1, *map(len, members[0]))
        params = np.concatenate(list(map(unroll, members)), dtype=self.params.dtype)
        architecture = replace(self.architecture, layers=layers)
        return replace(self, architecture=architecture, params=params, run=None)

    def build_networks(self, fold_scaler: bool = False) -> list[Thetas]:
        """Return the networks to run for inference; the mean of their logits is the model's.

        Members with several hidden layers stay separate, since merged they are mostly zeros.
        """
        members = self.get_member_thetas(fold_scaler)
        return members if len(members[0]) > 2 else [merge_members(members)]

    @property
    def export_dtype(self) -> np.dtype:
        """The input dtype of an exported graph: float32 unless that loses too much precision."""
        shift, scale, training_range = (
            self.scaler.shift,
            self.scaler.scale,
            self.scaler.training_range,
        )
        if training_range is None:  # as in format 1; assume a range of four standard deviations
            values, spans = shift[None], 4 / np.where(scale > 0, scale, np.inf)
        else:
            values, spans = training_range, training_range[1] - training_range[0]
        with np.errstate(over="ignore"):
            was_float32 = (values == values.astype(np.float32)).all()
        rounding_error = np.finfo(np.float32).eps / 2 * np.abs(values).max(axis=0)
        is_imprecise = (spans > 0) & (rounding_error > _MAX_ROUNDING_ERROR * spans)
        return np.dtype(np.float64 if is_imprecise.any() and not was_float32 else np.float32)

    @property
    def layers(self) -> tuple[int, ...]:
        """The unit count of each layer of `thetas`."""
        _, *hidden, outputs = self.architecture.layers
        encoding_layer = [] if self.scaler.affine else [len(self.scaler.get_bin_edges()[0])]
        merged_hidden = [self.members * size for size in hidden]
        return (self.encoding.width, *encoding_layer, *merged_hidden, outputs)

    @property
    def thetas(self) -> Thetas:
        """The float64 Thetas of one perceptron that makes the same predictions from raw inputs.

        The ensemble members are merged, and a piecewise-linear encoding becomes a ReLU layer.
        Raises ValueError if the model has such an encoding and another activation.
        """
        thetas = merge_members(self.get_member_thetas(self.scaler.affine is not None))
        thetas[-1] = self.targets.unscale_theta(thetas[-1])
        if self.scaler.affine:
            return thetas
        if self.architecture.activation != "relu":
            raise ValueError(
                "this model's piecewise-linear encoding is a relu layer but its activation is "
                f"{self.architecture.activation}, so it has no Thetas; train it with knots=0, or "
                "export it to ONNX"
            )
        Theta1, readout = self.scaler.to_relu_layer()
        Theta2 = thetas[0][:, 1:] @ readout
        Theta2[:, 0] += thetas[0][:, 0]
        return [Theta1, Theta2, *thetas[1:]]


def merge_members(members: list[Thetas]) -> Thetas:
    """Return the Thetas of one wide network whose logits are the mean of the ensemble members'."""
    ensemble_size, thetas = len(members), []
    if ensemble_size == 1:
        return members[0]
    for l, layer_thetas in enumerate(zip(*members, strict=True)):
        stack = np.stack(layer_thetas)  # (ensemble_size, s(l+1), s(l) + 1)
        if l > 0:  # block-diagonal: a member reads only its own units of the previous layer
            blocks = np.einsum("kij,km->kimj", stack[..., 1:], np.eye(ensemble_size))
            stack = np.concatenate([stack[..., :1], blocks.reshape(*stack.shape[:2], -1)], axis=-1)
        is_output_layer = l == len(members[0]) - 1
        thetas.append(stack.mean(axis=0) if is_output_layer else np.concatenate(stack))
    return thetas
