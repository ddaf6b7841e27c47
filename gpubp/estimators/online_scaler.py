"""Running moments for `partial_fit`, so that a small first batch does not fix the scaling."""

from dataclasses import dataclass, replace

import numpy as np

from gpubp.model.model import Model
from gpubp.model.moments import Moments
from gpubp.model.scaler import Scaler
from gpubp.training.dataset import SplitDataset

# A batch is measured once the rows since the last measured batch reach this fraction of the
# measured rows, or after this many batches.
_UPDATE_FRACTION, _MAX_UPDATE_INTERVAL = 1 / 8, 16


@dataclass(frozen=True)
class OnlineScaler:
    input_moments: Moments | None = None
    target_moments: Moments | None = None  # of a regression
    measured_row_count: int = 0
    skipped_batch_count: int = 0  # since the last measured batch

    def add_batch(self, batch: SplitDataset) -> OnlineScaler:
        batch_count = self.skipped_batch_count + 1
        is_minor = batch_count * batch.row_count < _UPDATE_FRACTION * self.measured_row_count
        if is_minor and batch_count < _MAX_UPDATE_INTERVAL:
            return replace(self, skipped_batch_count=batch_count)
        inputs, targets = _merge_moments(self.input_moments, batch.get_input_moments()), None
        if batch.targets.task == "regression":
            targets = _merge_moments(self.target_moments, batch.target_moments)
        return OnlineScaler(inputs, targets, self.measured_row_count + batch.row_count)

    def rescale_model(self, model: Model) -> Model:
        """Replace the scalers but not the weights, which would preserve the old scaling's error."""
        if self.skipped_batch_count or not self.input_moments:
            return model
        targets = model.targets
        if self.target_moments:
            targets = targets.replace_scaler(Scaler.fit_targets(self.target_moments))
        return replace(model, scaler=Scaler.fit_inputs(self.input_moments), targets=targets)


@np.errstate(all="ignore")
def _merge_moments(total: Moments | None, batch: Moments) -> Moments:
    return total + batch if total else batch
